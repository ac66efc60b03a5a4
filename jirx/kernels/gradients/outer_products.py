"""Sums of products over many pixels or samples, which is what the gradient of a weight is."""

import contextlib
import itertools
import math
from collections.abc import Iterator

from jirx.kernels.machine.functions import of_member
from jirx.kernels.machine.language import (
    Int,
    Pointer,
    Variable,
    constant,
    integer,
    lanes,
    loop,
    select,
    smaller,
    stack,
    vectors_of,
    when,
)
from jirx.kernels.machine.routines import Kernel, Task, Words
from jirx.kernels.machine.targets import FLOATS_IN_LINE
from jirx.kernels.nests import lines, locate, nest
from jirx.kernels.pending import Tensor, produced, reshaped
from jirx.kernels.plans import Plan
from jirx.kernels.products.strips import NO_STRIPS, Strips, chunk_depth, stripping
from jirx.kernels.products.tiles import (
    MOST_ROWS,
    Factors,
    Tiling,
    best_width,
    one_tap,
    tile_rows,
    tiling,
)
from jirx.kernels.reductions import reduce
from jirx.kernels.sinks import Sink, SinkRecord
from jirx.kernels.transposition import square
from jirx.kernels.views import View, divided_up, rounded_up

# So many pixels of both factors are copied at a time, and a panel of them stays in the first-level cache.
_CHUNK = 96
# The copy has a row for each channel, at a pitch that spreads them over all sets of the cache.
_PITCH = 112
# The sums of one task, which stay in the second-level cache.
_MOST_ROWS, _MOST_COLUMNS = 288, 256
# A result too small for this many tasks has its pixels split. The number is fixed, as it orders the sum.
_TASKS = 8


