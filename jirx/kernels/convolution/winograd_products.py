"""The gradient of a 3 x 3 filter by Winograd's method, in which a tile of the cotangent is a window of 4 x 4.

The mixed tiles of the input and of the cotangent are multiplied and summed over all tiles, and only the sums
are mixed into the nine taps. An infinity or a NaN in one tap of a channel therefore spoils all nine.
"""

import functools
import math

from jirx.kernels.convolution import mixing
from jirx.kernels.convolution.mixing import POINTS
from jirx.kernels.convolution.sliding import Sliding
from jirx.kernels.convolution.tiled_images import TiledImage, geometry_of, tile_count
from jirx.kernels.gradients.outer_products import split_sum, total_of
from jirx.kernels.machine.language import (
    Int,
    Pointer,
    Vector,
    constant,
    lanes,
    loop,
    smaller,
    stack,
    vectors_of,
)
from jirx.kernels.machine.routines import Kernel, Task, Words
from jirx.kernels.machine.targets import FLOATS_IN_LINE
from jirx.kernels.pending import Tensor, produced
from jirx.kernels.plans import Plan
from jirx.kernels.products.tiles import (
    MOST_ROWS,
    Factors,
    Tiling,
    best_width,
    one_tap,
    tile_rows,
    tiling,
)
from jirx.kernels.sinks import Sink, SinkRecord
from jirx.kernels.views import Shape, View, divided_up, rounded_up

_TAPS, _SIDE, _GRID = 3, 4, POINTS**2
# So many tiles are mixed at a time, for at most so many channels and outputs.
_CHUNK, _MOST_CHANNELS, _MOST_OUTPUTS = 48, 128, 64


def _mix_tiles(
    image: TiledImage,
    mix: mixing.Mix,
    piece: Pointer,
    tiles: tuple[Int, Int],
    channels: Int,
    out: Pointer,
    pitch: Int,
) -> None:
    """Writes `[36, _CHUNK, pitch]`, with a line between the parts."""

    def mix_vector(channel: Int, mask: Vector | None) -> None:
        start = out + (tile - tiles[0]) * pitch + channel
        mixing.mix_grid(
            mix,
            mix,
            lambda i, j: (pixel(i, j) + channel).load(mask),
            lambda i, j, mixed: (start + _part(pitch) * (i * POINTS + j)).store(mixed),
        )

    with loop(*tiles) as tile:
        pixel = image.grid(image.place_of(tile), piece)
        for channel, mask in vectors_of(channels):
            mix_vector(channel, mask)


