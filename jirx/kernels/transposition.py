"""Copies floats between tensors whose elements lie side by side along different axes."""

import math
from collections.abc import Callable

from jirx.kernels.machine.language import (
    Int,
    Pointer,
    Vector,
    either,
    first_lanes,
    lanes,
    loop,
    smaller,
    when,
)
from jirx.kernels.machine.routines import Kernel, Task, Words
from jirx.kernels.machine.targets import FLOATS_IN_LINE
from jirx.kernels.nests import locate, nest
from jirx.kernels.plans import Plan
from jirx.kernels.views import View, divided_up, rounded_up

# Up to this many rows, as in a colour image or a channel shuffle, are woven together without a full square.
_FEW_ROWS = 4
# A piece reads part of a line from so many rows, which the cache still has for the next piece.
_BAND = 64


def _zipped(vectors: list[Vector]) -> list[Vector]:
    """Transposes a square of vectors: within blocks of 4 x 4, which is cheapest, and then the blocks."""
    for distance in (2, 1, 4, 8)[: int(math.log2(lanes()))]:
        pairs = [(vectors[index & ~distance], vectors[index | distance]) for index in range(lanes())]
        vectors = [x.shuffled(y, _picks(distance, index & distance)) for index, (x, y) in enumerate(pairs)]
    return vectors


def _picks(distance: int, side: int) -> list[int]:
    """The lanes of two vectors that make the first of a new pair, or with a `side` the second."""
    if distance < 4:  # One half of each block is interleaved with the same half of the other vector's.
        return [(lane & ~3) + 2 * bool(side) + lane % 4 // 2 + lane % 2 * lanes() for lane in range(lanes())]
    return [(lane & ~distance) + side + lanes() * bool(lane & distance) for lane in range(lanes())]


def _woven(vectors: list[Vector]) -> list[Vector]:
    """Returns the first lane of each vector, then the second of each, and so on."""
    count, results = len(vectors), []
    for start in range(0, count * lanes(), lanes()):
        sources = [divmod(place, count) for place in range(start, start + lanes())]
        result = vectors[0].shuffled(vectors[0], [lane for lane, _ in sources])
        for index in range(1, count):
            picks = [lanes() + lane if owner == index else i for i, (lane, owner) in enumerate(sources)]
            result = result.shuffled(vectors[index], picks)
        results.append(result)
    return results


@Kernel
def transposition(
    task: Task,
    x: Pointer,
    out: Pointer,
    matrices: Words,
    pieces: Int,
    rows: Int,
    columns: Int,
    x_pitch: Int,
    out_pitch: Int,
    *,
    few_rows: int | None,
) -> None:
    """Transposes matrices of `rows` by `columns`. Each task takes some pieces, one vector wide."""
    across, down = columns.divided_up(lanes()), rows.divided_up(_BAND)
    with loop(*task.share(pieces)) as piece:
        column, band = piece % across * lanes(), piece // across % down * _BAND
        x_offset, out_offset = locate(matrices, 2, piece // (across * down))
        source, destination = x + x_offset + column, out + out_offset + column * out_pitch
        width = smaller(columns - column, lanes())
        if few_rows:
            for is_whole in either(width.equals(lanes())):
                mask = None if is_whole else first_lanes(width)
                woven = _woven([(source + x_pitch * row).load(mask) for row in range(few_rows)])
                for index, vector in enumerate(woven):
                    mask = None if is_whole else first_lanes(width * few_rows - index * lanes())
                    (destination + index * lanes()).store(vector, mask)
        else:
            with loop(band, smaller(band + _BAND, rows), lanes()) as row:
                corner = source + row * x_pitch
                for r in range(lanes()):
                    (corner + x_pitch * r + 2 * FLOATS_IN_LINE).prefetch()
                square(lambda r: corner + x_pitch * r, destination + row, out_pitch, rows - row, width)


def square(
    row_at: Callable[[Int | int], Pointer], out: Pointer, out_pitch: Int | int, height: Int, width: Int
) -> None:
    """Transposes a vector from each of the first rows, or as much as there is of `height` by `width`."""
    for is_whole in either((height >= lanes()) & width.equals(lanes())):
        if is_whole:
            for column, vector in enumerate(_zipped([row_at(r).load() for r in range(lanes())])):
                (out + out_pitch * column).store(vector)
            continue
        # Rows past the end repeat the last one, and are masked when they are stored.
        inside, stored = first_lanes(width), first_lanes(smaller(height, lanes()))
        vectors = [row_at(smaller(height - 1, row)).load(inside) for row in range(lanes())]
        for column, vector in enumerate(_zipped(vectors)):
            with when(width > column):
                (out + out_pitch * column).store(vector, stored)


def suits(x: View, out: View) -> bool:
    """Whether `out` has elements side by side along its last axis, and `x` along another."""
    is_crossed = out.column_stride == 1 and x.column_stride not in (0, 1)
    return x.dtype == "float32" and is_crossed and _unit_axis(x) is not None


def _unit_axis(x: View) -> int | None:
    return next((axis for axis, size in enumerate(x.shape) if size > 1 and x.strides[axis] == 1), None)


def transpose(plan: Plan, x: View, out: View) -> None:
    """Plans a copy that `suits`."""
    axis = _unit_axis(x)
    order = [*(other for other in range(x.ndim - 1) if other != axis), x.ndim - 1, axis]
    x, out = x.transpose(order), out.transpose(order)  # type: ignore[arg-type]
    *outer, rows, columns = x.shape
    columns_of_vectors = math.prod(outer) * divided_up(columns, plan.lanes)
    few_rows = rows if rows <= _FEW_ROWS and out.strides[-1] == rows else None
    work = columns_of_vectors * (few_rows or rounded_up(rows, plan.lanes)) * 10
    pieces = columns_of_vectors * divided_up(rows, _BAND)
    tasks = plan.task_count(work, pieces)
    plan.run(
        transposition.variant(few_rows=few_rows),
        tasks,
        work,
        x=x,
        out=out,
        matrices=nest(tuple(outer), x.strides[:-2], out.strides[:-2]),
        pieces=pieces,
        rows=rows,
        columns=columns,
        x_pitch=x.strides[-2],
        out_pitch=out.strides[-1],
    )
