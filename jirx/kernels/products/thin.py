"""The product of a few rows with a matrix that was not packed ahead. Packing it would take longer."""

from jirx.kernels.machine.language import Int, Pointer, integer, loop, smaller, stack
from jirx.kernels.machine.routines import Kernel, Task, Words
from jirx.kernels.nests import nest, rows_of
from jirx.kernels.plans import Plan
from jirx.kernels.products.tiles import (
    MOST_ROWS,
    Factors,
    Tiling,
    best_width,
    one_tap,
    repeat_last_start,
    tiling,
)
from jirx.kernels.sinks import Sink, SinkRecord
from jirx.kernels.views import View, divided_up

# So many rows of the matrix are read side by side, each from left to right, as memory likes.
_STREAMS = 8
# The sums of a task stay in the cache.
_MOST_PANELS = 128


@Kernel
def thin_product(
    task: Task,
    left: Pointer,
    left_rows: Words,
    right: Pointer,
    pitch: Int,
    rows: Int,
    depth: Int,
    columns: Int,
    width: Int,
    tiling: Tiling,
    sink: SinkRecord,
) -> None:
    first, end = task.share(columns.divided_up(width))
    taps = one_tap()
    starts = stack(2 * MOST_ROWS, "int64")
    with rows_of(left_rows, integer(0), rows) as (index, offset):
        starts[index] = offset
    repeat_last_start(starts, rows)

    def panel_at(number: Int) -> tuple[Int, Pointer]:
        """The first column of a panel, and its sums. The last panel overlaps the one before it."""
        return smaller(number * width, columns - width), task.local + (number - first) * width * MOST_ROWS

    with loop(0, depth, _STREAMS) as k, loop(first, end) as number:
        column, sums = panel_at(number)
        weights = right + k * pitch + column
        factors = Factors(left + k, starts, 1, weights, pitch, taps, smaller(depth - k, _STREAMS))
        tiling.multiply(factors, rows, sums, width, weights, adds=k)
    with loop(first, end) as number:
        column, sums = panel_at(number)
        repeated = number * width - column
        sink.put(sums + repeated, width, integer(0), rows, number * width, width - repeated)


def suits(plan: Plan, left: View, right: View) -> bool:
    is_wide = right.column_stride == 1 and right.shape[1] >= 8 * plan.lanes
    return right.dtype == "float32" and is_wide and left.size <= MOST_ROWS * left.shape[-1]


def multiply(plan: Plan, left: View, right: View, sink: Sink) -> None:
    (depth, columns), rows = right.shape, left.size // left.shape[-1]
    width = best_width(columns, plan.target)
    panels, work = divided_up(columns, width), max(rows, 4) * right.size // plan.lanes
    tasks = max(plan.task_count(work, min(plan.threads, panels)), divided_up(panels, _MOST_PANELS))
    plan.run(
        thin_product.variant(),
        tasks,
        work,
        (divided_up(panels, tasks) + 1) * width * MOST_ROWS,
        left=left,
        left_rows=nest(left.shape[:-1], left.strides[:-1]),
        right=right,
        pitch=right.strides[0],
        rows=rows,
        depth=depth,
        columns=columns,
        width=width,
        tiling=tiling(rows, width, plan.target),
        sink=sink.record(),
    )
