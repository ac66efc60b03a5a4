"""The general product, which matrix products and most convolutions come down to."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jirx.kernels.machine.language import (
    Int,
    Pointer,
    Variable,
    lanes,
    loop,
    select,
    smaller,
    when,
)
from jirx.kernels.machine.routines import Kernel, Record, Task, Words, share
from jirx.kernels.machine.targets import FLOATS_IN_LINE
from jirx.kernels.nests import locate, nest, rows_of
from jirx.kernels.plans import Plan
from jirx.kernels.products.strips import Strips, stripping
from jirx.kernels.products.tiles import (
    MOST_ROWS,
    Factors,
    Tiling,
    repeat_last_start,
    tile_rows,
    tiling,
)
from jirx.kernels.sinks import Sink, SinkRecord
from jirx.kernels.transposition import square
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
# Tensors that no cache holds are quicker to read and write in long runs. So with a result of this size, a
# batch sweeps over several panels: at most so many columns, and so many weights.
_LARGE_RESULT, _SWEEP_COLUMNS, _SWEEP_WEIGHTS = 1 << 20, 256, 1 << 16


class _RightFactor(Record):
    """The width of the panels, their stride, and that of their rows.

    A fourth word, unless it is 0, is the stride of the columns in a matrix that is yet to be transposed.
    """

    def __init__(self, words: Pointer, bases: Pointer) -> None:
        super().__init__(words, bases)
        self.width, self._panel_stride, self._pitch, self._column_stride = (self[i] for i in range(4))

    def offset_of(self, column: Int) -> Int:
        return column // self.width * self._panel_stride + column % self.width

    def ready(
        self, factors: Factors, column: Int, length: Int, near: Pointer, near_pitch: Int
    ) -> tuple[Factors, Callable[[Int], Int]]:
        """Returns the factors for some columns, packed in `near` if need be, and where each of those lies."""
        is_raw, stride = self._column_stride > 0, self._column_stride
        with when(is_raw), loop(0, length, lanes()) as place, loop(0, factors.depth, lanes()) as k:
            corner, out = factors.right + (column + place) * stride + k, near + k * near_pitch + place
            some = smaller(factors.depth - k, lanes())
            square(lambda row: corner + stride * row, out, near_pitch, length - place, some)
        first = self.offset_of(column)
        right, pitch = select(is_raw, near, factors.right + first), select(is_raw, near_pitch, self._pitch)
        return (
            factors._replace(right=right, pitch=pitch),
            lambda place: select(is_raw, place, self.offset_of(column + place) - first),
        )


@Kernel
def product(
    task: Task,
    left: Pointer,
    left_rows: Words,
    right: Pointer,
    layout: _RightFactor,
    groups: Words,
    taps: Words,
    depth: Int,
    rows: Int,
    columns: Int,
    down: Int,
    across: Int,
    near_size: Int,
    block_rows: Int,
    batch_rows: Int,
    sweep: Int,
    pace: Int,
    tiling: Tiling,
    strips: Strips,
    strip_rows: Int,
    sink: SinkRecord,
) -> None:
    """Each task has some rows and columns of one group. `groups` locates a group's factors and results."""
    first_row, end_row = share(task.number // across % down, down, rows, tiling.height)
    first_column, end_column = share(task.number % across, across, columns, layout.width)
    left_offset, right_offset, group_row, group_column = locate(groups, 4, task.number // (across * down))
    starts, near = task.local.of("int64"), task.local + _STARTS_FLOATS
    whole, values = (
        Factors(left + left_offset, starts, 1, right + right_offset, 0, taps, depth),
        near + near_size,
    )

    @contextlib.contextmanager
    def blocks(most_rows: Int, most_columns: Int) -> Iterator[tuple[Int, Int, Int, Int]]:
        """Yields the first row of each block, how many there are, and the same of its columns."""
        with loop(first_row, end_row, most_rows) as row:
            count = smaller(end_row - row, most_rows)
            with rows_of(left_rows, row, count) as (index, offset):
                starts[index] = offset
            repeat_last_start(starts, count)
            with loop(first_column, end_column, most_columns) as column:
                yield group_row + row, count, column, smaller(end_column - column, most_columns)

    def sample(row: Int, k: Int, tap: Int) -> Pointer:
        return whole.left + locate(left_rows, 1, first_row + row)[0] + taps[2 * tap + 1] + k

    by_strips = Variable(strips.pay(sample, end_row - first_row, depth - lanes() + 1, taps[0]))
    with when(by_strips.value), blocks(strip_rows, strips.width) as (row, count, column, length):
        factors, offset_of = layout.ready(whole, column, length, near, strips.width)
        ahead = whole.right + layout.offset_of(column + length)
        strips.multiply(factors, count, offset_of, length, values, ahead)
        by_strips.value &= strips.are_right(values, count, length)
        sink.put(values, strips.width, row, count, group_column + column, length)

    with when(~by_strips.value), blocks(block_rows, sweep) as (row, count, column, length):
        factors, offset_of = layout.ready(whole, column, length, near, sweep)
        next_right = whole.right + layout.offset_of(column + sweep)
        with loop(0, count, batch_rows) as batch:
            height = smaller(count - batch, batch_rows)
            ahead = next_right + batch // tiling.height * taps[0] * depth * pace
            with loop(0, length, layout.width) as place:
                own = factors._replace(starts=starts + batch, right=factors.right + offset_of(place))
                tiling.multiply(own, height, values + place, sweep, ahead + offset_of(place), pace)
            sink.put(values, sweep, row + batch, height, group_column + column, length)


class Product(NamedTuple):
    """A product for each group, which sums over taps and over the depth.

    Attributes:
      left: `[*groups, *rows, span]`, where the span holds all that a row's taps read.
      panels: `[*groups, panels, *window, depth, width]`.
      rank: How many axes the groups have.
      taps: For each tap, where it starts in the span and in a panel.
      columns: How many of a group's columns count.
      joins_columns: The groups' results lie side by side, and not one below the other.
      raw: `[*groups, columns, depth]`, if the kernel is to pack that. The panels then only give their shape.
    """

    left: View
    panels: View
    rank: int
    taps: Sequence[tuple[int, int]]
    columns: int
    joins_columns: bool = False
    raw: View | None = None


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
    sweep = _evened(own_panels, max(most, 1)) if sink.out.size >= _LARGE_RESULT and not job.raw else 1
    batch_rows = max(_BATCH_FLOATS // width // min(sweep, 3) // height, 1) * height
    block_rows = (
        min(max(_BLOCK_FLOATS // terms, 48), _MOST_BLOCK_ROWS) if terms * columns > 8192 else batch_rows
    )
    block_rows = rounded_up(_evened(row_span, block_rows), height)
    strip_rows = _evened(row_span, _MOST_STRIP_ROWS)
    column_span = min(own_panels * width, columns)
    strips = stripping(min(strip_rows, rows), len(taps), depth, column_span, plan.target)
    right, near, layout = panels, 0, [width, panels.strides[rank], _pitch(panels), 0]
    if job.raw:
        right, near, stride = job.raw, depth * max(width, strips[1]), job.raw.strides[rank]
        layout = [width, stride * width, width, stride]

    counting = [math.prod(group_shape[axis + 1 :]) for axis in range(rank)]
    results = (0, columns) if job.joins_columns else (rows, 0)
    places = [tuple(count * step for count in counting) for step in results]
    plan.run(
        product.variant(),
        group_count * down * across,
        work,
        _STARTS_FLOATS + near + max((batch_rows + MOST_ROWS) * sweep * width, (strip_rows + 1) * strips[1]),
        left=left,
        left_rows=nest(left.shape[rank:-1], left.strides[rank:-1]),
        right=right,
        layout=layout,
        groups=nest(group_shape, left.strides[:rank], right.strides[:rank], *places),
        taps=[len(taps), *(word for tap in taps for word in tap)],
        depth=depth,
        rows=rows,
        columns=columns,
        down=down,
        across=across,
        near_size=near,
        block_rows=block_rows,
        batch_rows=batch_rows,
        sweep=sweep * width,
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
