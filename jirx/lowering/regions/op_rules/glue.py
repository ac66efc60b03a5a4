"""Rules for the ops that move elements or fill tensors. Most only change a view, and cost nothing."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jirx.core.data_formats import channel_axis, require_choice, require_rank, spatial_axes
from jirx.core.operands import axis_of
from jirx.core.registry import OPS, argument
from jirx.core.static import canonical
from jirx.kernels import pending, windows
from jirx.kernels.pending import Tensor
from jirx.kernels.views import UncoveredError, View
from jirx.lowering.regions.planner import Planner
from jirx.lowering.regions.rules import rule
from jirx.ops.tensor.creation import literal, shape_with_batch

RESHAPES = "reshape flatten flatten_to_matrix squeeze unsqueeze"
CUTS = "slice strided_slice split split_with_num unbind unstack flip reverse"


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return pending.transposed(x, order)


def _own_function(planner: Planner, *arguments: Any, **settings: Any) -> Any:
    return OPS[planner.op.name].function(*arguments, **settings)


@rule(RESHAPES)
def _reshape(planner: Planner, x: Any, **settings: Any) -> Tensor:
    shape = _own_function(planner, np.empty(x.shape, "V0"), **settings).shape
    return pending.reshaped(planner.plan, planner.tensor(x), shape)


@rule("transpose")
def _transpose(planner: Planner, x: Any, perm: Sequence[int]) -> Tensor:
    order = [axis_of(axis, x.ndim) for axis in perm]
    if sorted(order) != list(range(x.ndim)):
        raise UncoveredError(f"{perm} is not an order")
    return pending.transposed(planner.tensor(x), order)


@rule(CUTS)
def _cut(planner: Planner, **arguments: Any) -> View | list[View]:
    return parts_of(planner, planner.store(arguments.pop(next(iter(arguments)))), arguments)


def parts_of(planner: Planner, view: View, arguments: dict[str, Any]) -> View | list[View]:
    """The op's own function does the cutting, on an array that has strides but no memory."""
    parts = _own_function(planner, view.as_phantom(), **arguments)
    return list(map(view.part_like, parts)) if isinstance(parts, list) else view.part_like(parts)


@rule("expand")
def _expand(planner: Planner, x: Any, shape: Sequence[int]) -> View:
    added = len(shape) - x.ndim
    sizes = tuple(
        x.shape[axis - added] if n == -1 and axis >= added >= 0 else n for axis, n in enumerate(shape)
    )
    if min(sizes, default=1) < 1:
        raise UncoveredError(f"{x.shape} cannot be expanded to {shape}")
    return planner.store(x).broadcast_to(sizes)


@rule("tile")
def _tile(planner: Planner, x: Any, repeat_times: Sequence[int]) -> Tensor:
    rank = max(x.ndim, len(repeat_times))
    sizes, counts = ((1,) * (rank - len(numbers)) + tuple(numbers) for numbers in (x.shape, repeat_times))
    if min(counts, default=1) < 1:
        raise UncoveredError(f"a tensor cannot be tiled {repeat_times} times")
    view = planner.store(x).reshape(tuple(n for size in sizes for n in (1, size)))
    repeated = view.broadcast_to(tuple(itertools.chain(*zip(counts, sizes, strict=True))))
    return pending.reshaped(planner.plan, repeated, tuple(map(int.__mul__, counts, sizes)))


@rule("concat")
def _concat(planner: Planner, x: Sequence[Any], axis: int) -> View:
    return pending.joined(
        planner.plan, [planner.tensor(part) for part in [part for part in x if part.size] or x], axis
    )


@rule("stack")
def _stack(planner: Planner, x: Sequence[Any], axis: int) -> Tensor:
    return pending.stacked(planner.plan, list(map(planner.tensor, x)), axis)


def _regrouped(
    planner: Planner, x: Any, apart: tuple[int, ...], order: Sequence[int], shape: tuple[int, ...]
) -> Tensor:
    """Reshapes, transposes and reshapes again."""
    moved = pending.transposed(pending.reshaped(planner.plan, planner.tensor(x), apart), order)
    return pending.reshaped(planner.plan, moved, shape)


@rule("channel_shuffle shuffle_channel", samples="x")
def shuffle(planner: Planner, x: Any, groups: int = 0, group: int = 0, data_format: str = "NCHW") -> Tensor:
    require_rank(x, 4)
    require_choice("data_format", data_format, "NCHW", "NHWC")
    axis, count = channel_axis(x, data_format), groups or group
    if count < 1:
        raise UncoveredError("a shuffle has no groups")
    order = list(range(5))
    order[axis : axis + 2] = axis + 1, axis
    return _regrouped(
        planner, x, (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]), order, x.shape
    )


@rule("pixel_shuffle", samples="x", admits=lambda op: argument(op, "upscale_factor") > 0)
def _pixel_shuffle(planner: Planner, x: Any, upscale_factor: int, data_format: str) -> Tensor:
    require_rank(x, 4)
    axis, r = channel_axis(x, data_format), upscale_factor
    image = move_axis(planner.tensor(x), axis, -1)
    n, h, w, c = *image.shape[:3], image.shape[3] // r**2
    return move_axis(
        _regrouped(planner, image, (n, h, w, c, r, r), (0, 1, 4, 2, 5, 3), (n, h * r, w * r, c)), -1, axis
    )


