"""Lets a direct call of a heavy op, such as `jirx.ops.conv2d`, run as a region of that op alone."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jirx import ir
from jirx.core.registry import OPS, STAND_INS, OpDef
from jirx.core.static import to_jax_array
from jirx.kernels.machine import targets
from jirx.lowering.interpreter import Context
from jirx.lowering.regions.forming import region_of
from jirx.lowering.regions.op_rules import layers
from jirx.lowering.regions.running import run_region

_OPS = f"""{layers.CONVOLUTIONS} {layers.TRANSPOSED_CONVOLUTIONS} {layers.RESIZINGS}
    matmul bmm linear_v2 pool2d pool3d softmax log_softmax"""
# Below this, XLA's own code is as quick, and can fuse with the caller's.
_FEWEST_ELEMENTS = 4096


def _in_region(definition: OpDef, arguments: Mapping[str, Any]) -> Any:
    arrays = {name: x for name, x in arguments.items() if isinstance(x, jax.Array | np.ndarray)}
    is_large = any(isinstance(x.size, int) and x.size >= _FEWEST_ELEMENTS for x in arrays.values())
    if not is_large or {x.dtype.name for x in arrays.values()} != {"float32"} or not targets.is_supported():
        return definition.apply(arguments)
    values, result = {name: ir.Value() for name in arrays}, ir.Value()
    region = region_of(ir.Block((), (ir.Op(definition.name, {**arguments, **values}, (result,)),), (result,)))
    env: Any = {values[name]: to_jax_array(x) for name, x in arrays.items()}
    return run_region(region, env, Context(None, frozenset()))[0]


STAND_INS.update({name: functools.partial(_in_region, OPS[name]) for name in _OPS.split()})
