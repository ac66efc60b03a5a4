"""The immutable, pure program representation that readers produce and passes rewrite."""

from jirx.ir.core import BOUNDARY_OPS, Block, Op, Program, Result, Value, map_values, values_in
from jirx.ir.emitter import Emitter
from jirx.ir.types import ArrayType, Distribution, TensorType, Type
from jirx.ir.verifier import verify

__all__ = [
    "BOUNDARY_OPS",
    "ArrayType",
    "Block",
    "Distribution",
    "Emitter",
    "Op",
    "Program",
    "Result",
    "TensorType",
    "Type",
    "Value",
    "map_values",
    "values_in",
    "verify",
]
