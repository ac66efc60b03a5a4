"""The steps of LSTM and GRU layers. A task takes some samples of one direction through all of time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jirx.kernels.lookup import Fault, report
from jirx.kernels.machine.functions import logistic, tanh
from jirx.kernels.machine.language import (
    Int,
    Pointer,
    Vector,
    loop,
    select,
    smaller,
    vectors_of,
    when,
)
from jirx.kernels.machine.routines import Kernel, Record, Task, Variant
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
      history: For a gradient, what each step began with: `[time, batch, (gates + 2) * hidden]`. That is the
        hidden state, the cell, and what the hidden state and its bias add to the gates.
    """

    projected: View
    panels: View
    bias: View
    hidden: View
    memory: View
    out: View
    history: View | None = None


class Sequences:
    """What a task knows of its samples and its direction."""

    def __init__(
        self, task: Task, directions: Record, batch: Int, span: Int, steps: Int, width: Int, columns: Int
    ) -> None:
        parts, self._batch, self._steps, self._width = batch.divided_up(span), batch, steps, width
        self._direction, self.first = task.number // parts, task.number % parts * span
        words, fields = (
            Record(directions.pointer(self._direction, "int64"), directions.bases),
            Direction._fields,
        )
        self.projected, self._weights, self.bias, self.hidden, self.memory, self.out, self.history = map(
            words.pointer, range(len(fields))
        )
        self._panel_stride, self._weight_pitch = words[len(fields)], words[len(fields) + 1]
        self._panels, self.count = columns.divided_up(width), smaller(batch - self.first, span)
        self.sums, self.pitch = task.local, self._panels * width
        self._starts, self._taps = (self.sums + (span + MOST_ROWS) * self.pitch).of("int64"), one_tap()

    def place_rows(self, distance: Int) -> None:
        with loop(0, self.count) as row:
            self._starts[row] = row * distance
        repeat_last_start(self._starts, self.count)

    def time_at(self, step: Int) -> Int:
        return select(self._direction.equals(0), step, self._steps - 1 - step)

    def multiply(self, rows: Pointer, depth: Int, step: Int, tiling: Tiling) -> None:
        """Leaves in `sums` the product of a row for each sample with the weights."""
        with loop(0, self._panels) as number:
            # Every other step reads the panels backwards, and so begins with those still in the cache.
            panel = select((step % 2).equals(0), number, self._panels - 1 - number)
            right = self._weights + panel * self._panel_stride
            factors = Factors(rows, self._starts, 1, right, self._weight_pitch, self._taps, depth)
            tiling.multiply(factors, self.count, self.sums + panel * self._width, self.pitch, right)


def _lstm(x: Sequence[Vector], h: Sequence[Vector], hidden: Vector, memory: Vector) -> tuple[Vector, Vector]:
    entering, keeping, candidate, leaving = map(Vector.__add__, x, h)
    kept = logistic(keeping) * memory + logistic(entering) * tanh(candidate)
    return logistic(leaving) * tanh(kept), kept


def _gru(x: Sequence[Vector], h: Sequence[Vector], hidden: Vector, memory: Vector) -> tuple[Vector]:
    candidate = tanh(x[2] + logistic(x[0] + h[0]) * h[2])
    return (candidate + logistic(x[1] + h[1]) * (hidden - candidate),)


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
    records: bool,
) -> None:
    columns, lengths = size * GATES[mode], lengths.of(length_dtype)
    own = Sequences(task, directions, batch, span, steps, width, columns)
    own.place_rows(size)
    with loop(0, own.count) as row, when(lengths[own.first + row] < 0):
        report(fault, code)

    with loop(0, steps) as step:
        own.multiply(own.hidden + own.first * size, size, step, tiling)
        time = own.time_at(step)
        with loop(0, own.count) as row:
            sample, summed = own.first + row, own.sums + row * own.pitch
            moment, is_active = time * batch + sample, time < lengths[sample]
            given, past = own.projected + moment * columns, own.history + moment * (columns + 2 * size)
            for place, mask in vectors_of(size):
                offsets = [place + size * gate for gate in range(GATES[mode])]
                x = [(given + offset).load(mask) for offset in offsets]
                h = [(summed + offset).load(mask) + (own.bias + offset).load(mask) for offset in offsets]
                places = [part + sample * size + place for part in (own.hidden, own.memory)]
                old = [part.load(mask) for part in places]
                for index, vector in enumerate([*old, *h] * records):
                    (past + size * index + place).store(vector, mask)
                new = (_lstm if mode == "LSTM" else _gru)(x, h, *old)
                with when(is_active):
                    for part, vector in zip(places, new, strict=False):
                        part.store(vector, mask)
                (own.out + moment * out_pitch + place).store(select(is_active, new[0], 0), mask)


def plan_steps(plan: Plan, kernel: Variant, directions: Sequence[Direction], **arguments: Any) -> None:
    """Plans a kernel that has `Sequences`. The second direction, if any, runs backwards."""
    (steps, batch, size), (_, panels, _, depth, width) = directions[0].out.shape, directions[0].panels.shape
    work = len(directions) * steps * max(batch, 4) * panels * width // plan.lanes * (depth + 20)
    parts = divided_up(min(plan.task_count(work, plan.threads), batch * len(directions)), len(directions))
    span, height = divided_up(batch, parts), tile_rows(width, plan.target)
    height = divided_up(span, divided_up(span, height))  # A low last tile would be as slow as a full one.
    span = rounded_up(span, height)
    plan.run(
        kernel,
        len(directions) * divided_up(batch, span),
        work,
        (span + MOST_ROWS) * (panels * width + 2),
        directions=[[*one[:-1], one.history or 0, *one.panels.strides[1::2]] for one in directions],
        steps=steps,
        batch=batch,
        span=span,
        size=size,
        width=width,
        out_pitch=directions[0].out.strides[1],
        tiling=tiling(batch, width, plan.target, most=height),
        **arguments,
    )


def run_layer(plan: Plan, mode: str, directions: Sequence[Direction], lengths: View, fault: Fault) -> None:
    """Past its length, a sample stands still. A negative length is the `fault`."""
    records = directions[0].history is not None
    kernel = recurrence.variant(mode=mode, length_dtype=lengths.dtype, records=records)
    plan_steps(plan, kernel, directions, lengths=lengths, fault=fault.flag, code=fault.code)
