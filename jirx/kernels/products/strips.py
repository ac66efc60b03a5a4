"""The inner loop of a product whose left factor is largely zeros, as it is after a ReLU.

One row at a time meets a strip of columns, and only its nonzero elements are multiplied. The others would add
nothing, so the sums are those of `tiles`. Each multiplication loads a weight, which is quick only from the
first-level cache. So a chunk of the strip is copied there, and all rows meet it before the next.
"""

from collections.abc import Callable
from typing import Any

from jirx.kernels.machine.language import (
    Flag,
    Int,
    Pointer,
    Variable,
    Vector,
    constant,
    either,
    integer,
    lanes,
    loop,
    loop_while,
    select,
    smaller,
    stack,
    vectors_of,
    when,
)
from jirx.kernels.machine.routines import Record, Routine, Words
from jirx.kernels.machine.targets import FLOATS_IN_LINE, Target
from jirx.kernels.products.tiles import Factors
from jirx.kernels.views import divided_up, remembered

# The depth of a chunk and the most vectors in a strip, which together fill most of the cache. By the lanes.
_SHAPES = {8: (64, 12), 16: (48, 9)}
_MOST_VECTORS = 12
# Strips are chosen if they should take at most this share of the time of tiles. Wider loads are less certain.
_GAIN = {8: 0.95, 16: 0.85}
# So many vectors of the left factor are looked at, in a task of at least so many multiplications.
_SAMPLES, _LEAST_WORK = 64, 30_000
NO_STRIPS = [0, 0]


def chunk_depth() -> int:
    return _SHAPES.get(lanes(), _SHAPES[8])[0]


@remembered
def stripping(rows: int, taps: int, depth: int, columns: int, target: Target) -> list[Any]:
    """What a kernel takes as its `Strips`, if each task has a product of these sizes."""
    total = divided_up(columns, target.lanes)
    is_worth_a_look = depth >= target.lanes and rows * taps * depth * total >= _LEAST_WORK
    if not (is_worth_a_look and target.is_x86 and target.lanes in _SHAPES):
        return NO_STRIPS
    chunk, most = _SHAPES[target.lanes]
    vectors = min(range(most, 3, -1), key=lambda n: divided_up(total, n) * (max(n, 7) + 4))
    # The time for one element in one strip, in multiplications: to start each chunk and to copy it, and then,
    # unless it is zero, to load it and the weights, or to wait for the element before.
    fixed, for_nonzero = 96 * divided_up(depth, chunk) / depth + 4 * vectors / rows, max(vectors + 1, 8)
    nonzeros = (_GAIN[target.lanes] * total / divided_up(total, vectors) - fixed) / for_nonzero
    if nonzeros < 0.25:
        return NO_STRIPS
    return [int(nonzeros * _SAMPLES * target.lanes), vectors * target.lanes, strips.variant(vectors=vectors)]


