"""Reads ProgramDesc, the program format of Paddle 2 and fluid.

`reader` translates the ops that a `Legacy` spelling describes. The other modules, all imported here,
register translators for the ops that need more than renaming.
"""

import importlib
import pkgutil

from jirx.formats.legacy.reader import read_legacy

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["read_legacy"]
