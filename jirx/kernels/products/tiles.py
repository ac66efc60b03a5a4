"""The inner loop of every product: a tile of results that stays in registers while the factors go by."""

from typing import Any, NamedTuple

from jirx.kernels.machine.language import (
    Int,
    Pointer,
    Variable,
    constant,
    integer,
    lanes,
    loop,
    stack,
    when,
)
from jirx.kernels.machine.routines import Record, Routine, Words
from jirx.kernels.machine.targets import Target
from jirx.kernels.views import divided_up, remembered

# By the number of registers, and then by the vectors in a row of a tile: its rows.
_ROWS = {32: {1: 12, 2: 12, 3: 8, 4: 6}, 16: {1: 12, 2: 6, 3: 4}}
# How much slower than the best shape a narrow tile is, as it loads more for each multiplication.
_SLOWDOWN = {1: 1.3, 2: 1.04, 3: 1.01, 4: 1.0}
MOST_ROWS = 12


@remembered
def best_width(columns: int, target: Target, most_vectors: int = 4) -> int:
    """The width of the tiles that cover so many columns soonest."""
    choices = (vectors for vectors in _ROWS[target.registers] if vectors <= most_vectors)
    return target.lanes * min(choices, key=lambda n: divided_up(columns, n * target.lanes) * n * _SLOWDOWN[n])


def tile_rows(width: int, target: Target) -> int:
    return _ROWS[target.registers][width // target.lanes]


@remembered
def tiling(
    rows: int, width: int, target: Target, is_spread: bool = False, most: int = MOST_ROWS
) -> list[Any]:
    """What a kernel takes as a `Tiling`, for blocks of whole tiles that together have so many rows.

    Only with `is_spread` may the elements of a row of the left factor lie apart.
    """
    full, vectors = min(tile_rows(width, target), most), width // target.lanes
    rest = min(height for height in (1, 2, 4, 8, full) if height >= (rows % full or full))
    variants = (
        tiles.variant(height=height, vectors=vectors, is_spread=is_spread)
        for height in (full if rows >= full else rest, rest)
    )
    return [*variants, full]


class Factors(NamedTuple):
    """A product, as a sum over taps and over `depth` elements for each.

    Row i of the left factor starts at `left + starts[i]`, and its elements lie `step` apart.
    `taps` has a count, and then a pair of offsets for
    each tap: one into every row of the left factor, and one into the right factor, whose rows lie
    `pitch` apart.
    """

    left: Pointer
    starts: Pointer
    step: Int | int
    right: Pointer
    pitch: Int | int
    taps: Pointer
    depth: Int


class Tiling(Record):
    """The tiles for most rows and for the last few, and the height of the former."""

    @property
    def height(self) -> Int:
        return self[2]

    def multiply(
        self,
        factors: Factors,
        rows: Int,
        out: Pointer,
        out_pitch: Int,
        ahead: Pointer,
        pace: Int | int = 0,
        adds: Int | int = 0,
    ) -> None:
        """Writes, or `adds`, a product one tile wide. `starts` and `out` need `MOST_ROWS` rows to spare.

        Memory from `ahead` on is fetched meanwhile, `pace` floats for each row of the right factor.
        """
        whole = rows // self.height * self.height
        for place, first, count in ((0, integer(0), whole), (1, whole, rows - whole)):
            with when(count > 0):
                tiles.call(
                    self.pointer(place),
                    **factors._replace(starts=factors.starts + first)._asdict(),
                    rows=count,
                    out=out + first * out_pitch,
                    out_pitch=out_pitch,
                    adds=adds,
                    ahead=ahead + first // self.height * factors.taps[0] * factors.depth * pace,
                    pace=pace,
                )


def one_tap() -> Pointer:
    """The `taps` of a plain matrix product."""
    taps = stack(3, "int64")
    taps[0], taps[1], taps[2] = 1, 0, 0
    return taps


def repeat_last_start(starts: Pointer, rows: Int) -> None:
    """A tile that overhangs the last row computes that row again."""
    for spare in range(MOST_ROWS):
        starts[rows + spare] = starts[rows - 1]


@Routine
def tiles(
    left: Pointer,
    starts: Words,
    step: Int,
    right: Pointer,
    pitch: Int,
    taps: Words,
    depth: Int,
    rows: Int,
    out: Pointer,
    out_pitch: Int,
    adds: Int,
    ahead: Pointer,
    pace: Int,
    *,
    height: int,
    vectors: int,
    is_spread: bool,
) -> None:
    fetched = Variable(ahead)
    with loop(0, rows, height) as first:
        sums = [[Variable(constant(0)) for _ in range(vectors)] for _ in range(height)]

        def places() -> list[tuple[Pointer, Variable[Any]]]:
            rows = ((out + (first + index) * out_pitch, row) for index, row in enumerate(sums))
            return [(start + i * lanes(), total) for start, row in rows for i, total in enumerate(row)]

        with when(adds > 0):
            for place, total in places():
                total.value = place.load()
        with loop(0, taps[0]) as tap:
            inputs = [left + taps[2 * tap + 1] + starts[first + index] for index in range(height)]
            weights = Variable(right + taps[2 * tap + 2])
            with loop(0, depth) as k:
                factors = [(weights.value + index * lanes()).load() for index in range(vectors)]
                fetched.value.prefetch()
                for start, row in zip(inputs, sums, strict=True):
                    x = (start + (k * step if is_spread else k)).broadcast()
                    for total, factor in zip(row, factors, strict=True):
                        total.value += x * factor
                weights.value += pitch
                fetched.value += pace
        for place, total in places():
            place.store(total.value)
