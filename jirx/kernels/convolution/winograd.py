"""The convolution by Winograd's method, along one axis or two. `mixing.py` has its arithmetic.

A tile of inputs and a filter are each mixed, multiplied, summed over the channels, and mixed into a tile of
results. One task does all of that for a block of tiles, in its own cache. It mixes the filter as it goes,
which costs as much as a few more tiles, and so reads the same weights as the direct sum.

A window that is larger than one tile can take, or has a third axis, is cut into pieces. To the product, the
pieces are more channels.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from jirx.kernels.convolution import mixing
from jirx.kernels.convolution.mixing import POINTS, point_count
from jirx.kernels.convolution.sliding import Sliding
from jirx.kernels.convolution.tiled_images import Axis, TiledImage, geometry_of, tile_count
from jirx.kernels.machine.language import (
    Int,
    Pointer,
    Variable,
    Vector,
    constant,
    first_lanes,
    integer,
    lanes,
    larger,
    loop,
    loop_while,
    select,
    smaller,
    vectors_of,
    when,
)
from jirx.kernels.machine.routines import Kernel, Task, Words, share
from jirx.kernels.machine.targets import FLOATS_IN_LINE
from jirx.kernels.plans import Plan
from jirx.kernels.products.tiles import (
    MOST_ROWS,
    Factors,
    Tiling,
    one_tap,
    repeat_last_start,
    tile_rows,
    tiling,
)
from jirx.kernels.sinks import Sink, SinkRecord
from jirx.kernels.views import Shape, View, divided_up, remembered, rounded_up

# The sums of wider panels would not stay in the cache.
WIDEST = 32
# So many channels of a filter are mixed at a time, and stay in the cache.
_CHUNK = 128
# The mixed inputs and the sums of a block should stay in the second-level cache.
_BLOCK_FLOATS = 200_000
# Even so, the tiles of a block are this many times as much work as mixing the filter.
_TILES_PER_FILTER = 20
# With more terms in a sum, a block would take over 50 MB.
_MOST_TERMS = 9 * 4096
# The tiles of a dilated axis interleave, and a block holds all that do.
_LARGEST_DILATION = 12


class _Filter(NamedTuple):
    """`pieces` has the first tap of each piece along the three axes. `shares` is `mixing.tap_shares`.

    The channels of all pieces lie end to end in a mixed tile, which takes `mixed_pitch` floats.
    """

    channels: Int
    mixed_pitch: Int
    pitch: Int
    pieces: Pointer
    piece_count: Int
    shares: Pointer


class _Panel(NamedTuple):
    """The filter for the outputs from `first_column` on, of which `columns` count."""

    start: Pointer
    first_column: Int
    columns: Int


class _Block:
    """The `count` tiles of a task, from `first` on, in local memory that has room for `room` of them."""

    def __init__(
        self,
        local: Pointer,
        image: Callable[[Pointer], TiledImage],
        filter: _Filter,
        width: int,
        first: Int,
        count: Int,
        room: Int,
    ) -> None:
        self._filter, self._width, self._first, self._count = filter, width, first, count
        self._depth, self._pitch = filter.channels * filter.piece_count, filter.mixed_pitch
        self._zeros, self._image = local, image(local)
        _, self._rows, self._columns = self._image.axes
        points, results = self._rows.points * POINTS, self._rows.results * self._columns.results
        # The parts of a buffer are set apart by a line, or they would all fall in one set of the cache.
        self._input_part = room * self._pitch + FLOATS_IN_LINE
        self._sum_part = (room + MOST_ROWS) * width + FLOATS_IN_LINE
        self._mixed_filter = local + self._pitch + width
        self._sums = self._mixed_filter + POINTS * _CHUNK * width
        self._inputs = self._sums + self._sum_part * points
        self._strip = self._inputs + self._input_part * points
        self._starts = (self._strip + room * (results * width)).of("int64")
        with loop(0, self._pitch + width, lanes()) as channel:
            (self._zeros + channel).store(constant(0))

    @staticmethod
    def floats_needed(points: int, pitch: int, width: int, room: int) -> int:
        parts = points * ((room + MOST_ROWS) * width + room * (pitch + width) + 2 * FLOATS_IN_LINE)
        return pitch + width + POINTS * _CHUNK * width + parts + 2 * (room + MOST_ROWS)

    def mix_inputs(self) -> None:
        def mix(channel: Int, mask: Vector | None) -> None:
            # What the last vector of a piece writes past its end, the next piece writes over.
            out = self._inputs + tile * self._pitch + piece * self._filter.channels + channel
            mixing.mix_grid(
                mixing.mix_inputs if self._rows.taps > 1 else None,
                mixing.mix_inputs,
                lambda i, j: (pixel(i, j) + channel).load(mask),
                lambda i, j, mixed: (out + self._input_part * (i * POINTS + j)).store(mixed),
            )

        with loop(0, self._count) as tile:
            self._starts[tile], place = tile * self._pitch, self._image.place_of(self._first + tile)
            with loop(0, self._filter.piece_count) as piece:
                pixel = self._image.grid(place, self._filter.pieces + piece * 3)
                for channel, mask in vectors_of(self._filter.channels):
                    mix(channel, mask)
        repeat_last_start(self._starts, self._count)

    def multiply(self, panel: _Panel, tiling: Tiling, next_panel: Pointer, pace: Int) -> None:
        """Takes the products a row of six at a time, so that little of the mixed filter is kept."""
        ahead, width, taps = Variable(next_panel), self._width, one_tap()
        with loop(0, self._rows.points) as i, loop(0, self._depth, _CHUNK) as chunk:
            depth = smaller(self._depth - chunk, _CHUNK)
            self._mix_filter(panel, i, chunk, depth)
            with loop(0, POINTS) as j:
                left = self._inputs + (i * POINTS + j) * self._input_part + chunk
                right = self._mixed_filter + j * (_CHUNK * width)
                factors = Factors(left, self._starts, 1, right, width, taps, depth)
                out = self._sums + (i * POINTS + j) * self._sum_part
                tiling.multiply(factors, self._count, out, integer(width), ahead.value, pace, adds=chunk)
                ahead.value += self._count.divided_up(tiling.height) * depth * pace

    def _weights(self, panel: _Panel, taps: list[Int], channel: Int) -> Pointer:
        offset = sum(tap * axis.tap_stride for tap, axis in zip(taps, self._image.axes, strict=True))
        return panel.start + offset + channel * self._filter.pitch

    def _mix_filter(self, panel: _Panel, row: Int, chunk: Int, depth: Int) -> None:
        rows, columns, channels = self._rows, self._columns, self._filter.channels
        shares = [(self._filter.shares + row * rows.taps + i).broadcast() for i in range(rows.taps)]

        def tap(j: int, column: int) -> Vector:
            start = weights + columns.tap_stride * j + column
            if rows.taps == 1:  # The last piece of a long window may end early.
                return select(piece[2] + j < columns.window, start, self._zeros).load()
            first, *rest = ((start + rows.tap_stride * i).load() * shares[i] for i in range(rows.taps))
            return sum(rest, first)

        with loop(chunk // channels, (chunk + depth).divided_up(channels)) as number:
            piece, start = self._filter.pieces + number * 3, number * channels - chunk
            corner = self._weights(panel, [piece[i] for i in range(3)], integer(0) - start)
            with loop(larger(start, 0), smaller(start + channels, depth)) as k:
                weights = corner + k * self._filter.pitch
                for column in range(0, self._width, lanes()):
                    for j, mixed in enumerate(mixing.mix_taps([tap(j, column) for j in range(columns.taps)])):
                        (self._mixed_filter + (k + j * _CHUNK) * self._width + column).store(mixed)

    def deliver(self, panel: _Panel, sink: SinkRecord) -> None:
        """The tiles of one row of the image make a strip, whose rows of pixels each lie evenly."""
        done, width, (planes, rows, columns) = Variable(integer(0)), self._width, self._image.axes
        with loop_while(lambda: done.value < self._count):
            image, plane, top, left = self._image.place_of(self._first + done.value)
            length = smaller(self._count - done.value, columns.tiles - left // columns.results)
            pitch = length * (columns.results * width)
            with loop(0, length) as tile:
                ahead = columns.first_result(tile)
                with loop(0, panel.columns, lanes()) as column:
                    out, place = self._strip + ahead * width + column, [image, plane, top, left + ahead]
                    self._mix_results(panel, done.value + tile, place, column, out, pitch)
            pixels = smaller(length * columns.results, columns.out_size - left)
            with loop(0, rows.results) as i, when((line := top + i * rows.dilation) < rows.out_size):
                row = ((image * planes.out_size + plane) * rows.out_size + line) * columns.out_size + left
                sink.put(self._strip + i * pitch, width, row, pixels, panel.first_column, panel.columns)
            done.value += length

    def _mix_results(
        self, panel: _Panel, tile: Int, place: list[Int], column: Int, out: Pointer, pitch: Int
    ) -> None:
        sums, spoilt = self._sums + tile * self._width + column, Variable(constant(0))
        rows, columns = self._rows, self._columns

        def keep(i: Int | int, j: Int | int, y: Vector) -> None:
            (out + pitch * i + columns.dilation * (j * self._width)).store(y)
            spoilt.value += y * 0

        mixing.mix_grid(
            functools.partial(mixing.mix_sums, taps=rows.taps) if rows.taps > 1 else None,
            functools.partial(mixing.mix_sums, taps=columns.taps),
            lambda i, j: (sums + self._sum_part * (j + i * POINTS)).load(),
            keep,
        )
        # Mixing spreads an infinity or a NaN over the whole tile. The direct sum keeps it in place.
        with (
            when((spoilt.value.is_nan() & first_lanes(panel.columns - column)).any()),
            loop(0, rows.results) as i,
            loop(0, columns.results) as j,
        ):
            image, plane, top, left = place
            result = [plane, top + i * rows.dilation, left + j * columns.dilation]
            keep(i, j, self._direct_sum(panel, image, result, column))

    def _direct_sum(self, panel: _Panel, image: Int, result: list[Int], column: Int) -> Vector:
        total, (planes, rows, columns) = Variable(constant(0)), self._image.axes
        with loop(0, planes.window) as z, loop(0, rows.window) as y, loop(0, columns.window) as x:
            first, *rest = map(Axis.offset, self._image.axes, result, (z, y, x))
            pixel = self._image.pixel(image, sum(rest, first))
            with loop(0, self._filter.channels) as k:
                total.value += (pixel + k).broadcast() * (self._weights(panel, [z, y, x], k) + column).load()
        return total.value


@Kernel
def winograd(
    task: Task,
    x: Pointer,
    geometry: Words,
    channels: Int,
    mixed_pitch: Int,
    weights: Pointer,
    panel_stride: Int,
    weight_pitch: Int,
    pieces: Words,
    piece_count: Int,
    tap_shares: Pointer,
    outputs: Int,
    tiles: Int,
    unit: Int,
    room: Int,
    across: Int,
    pace: Int,
    tiling: Tiling,
    sink: SinkRecord,
    *,
    vectors: int,
    taps: tuple[int, int],
) -> None:
    width = vectors * lanes()
    filter = _Filter(channels, mixed_pitch, weight_pitch, pieces, piece_count, tap_shares)
    first, end = share(task.number // across, task.total // across, tiles, unit)
    image = functools.partial(TiledImage, x, geometry, taps)
    block = _Block(task.local, image, filter, width, first, end - first, room)
    block.mix_inputs()
    with loop(*share(task.number % across, across, outputs.divided_up(width))) as number:
        start, column = weights + number * panel_stride, number * width
        panel = _Panel(start, column, smaller(outputs - column, width))
        block.multiply(panel, tiling, start + panel_stride, pace)
        block.deliver(panel, sink)


class Method(NamedTuple):
    """A way to convolve, and its estimated vector operations.

    Attributes:
      order: The spatial axes, with those that are mixed last.
      taps: How many taps a piece of the window has along each, in that order.
    """

    work: int
    tiles: int
    order: Shape
    taps: Shape


def _filter_cost(taps: Shape) -> int:
    """Mixing a filter takes as long as multiplying so many tiles by it."""
    return math.prod(taps) // 5 + 3


@remembered
def _ways(window: Shape, strides: Shape, dilations: Shape) -> list[Shape]:
    """For each way to cut a window into pieces, their taps along each axis."""
    axes = range(len(window))
    mixable = [i for i in axes if window[i] > 1 and strides[i] == 1 and dilations[i] <= _LARGEST_DILATION]
    if len(short := [i for i in mixable if window[i] <= mixing.MOST_TAPS]) >= 2:
        return [tuple(window[i] if i in short[-2:] else 1 for i in axes)]
    counts = range(2, mixing.MOST_TAPS + 1)
    return [
        tuple(n if i == axis else 1 for i in axes) for axis in mixable for n in counts if n <= window[axis]
    ]


def suits(shape: Shape, strides: Shape, dilations: Shape) -> bool:
    """Whether a group's filter of this shape may be worth the method, on an input that is large enough."""
    if min(shape[:2]) < 16 or math.prod(shape[1:]) > _MOST_TERMS:
        return False
    return len(strides) == len(dilations) == len(shape) - 2 and bool(_ways(shape[2:], strides, dilations))