def split_sum(pixels: int, tasks: int, work: int, fewest: int) -> tuple[int, int]:
    """Into how many parts to split the pixels, and how many are in each, which is at least `fewest`."""
    parts = max(min(_TASKS // tasks, pixels // fewest, work // 20_000), 1)
    span = divided_up(pixels, parts)
    return divided_up(pixels, span), span


def total_of(plan: Plan, parts: Tensor) -> Tensor:
    return reshaped(plan, reduce(plan, parts, [0], "sum"), parts.shape[1:])


@Kernel
def outer_products(
    task: Task,
    left: Pointer,
    right: Pointer,
    pixel_nest: Words,
    row_nest: Words,
    left_group_stride: Int,
    right_group_stride: Int,
    groups: Int,
    pixels: Int,
    pixel_span: Int,
    rows: Int,
    row_span: Int,
    columns: Int,
    panel_span: Int,
    width: Int,
    tiling: Tiling,
    strips: Strips,
    sink: SinkRecord,
) -> None:
    down, across = rows.divided_up(row_span), columns.divided_up(width * panel_span)
    first_row = task.number // across % down * row_span
    first_column = task.number % across * width * panel_span
    matrix = task.number // (across * down)
    first_pixel, group = matrix // groups * pixel_span, matrix % groups
    height, end_pixel = smaller(rows - first_row, row_span), smaller(first_pixel + pixel_span, pixels)
    end_column = smaller(first_column + width * panel_span, columns)
    left, right = left + group * left_group_stride, right + group * right_group_stride
    near_right, spare_rows = task.local, row_span + MOST_ROWS
    near_left = near_right + width * _CHUNK
    sums = near_left + spare_rows * _PITCH
    starts = stack(_MOST_ROWS + 2 * MOST_ROWS, "int64")
    left_offsets, right_offsets, taps = stack(_CHUNK, "int64"), stack(_CHUNK, "int64"), one_tap()
    with loop(0, height + MOST_ROWS) as row:
        starts[row] = smaller(row, height - 1) * _PITCH

    @contextlib.contextmanager
    def chunks(most: int) -> Iterator[tuple[Int, Int]]:
        """Transposes some pixels of the left factor at a time. Yields how many, and how many came before."""
        with loop(first_pixel, end_pixel, most) as chunk:
            count = smaller(end_pixel - chunk, most)
            with lines(pixel_nest, 2, chunk, count) as line, loop(0, line.length) as index:
                left_offsets[line.done + index] = line.offsets[0] + index * line.strides[0]
                right_offsets[line.done + index] = line.offsets[1] + index * line.strides[1]
            with (
                lines(row_nest, 1, first_row, height) as run,
                loop(0, count, lanes()) as pixel,
                loop(0, run.length, lanes()) as row,
            ):
                source, out = left + run.offsets[0] + row, near_left + (run.done + row) * _PITCH + pixel
                length = smaller(run.length - row, lanes())
                square(lambda r: source + left_offsets[pixel + r], out, _PITCH, count - pixel, length)
            yield count, chunk - first_pixel

    @contextlib.contextmanager
    def column_blocks(step: Int) -> Iterator[tuple[Int, Int, Pointer]]:
        with loop(first_column, end_column, step) as column:
            yield column, smaller(end_column - column, step), sums + (column - first_column) * spare_rows

    def sample(pixel: Int, row: Int) -> Pointer:
        (start,) = locate(row_nest, 1, (first_row + row) // lanes() * lanes())
        return left + locate(pixel_nest, 2, first_pixel + pixel)[0] + start

    def right_after(column: Int, count: Int) -> Pointer:
        """Where the right factor is read next, as far as its pixels lie evenly."""
        return (
            right
            + right_offsets[0]
            + select(column < end_column, column, count * right_stride + first_column)
        )

    left_stride, right_stride = pixel_nest[2], pixel_nest[3]
    by_strips = Variable(strips.pay(sample, end_pixel - first_pixel, height))
    with when(by_strips.value):
        with chunks(chunk_depth()) as (count, done), column_blocks(strips.width) as (column, length, out):
            factors = Factors(
                near_left, starts, 1, right + right_offsets[0] + column, right_stride, taps, count
            )
            strips.multiply(factors, height, integer, length, out, right_after(column + length, count), done)
        with column_blocks(strips.width) as (_, length, out):
            by_strips.value &= strips.are_right(out, height, length)
    with (
        when(~by_strips.value),
        chunks(_CHUNK) as (count, done),
        column_blocks(width) as (column, length, out),
    ):
        with loop(0, count) as pixel:
            source = right + right_offsets[pixel] + column
            for place, mask in vectors_of(length):
                (near_right + pixel * width + place).store((source + place).load(mask))
        # The first tiles take turns to fetch a line for each pixel: of the next panel, and of the next chunk.
        next_left = left + left_offsets[0] + count * left_stride + first_row + (column - first_column)
        fetching = smaller(height // tiling.height, 2 * width.divided_up(FLOATS_IN_LINE))
        with loop(0, fetching + 1) as tile:
            row, is_right, is_rest = tile * tiling.height, (tile % 2).equals(0), tile.equals(fetching)
            ahead = select(is_right, right_after(column + length, count), next_left) + (
                tile // 2 * FLOATS_IN_LINE + FLOATS_IN_LINE // 2
            )
            pace = select(is_rest, integer(0), select(is_right, right_stride, left_stride))
            factors = Factors(near_left, starts + row, 1, near_right, width, taps, count)
            some = select(is_rest, height - row, tiling.height)
            tiling.multiply(factors, some, out + row * width, width, ahead, pace, done)
    step = select(by_strips.value, strips.width, width)
    with column_blocks(step) as (column, length, out):
        sink.put(out, step, matrix * rows + first_row, height, column, length)


def sum_outer_products(plan: Plan, left: View, right: View) -> Tensor:
    """Takes `[groups, *pixels, *rows]` and `[groups, *pixels, columns]` to `[groups, *rows, columns]`."""
    groups, *pixel_shape, columns = right.shape
    rank = 1 + len(pixel_shape)
    row_shape, row_strides = left.shape[rank:], left.strides[rank:]
    pixels, rows, width = math.prod(pixel_shape), math.prod(row_shape), best_width(columns, plan.target)
    row_nest = nest(row_shape, row_strides)
    if row_nest[2] != 1:
        row_nest = [row_nest[0] + 1, 1, 1, *row_nest[1:]]  # Rows are copied in runs, here of one.
    row_span = rounded_up(divided_up(rows, divided_up(rows, _MOST_ROWS)), tile_rows(width, plan.target))
    panels = divided_up(columns, width)
    panel_span = divided_up(panels, divided_up(columns, _MOST_COLUMNS))
    tasks = groups * divided_up(rows, row_span) * divided_up(panels, panel_span)
    work = groups * pixels * rows * panels * width // plan.lanes
    parts, pixel_span = split_sum(pixels, tasks, work, 4 * _CHUNK)
    column_span = width * panel_span
    pixel_nest = nest(tuple(pixel_shape), left.strides[1:rank], right.strides[1:rank])
    # Strips load whole vectors of both factors, and those on the right from rows that lie evenly.
    is_even = right.reshaped((groups, pixels, columns)) is not None
    strips = NO_STRIPS
    if is_even and columns % plan.lanes == row_nest[1] % plan.lanes == 0:
        strips = stripping(min(row_span, rows), 1, pixel_span, min(column_span, columns), plan.target)

    def produce(sink: Sink) -> None:
        plan.run(
            outer_products.variant(),
            parts * tasks,
            work,
            width * _CHUNK + (row_span + MOST_ROWS) * (_PITCH + column_span + strips[1]),
            left=left,
            right=right,
            pixel_nest=pixel_nest,
            row_nest=row_nest,
            left_group_stride=left.strides[0],
            right_group_stride=right.strides[0],
            groups=groups,
            pixels=pixels,
            pixel_span=pixel_span,
            rows=rows,
            row_span=row_span,
            columns=columns,
            panel_span=panel_span,
            width=width,
            tiling=tiling(rows, width, plan.target),
            strips=strips,
            sink=sink.record(),
        )

    return total_of(plan, produced((parts, groups, *row_shape, columns), produce))


@Kernel
def channel_products(
    task: Task,
    left: Pointer,
    right: Pointer,
    pixel_nest: Words,
    taps: Words,
    tap_count: Int,
    pixels: Int,
    pixel_span: Int,
    channels: Int,
    sink: SinkRecord,
    *,
    together: int,
    depth: int,
) -> None:
    """Keeps the sums of `together` taps in registers, along a short stretch of pixels."""
    pitch, sums, first = channels.divided_up(lanes()) * lanes(), task.local, task.number * pixel_span
    rows, pairs = tap_count * depth, list(itertools.product(range(together), range(depth)))
    with loop(0, rows * pitch, lanes()) as offset:
        (sums + offset).store(constant(0))
    with (
        lines(pixel_nest, 2, first, smaller(pixels - first, pixel_span)) as line,
        loop(0, line.length, 32) as stretch,
    ):
        for channel, mask in vectors_of(channels):
            with loop(0, tap_count, together) as tap:
                places = [
                    sums + (tap_count * member + tap + index) * pitch + channel for index, member in pairs
                ]
                starts = [left + line.offsets[0] + taps[tap + index] + channel for index in range(together)]
                totals = [Variable(place.load()) for place in places]
                with loop(stretch, smaller(stretch + 32, line.length)) as pixel:
                    factor = (right + line.offsets[1] + pixel * line.strides[1] + channel).load(mask)
                    seen = [(start + pixel * line.strides[0]).load(mask) for start in starts]
                    for total, (index, member) in zip(totals, pairs, strict=True):
                        total.value += of_member(seen[index], member, depth) * factor
                for place, total in zip(places, totals, strict=True):
                    place.store(total.value)
    sink.put(sums, pitch, task.number * rows, rows, integer(0), channels)


def sum_channel_products(plan: Plan, left: View, right: View, depth: int) -> Tensor:
    """Takes `[*pixels, *window, channels]` and `[*pixels, channels]` to `[depth, *window, channels]`.

    Each channel on the right meets the `depth` channels of its group on the left. Groups divide a vector.
    """
    rank, channels = right.ndim - 1, right.shape[-1]
    window, pixels = left.shape[rank:-1], right.size // channels
    taps = [0]
    for size, stride in zip(window, left.strides[rank:-1], strict=True):
        taps = [tap + index * stride for tap in taps for index in range(size)]
    work = pixels * divided_up(channels, plan.lanes) * (len(taps) * depth + 4)
    parts, pixel_span = split_sum(pixels, 1, work, 32)
    together = max(n for n in range(1, max(12 // depth, 1) + 1) if len(taps) % n == 0)

    def produce(sink: Sink) -> None:
        plan.run(
            channel_products.variant(together=together, depth=depth),
            parts,
            work,
            len(taps) * depth * rounded_up(channels, plan.lanes),
            left=left,
            right=right,
            pixel_nest=nest(right.shape[:-1], left.strides[:rank], right.strides[:-1]),
            taps=taps,
            tap_count=len(taps),
            pixels=pixels,
            pixel_span=pixel_span,
            channels=channels,
            sink=sink.record(),
        )

    return total_of(plan, produced((parts, depth, *window, channels), produce))
