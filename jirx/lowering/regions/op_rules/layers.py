"""Rules for the ops that do the arithmetic of a network."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jirx import ir
from jirx.core.data_formats import channel_axis, require_choice, require_rank
from jirx.core.operands import axis_of, reduced_axes
from jirx.core.registry import argument
from jirx.kernels import pending, windows
from jirx.kernels.convolution import convolutions
from jirx.kernels.convolution.sliding import Sliding
from jirx.kernels.machine.targets import Target
from jirx.kernels.normalizations import normalize
from jirx.kernels.pending import Tensor
from jirx.kernels.products import matrices
from jirx.kernels.products.panels import Packing
from jirx.kernels.views import Shape, UncoveredError
from jirx.lowering.regions.op_rules.glue import move_axis
from jirx.lowering.regions.planner import Planner
from jirx.lowering.regions.rules import rule
from jirx.ops.convolution.convolutions import geometry_of, transposed_geometry
from jirx.ops.nn import interpolation, pooling
from jirx.ops.nn.pooling_windows import Windows
from jirx.ops.nn.softmax import LOWEST_LOGIT

CONVOLUTIONS = "conv_channels_last conv2d depthwise_conv2d conv3d"
TRANSPOSED_CONVOLUTIONS = "conv2d_transpose depthwise_conv2d_transpose conv3d_transpose"
RESIZINGS = "nearest_interp linear_interp bilinear_interp trilinear_interp bicubic_interp"


def _filter_packings(op: ir.Op, target: Target, weights: list[ir.Value]) -> dict[ir.Value, Packing]:
    filter, groups, strides = op["filter"], argument(op, "groups"), argument(op, "strides")
    is_alone = filter in weights and op.operands.count(filter) == 1
    if not is_alone or groups < 1 or filter.rank < 3 or filter.shape[0] % groups:
        return {}
    if min(strides, default=0) < 1:
        return {}  # The op will refuse that.
    dilations = (
        (1,) * len(strides) if argument(op, "padding_algorithm") == "SAME" else argument(op, "dilations")
    )
    is_transposed = op.name.endswith("transpose")
    return {
        filter: convolutions.filter_packing(filter.shape, strides, dilations, groups, target, is_transposed)
    }


def _images(
    planner: Planner, x: Any, filter: Any, data_format: str, groups: int, settings: dict[str, Any]
) -> Tensor:
    """Returns `x` with its channels last, if the convolution is one that the kernels can take."""
    name, moves = planner.op.name, (settings["strides"], settings["dilations"])
    require_rank(x, *((5,) if "3d" in name else (4,) if "2d" in name else (3, 4, 5)))
    if (
        x.ndim != filter.ndim
        or any(len(m) != x.ndim - 2 for m in moves)
        or min(groups, *moves[0], *moves[1]) < 1
    ):
        raise UncoveredError(f"a convolution cannot take {x.shape} and {filter.shape}")
    require_choice("data_format", data_format, "NCHW", "NHWC", "NCDHW", "NDHWC", "AnyLayout")
    return move_axis(planner.tensor(x), channel_axis(x, data_format), -1)


def sliding_of(x: Any, filter: Any, padding_algorithm: str, **settings: Any) -> tuple[Sliding, Shape]:
    """How the window moves over a channels-last `x`, and the spatial sizes of the result."""
    geometry = geometry_of(x, filter.shape, algorithm=padding_algorithm, **settings)
    sliding = Sliding(geometry.strides, geometry.dilations, tuple(low for low, _, _ in geometry.gaps))
    return sliding, geometry.output_sizes(x.shape[1:-1], filter.shape[2:])


def transposed_sliding_of(x: Any, filter: Any, **settings: Any) -> tuple[Sliding, Shape]:
    """How the window of a transposed convolution moves over its result, and the spatial sizes of that."""
    geometry, window = transposed_geometry(x, filter.shape, **settings), filter.shape[2:]
    axes = zip(window, geometry.dilations, geometry.gaps, strict=True)
    before = tuple((size - 1) * dilation - low for size, dilation, (low, _, _) in axes)
    return Sliding(settings["strides"], geometry.dilations, before), geometry.output_sizes(
        x.shape[1:-1], window
    )


@rule(CONVOLUTIONS, is_heavy=True, samples="x input", packings=_filter_packings)
def _convolution(
    planner: Planner, filter: Any, groups: int, data_format: str = "NHWC", **settings: Any
) -> Tensor:
    x = settings.pop("x" if "x" in settings else "input")
    images = _images(planner, x, filter, data_format, groups, settings)
    sliding, sizes = sliding_of(images, filter, groups=groups, **settings)
    y = convolutions.convolve(planner.plan, images, planner.tensor(filter), sliding, groups, sizes)
    return move_axis(y, -1, channel_axis(x, data_format))


@rule(TRANSPOSED_CONVOLUTIONS, is_heavy=True, samples="x", packings=_filter_packings)
def _transposed_convolution(
    planner: Planner, x: Any, filter: Any, groups: int, data_format: str, **settings: Any
) -> Tensor:
    images = _images(planner, x, filter, data_format, groups, settings)
    sliding, sizes = transposed_sliding_of(images, filter, groups=groups, **settings)
    y = convolutions.convolve_transposed(planner.plan, images, planner.tensor(filter), sliding, groups, sizes)
    return move_axis(y, -1, channel_axis(x, data_format))


def _matrix_packings(op: ir.Op, target: Target, weights: list[ir.Value]) -> dict[ir.Value, Packing]:
    weight = op["weight" if op.name == "linear_v2" else "y"]
    is_transposed = bool(op.arguments.get("transpose_y") or op.arguments.get("transpose_weight"))
    is_plain = (
        weight in weights
        and weight.rank == 2
        and op.operands.count(weight) == 1
        and op.arguments.get("y_num_col_dims", 1) == 1
    )
    return {weight: matrices.matrix_packing(weight.shape, is_transposed, target)} if is_plain else {}


@rule("matmul bmm", is_heavy=True, packings=_matrix_packings)
def _matmul(planner: Planner, x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    if min(x.ndim, y.ndim) < 1 or (planner.op.name == "bmm" and (x.ndim, x.shape[:-2]) != (3, y.shape[:-2])):
        raise UncoveredError(f"a product cannot take {x.shape} and {y.shape}")
    if y.ndim == 1:
        column = _matmul(planner, x, planner.reshape(y, y.size, 1), transpose_x)
        return planner.reshape(column, *column.shape[:-1])
    if x.ndim == 1:
        row = _matmul(planner, planner.reshape(x, 1, x.size), y, transpose_y=transpose_y)
        return planner.reshape(row, *row.shape[:-2], row.shape[-1])
    left = move_axis(planner.tensor(x), -1, -2) if transpose_x else planner.tensor(x)
    return matrices.matmul(planner.plan, left, planner.tensor(y), transpose_y)


@rule("linear_v2", is_heavy=True, packings=_matrix_packings)
def _linear(planner: Planner, input: Any, weight: Any, bias: Any, transpose_weight: bool) -> Tensor:
    return planner.apply(
        lambda y, bias: y + bias, _matmul(planner, input, weight, transpose_y=transpose_weight), bias
    )


@rule("matmul_with_flatten", is_heavy=True, packings=_matrix_packings)
def _flattening_product(planner: Planner, x: Any, y: Any, x_num_col_dims: int, y_num_col_dims: int) -> Tensor:
    rows, columns = x.shape[:x_num_col_dims], y.shape[y_num_col_dims:]
    left = planner.reshape(x, math.prod(rows), math.prod(x.shape[x_num_col_dims:]))
    right = planner.reshape(y, math.prod(y.shape[:y_num_col_dims]), math.prod(columns))
    return planner.reshape(_matmul(planner, left, right), *rows, *columns)


def are_whole(axes: Sequence[Windows]) -> bool:
    return all(isinstance(along, pooling.Sliding) and along.is_whole for along in axes)


def pool_taps(along: Windows, takes_maximum: bool, exclusive: bool, count_overhang: bool) -> windows.Taps:
    starts, ends = along.bounds()
    counts = ends - starts
    if counts.min() < 1:
        raise UncoveredError("a window lies wholly in the padding")
    cells = np.minimum(starts[:, None] + np.arange(counts.max()), ends[:, None] - 1)
    if takes_maximum:
        is_padded = (counts < along.length) & isinstance(along, pooling.Sliding)
        weights = np.where(is_padded, np.finfo(np.float32).min, -np.inf)
    else:
        weights = 1 / (np.full(along.count, along.length) if count_overhang else along.cells(exclusive))
    return windows.Taps(cells, np.broadcast_to(weights[:, None], cells.shape), counts)


@rule("pool2d pool3d", samples="x", is_heavy=True)
def _pool(
    planner: Planner,
    x: Any,
    pooling_type: str,
    exclusive: bool,
    count_overhang: bool,
    data_format: str,
    **settings: Any,
) -> Tensor:
    require_rank(x, 4 if planner.op.name == "pool2d" else 5)
    require_choice("pooling_type", pooling_type, "max", "avg")
    axes, takes_maximum = pooling.windows_of(x, data_format, **settings), pooling_type == "max"
    if are_whole(axes):
        kind = "max" if takes_maximum else "mean"
        return planner.reduce(x, [along.axis for along in axes], kind)
    taps = [pool_taps(along, takes_maximum, exclusive, count_overhang) for along in axes]
    axis = channel_axis(x, data_format)
    return move_axis(
        windows.combine(planner.plan, move_axis(planner.tensor(x), axis, -1), taps, takes_maximum), -1, axis
    )


@rule(RESIZINGS, samples="x", is_heavy=True)
def _resize(planner: Planner, x: Any, **settings: Any) -> Tensor:
    axis = channel_axis(x, settings["data_format"])
    taps = interpolation.taps_of(planner.op.name, x, **settings)
    if not taps:
        return planner.tensor(x)
    images = move_axis(planner.tensor(x), axis, -1)
    return move_axis(
        windows.combine(planner.plan, images, [windows.Taps.even(*pair) for pair in taps]), -1, axis
    )


@rule("softmax log_softmax", is_heavy=True, admits=lambda op: op["x"].rank != 0)
def _softmax(planner: Planner, x: Any, axis: int) -> Tensor:
    rows = move_axis(planner.tensor(x), axis_of(axis, x.ndim), -1)
    if (
        planner.op.name == "softmax"
        and 2 * rows.shape[-1] <= planner.plan.lanes < rows.size // rows.shape[-1]
    ):
        # A vector takes the same class of many rows, as one row would leave most of it empty.
        classes = pending.dense(planner.plan, move_axis(rows, -1, 0))
        largest = planner.store(planner.reduce(classes, [0], "max"))
        powers = planner.store(planner.apply(lambda x, largest: jnp.exp(x - largest), classes, largest))
        total = planner.store(planner.reduce(powers, [0]))
        return move_axis(planner.apply(lambda power, total: power / total, powers, total), 0, axis)
    return move_axis(normalize(planner.plan, rows, planner.op.name, LOWEST_LOGIT), -1, axis)


@rule(
    "sum mean max min amax amin",
    is_heavy=True,
    admits=lambda op: op.arguments.get("dtype") in (None, np.float32),
)
def _reduction(planner: Planner, x: Any, axis: Sequence[int], keepdim: bool, **_: Any) -> Tensor:
    axes = reduced_axes(x, tuple(axis))
    y = planner.reduce(x, axes, planner.op.name.removeprefix("a"))
    return y if keepdim else planner.reshape(y, *(n for i, n in enumerate(x.shape) if i not in axes))


def slope_shape(x: Any, data_format: str, mode: str) -> Shape:
    axis = channel_axis(x, data_format) if mode == "channel" else None
    return tuple(size if i == axis else 1 for i, size in enumerate(x.shape))


@rule("prelu", admits=lambda op: argument(op, "mode") in ("all", "channel") and op["x"].dtype == np.float32)
def _prelu(planner: Planner, x: Any, alpha: Any, data_format: str, mode: str) -> Tensor:
    slopes = planner.reshape(alpha, *slope_shape(x, data_format, mode))
    return planner.apply(lambda x, slope: jnp.where(x > 0, x, slope * x), x, slopes)