class Strips(Record):
    """The most nonzero samples at which strips pay, their width, and their routine."""

    @property
    def width(self) -> Int:
        return self[1]

    def pay(self, sample: Callable[..., Pointer], *bounds: Int) -> Flag:
        """`sample` takes a number below each bound to the place of a vector of the left factor."""
        nonzeros = Variable(integer(0))
        with when(self[0] > 0), loop(0, _SAMPLES) as index:
            # Each number walks through its range at a pace of its own.
            paces = zip((1, 23, 37), bounds, strict=False)
            place = sample(*(index * pace % _SAMPLES * bound // _SAMPLES for pace, bound in paces))
            nonzeros.value += _marks(place.load()).bit_count()
        return nonzeros.value < self[0]

    def multiply(
        self,
        factors: Factors,
        rows: Int,
        offset_of: Callable[[Int], Int],
        columns: Int,
        out: Pointer,
        ahead: Pointer,
        adds: Int | int = 0,
    ) -> None:
        """Writes, or `adds`, a product one strip wide. `out` needs a row to spare, and `starts` three.

        `offset_of` locates a column in a row of the right factor. The next call's right factor is `ahead`.
        """
        left, starts, _, right, pitch, taps, depth = factors
        offsets, chunk = stack(_MOST_VECTORS, "int64"), chunk_depth()
        with loop(0, _MOST_VECTORS) as index:
            offsets[index] = offset_of(smaller(index, (columns - 1) // lanes()) * lanes())
        with loop(0, taps[0]) as tap, loop(0, depth, chunk) as k:
            weights = right + taps[2 * tap + 2] + k * pitch
            length, is_last = smaller(depth - k, chunk), (k + chunk >= depth) & (tap + 1).equals(taps[0])
            strips.call(
                self.pointer(2),
                left=left + taps[2 * tap + 1] + k,
                starts=starts,
                rows=rows,
                depth=length,
                right=weights,
                pitch=pitch,
                offsets=offsets,
                out=out,
                adds=tap + k + adds,
                ahead=select(is_last, ahead, weights + length * pitch),
            )

    def are_right(self, out: Pointer, rows: Int, columns: Int) -> Flag:
        """Zero times an infinite or NaN weight is not nothing. With such a weight, tiles must do it again."""
        probe = Variable(constant(0))
        for place, mask in vectors_of(columns):
            probe.value += (out + rows * self.width + place).load(mask) * 0
        return ~probe.value.is_nan().any()


def _marks(x: Vector) -> Int:
    return (~x.equals(0)).as_bits()


@Routine
def strips(
    left: Pointer,
    starts: Words,
    rows: Int,
    depth: Int,
    right: Pointer,
    pitch: Int,
    offsets: Words,
    out: Pointer,
    adds: Int,
    ahead: Pointer,
    *,
    vectors: int,
) -> None:
    """Multiplies one chunk. In the row after the last, it sums the weights."""
    width, chunk = vectors * lanes(), chunk_depth()
    near, sums = stack(chunk * width), [Variable(constant(0)) for _ in range(vectors)]
    places = range(0, width, lanes())

    def begin(row: Int) -> None:
        for is_begun in either(adds > 0):
            for place, total in zip(places, sums, strict=True):
                total.value = (out + row * width + place).load() if is_begun else constant(0)

    def end(row: Int) -> None:
        for place, total in zip(places, sums, strict=True):
            (out + row * width + place).store(total.value)

    def nonzeros_of(row: Int) -> Int:
        start, bits = left + starts[row], Variable(integer(0))
        for is_whole in either(depth.equals(chunk)):
            unrolled = [(integer(k), None) for k in range(0, chunk, lanes())]
            for place, mask in unrolled if is_whole else vectors_of(depth):
                bits.value |= _marks((start + place).load(mask)) << place
        return bits.value

    begin(rows)
    with loop(0, depth) as k:
        source = right + k * pitch
        for index, (place, total) in enumerate(zip(places, sums, strict=True)):
            (near + k * width + place).store(weights := (source + offsets[index]).load())
            total.value += weights
    end(rows)

    coming, fetched, owed = Variable(nonzeros_of(integer(0))), Variable(integer(0)), Variable(integer(0))
    with loop(0, rows) as row:
        owed.value += depth  # The next chunk is fetched at an even pace.
        with loop_while(lambda: owed.value >= rows):
            source = ahead + fetched.value * pitch
            for index in range(0, vectors, FLOATS_IN_LINE // lanes()):
                (source + offsets[index]).prefetch()
            fetched.value += 1
            owed.value -= rows
        for place in range(0, chunk, FLOATS_IN_LINE):
            (left + starts[row + 3] + place).prefetch()
        start, rest = left + starts[row], Variable(coming.value)
        coming.value = nonzeros_of(row + 1)
        begin(row)
        with loop_while(lambda: ~rest.value.equals(0)):
            k = rest.value.lowest_bit()
            x, row_of_weights = (start + k).broadcast(), near + k * width
            for place, total in zip(places, sums, strict=True):
                total.value += x * (row_of_weights + place).load()
            rest.value &= rest.value - 1
        end(row)
