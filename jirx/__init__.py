"""jirx turns PaddlePaddle programs into pure JAX functions."""

from jirx import distributed, ops, transforms
from jirx.errors import FormatError, InputError, JirxError, NotStaticError, UnsupportedOpError
from jirx.ir import Program, TensorType
from jirx.loading import check, load
from jirx.model import Model
from jirx.ops.faults import raise_fault, with_fault
from jirx.ops.registry import op
from jirx.ops.spellings import Legacy

__all__ = [
    "FormatError",
    "InputError",
    "JirxError",
    "Legacy",
    "Model",
    "NotStaticError",
    "Program",
    "TensorType",
    "UnsupportedOpError",
    "check",
    "distributed",
    "load",
    "op",
    "ops",
    "raise_fault",
    "transforms",
    "with_fault",
]