def quickest(plan: Plan, panels: View, sliding: Sliding, shape: Shape) -> Method | None:
    """The best method for a group's result of this shape, or None if the direct sum is about as quick."""
    window, (strides, dilations, _) = panels.shape[2:-2], sliding
    channels, width = panels.shape[-2:]
    vectors = divided_up(shape[-1], plan.lanes)
    if width > WIDEST or not suits((shape[-1], channels, *window), strides, dilations):
        return None

    def method(taps: Shape) -> Method:
        tiles = tile_count(shape, taps, dilations)
        pieces, points = math.prod(map(divided_up, window, taps)), math.prod(map(point_count, taps))
        products = (tiles * 11 // 10 + _filter_cost(taps)) * pieces * channels * vectors
        mixes = tiles * (pieces * divided_up(channels, plan.lanes) + vectors)
        order = tuple(sorted(range(len(taps)), key=lambda axis: taps[axis] > 1))
        work = points * products + (8 * points + 12) * mixes
        return Method(work, tiles, order, tuple(taps[axis] for axis in order))

    best = min(map(method, _ways(window, strides, dilations)))
    most = 0.9 if panels.shape[0] == 1 else 0.72  # Each group is a step of its own, and often a small one.
    return best if best.work < most * math.prod(window) * math.prod(shape[:-1]) * channels * vectors else None


def _blocks(plan: Plan, method: Method, panels: View, unit: int, tile_floats: int) -> tuple[int, int]:
    """Into how many blocks of whole units to cut the tiles, and into how many shares the panels."""
    most = max(_BLOCK_FLOATS // tile_floats, _TILES_PER_FILTER * _filter_cost(method.taps), unit)
    units, panel_count = divided_up(method.tiles, unit), panels.shape[1]
    blocks = divided_up(units, most // unit)
    if blocks % plan.threads == 0 or plan.task_count(method.work, 2) == 1:
        return blocks, 1
    # Each block mixes the filter again, and each share of the panels the inputs. Threads split the cheaper.
    has_few_tiles = method.tiles < panel_count * panels.shape[-1] or units < plan.threads
    if blocks == 1 and panel_count >= plan.threads and has_few_tiles:
        return 1, plan.threads
    return min(rounded_up(blocks, plan.threads), units), 1


def convolve(plan: Plan, method: Method, x: View, panels: View, sliding: Sliding, sink: Sink) -> None:
    """Plans the convolution with panels that are `[1, panels, *window, depth, width]`."""
    work, tiles, order, taps = method
    *window, channels, width = panels.shape[2:]
    absent = (1,) * (3 - len(order))
    taps, lengths = absent + taps, absent + tuple(window[axis] for axis in order)
    pieces = list(itertools.product(*map(range, (0, 0, 0), lengths, taps)))
    pitch = rounded_up(len(pieces) * channels, plan.lanes) + plan.lanes * (len(pieces) > 1)
    points, height = math.prod(map(point_count, taps)), tile_rows(width, plan.target)
    height = 8 if height < tiles <= 16 and height > 8 else height
    unit = math.lcm(height, sliding.dilations[order[-1]])
    blocks, across = _blocks(plan, method, panels, unit, points * (pitch + width))
    room = min(rounded_up(divided_up(tiles, blocks), unit), tiles)
    ordered = (0, *(axis + 1 for axis in order), x.ndim - 1)
    plan.run(
        winograd.variant(vectors=width // plan.lanes, taps=taps[1:]),
        blocks * across,
        work,
        _Block.floats_needed(points, pitch, width, room),
        x=x,
        geometry=geometry_of(x, order, tuple(window), sink.out.shape[1:], sliding, panels.strides[2:]),
        channels=channels,
        mixed_pitch=pitch,
        weights=panels,
        panel_stride=panels.strides[1],
        weight_pitch=panels.strides[-2],
        pieces=list(itertools.chain(*pieces)),
        piece_count=len(pieces),
        tap_shares=plan.constant(mixing.tap_shares(taps[1])),
        outputs=sink.out.shape[-1],
        tiles=tiles,
        unit=unit,
        room=room,
        across=across,
        pace=min(divided_up(width * math.prod(taps), points * divided_up(room, height)), FLOATS_IN_LINE),
        tiling=tiling(tiles, width, plan.target, most=height),
        sink=sink.viewed(lambda view: view.transpose(ordered)).record(),
    )
