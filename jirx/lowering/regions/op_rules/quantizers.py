"""Rules for simulated quantization, which is elementwise once its scales are known."""

import functools
from typing import Any

import jax.numpy as jnp

from jirx import ir
from jirx.core.operands import axis_of
from jirx.core.registry import OPS, argument
from jirx.kernels import pending
from jirx.kernels.chains import Chain, traced
from jirx.kernels.pending import Tensor
from jirx.kernels.views import UncoveredError
from jirx.lowering.regions.planner import Planner
from jirx.lowering.regions.rules import rule

_TO_LEVELS = "fake_quantize_moving_average_abs_max"
_AND_BACK = "fake_quantize_dequantize_moving_average_abs_max"
# The ops that take their scales from `x`, with the op that does the same for a given scale.
_MEASURING = {
    "fake_quantize_abs_max": _TO_LEVELS,
    "fake_channel_wise_quantize_abs_max": _TO_LEVELS,
    "fake_quantize_dequantize_abs_max": _AND_BACK,
    "fake_channel_wise_quantize_dequantize_abs_max": _AND_BACK,
}


@functools.lru_cache(256)
def _chain(name: str, **settings: Any) -> Chain:
    """The op's own function, for one element and its scale."""
    return traced(lambda x, scale: OPS[name].function(x, scale, **settings)[0], ["float32"] * 2)


def _has_floats(op: ir.Op) -> bool:
    return op["x"].rank != 0 and op["x"].dtype == "float32"


@rule(" ".join(_MEASURING), admits=_has_floats)
def _by_largest(planner: Planner, x: Any, quant_axis: int | None = None, **settings: Any) -> Tensor:
    view, kept = planner.store(x), None if quant_axis is None else axis_of(quant_axis, x.ndim)
    others = [axis for axis in range(x.ndim) if axis != kept]
    scale = planner.store(planner.reduce(planner.apply(lambda x: jnp.abs(x), view), others, "max"))
    return pending.mapped(planner.plan, _chain(_MEASURING[planner.op.name], **settings), [view, scale])


def _keeps_its_scale(op: ir.Op) -> bool:
    is_test = "is_test" not in OPS[op.name].parameters or argument(op, "is_test")
    # The largest levels of 8-bit floats are above 255, and the kernels have no such dtypes.
    return _has_floats(op) and is_test and (op.attributes.get("qmax") or 0) < 256


@rule(
    f"{_TO_LEVELS} {_AND_BACK} fake_quantize_range_abs_max quantize_linear dequantize_linear",
    admits=_keeps_its_scale,
)
def _by_scale(planner: Planner, x: Any, **arguments: Any) -> Tensor:
    parameters, axis = OPS[planner.op.name].parameters, arguments.get("quant_axis", -1)
    scale = arguments["scale" if "scale" in arguments else "in_scale"]
    settings = {
        name: -1 if name == "quant_axis" else v
        for name, v in arguments.items()
        if parameters[name].is_setting
    }
    if axis >= x.ndim:
        raise UncoveredError(f"{x.shape} has no axis {axis}")
    scales = planner.reshape(scale, *(size if i == axis else 1 for i, size in enumerate(x.shape)))
    return pending.mapped(planner.plan, _chain(planner.op.name, **settings), [planner.tensor(x), scales])
