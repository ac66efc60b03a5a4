"""Takes the cotangents of LSTM and GRU layers back through time."""

from collections.abc import Sequence

from jirx.kernels.machine.functions import logistic, tanh
from jirx.kernels.machine.language import Int, Pointer, Vector, loop, select, vectors_of, when
from jirx.kernels.machine.routines import Kernel, Record, Task
from jirx.kernels.plans import Plan
from jirx.kernels.products.tiles import Tiling
from jirx.kernels.recurrence import GATES, Direction, Sequences, plan_steps
from jirx.kernels.views import View

Vectors = Sequence[Vector]


def _lstm(x: Vectors, h: Vectors, state: Vectors, pulled: Vectors) -> tuple[Vectors, Vectors, Vectors]:
    """Returns the cotangents of the first three arguments. The hidden state's comes only through `h`."""
    sums = list(map(Vector.__add__, x, h))
    (entering, keeping, leaving), candidate = map(logistic, (*sums[:2], sums[3])), tanh(sums[2])
    squashed = tanh(keeping * state[1] + entering * candidate)
    kept = pulled[1] + pulled[0] * leaving * (1 - squashed * squashed)
    gates = (
        kept * candidate * entering * (1 - entering),
        kept * state[1] * keeping * (1 - keeping),
        kept * entering * (1 - candidate * candidate),
        pulled[0] * squashed * leaving * (1 - leaving),
    )
    return gates, gates, (kept.like(0), kept * keeping)


def _gru(x: Vectors, h: Vectors, state: Vectors, pulled: Vectors) -> tuple[Vectors, Vectors, Vectors]:
    reset, update = logistic(x[0] + h[0]), logistic(x[1] + h[1])
    candidate = tanh(x[2] + reset * h[2])
    inner = pulled[0] * (1 - update) * (1 - candidate * candidate)
    gates = inner * h[2] * reset * (1 - reset), pulled[0] * (state[0] - candidate) * update * (1 - update)
    return (*gates, inner), (*gates, inner * reset), (pulled[0] * update,)


@Kernel
def unwinding(
    task: Task,
    directions: Record,
    lengths: Pointer,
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
    columns, gates = size * GATES[mode], range(GATES[mode])
    own, record = Sequences(task, directions, batch, span, steps, width, size), columns + 2 * size
    own.place_rows(record)
    with loop(0, steps) as step:
        time = own.time_at(steps - 1 - step)
        with loop(0, own.count) as row:
            sample = own.first + row
            moment, is_active = time * batch + sample, time < lengths.of(length_dtype)[sample]
            for place, mask in vectors_of(size):
                past = own.history + moment * record + place
                x = [own.projected + moment * columns + size * gate + place for gate in gates]
                h, state = [past + size * (2 + gate) for gate in gates], [past, past + size]
                places = [part + sample * size + place for part in (own.hidden, own.memory)]
                *given, pulled = ([part.load(mask) for part in parts] for parts in (x, h, state, places))
                pulled[0] += (own.out + moment * out_pitch + place).load(mask)
                of_x, of_h, of_state = (_lstm if mode == "LSTM" else _gru)(*given, pulled)  # type: ignore[call-arg]
                for part, vector in zip((*x, *h), (*of_x, *of_h), strict=True):
                    part.store(select(is_active, vector, 0), mask)
                with when(is_active):
                    for part, vector in zip(places, of_state, strict=False):
                        part.store(vector, mask)
        own.multiply(own.history + (time * batch + own.first) * record + 2 * size, columns, step, tiling)
        with loop(0, own.count) as row:
            for place, mask in vectors_of(size):
                hidden = own.hidden + (own.first + row) * size + place
                hidden.store(hidden.load(mask) + (own.sums + row * own.pitch + place).load(), mask)


def unwind_layer(plan: Plan, mode: str, directions: Sequence[Direction], lengths: View) -> None:
    """Takes directions that have run, with the panels of the transposed weights, and with cotangents as their
    states and their `out`.

    The states become the cotangents of the first ones. What was added to the gates, in `projected` and in the
    history, is replaced by its cotangent.
    """
    plan_steps(plan, unwinding.variant(mode=mode, length_dtype=lengths.dtype), directions, lengths=lengths)
