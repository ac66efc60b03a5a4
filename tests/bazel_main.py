"""Runs the test module that the first argument names, as `python -m` does.

Bazel starts a file as a script, which would import JAX before the settings in `tests/__init__.py`.
"""

import runpy
import sys

if __name__ == "__main__":
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
