"""Sums, maxima and minima over axes. The order of a sum follows from the sizes alone."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jirx.kernels.chains import copying, of_floats
from jirx.kernels.machine.language import (
    Int,
    Variable,
    Vector,
    constant,
    lanes,
    loop,
    select,
    smaller,
    vectors_of,
)
from jirx.kernels.machine.routines import Kernel, Record, Task
from jirx.kernels.pending import (
    Tensor,
    dense,
    is_plain_map,
    layout_of,
    mapped,
    produced,
    require_floats,
    reshaped,
    stored,
    transposed,
)
from jirx.kernels.plans import Plan
from jirx.kernels.sinks import FOLDS, Sink, SinkRecord, Source, SourceRecord
from jirx.kernels.views import Shape, View, divided_up, inverse, rounded_up

# No more terms than this are added one after another. That bounds the rounding error, and makes tasks.
_CHUNK = 256
# So many terms are computed at a time, and at most so many of one row.
_BATCH_FLOATS, _WIDEST = 4096, 1024


def fold_row(kind: str, columns: Int, term: Callable[[Int, Vector | None], Vector]) -> Vector:
    """Writes the reduction of a row, given the code for the vector at a place. Every lane has the result."""
    combine, neutral = FOLDS[kind]
    total = Variable(constant(neutral))
    with loop(0, columns, _CHUNK * lanes()) as start:
        part = Variable(constant(neutral))
        for place, mask in vectors_of(smaller(columns - start, _CHUNK * lanes())):
            vector = term(start + place, mask)
            part.value = combine(part.value, vector if mask is None else select(mask, vector, neutral))
        total.value = combine(total.value, part.value)
    return total.value.across(combine)


@Kernel
def reduce_rows(
    task: Task,
    source: SourceRecord,
    rows: Int,
    columns: Int,
    width: Int,
    batch_rows: Int,
    pieces: Int,
    sink: SinkRecord,
    *,
    kind: str,
) -> None:
    """Reduces each `width` columns of each row to one number. To the sink, the rows are columns."""
    across, terms, results = columns.divided_up(width), task.local, task.local + batch_rows * width
    with loop(*task.share(pieces)) as piece:
        first, column = piece // across * batch_rows, piece % across * width
        count, length = smaller(rows - first, batch_rows), smaller(columns - column, width)
        source.get(terms, width, first, count, column, length)
        with loop(0, count) as index:
            total = fold_row(kind, length, lambda place, mask: (terms + index * width + place).load())
            (results + index).store_first_lane(total)
        sink.put(results, 0, piece % across, 1, first, count)


@Kernel
def reduce_columns(
    task: Task,
    sources: Record,
    source_count: Int,
    rows: Int,
    columns: Int,
    width: Int,
    batch_rows: Int,
    pieces: Int,
    sink: SinkRecord,
    *,
    kind: str,
) -> None:
    """Reduces each chunk of the rows of each matrix to one row for each source, `width` columns at a time."""
    across, chunks, totals = columns.divided_up(width), rows.divided_up(_CHUNK), task.local
    with loop(*task.share(pieces)) as piece:
        chunk, column = piece // across, piece % across * width
        first, length = chunk % chunks * _CHUNK, smaller(columns - column, width)
        end = smaller(first + _CHUNK, rows)
        with loop(0, source_count * width, lanes()) as place:
            (totals + place).store(constant(FOLDS[kind][1]))
        with loop(first, end, batch_rows) as batch, loop(0, source_count) as index:
            source, count = sources.read(index, SourceRecord), smaller(end - batch, batch_rows)
            source.get(totals + index * width, 0, chunk // chunks * rows + batch, count, column, length)
        sink.put(totals, width, chunk * source_count, source_count, column, length)


def reduce(plan: Plan, x: Tensor, axes: Sequence[int], kind: str) -> Tensor:
    """Reduces axes to size 1. `kind` is "sum", "mean", "max" or "min". A chain before it fuses too."""
    return reduce_together(plan, [x], axes, kind)[0]


def reduce_together(plan: Plan, tensors: Sequence[Tensor], axes: Sequence[int], kind: str) -> list[Tensor]:
    """Reduces tensors of one shape. If that is across rows, what they have in common is read once."""
    require_floats(*tensors)
    x = tensors[0]
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 1:
        return list(tensors)
    if kind == "mean":
        totals, divisor = reduce_together(plan, tensors, axes, "sum"), plan.constant(np.float32(count))
        return [mapped(plan, of_floats(lambda x, y: x / y), [total, divisor]) for total in totals]
    # The innermost axes in memory become the columns, whether they are reduced or kept.
    order = list(layout_of(x).order)
    by_rows, split = order[-1] in axes, len(order) - 1
    while split and (order[split - 1] in axes) == by_rows:
        split -= 1
    is_inner = (lambda axis: axis in axes) if by_rows else (lambda axis: axis in order[split:])
    arranged = tuple(sorted(order, key=lambda axis: (is_inner(axis), axis in axes)))
    outer = tuple(x.shape[axis] for axis in arranged if not is_inner(axis))
    sources = [_source(plan, y, arranged, (*outer, x.size // math.prod(outer))) for y in tensors]
    results = [_rows(plan, s, kind) for s in sources] if by_rows else _columns(plan, sources, count, kind)
    kept = tuple(1 if axis in axes else x.shape[axis] for axis in arranged)
    return [transposed(reshaped(plan, result, kept), inverse(arranged)) for result in results]


def _source(plan: Plan, x: Tensor, order: Shape, shape: Shape) -> Source:
    chain, operands = (x.chain, x.operands) if is_plain_map(x) else (copying("float32"), (stored(plan, x),))
    views = [view.transpose(order).reshaped(shape) for view in operands]
    if all(view is not None and view.column_stride in (0, 1) for view in views):
        return Source(chain, tuple(views))  # type: ignore[arg-type]
    return Source(
        copying("float32"),
        (dense(plan, transposed(x if is_plain_map(x) else operands[0], order)).reshape(shape),),
    )


def _planned(
    plan: Plan, kernel: Kernel, sources: Sequence[Source], kind: str, shape: Shape, **sizes: int
) -> Tensor:
    terms = sources[0].operands[0]
    vectors = terms.size // terms.shape[-1] * divided_up(terms.shape[-1], plan.lanes)
    work = vectors * sum(len(source.chain.code.steps) + 6 for source in sources)
    local = (sizes["batch_rows"] + len(sources)) * (sizes["width"] + 1)
    tasks = plan.task_count(work, sizes["pieces"])

    def produce(sink: Sink) -> None:
        records = [source.record(kind if kernel is reduce_columns else None) for source in sources]
        given = {"source": records[0], "sources": records, "source_count": len(records), **sizes}
        plan.run(
            kernel.variant(kind=kind),
            tasks,
            work,
            local,
            **given,
            columns=terms.shape[-1],
            sink=sink.record(),
        )

    return produced(shape, produce)


def _rows(plan: Plan, source: Source, kind: str) -> Tensor:
    *outer, columns = source.operands[0].shape
    rows, width = math.prod(outer), min(rounded_up(columns, plan.lanes), _BATCH_FLOATS)
    across, batch_rows = divided_up(columns, width), _BATCH_FLOATS // width
    sizes = {
        "rows": rows,
        "width": width,
        "batch_rows": batch_rows,
        "pieces": divided_up(rows, batch_rows) * across,
    }
    return reduce(plan, _planned(plan, reduce_rows, [source], kind, (across, rows), **sizes), [0], kind)


def _columns(plan: Plan, sources: Sequence[Source], rows: int, kind: str) -> Sequence[Tensor]:
    terms: View = sources[0].operands[0]
    columns, chunks = terms.shape[-1], divided_up(rows, _CHUNK)
    count, width = terms.size // (rows * columns), min(rounded_up(columns, plan.lanes), _WIDEST)
    pieces, shape = count * chunks * divided_up(columns, width), (count, chunks, len(sources), columns)
    sizes = {"rows": rows, "width": width, "batch_rows": _BATCH_FLOATS // width, "pieces": pieces}
    totals = reduce(plan, _planned(plan, reduce_columns, sources, kind, shape, **sizes), [1], kind)
    if len(sources) == 1:
        return [totals]
    view = stored(plan, totals)
    return [view.cut(2, index, index + 1) for index in range(len(sources))]
