"""Convolutions of channels-last tensors with one to three spatial axes, their transposes and gradients."""

import itertools
import math
import operator
from typing import NamedTuple

import numpy as np

from jirx.kernels import elementwise
from jirx.kernels.convolution import depthwise, winograd, winograd_products
from jirx.kernels.convolution.sliding import Sliding, windows_of
from jirx.kernels.gradients.outer_products import sum_channel_products, sum_outer_products
from jirx.kernels.machine.targets import Target
from jirx.kernels.pending import (
    Tensor,
    dense,
    padded,
    produced,
    require_floats,
    reshaped,
    side_by_side,
    stored,
    transposed,
)
from jirx.kernels.plans import Plan
from jirx.kernels.products.general import Product, multiply
from jirx.kernels.products.matrices import matmul
from jirx.kernels.products.panels import Packed, Packing, panels_of
from jirx.kernels.products.tiles import best_width
from jirx.kernels.reductions import reduce
from jirx.kernels.sinks import Sink
from jirx.kernels.views import Shape, UncoveredError, View, divided_up, remembered

_MOST_PHASES = 256


@remembered
def filter_packing(
    shape: Shape, strides: Shape, dilations: Shape, groups: int, target: Target, is_transposed: bool = False
) -> Packing:
    """The layout in which a convolution, or a transposed one, reads a filter as Paddle stores it."""
    if depthwise.suits(shape, groups) or (
        not is_transposed and depthwise.suits_groups(shape, groups, target.lanes)
    ):
        return Packing(True, 1, shape[0])
    if not is_transposed and _has_one_output(shape, target):
        return Packing(False, 1, shape[1])
    columns = shape[1] if is_transposed else shape[0] // groups
    if is_transposed:  # Each phase is a convolution with a smaller window and no stride.
        shape, strides = (*shape[:2], *map(operator.floordiv, shape[2:], strides)), (1,) * len(strides)
    most_vectors = 4
    if winograd.suits((shape[0] // groups, *shape[1:]), strides, dilations):
        most_vectors = winograd.WIDEST // target.lanes
    elif depthwise.suits_wide_groups(groups, columns, shape[2:], target.lanes):
        most_vectors = 1
    return Packing(not is_transposed, groups, best_width(columns, target, most_vectors))


def _has_one_output(shape: Shape, target: Target) -> bool:
    """One output cannot fill a vector. The convolution is then a depthwise one and a sum of the channels."""
    return (
        shape[0] == 1
        and shape[1] >= target.lanes
        and math.prod(shape[2:]) > 1
        and depthwise.suits((shape[1], 1, *shape[2:]), shape[1])
    )


@remembered
def _offsets(shape: Shape, strides: Shape) -> list[int]:
    return [sum(map(operator.mul, place, strides)) for place in itertools.product(*map(range, shape))]


def _convolve(plan: Plan, x: Tensor, panels: View, sliding: Sliding, sink: Sink) -> None:
    """Picks the kernel. The panels are `[groups, panels, *window, depth, width]`."""
    groups, window, depth, shape = panels.shape[0], panels.shape[2:-2], panels.shape[-2], sink.out.shape
    is_wide = depthwise.suits_wide_groups(groups, shape[-1] // groups, window, plan.lanes)
    if groups * depth < x.shape[-1] or (is_wide and panels.shape[-1] == plan.lanes):
        return depthwise.convolve(plan, side_by_side(plan, x), panels, sliding, sink)
    outputs = shape[-1] // groups
    if method := winograd.quickest(plan, panels, sliding, (*shape[:-1], outputs)):
        image = side_by_side(plan, x)
        for group in range(groups):
            own = sink.viewed(operator.methodcaller("cut", -1, group * outputs, (group + 1) * outputs))
            channels = image.cut(-1, group * depth, (group + 1) * depth)
            winograd.convolve(plan, method, channels, panels.cut(0, group, group + 1), sliding, own)
        return None
    seen, rank = windows_of(plan, x, window, sliding, shape[1:-1]), x.ndim - 1
    starts = _offsets(window, seen.strides[rank:-1])
    first = min(starts)
    taps = [
        (start - first, tap)
        for start, tap in zip(starts, _offsets(window, panels.strides[2:-2]), strict=True)
    ]
    span = max(starts) - first + depth
    left = seen.strided((groups, *shape[:-1], span), (depth, *seen.strides[:rank], 1), first)
    return multiply(plan, Product(left, panels, 1, taps, outputs, joins_columns=True), sink)


def _panels(plan: Plan, filter: Tensor | Packed, packing: Packing, shape: Shape) -> View:
    panels = panels_of(plan, filter, packing, math.prod(shape[:-1]))
    return panels.reshape((*panels.shape[:2], *filter.shape[2:], *panels.shape[3:]))


def convolve(
    plan: Plan, x: Tensor, filter: Tensor | Packed, sliding: Sliding, groups: int, sizes: Shape
) -> Tensor:
    """Returns `[batch, *sizes, outputs]`. Wherever a window leaves `x`, it sees zeros."""
    require_floats(x)
    if isinstance(filter, View) and groups == math.prod(filter.shape[2:]) == 1:
        pixels = windows_of(plan, x, filter.shape[2:], sliding, sizes).reshape(
            (x.shape[0], *sizes, x.shape[-1])
        )
        return matmul(plan, pixels, filter.reshape(filter.shape[:2]), transpose_y=True)
    is_summed = _has_one_output(filter.shape, plan.target)
    shape = (x.shape[0], *sizes, filter.shape[is_summed])
    packing = filter_packing(filter.shape, *sliding[:2], groups, plan.target)
    y = produced(shape, lambda sink: _convolve(plan, x, _panels(plan, filter, packing, shape), sliding, sink))
    return reduce(plan, y, [y.ndim - 1], "sum") if is_summed else y


class _Phase(NamedTuple):
    """Every so many outputs along an axis, which are an ordinary convolution with some of the taps."""

    outputs: slice
    taps: range
    dilation: int
    before: int


def _phases(size: int, window: int, stride: int, dilation: int, before: int) -> list[_Phase]:
    shared, phases = math.gcd(stride, dilation), []
    for start in range(min(stride, size)):
        # Output o reads input (o + before - tap * dilation) / stride, so a later tap reads an earlier input.
        last = max(
            (tap for tap in range(window) if (start + before - tap * dilation) % stride == 0), default=-1
        )
        taps, shift = range(last, -1, -stride // shared), (start + before - last * dilation) // stride
        phases.append(_Phase(slice(start, None, stride), taps, dilation // shared, -shift))
    return phases


def convolve_transposed(
    plan: Plan, x: Tensor, filter: Tensor | Packed, sliding: Sliding, groups: int, sizes: Shape
) -> Tensor:
    """The transpose of a convolution of `[batch, *sizes, outputs]`, and so the gradient in its input."""
    require_floats(x)
    shape, ones = (x.shape[0], *sizes, filter.shape[1] * groups), (1,) * len(sizes)
    if math.prod(sliding.strides) > _MOST_PHASES:
        raise UncoveredError(f"the strides {sliding.strides} have too many phases")
    is_tiling = filter.shape[2:] == sliding.strides and sliding[1:] == (ones, (0,) * len(sizes))
    is_whole = sizes == tuple(map(operator.mul, x.shape[1:-1], sliding.strides))
    if is_tiling and is_whole and groups == 1 and math.prod(filter.shape[1:]) <= plan.lanes:
        return _tiled(plan, x, filter, shape)
    is_by_channel = False
    if (
        not isinstance(filter, Packed)
        and filter.shape[1] > 1
        and depthwise.suits_groups(filter.shape, groups, plan.lanes)
    ):
        filter, is_by_channel = _with_groups_transposed(plan, filter), True
    packing = filter_packing(filter.shape, *sliding[:2], groups, plan.target, is_transposed=not is_by_channel)
    axes = list(map(_phases, sizes, filter.shape[2:], *sliding))

    def produce(sink: Sink) -> None:
        panels, image, edges = _panels(plan, filter, packing, shape), x, [(0, 0)] * len(sizes)
        if sliding.strides != ones:
            if not (is_by_channel or depthwise.suits(filter.shape, groups)):
                edges = list(map(_edges, axes, x.shape[1:-1], sizes))  # One padded copy serves all phases.
            image = side_by_side(plan, padded(plan, x, [(0, 0), *edges, (0, 0)]))
        for phases in itertools.product(*axes):
            part = sink.viewed(operator.itemgetter((slice(None), *(phase.outputs for phase in phases))))
            if all(phase.taps for phase in phases):
                taps = (slice(phase.taps.start, None, phase.taps.step) for phase in phases)
                before = tuple(phase.before - low for phase, (low, _) in zip(phases, edges, strict=True))
                moving = Sliding(ones, tuple(phase.dilation for phase in phases), before)
                _convolve(plan, image, panels[(slice(None), slice(None), *taps)], moving, part)
            else:
                zeros = plan.constant(np.float32(0)).broadcast_to(part.out.shape)
                elementwise.apply(plan, part.chain, [zeros, *part.operands], part.out)

    return produced(shape, produce)


def _with_groups_transposed(plan: Plan, filter: Tensor) -> View:
    """Swaps the inputs and the outputs of square groups, which gives an ordinary convolution's filter."""
    channels, depth, *window = filter.shape
    plan = plan.plan_for(filter) if isinstance(filter, View) else plan
    blocks = reshaped(plan, filter, (channels // depth, depth, depth, math.prod(window)))
    return dense(plan, transposed(blocks, (0, 2, 1, 3))).reshape(filter.shape)


def _tiled(plan: Plan, x: Tensor, filter: Tensor | Packed, shape: Shape) -> Tensor:
    """Each pixel makes a tile of its own. If that fits one vector, one product beats one for each phase."""
    rank = x.ndim - 2
    whole = filter.unpacked(plan.plan_for(filter.panels)) if isinstance(filter, Packed) else filter
    flat = matmul(plan, x, reshaped(plan, whole, (filter.shape[0], math.prod(filter.shape[1:]))))
    tiles = stored(plan, flat).reshape((*x.shape[:-1], *filter.shape[1:]))
    interleaved = (axis + offset for axis in range(1, rank + 1) for offset in (0, rank + 1))
    return reshaped(plan, tiles.transpose((0, *interleaved, rank + 1)), shape)


def _edges(phases: list[_Phase], length: int, size: int) -> tuple[int, int]:
    """How far before and after an input of `length` any phase reads."""
    low = high = 0
    for outputs, taps, dilation, before in phases:
        if taps:
            end = divided_up(size - outputs.start, outputs.step) + (len(taps) - 1) * dilation - before
            low, high = max(low, before), max(high, end - length)
    return low, high


def filter_gradient(
    plan: Plan, x: Tensor, cotangent: Tensor, shape: Shape, sliding: Sliding, groups: int
) -> Tensor:
    """The gradient of a filter of `shape`, `[outputs, channels / groups, *window]`."""
    require_floats(x)
    (outputs, depth, *window), rank = shape, x.ndim - 2
    if groups == 1 and winograd_products.pays(plan, shape, sliding, cotangent.shape):
        sums = winograd_products.filter_gradient(
            plan, side_by_side(plan, x), side_by_side(plan, cotangent), shape, sliding
        )
        return transposed(sums, (rank + 1, rank, *range(rank)))
    seen = windows_of(plan, x, tuple(window), sliding, cotangent.shape[1:-1])
    pulled = side_by_side(plan, cotangent)
    if depthwise.suits(shape, groups) or (
        groups > 1 and outputs == groups * depth and plan.lanes % depth == 0
    ):
        sums = sum_channel_products(plan, seen, pulled, depth)
        return reshaped(plan, transposed(sums, (rank + 1, *range(rank + 1))), shape)

    def by_group(view: View) -> View:
        apart = view.reshape((*view.shape[:-1], groups, view.shape[-1] // groups))
        return apart.transpose((view.ndim - 1, *range(view.ndim - 1), view.ndim))

    sums = sum_outer_products(plan, by_group(seen), by_group(pulled))
    return reshaped(
        plan, transposed(sums, (0, rank + 2, rank + 1, *range(1, rank + 1))), (outputs, depth, *window)
    )
