"""The rule for stacked LSTM and GRU layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jirx import ir
from jirx.core.registry import argument
from jirx.kernels import pending, recurrence
from jirx.kernels.machine.targets import Target
from jirx.kernels.products import matrices
from jirx.kernels.products.panels import Packing, panels_of
from jirx.kernels.views import UncoveredError, View
from jirx.lowering.regions.planner import Planner
from jirx.lowering.regions.rules import rule


def _is_covered(op: ir.Op) -> bool:
    draws = argument(op, "num_layers") > 1 and argument(op, "dropout_prob") and not argument(op, "is_test")
    return argument(op, "mode") in recurrence.GATES and not draws


def _packings(op: ir.Op, target: Target, weights: list[ir.Value]) -> dict[ir.Value, Packing]:
    fixed = [value for value in op["weight_list"] if value in weights and value.rank == 2]
    return {value: matrices.matrix_packing(value.shape, True, target) for value in fixed}


@rule(
    "rnn",
    is_heavy=True,
    admits=_is_covered,
    indices="sequence_length dropout_state_in",
    results=(0, 2),
    packings=_packings,
)
def _rnn(
    planner: Planner,
    x: Any,
    pre_state: Sequence[Any],
    weight_list: Sequence[Any],
    sequence_length: Any,
    is_bidirec: bool,
    input_size: int | None,
    hidden_size: int | None,
    num_layers: int,
    mode: str,
    **_: Any,
) -> tuple[View, list[View]]:
    plan, count = planner.plan, 2 if is_bidirec else 1
    cells = num_layers * count
    if x.ndim != 3 or input_size not in (None, x.shape[2]) or len(weight_list) != 4 * cells or not cells:
        raise UncoveredError("the operands do not suit the layers")
    (steps, batch, _features), size = x.shape, hidden_size or weight_list[1].shape[-1]
    columns, weights = size * recurrence.GATES[mode], list(map(planner.tensor, weight_list))
    states = [View.fresh((cells, batch, size)) for _ in range(2 if mode == "LSTM" else 1)]
    for given, state in zip(pre_state, states, strict=True):
        pending.write(plan, planner.tensor(given), state)
    lengths = pending.dense(
        plan, planner.tensor(np.full(batch, steps, np.int32) if sequence_length is None else sequence_length)
    )
    if lengths.shape != (batch,) or lengths.dtype not in ("int32", "int64"):
        raise UncoveredError(f"the lengths are {lengths.dtype}{list(lengths.shape)}")
    fault = None if sequence_length is None else planner.fault_code("a sequence length is negative")

    below = pending.side_by_side(plan, planner.tensor(x))
    for layer in range(num_layers):
        out, directions = View.fresh((steps, batch, count * size)), []
        for direction, cell in enumerate(range(layer * count, (layer + 1) * count)):
            (from_input, from_hidden), biases = weights[2 * cell :][:2], weights[2 * (cells + cell) :][:2]
            shapes = [w.shape for w in (from_input, from_hidden, *biases)]
            if shapes != [(columns, below.shape[2]), (columns, size), (columns,), (columns,)]:
                raise UncoveredError(f"a layer has weights of the shapes {shapes}")
            pending.require_floats(*biases)
            projected = planner.apply(
                lambda x, bias: x + bias, matrices.matmul(plan, below, from_input, True), biases[0]
            )
            packing = matrices.matrix_packing(from_hidden.shape, True, plan.target)
            directions.append(
                recurrence.Direction(
                    pending.dense(plan, projected),
                    panels_of(plan, from_hidden, packing, steps * batch),
                    pending.dense(plan, biases[1]),
                    states[0].cut(0, cell, cell + 1),
                    states[-1].cut(0, cell, cell + 1),
                    out.cut(2, direction * size, (direction + 1) * size),
                )
            )
        recurrence.run_layer(plan, mode, directions, lengths, fault)
        below = out
    return below, states
