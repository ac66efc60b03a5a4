"""Runs the test module that the first argument names, as `python -m` does.

Bazel starts a file as a script, which would import JAX before the settings in `tests/__init__.py`.
"""

import os
import runpy
import sys

if __name__ == "__main__":
    # Paddle writes under the home folder, and the sandbox makes the real one read-only.
    os.environ["HOME"] = os.environ["TEST_TMPDIR"]
    # Paddle's logging would take TEST_TMPDIR as its folder, free that string twice at exit, and hang.
    os.environ["GLOG_log_dir"] = ""  # noqa: SIM112
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
