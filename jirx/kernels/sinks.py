"""Where the values of a kernel go, and where those of a reduction come from.

A kernel computes a small block in its thread's own memory and hands that to a sink. The sink applies the
elementwise chain that follows, and writes the result with any strides. So every kernel fuses with every
chain, and can write straight into a concatenation, while neither is compiled for the other.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jirx.kernels.chains import Chain, Code
from jirx.kernels.machine import functions
from jirx.kernels.machine.language import Int, Pointer, Vector, loop, vectors_of
from jirx.kernels.machine.routines import Record, Routine
from jirx.kernels.nests import lines, nest
from jirx.kernels.views import View

# The words of a record. Then follow the address and the column stride of each tensor, and the numbers.
_ROUTINE, _NEST, _TENSORS = range(3)
# A larger operand is in no near cache, and a narrow block of it is not what the CPU would fetch by itself.
_UNCACHED = 1 << 20
# For each kind of reduction: how two values combine, and the value that changes nothing.
FOLDS: dict[str, tuple[Callable[[Vector, Vector], Vector], float]] = {
    "sum": (operator.add, 0.0),
    "max": (functions.maximum, -math.inf),
    "min": (functions.minimum, math.inf),
}


class Sink(NamedTuple):
    """`out = chain(values, *operands)`. All have one shape, whose last axis is the columns of the kernel.

    If the operands are all that the chain takes, there are no values.
    """

    chain: Chain
    out: View
    operands: tuple[View, ...] = ()

    def viewed(self, change: Callable[[View], View]) -> "Sink":
        """The sink for a part of the result, or for another order of it."""
        return Sink(self.chain, change(self.out), tuple(map(change, self.operands)))

    def record(self) -> list[Any]:
        """What a kernel takes as a `SinkRecord`."""
        assert self.out.column_stride == 1
        return _record(self.chain, self.operands, [self.out])


class Source(NamedTuple):
    """`values = chain(*operands)`, which a kernel asks for block by block."""

    chain: Chain
    operands: tuple[View, ...]

    def record(self, fold: str | None = None) -> list[Any]:
        """What a kernel takes as a `SourceRecord`. With one of the `FOLDS`, it adds to what is there."""
        return _record(self.chain, self.operands, [], fold)


def _record(chain: Chain, operands: Sequence[View], outs: list[View], fold: str | None = None) -> list[Any]:
    views = [*operands, *outs]
    reads = tuple([_way_to_read(view, len(chain.inputs) > len(operands)) for view in operands])
    routine = run_chain.variant(code=chain.code, reads=reads, has_out=bool(outs), fold=fold)
    rows = nest(views[0].shape[:-1], *[view.strides[:-1] for view in views])
    return [
        routine,
        rows,
        *[word for view in views for word in (view, view.column_stride)],
        *chain.number_words,
    ]


def _way_to_read(view: View, in_blocks: bool) -> str:
    if not any(view.strides):
        return "once"
    if view.column_stride == 1:
        is_far = in_blocks and view.size >= _UNCACHED and view.unrepeated().size >= _UNCACHED
        return "from afar" if is_far else "side by side"
    return "apart" if view.column_stride else "for each row"


class _ChainRecord(Record):
    def _run(
        self, values: Pointer, pitch: Int | int, row: Int, rows: Int | int, column: Int | int, columns: Int
    ) -> None:
        """Runs the chain for a block, whose rows lie `pitch` apart in `values`."""
        block = {"row": row, "rows": rows, "column": column, "columns": columns}
        run_chain.call(self.pointer(_ROUTINE), record=self, values=values, pitch=pitch, **block)


class SinkRecord(_ChainRecord):
    put = _ChainRecord._run


class SourceRecord(_ChainRecord):
    get = _ChainRecord._run


@Routine
def run_chain(
    record: Record,
    values: Pointer,
    pitch: Int,
    row: Int,
    rows: Int,
    column: Int,
    columns: Int,
    *,
    code: Code,
    reads: tuple[str, ...],
    has_out: bool,
    fold: str | None,
) -> None:
    inputs = code.dtypes("input")
    takes_values = len(inputs) > len(reads)
    dtypes = [*inputs[takes_values:], *[code.dtype] * has_out]
    steps = [record[_TENSORS + 2 * index + 1] for index in range(len(dtypes))]
    corners = [record.pointer(_TENSORS + 2 * i, dtype) + column * steps[i] for i, dtype in enumerate(dtypes)]
    after = record.words + (_TENSORS + 2 * len(dtypes))
    numbers = [(after + index).of(dtype).broadcast() for index, dtype in enumerate(code.dtypes("number"))]
    held: dict[int, Vector] = {i: corners[i].broadcast() for i, way in enumerate(reads) if way == "once"}

    with lines(record.pointer(_NEST, "int64"), len(dtypes), row, rows) as line:
        firsts = [corner + offset for corner, offset in zip(corners, line.offsets, strict=True)]
        with loop(0, line.length) as index:
            starts = [first + index * stride for first, stride in zip(firsts, line.strides, strict=True)]
            held |= {i: starts[i].broadcast() for i, way in enumerate(reads) if way == "for each row"}
            block = values + (line.done + index) * pitch
            for place, mask in vectors_of(columns):
                vectors = [(block + place).load(mask)] if takes_values else []
                for i, way in enumerate(reads):
                    if way == "from afar":
                        (starts[i] + place + rows * line.strides[i]).prefetch()
                    if way == "apart":
                        vectors.append((starts[i] + place * steps[i]).gather(steps[i], mask))
                    else:
                        vectors.append(held[i] if i in held else (starts[i] + place).load(mask))
                out, result = (starts[-1] if has_out else block) + place, code.evaluate(vectors, numbers)
                if fold:  # That memory is the kernel's own, in whole vectors.
                    out.store(FOLDS[fold][0](out.load(), result))
                else:
                    out.store(result, mask)