def _odd_lines(floats: int) -> int:
    """A pitch of more than so many floats, which spreads its rows over all sets of the cache."""
    return (floats // FLOATS_IN_LINE + 1 | 1) * FLOATS_IN_LINE


def _part(pitch: Int) -> Int:
    return pitch * _CHUNK + FLOATS_IN_LINE


@Kernel
def winograd_products(
    task: Task,
    x: Pointer,
    x_geometry: Words,
    cotangent: Pointer,
    cotangent_geometry: Words,
    planes: Int,
    tiles: Int,
    tile_span: Int,
    rows: Int,
    row_span: Int,
    columns: Int,
    column_span: Int,
    width: Int,
    left_pitch: Int,
    right_pitch: Int,
    tiling: Tiling,
    sink: SinkRecord,
) -> None:
    """A task has some channels as rows and some outputs as columns, for some tiles and one plane of taps."""
    down, across = rows.divided_up(row_span), columns.divided_up(column_span)
    first_row, first_column = task.number // across % down * row_span, task.number % across * column_span
    height, length = smaller(rows - first_row, row_span), smaller(columns - first_column, column_span)
    matrix = task.number // (across * down)
    first_tile, sum_part = matrix // planes * tile_span, (row_span + MOST_ROWS) * column_span + FLOATS_IN_LINE
    left = (zeros := task.local) + left_pitch + right_pitch
    right = left + _part(left_pitch) * _GRID
    sums = right + _part(right_pitch) * _GRID
    starts, taps, corners = (sums + sum_part * _GRID).of("int64"), one_tap(), stack(4, "int64")
    with loop(0, left_pitch + right_pitch, lanes()) as place:
        (zeros + place).store(constant(0))
    with loop(0, height + MOST_ROWS) as row:
        starts[row] = smaller(row, height - 1)
    corners[0], corners[1], corners[2], corners[3] = matrix % planes, 0, 0, 0
    inputs = TiledImage(x + first_row, x_geometry, (_TAPS, _TAPS), zeros)
    pulled = TiledImage(cotangent + first_column, cotangent_geometry, (_TAPS, _TAPS), zeros)

    with loop(first_tile, end := smaller(first_tile + tile_span, tiles), _CHUNK) as chunk:
        some = chunk, smaller(chunk + _CHUNK, end)
        _mix_tiles(inputs, mixing.mix_inputs, corners, some, height, left, left_pitch)
        _mix_tiles(
            pulled, lambda d: mixing.mix_taps(d[:_SIDE]), corners + 1, some, length, right, right_pitch
        )
        with loop(0, _GRID) as point, loop(0, length, width) as column:
            own_left = left + point * _part(left_pitch)
            own_right = right + point * _part(right_pitch) + column
            factors = Factors(own_left, starts, left_pitch, own_right, right_pitch, taps, some[1] - chunk)
            out = sums + point * sum_part + column
            tiling.multiply(factors, height, out, column_span, out, adds=chunk - first_tile)

    mix = functools.partial(mixing.mix_sums, taps=_SIDE)
    with loop(0, height) as row, loop(0, length, lanes()) as column:
        own = sums + row * column_span + column
        mixing.mix_grid(
            mix,
            mix,
            lambda i, j: (own + sum_part * (j + i * POINTS)).load(),
            lambda i, j, total: (own + sum_part * (i * _TAPS + j)).store(total),
        )
    with loop(0, _TAPS**2) as tap:
        row = (matrix * _TAPS**2 + tap) * rows + first_row
        sink.put(sums + tap * sum_part, column_span, row, height, first_column, length)


def _work(plan: Plan, shape: Shape, tiles: int) -> int:
    (outputs, channels), planes = shape[:2], math.prod(shape[2:-2])
    mixes = tiles * (1 / min(channels, _MOST_CHANNELS) + 1 / min(outputs, _MOST_OUTPUTS)) + 2
    return int(planes * channels * divided_up(outputs, plan.lanes) * (_GRID * tiles * 1.2 + 300 * mixes))


def _tile_count(shape: Shape, dilations: Shape) -> int:
    return tile_count(shape, (1, _TAPS, _TAPS)[-len(dilations) :], dilations)


def pays(plan: Plan, shape: Shape, sliding: Sliding, pulled: Shape) -> bool:
    """Whether the method suits a filter of `shape`, and is quicker for a cotangent of the shape `pulled`."""
    if shape[2:][-2:] != (_TAPS, _TAPS) or sliding.strides[-2:] != (1, 1) or min(shape[:2]) < 16:
        return False
    direct = math.prod(pulled[:-1]) * math.prod(shape[1:]) * divided_up(shape[0], plan.lanes)
    return _work(plan, shape, _tile_count(pulled, sliding.dilations)) < 0.8 * direct


def filter_gradient(plan: Plan, x: View, cotangent: View, shape: Shape, sliding: Sliding) -> Tensor:
    """Returns `[*window, channels, outputs]` for a filter of `shape`."""
    (outputs, channels), window, sizes, rank = shape[:2], shape[2:], cotangent.shape[1:], x.ndim - 2
    tiles = _tile_count(cotangent.shape, sliding.dilations)
    planes = math.prod(window[:-2])
    width = best_width(outputs, plan.target)
    row_span = rounded_up(
        divided_up(channels, divided_up(channels, _MOST_CHANNELS)), tile_rows(width, plan.target)
    )
    column_span = rounded_up(divided_up(outputs, divided_up(outputs, _MOST_OUTPUTS)), width)
    tasks = planes * divided_up(channels, row_span) * divided_up(outputs, column_span)
    work = _work(plan, shape, tiles)
    parts, tile_span = split_sum(tiles, tasks, work, 2 * _CHUNK)
    pitches, order, zeros = (_odd_lines(row_span), _odd_lines(column_span)), tuple(range(rank)), (0,) * rank
    parts_size = _CHUNK * sum(pitches) + (row_span + MOST_ROWS) * column_span + 3 * FLOATS_IN_LINE

    def produce(sink: Sink) -> None:
        plan.run(
            winograd_products.variant(),
            parts * tasks,
            work,
            sum(pitches) + _GRID * parts_size + 2 * (row_span + MOST_ROWS),
            x=x,
            x_geometry=geometry_of(x, order, window, sizes, sliding, zeros),
            cotangent=cotangent,
            cotangent_geometry=geometry_of(
                cotangent, order, window, sizes, Sliding((1,) * rank, sliding.dilations, zeros), zeros
            ),
            planes=planes,
            tiles=tiles,
            tile_span=tile_span,
            rows=channels,
            row_span=row_span,
            columns=outputs,
            column_span=column_span,
            width=width,
            left_pitch=pitches[0],
            right_pitch=pitches[1],
            tiling=tiling(channels, width, plan.target, is_spread=True),
            sink=sink.record(),
        )

    return total_of(plan, produced((parts, *window, channels, outputs), produce))
