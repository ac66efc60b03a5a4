"""The steps of LSTM and GRU layers. A task takes some samples of one direction through all of time."""

from collections.abc import Sequence
from typing import NamedTuple

from jirx.kernels.lookup import Fault, report
from jirx.kernels.machine.functions import logistic, tanh
from jirx.kernels.machine.language import (
    Int,
    Pointer,
    Vector,
    constant,
    either,
    loop,
    select,
    smaller,
    vectors_of,
    when,
)
from jirx.kernels.machine.routines import Kernel, Record, Task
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
from jirx.kernels.views import View, divided_up, rounded_up

GATES = {"LSTM": 4, "GRU": 3}


class Direction(NamedTuple):
    """One direction of one layer. All views are dense, but for the pitch of `out`.

    Attributes:
      projected: What the input and its bias add to the gates, `[time, batch, gates * hidden]`.
      panels: The weights of the hidden state.
      bias: The bias of the hidden state.
      hidden: The state, `[batch, hidden]`, which is updated in place.
      memory: Likewise the cell of an LSTM. A GRU does not touch it.
      out: `[time, batch, hidden]`.
    """

    projected: View
    panels: View
    bias: View
    hidden: View
    memory: View
    out: View


def _lstm(
    x: Sequence[Vector], h: Sequence[Vector], hidden: Pointer, memory: Pointer, mask: Vector | None
) -> Vector:
    entering, keeping, candidate, leaving = map(Vector.__add__, x, h)
    memory.store(kept := logistic(keeping) * memory.load(mask) + logistic(entering) * tanh(candidate), mask)
    return logistic(leaving) * tanh(kept)


def _gru(
    x: Sequence[Vector], h: Sequence[Vector], hidden: Pointer, memory: Pointer, mask: Vector | None
) -> Vector:
    candidate = tanh(x[2] + logistic(x[0] + h[0]) * h[2])
    return candidate + logistic(x[1] + h[1]) * (hidden.load(mask) - candidate)


@Kernel
def recurrence(
    task: Task,
    directions: Record,
    lengths: Pointer,
    fault: Pointer,
    code: Int,
    steps: Int,
    batch: Int,
    span: Int,
    size: Int,
    width: Int,
    out_pitch: Int,
    tiling: Tiling,
    *,
    mode: str,
    length_dtype: str,
) -> None:
    parts, columns = batch.divided_up(span), size * GATES[mode]
    direction, first = task.number // parts, task.number % parts * span
    words = Record(directions.pointer(direction, "int64"), directions.bases)
    projected, weights, bias, hidden, memory, out = map(words.pointer, range(len(Direction._fields)))
    panel_stride, weight_pitch = words[len(Direction._fields)], words[len(Direction._fields) + 1]
    panels, count = columns.divided_up(width), smaller(batch - first, span)
    gates, pitch = task.local, panels * width
    starts, taps = (gates + (span + MOST_ROWS) * pitch).of("int64"), one_tap()
    with loop(0, count) as row:
        starts[row] = (first + row) * size
        with when(lengths.of(length_dtype)[first + row] < 0):
            report(fault, code)
    repeat_last_start(starts, count)

    with loop(0, steps) as step:
        with loop(0, panels) as number:
            # Every other step reads the panels backwards, and so begins with those still in the cache.
            panel = select((step % 2).equals(0), number, panels - 1 - number)
            right = weights + panel * panel_stride
            factors = Factors(hidden, starts, 1, right, weight_pitch, taps, size)
            tiling.multiply(factors, count, gates + panel * width, pitch, right)
        time = select(direction.equals(0), step, steps - 1 - step)
        with loop(0, count) as row:
            sample = first + row
            given, summed = projected + (time * batch + sample) * columns, gates + row * pitch
            result = out + (time * batch + sample) * out_pitch
            for is_active in either(time < lengths.of(length_dtype)[sample]):
                for place, mask in vectors_of(size):
                    state = constant(0)
                    if is_active:
                        offsets = [place + size * gate for gate in range(GATES[mode])]
                        x = [(given + offset).load(mask) for offset in offsets]
                        h = [(summed + offset).load(mask) + (bias + offset).load(mask) for offset in offsets]
                        own = sample * size + place
                        state = (_lstm if mode == "LSTM" else _gru)(x, h, hidden + own, memory + own, mask)
                        (hidden + own).store(state, mask)
                    (result + place).store(state, mask)


def run_layer(
    plan: Plan, mode: str, directions: Sequence[Direction], lengths: View, fault: Fault | None
) -> None:
    """Plans a layer. The second direction, if any, runs backwards. Past its length, a sample stands still.

    Without a `fault`, no length may be negative.
    """
    (steps, batch, size), (_, panels, _, _, width) = directions[0].out.shape, directions[0].panels.shape
    work = len(directions) * steps * max(batch, 4) * panels * width // plan.lanes * (size + 20)
    parts = divided_up(min(plan.task_count(work, plan.threads), batch * len(directions)), len(directions))
    span, height = divided_up(batch, parts), tile_rows(width, plan.target)
    height = divided_up(span, divided_up(span, height))  # A low last tile would be as slow as a full one.
    span = rounded_up(span, height)
    plan.run(
        recurrence.variant(mode=mode, length_dtype=lengths.dtype),
        len(directions) * divided_up(batch, span),
        work,
        (span + MOST_ROWS) * (panels * width + 2),
        directions=[[*one, one.panels.strides[1], one.panels.strides[3]] for one in directions],
        lengths=lengths,
        fault=fault.flag if fault else 0,
        code=fault.code if fault else 0,
        steps=steps,
        batch=batch,
        span=span,
        size=size,
        width=width,
        out_pitch=directions[0].out.strides[1],
        tiling=tiling(batch, width, plan.target, most=height),
    )
