"""Matrix products, and the general product that convolutions come down to as well."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jirx.kernels import thin_products
from jirx.kernels.machine.language import Int, Pointer, Variable, lanes, loop, smaller, when
from jirx.kernels.machine.routines import Kernel, Task, Words, share
from jirx.kernels.machine.targets import Target
from jirx.kernels.nests import locate, nest, rows_of
from jirx.kernels.panels import Packed, Packing, packed_now, panels_of
from jirx.kernels.pending import Pending, Tensor, produced, require_floats, side_by_side, stored
from jirx.kernels.plans import Plan
from jirx.kernels.sinks import Sink, SinkRecord
from jirx.kernels.strips import Strips, stripping
from jirx.kernels.tiles import (
    FLOATS_IN_LINE,
    MOST_ROWS,
    Factors,
    Tiling,
    best_width,
    repeat_last_start,
    tile_rows,
    tiling,
)
from jirx.kernels.views import UncoveredError, View, divided_up, rounded_up

# A block of rows meets every panel before the next block does, and should stay in the second-level cache.
_BLOCK_FLOATS, _MOST_BLOCK_ROWS = 1 << 16, 384
# Before the results in a task's memory lie the starts of a block's rows.
_STARTS_FLOATS = 1024
# So many rows share the copy of a strip.
_MOST_STRIP_ROWS = 256
# A batch of results goes to the sink while it is in the first-level cache.
_BATCH_FLOATS = 1536
# A float that another core wrote takes about so many times as long to reach as a weight.
_CROSSING_COST = 3
# Tensors that no cache holds are quicker to read and write in long runs. So for a result of this size, a batch
# has up to so many columns, from panels that together have up to so many weights.
_LARGE_RESULT, _SWEEP_COLUMNS, _SWEEP_WEIGHTS = 1 << 20, 256, 1 << 16


@Kernel
def product(
    task: Task,
    left: Pointer,
    left_rows: Words,
    right: Pointer,
    groups: Words,
    taps: Words,
    depth: Int,
    pitch: Int,
    panel_stride: Int,
    width: Int,
    rows: Int,
    columns: Int,
    down: Int,
    across: Int,
    block_rows: Int,
    batch_rows: Int,
    sweep: Int,
    pace: Int,
    tiling: Tiling,
    strips: Strips,
    strip_rows: Int,
    sink: SinkRecord,
) -> None:
    """Each task has some rows and panels of one group. `groups` locates a group's factors and results."""
    first_row, end_row = share(task.number // across % down, down, rows, tiling.height)
    panels = share(task.number % across, across, columns.divided_up(width))
    left_offset, right_offset, group_row, group_column = locate(groups, 4, task.number // (across * down))
    left, right = left + left_offset, right + right_offset
    starts, values = task.local.of("int64"), task.local + _STARTS_FLOATS

    def locate_block(block: Int, most: Int) -> Int:
        count = smaller(end_row - block, most)
        with rows_of(left_rows, block, count) as (index, offset):
            starts[index] = offset
        repeat_last_start(starts, count)
        return count

    def sample(row: Int, k: Int, tap: Int) -> Pointer:
        return left + locate(left_rows, 1, first_row + row)[0] + taps[2 * tap + 1] + k

    def offset_of(column: Int) -> Int:
        return column // width * panel_stride + column % width

    by_strips = Variable(strips.pay(sample, end_row - first_row, depth - lanes() + 1, taps[0]))
    with when(by_strips.value), loop(first_row, end_row, strip_rows) as block:
        count, end = locate_block(block, strip_rows), smaller(panels[1] * width, columns)
        factors = Factors(left, starts, 1, right, pitch, taps, depth)
        with loop(panels[0] * width, end, strips.width) as column:
            length = smaller(end - column, strips.width)
            ahead = right + (offset_of(column + length) - offset_of(column))
            strips.multiply(factors, count, lambda place: offset_of(column + place), length, values, ahead)
            by_strips.value &= strips.are_right(values, count, length)
            sink.put(values, strips.width, group_row + block, count, group_column + column, length)

    with when(~by_strips.value), loop(first_row, end_row, block_rows) as block:
        count = locate_block(block, block_rows)
        with loop(*panels, sweep) as first, loop(0, count, batch_rows) as batch:
            height, end = smaller(count - batch, batch_rows), smaller(first + sweep, panels[1])
            with loop(first, end) as panel:
                weights = right + panel * panel_stride
                factors = Factors(left, starts + batch, 1, weights, pitch, taps, depth)
                ahead = weights + sweep * panel_stride + batch // tiling.height * taps[0] * depth * pace
                tiling.multiply(factors, height, values + (panel - first) * width, sweep * width, ahead, pace)
            column, length = first * width, smaller(end * width, columns) - first * width
            sink.put(values, sweep * width, group_row + block + batch, height, group_column + column, length)


class Product(NamedTuple):
    """A product for each group, which sums over taps and over the depth.

    Attributes:
      left: `[*groups, *rows, span]`, where the span holds all that a row's taps read.
      panels: `[*groups, panels, *window, depth, width]`.
      rank: How many axes the groups have.
      taps: For each tap, where it starts in the span and in a panel.
      columns: How many of a group's columns count.
      joins_columns: The groups' results lie side by side, and not one below the other.
    """

    left: View
    panels: View
    rank: int
    taps: Sequence[tuple[int, int]]
    columns: int
    joins_columns: bool = False


def multiply(plan: Plan, job: Product, sink: Sink) -> None:
    left, panels, columns = job.left, job.panels, job.columns
    rank, width = job.rank, panels.shape[-1]
    group_shape, panel_count = panels.shape[:rank], panels.shape[rank]
    group_count, rows = math.prod(group_shape), math.prod(left.shape[rank:-1])
    taps, depth = _runs(job)
    if (
        max(start for start, _ in taps) + depth > left.shape[-1]
        or sink.out.size != group_count * rows * columns
    ):
        raise UncoveredError("the sizes of a product do not agree")
    terms, height = len(taps) * depth, tile_rows(width, plan.target)
    work = group_count * rows * panel_count * width // plan.lanes * (terms + 8)
    if rows < height:
        work *= 4  # Then the time goes into reading the weights.

    # With the rows split, each thread reads all weights. With the panels split, it meets the others' rows.
    wanted = divided_up(plan.task_count(work, rows * panel_count * group_count), group_count)
    has_more_weights = terms * columns > _CROSSING_COST * rows * (panels.shape[-2] + columns)
    across = _even_parts(panel_count, wanted, plan.threads) if has_more_weights or rows <= 2 * height else 1
    if across == 1 and terms * columns > 8192:
        wanted = min(wanted, max(rows // (48 * plan.threads), 1) * plan.threads)
        if wanted == 2 * plan.threads and rows < 128 * wanted and columns >= 16 * plan.lanes:
            across = 2  # A thread's two tasks have the same rows, and it reads the weights once.
    down = min(divided_up(wanted, across), divided_up(rows, height))
    row_span = divided_up(divided_up(rows, height), down) * height
    own_panels, most = divided_up(panel_count, across), min(_SWEEP_WEIGHTS // terms, _SWEEP_COLUMNS) // width
    sweep = _evened(own_panels, max(most, 1)) if sink.out.size >= _LARGE_RESULT else 1
    batch_rows = max(_BATCH_FLOATS // width // min(sweep, 3) // height, 1) * height
    block_rows = min(max(_BLOCK_FLOATS // terms, 48), _MOST_BLOCK_ROWS) if terms * columns > 8192 else batch_rows
    block_rows = rounded_up(_evened(row_span, block_rows), height)
    strip_rows = _evened(row_span, _MOST_STRIP_ROWS)
    column_span = min(own_panels * width, columns)
    strips = stripping(min(strip_rows, rows), len(taps), depth, column_span, plan.target)

    counting = [math.prod(group_shape[axis + 1 :]) for axis in range(rank)]
    results = (0, columns) if job.joins_columns else (rows, 0)
    places = [tuple(count * step for count in counting) for step in results]
    plan.run(
        product.variant(),
        group_count * down * across,
        work,
        _STARTS_FLOATS + max((batch_rows + MOST_ROWS) * sweep * width, (strip_rows + 1) * strips[1]),
        left=left,
        left_rows=nest(left.shape[rank:-1], left.strides[rank:-1]),
        right=panels,
        groups=nest(group_shape, left.strides[:rank], panels.strides[:rank], *places),
        taps=[len(taps), *(word for tap in taps for word in tap)],
        depth=depth,
        pitch=_pitch(panels),
        panel_stride=panels.strides[rank],
        width=width,
        rows=rows,
        columns=columns,
        down=down,
        across=across,
        block_rows=block_rows,
        batch_rows=batch_rows,
        sweep=sweep,
        pace=min(divided_up(width * height, block_rows), FLOATS_IN_LINE),
        tiling=tiling(rows, width, plan.target),
        strips=strips,
        strip_rows=strip_rows,
        sink=sink.record(),
    )


def _evened(count: int, most: int) -> int:
    """The size of the fewest equal pieces of `count` that have at most `most`."""
    return divided_up(count, divided_up(count, most))


def _even_parts(count: int, wanted: int, threads: int) -> int:
    """Into how many parts, up to `wanted`, to cut `count` panels so that the threads get alike, or else 1."""
    return min(count, wanted) if divided_up(count, threads) * threads <= 1.1 * count else 1


def _pitch(panels: View) -> int:
    """With a depth of one, the rows of a panel are its taps."""
    return panels.strides[-2 if panels.shape[-2] > 1 else -3]


def _runs(job: Product) -> tuple[list[tuple[int, int]], int]:
    """Joins the taps that follow each other in both factors. Returns the runs' offsets, and their depth."""
    depth, pitch, taps = job.panels.shape[-2], _pitch(job.panels), list(job.taps)

    def follows(index: int) -> bool:
        return taps[index] == (taps[index - 1][0] + depth, taps[index - 1][1] + depth * pitch)

    length = math.gcd(len(taps), *(index for index in range(1, len(taps)) if not follows(index)))
    return taps[::length], depth * length


def matrix_packing(shape: Sequence[int], is_transposed: bool, target: Target) -> Packing:
    return Packing(is_transposed, 1, best_width(shape[0 if is_transposed else 1], target))


def matmul(plan: Plan, x: Tensor, y: Tensor | Packed, transpose_y: bool = False) -> Pending:
    """NumPy's `matmul`, for operands of two axes or more."""
    left = side_by_side(plan, x)
    depth, columns = y.shape[:-3:-1] if transpose_y else y.shape[-2:]
    if left.shape[-1] != depth:
        raise UncoveredError(f"{x.shape} cannot be multiplied by {y.shape}")
    if y.ndim == 2 and isinstance(y, View):
        matrix = y.transpose((1, 0)) if transpose_y else y
        if thin_products.suits(plan, left, matrix):
            return produced(
                (*left.shape[:-1], columns), functools.partial(thin_products.multiply, plan, left, matrix)
            )
    if y.ndim == 2:
        panels = panels_of(plan, y, matrix_packing(y.shape, transpose_y, plan.target), left.size // depth)
        shape, left = (*left.shape[:-1], columns), left.reshape((1, *left.shape))
    else:
        assert not isinstance(y, Packed)
        require_floats(y)
        right = stored(plan, y).reshape((*y.shape[:-2], 1, *y.shape[-2:]))
        if transpose_y:
            right = right.transpose((*range(y.ndim - 1), y.ndim, y.ndim - 1))
        try:
            groups = np.broadcast_shapes(left.shape[:-2], y.shape[:-2])
        except ValueError as error:
            raise UncoveredError(str(error)) from None
        panels = packed_now(plan, right, best_width(columns, plan.target), left.shape[-2])
        panels = panels.broadcast_to((*groups, *panels.shape[-4:]))
        left = left.broadcast_to((*groups, *x.shape[-2:]))
        shape = (*left.shape[:-1], columns)
    return produced(
        shape, lambda sink: multiply(plan, Product(left, panels, panels.ndim - 4, [(0, 0)], columns), sink)
    )