@rule("roll", admits=lambda op: bool(op.attributes.get("axis")))
def roll(planner: Planner, x: Any, shifts: Sequence[int], axis: Sequence[int]) -> View:
    view, totals = planner.store(x), [0] * x.ndim
    for shift, dimension in zip(shifts, axis, strict=True):
        totals[axis_of(dimension, x.ndim)] += shift
    pieces = [(view, out := View.fresh(view.shape, view.dtype, view.order))]
    for dimension, (total, size) in enumerate(zip(totals, view.shape, strict=True)):
        if shift := total % size:
            halves = (((0, size - shift), (shift, size)), ((size - shift, size), (0, shift)))
            pieces = [
                (a.cut(dimension, *taken), b.cut(dimension, *put)) for a, b in pieces for taken, put in halves
            ]
    for source, place in pieces:
        pending.write(planner.plan, source, place)
    return out


def pairs(paddings: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(paddings[::2], paddings[1::2], strict=True))


def _padded(planner: Planner, x: Any, edges: Sequence[tuple[int, int]], value: float) -> Tensor:
    """The result keeps its order in memory, so that convolutions on both sides need no transposition."""
    tensor = planner.tensor(x)
    return pending.padded(planner.plan, tensor, edges, value, pending.layout_of(tensor).order)


@rule("pad")
def _pad(planner: Planner, x: Any, pad_value: float, paddings: Sequence[int]) -> Tensor:
    return _padded(planner, x, pairs(paddings), pad_value)


_NUMPY_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "edge": "edge", "circular": "wrap"}


@rule("pad2d pad3d", samples="x", admits=lambda op: op["x"].dtype == np.float32)
def _pad_space(
    planner: Planner, x: Any, paddings: Sequence[int], mode: str, pad_value: float, data_format: str
) -> Tensor:
    is_volume = planner.op.name == "pad3d"
    require_rank(x, 5 if is_volume else 4)
    edges, axis = pairs(paddings)[:: -1 if is_volume else 1], channel_axis(x, data_format)
    by_axis = dict(zip(spatial_axes(x, data_format), edges, strict=True))
    if mode == "constant":
        return _padded(planner, x, [by_axis.get(i, (0, 0)) for i in range(x.ndim)], pad_value)
    if mode not in _NUMPY_MODES or any(max(pair) >= x.shape[i] for i, pair in by_axis.items()):
        raise UncoveredError(f"the paddings {paddings} are too wide for mode {mode!r}")
    cells = (np.pad(np.arange(x.shape[i]), pair, _NUMPY_MODES[mode])[:, None] for i, pair in by_axis.items())
    taps = [windows.Taps.even(one, np.ones(one.shape)) for one in cells]
    return move_axis(windows.combine(planner.plan, move_axis(planner.tensor(x), axis, -1), taps), -1, axis)


def _filled(shape: Sequence[int], value: float, dtype: Any) -> np.ndarray:
    """Static whatever its size, as it takes no memory."""
    canonical(dtype)
    return np.broadcast_to(literal(value, np.dtype(dtype)), shape)


@rule("full full_with_tensor", is_for_sizes=True)
def _full(planner: Planner, shape: Sequence[int], value: float, dtype: Any, output: Any = None) -> np.ndarray:
    return _filled(shape, value, dtype)


@rule("full_like zeros_like ones_like", is_for_sizes=True)
def _full_like(planner: Planner, x: Any, dtype: Any, value: float = 0.0) -> np.ndarray:
    return _filled(
        x.shape, 1 if planner.op.name == "ones_like" else value, x.dtype if dtype is None else dtype
    )


@rule("full_batch_size_like", is_for_sizes=True)
def _full_batch_size_like(
    planner: Planner, input: Any, shape: Any, dtype: Any, value: float, **axes: int
) -> np.ndarray:
    return _filled(shape_with_batch(shape, input, **axes), value, dtype)


@rule("meshgrid", is_for_sizes=True)
def _grid(planner: Planner, inputs: Sequence[Any]) -> Sequence[Any]:
    """Detectors place their anchors by a grid."""
    if any(x.ndim != 1 for x in inputs) or len({x.dtype for x in inputs}) > 1:
        return OPS["meshgrid"].apply({"inputs": inputs})
    return np.meshgrid(*inputs, indexing="ij", copy=False)


@rule("cumsum", is_for_sizes=True)
def _count_up(planner: Planner, x: Any, axis: int, **options: bool) -> Any:
    """Text models number their positions by a running sum of ones."""
    if any(options.values()) or x.dtype.kind != "i":
        return OPS["cumsum"].apply({"x": x, "axis": axis, **options})
    return np.cumsum(x, axis_of(axis, x.ndim), x.dtype).reshape(x.shape)
