"""Rules for the gradients of layers, and of the ops that move elements."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jirx.core.data_formats import channel_axis
from jirx.core.operands import axis_of, reduced_axes
from jirx.core.registry import argument
from jirx.kernels import pending, windows
from jirx.kernels.convolution import convolutions
from jirx.kernels.gradients import scattering
from jirx.kernels.gradients.outer_products import sum_outer_products
from jirx.kernels.pending import Tensor
from jirx.kernels.products import matrices
from jirx.kernels.samples import PartPlan
from jirx.kernels.views import View, inverse
from jirx.lowering.regions import batches
from jirx.lowering.regions.op_rules import glue, layers
from jirx.lowering.regions.op_rules.glue import move_axis
from jirx.lowering.regions.planner import Planner, Spec
from jirx.lowering.regions.pullbacks import gradient_rule, summed_to
from jirx.ops.nn import interpolation, pooling

Gradients = dict[str, Any]
# Fewer floats than this stay in the caches anyway. A part has a filter's gradient of its own, so it should
# be so many times as large.
_LEAST_FOR_PARTS, _FLOATS_PER_WEIGHT = 1 << 18, 4


def _last(x: Any, axis: int) -> Any:
    """Moves an axis to the end, also of an operand of which only the shape is known."""
    if isinstance(x, Spec):
        return Spec((*x.shape[:axis], *x.shape[axis + 1 :], x.shape[axis]), x.dtype)
    return move_axis(x, axis, -1)


@gradient_rule(
    layers.CONVOLUTIONS, {"x": "filter", "input": "filter", "filter": "x input"}, takes_chains=True
)
def _convolution(
    planner: Planner,
    pulled: Tensor,
    wanted: set[str],
    filter: Any,
    groups: int,
    data_format: str = "NHWC",
    **settings: Any,
) -> Gradients:
    name = "x" if "x" in settings else "input"
    axis = channel_axis(settings[name], data_format)
    x, dy, plan = _last(settings.pop(name), axis), _last(pulled, axis), planner.plan
    sliding, _ = layers.sliding_of(x, filter, groups=groups, **settings)
    of_filter = functools.partial(
        convolutions.filter_gradient, shape=filter.shape, sliding=sliding, groups=groups
    )
    if name not in wanted:
        return {"filter": of_filter(plan, x, dy)}
    of_input = functools.partial(
        convolutions.convolve_transposed,
        filter=planner.store(filter) if isinstance(filter, pending.Pending) else filter,
        sliding=sliding,
        groups=groups,
        sizes=x.shape[1:-1],
    )
    if "filter" not in wanted:
        return {name: move_axis(of_input(plan, dy), -1, axis)}

    batch, unstored = x.shape[0], max((y.size for y in (x, dy) if pending.is_plain_map(y)), default=0)
    size = batches.part_size(
        batch, unstored // batch, plan.threads, lambda floats: floats >= _FLOATS_PER_WEIGHT * filter.size
    )
    if not size or unstored < max(x.size, _LEAST_FOR_PARTS):
        dy = planner.store(dy)
        return {"filter": of_filter(plan, x, dy), name: move_axis(of_input(plan, dy), -1, axis)}
    # Both gradients of a part follow the chains that give its input and cotangent, while those are cached.
    parts, back = PartPlan(plan, batch, size), View.fresh(x.shape)
    own = pending.stored(parts, parts.share_of(dy))
    pending.write(parts, of_input(parts, own), parts.part_of(back))
    terms = parts.stacked(of_filter(parts, parts.share_of(x), own))
    parts.finish()
    return {"filter": planner.reduce(terms, [0]), name: move_axis(back, -1, axis)}


@gradient_rule(layers.TRANSPOSED_CONVOLUTIONS, {"x": "filter", "filter": "x"})
def _transposed_convolution(
    planner: Planner,
    pulled: Tensor,
    wanted: set[str],
    x: Any,
    filter: Any,
    groups: int,
    data_format: str,
    **settings: Any,
) -> Gradients:
    axis = channel_axis(x, data_format)
    x, dy, found = _last(x, axis), _last(pulled, axis), {}
    sliding, _ = layers.transposed_sliding_of(x, filter, groups=groups, **settings)
    if "filter" in wanted:
        found["filter"] = convolutions.filter_gradient(planner.plan, dy, x, filter.shape, sliding, groups)
    if "x" in wanted:
        found["x"] = move_axis(
            convolutions.convolve(planner.plan, dy, filter, sliding, groups, x.shape[1:-1]), -1, axis
        )
    return found


def _are_matrices(op: Any) -> bool:
    return all(
        (value.rank or 0) > 1 for name, value in op.arguments.items() if name in ("x", "y", "input", "weight")
    )


@gradient_rule("matmul bmm", {"x": "y", "y": "x"}, admits=_are_matrices)
def _matmul(
    planner: Planner,
    dy: Tensor,
    wanted: set[str],
    x: Any,
    y: Any,
    transpose_x: bool = False,
    transpose_y: bool = False,
) -> Gradients:
    plan, found = planner.plan, {}
    if "x" in wanted:
        back = matrices.matmul(plan, dy, y, not transpose_y)
        found["x"] = summed_to(planner, move_axis(back, -1, -2) if transpose_x else back, x.shape)
    if "y" in wanted:
        pair = (move_axis(x, -1, -2) if transpose_x else x, dy)[:: -1 if transpose_y else 1]
        if y.ndim == 2:
            left, right = (pending.side_by_side(plan, factor) for factor in pair)
            found["y"] = sum_outer_products(
                plan, left.reshape((1, *left.shape)), right.reshape((1, *right.shape))
            )
        else:
            found["y"] = summed_to(
                planner, matrices.matmul(plan, move_axis(pair[0], -1, -2), pair[1]), y.shape
            )
    return found


@gradient_rule(
    "linear_v2",
    {"input": "weight", "weight": "input", "bias": ""},
    admits=lambda op: _are_matrices(op) and op["bias"].rank == 1 and op["bias"].shape != (1,),
)
def _linear(
    planner: Planner, dy: Tensor, wanted: set[str], input: Any, weight: Any, bias: Any, transpose_weight: bool
) -> Gradients:
    names = {own for own, name in (("x", "input"), ("y", "weight")) if name in wanted}
    found = _matmul(planner, dy, names, input, weight, transpose_y=transpose_weight)
    shift = summed_to(planner, dy, bias.shape) if "bias" in wanted else None
    return {"input": found.get("x"), "weight": found.get("y"), "bias": shift}


@gradient_rule("matmul_with_flatten", {"x": "y", "y": "x"})
def _flattening_product(
    planner: Planner, dy: Tensor, wanted: set[str], x: Any, y: Any, x_num_col_dims: int, y_num_col_dims: int
) -> Gradients:
    def matrix(operand: Any, axis: int) -> Any:
        shape = math.prod(operand.shape[:axis]), math.prod(operand.shape[axis:])
        return Spec(shape, operand.dtype) if isinstance(operand, Spec) else planner.reshape(operand, *shape)

    left, right = matrix(x, x_num_col_dims), matrix(y, y_num_col_dims)
    return _matmul(planner, planner.reshape(dy, left.shape[0], right.shape[1]), wanted, left, right)


def _spread_back(planner: Planner, dy: Tensor, x: Any, axis: int, taps: Sequence[windows.Taps]) -> Gradients:
    back = [along.transposed(size) for along, size in zip(taps, _last(x, axis).shape[1:-1], strict=True)]
    return {"x": move_axis(windows.combine(planner.plan, _last(dy, axis), back), -1, axis)}


def _means_back(planner: Planner, dy: Tensor, x: Any) -> View:
    """Takes the cotangent of means that kept their axes."""
    shares = planner.apply(lambda dy, count: dy / count, dy, np.float32(x.size // dy.size))
    return planner.store(shares).broadcast_to(x.shape)


@gradient_rule("pool2d pool3d", lambda op: {"x": "x" if argument(op, "pooling_type") == "max" else ""})
def _pool(
    planner: Planner,
    dy: Tensor,
    wanted: set[str],
    x: Any,
    pooling_type: str,
    exclusive: bool,
    count_overhang: bool,
    data_format: str,
    **settings: Any,
) -> Gradients:
    axes, axis = pooling.windows_of(x, data_format, **settings), channel_axis(x, data_format)
    if pooling_type == "avg" and layers.are_whole(axes):
        return {"x": _means_back(planner, dy, x)}
    taps = [layers.pool_taps(along, pooling_type == "max", exclusive, count_overhang) for along in axes]
    if pooling_type == "avg":
        return _spread_back(planner, dy, x, axis, taps)
    return {
        "x": move_axis(
            scattering.max_pool_gradient(planner.plan, _last(x, axis), _last(dy, axis), taps), -1, axis
        )
    }


@gradient_rule(layers.RESIZINGS, {"x": ""})
def _resize(planner: Planner, dy: Tensor, wanted: set[str], x: Any, **settings: Any) -> Gradients:
    taps = [windows.Taps.even(*pair) for pair in interpolation.taps_of(planner.op.name, x, **settings)]
    return _spread_back(planner, dy, x, channel_axis(x, settings["data_format"]), taps) if taps else {"x": dy}


@gradient_rule("softmax", {"x": "x"}, hints=(0,))
def _softmax(
    planner: Planner, pulled: Tensor, wanted: set[str], x: Any, axis: int, hints: Sequence[View]
) -> Gradients:
    (y,), dy = hints, planner.store(pulled)
    shared = planner.reduce(planner.apply(lambda dy, y: dy * y, dy, y), [axis_of(axis, x.ndim)])
    return {"x": planner.apply(lambda dy, y, shared: y * (dy - shared), dy, y, planner.store(shared))}


@gradient_rule("sum mean", {"x": ""})
def _reduction(
    planner: Planner, pulled: Tensor, wanted: set[str], x: Any, axis: Sequence[int], **_: Any
) -> Gradients:
    axes = reduced_axes(x, tuple(axis))
    dy = planner.reshape(pulled, *(1 if i in axes else size for i, size in enumerate(x.shape)))
    return {
        "x": _means_back(planner, dy, x)
        if planner.op.name == "mean"
        else planner.store(dy).broadcast_to(x.shape)
    }


@gradient_rule("prelu", {"x": "x alpha", "alpha": "x"})
def _prelu(
    planner: Planner, dy: Tensor, wanted: set[str], x: Any, alpha: Any, data_format: str, mode: str
) -> Gradients:
    shape, x, found = layers.slope_shape(x, data_format, mode), planner.store(x), Gradients()
    if "x" in wanted:
        found["x"] = planner.apply(
            lambda dy, x, slope: jnp.where(x > 0, dy, dy * slope), dy, x, planner.reshape(alpha, *shape)
        )
    if "alpha" in wanted:
        found["alpha"] = summed_to(
            planner, planner.apply(lambda dy, x: jnp.where(x > 0, 0, dy) * x, dy, x), shape
        )
    return found


@gradient_rule("embedding", {"weight": "x"})
def _embedding(
    planner: Planner, dy: Tensor, wanted: set[str], x: Any, weight: Any, padding_idx: int, sparse: bool
) -> Gradients:
    return {"weight": scattering.lookup_gradient(planner.plan, weight.shape[0], x, dy, False, padding_idx)}


@gradient_rule("gather index_select", {"x": "index"})
def _take_rows(planner: Planner, dy: Tensor, wanted: set[str], x: Any, index: Any, axis: int) -> Gradients:
    return {"x": scattering.lookup_gradient(planner.plan, x.shape[0], index, dy, True, -1)}


@gradient_rule(glue.RESHAPES, {"x": ""})
def _reshape(planner: Planner, dy: Tensor, wanted: set[str], **_: Any) -> Gradients:
    return {"x": dy}


@gradient_rule("transpose", {"x": ""})
def _transpose(planner: Planner, dy: Tensor, wanted: set[str], x: Any, perm: Sequence[int]) -> Gradients:
    return {"x": pending.transposed(dy, inverse(tuple(axis_of(axis, x.ndim) for axis in perm)))}


@gradient_rule(glue.CUTS, {"x": "", "input": ""})
def _cut(planner: Planner, pulled: Any, wanted: set[str], **arguments: Any) -> Gradients:
    (name,) = wanted
    whole = View.fresh(arguments.pop(name).shape)
    places = glue.parts_of(planner, whole, arguments)
    pairs = zip(pulled, places, strict=True) if isinstance(places, list) else [(pulled, places)]
    given = [(part, place) for part, place in pairs if not isinstance(part, Spec)]
    if sum(place.size for _, place in given) < whole.size:
        pending.write(planner.plan, planner.tensor(np.broadcast_to(np.float32(0), whole.shape)), whole)
    for part, place in given:
        pending.write(planner.plan, part, place)
    return {name: whole}


@gradient_rule("concat stack", {"x": ""})
def _join(planner: Planner, pulled: Tensor, wanted: set[str], x: Sequence[Any], axis: int) -> Gradients:
    dy, axis = planner.store(pulled), axis_of(axis, pulled.ndim)
    lengths = [1 if planner.op.name == "stack" else part.shape[axis] if part.size else 0 for part in x]
    return {
        "x": [
            dy.cut(axis, end - n, end) for n, end in zip(lengths, itertools.accumulate(lengths), strict=True)
        ]
    }


@gradient_rule("expand", {"x": ""})
def _expand(planner: Planner, dy: Tensor, wanted: set[str], x: Any, shape: Any) -> Gradients:
    return {"x": summed_to(planner, dy, x.shape)}


@gradient_rule("channel_shuffle shuffle_channel", {"x": ""})
def _shuffle(
    planner: Planner,
    dy: Tensor,
    wanted: set[str],
    x: Any,
    groups: int = 0,
    group: int = 0,
    data_format: str = "NCHW",
) -> Gradients:
    others = x.shape[channel_axis(x, data_format)] // (groups or group)
    return {"x": glue.shuffle(planner, dy, others, data_format=data_format)}


@gradient_rule("roll", {"x": ""})
def _roll(
    planner: Planner, dy: Tensor, wanted: set[str], x: Any, shifts: Sequence[int], axis: Sequence[int]
) -> Gradients:
    return {"x": glue.roll(planner, dy, [-shift for shift in shifts], axis)}


@gradient_rule("pad", {"x": ""})
def _pad(planner: Planner, dy: Tensor, wanted: set[str], paddings: Sequence[int], **_: Any) -> Gradients:
    return {"x": pending.padded(planner.plan, dy, glue.pairs([-amount for amount in paddings]))}
