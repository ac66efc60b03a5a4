"""The rules for stacked LSTM and GRU layers, and for their gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jirx import ir
from jirx.core.registry import argument
from jirx.kernels import pending, recurrence
from jirx.kernels.gradients.outer_products import sum_outer_products
from jirx.kernels.gradients.unwinding import unwind_layer
from jirx.kernels.lookup import Fault
from jirx.kernels.machine.targets import Target
from jirx.kernels.pending import Tensor
from jirx.kernels.products import matrices
from jirx.kernels.products.panels import Packing, panels_of
from jirx.kernels.recurrence import Direction
from jirx.kernels.views import UncoveredError, View
from jirx.lowering.regions.planner import Planner, Spec
from jirx.lowering.regions.pullbacks import gradient_rule
from jirx.lowering.regions.rules import rule


def _is_covered(op: ir.Op) -> bool:
    draws = argument(op, "num_layers") > 1 and argument(op, "dropout_prob") and not argument(op, "is_test")
    return argument(op, "mode") in recurrence.GATES and not draws


def _packings(op: ir.Op, target: Target, weights: list[ir.Value]) -> dict[ir.Value, Packing]:
    fixed = [value for value in op["weight_list"] if value in weights and value.rank == 2]
    return {value: matrices.matrix_packing(value.shape, True, target) for value in fixed}


class _Stack:
    """Plans the layers of an `rnn` op.

    Attributes:
      inputs: The input of each layer, and last the output.
      layers: The directions of each layer.
      states: The last hidden states, and an LSTM's cells.
    """

    def __init__(
        self,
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
        records: bool = False,
        **_: Any,
    ) -> None:
        self.planner, self.mode, self.count, plan = planner, mode, 2 if is_bidirec else 1, planner.plan
        self.cells = cells = num_layers * self.count
        if x.ndim != 3 or input_size not in (None, x.shape[2]) or len(weight_list) != 4 * cells or not cells:
            raise UncoveredError("the operands do not suit the layers")
        (steps, batch, _features), self.size = x.shape, hidden_size or weight_list[1].shape[-1]
        self.weights = list(map(planner.tensor, weight_list))
        self.states = [View.fresh((cells, batch, self.size)) for _ in range(2 if mode == "LSTM" else 1)]
        for given, state in zip(pre_state, self.states, strict=True):
            pending.write(plan, planner.tensor(given), state)
        lengths = np.full(batch, steps, np.int32) if sequence_length is None else sequence_length
        self.lengths = pending.dense(plan, planner.tensor(lengths))
        if lengths.shape != (batch,) or self.lengths.dtype not in ("int32", "int64"):
            raise UncoveredError(f"the lengths are {lengths.dtype}{list(lengths.shape)}")
        fault = Fault(View.fresh((), "int32"), 0)  # Nothing reads this one.
        if sequence_length is not None and not records:
            fault = planner.fault_code("a sequence length is negative")

        self.inputs, self.layers = [pending.side_by_side(plan, planner.tensor(x))], list[list[Direction]]()
        for first in range(0, cells, self.count):
            out = View.fresh((steps, batch, self.count * self.size))
            self.layers.append([self._direction(first + i, out, records) for i in range(self.count)])
            recurrence.run_layer(plan, mode, self.layers[-1], self.lengths, fault)
            self.inputs.append(out)

    def places_of(self, cell: int) -> tuple[int, ...]:
        """Where the weights of a cell's input and hidden state are in the list, and then their biases."""
        return tuple(2 * (start + cell) + index for start in (0, self.cells) for index in (0, 1))

    def parts_of(self, cell: int, states: Sequence[View], out: View) -> dict[str, Any]:
        hidden, memory = (state.cut(0, cell, cell + 1) for state in (states[0], states[-1]))
        start = cell % self.count * self.size
        return {"hidden": hidden, "memory": memory, "out": out.cut(2, start, start + self.size)}

    def _direction(self, cell: int, out: View, records: bool) -> Direction:
        plan, below, columns = self.planner.plan, self.inputs[-1], self.size * recurrence.GATES[self.mode]
        from_input, from_hidden, *biases = weights = [self.weights[place] for place in self.places_of(cell)]
        shapes = [weight.shape for weight in weights]
        if shapes != [(columns, below.shape[2]), (columns, self.size), (columns,), (columns,)]:
            raise UncoveredError(f"a layer has weights of the shapes {shapes}")
        pending.require_floats(*biases)
        product = matrices.matmul(plan, below, from_input, True)
        return Direction(
            pending.dense(plan, self.planner.apply(lambda x, bias: x + bias, product, biases[0])),
            self.panels(from_hidden, is_transposed=True),
            pending.dense(plan, biases[1]),
            **self.parts_of(cell, self.states, out),
            history=View.fresh((*out.shape[:2], columns + 2 * self.size)) if records else None,
        )

    def panels(self, weight: Any, is_transposed: bool) -> View:
        plan, (steps, batch, _) = self.planner.plan, self.inputs[0].shape
        return panels_of(
            plan, weight, matrices.matrix_packing(weight.shape, is_transposed, plan.target), steps * batch
        )


@rule(
    "rnn",
    is_heavy=True,
    admits=_is_covered,
    indices="sequence_length dropout_state_in",
    results=(0, 2),
    packings=_packings,
)
def _rnn(planner: Planner, **arguments: Any) -> tuple[View, list[View]]:
    stack = _Stack(planner, **arguments)
    return stack.inputs[-1], stack.states


@gradient_rule(
    "rnn",
    dict.fromkeys(("x", "pre_state", "weight_list"), "x pre_state weight_list sequence_length"),
    admits=_is_covered,
    pulled=(0, 2),
)
def _rnn_gradient(
    planner: Planner, pulled: Sequence[Any], wanted: set[str], **arguments: Any
) -> dict[str, Any]:
    """The layers run again, and this time keep what each step began with."""
    plan, stack = planner.plan, _Stack(planner, **arguments, records=True)

    def copied(cotangent: Any, like: View) -> View:
        is_given = cotangent is not None and not isinstance(cotangent, Spec)
        given = cotangent if is_given else planner.tensor(np.broadcast_to(np.float32(0), like.shape))
        pending.write(plan, given, out := View.fresh(like.shape))
        return out

    above: Tensor = pulled[0]
    states = list(map(copied, (*(pulled[1] or ()), None, None), stack.states))
    weights: list[Any] = [None] * len(stack.weights)
    for layer in reversed(range(len(stack.layers))):
        out, cells = copied(above, stack.inputs[-1]), range(layer * stack.count, (layer + 1) * stack.count)
        directions = [
            one._replace(
                panels=stack.panels(stack.weights[stack.places_of(cell)[1]], is_transposed=False),
                **stack.parts_of(cell, states, out),
            )
            for cell, one in zip(cells, stack.layers[layer], strict=True)
        ]
        unwind_layer(plan, stack.mode, directions, stack.lengths)
        terms = []
        for cell, one in zip(cells, directions, strict=True):
            assert one.history
            places, size = stack.places_of(cell), stack.size
            pairs = (
                (one.projected, stack.inputs[layer]),
                (one.history.cut(2, 2 * size, None), one.history.cut(2, 0, size)),
            )
            for index, pair in enumerate(pairs if "weight_list" in wanted else ()):
                left, right = (view.reshape((1, *view.shape)) for view in pair)
                weights[places[index]] = sum_outer_products(plan, left, right)
                weights[places[2 + index]] = planner.reduce(pair[0], [0, 1])
            terms.append(matrices.matmul(plan, one.projected, stack.weights[places[0]]))
        above = terms[0] if len(terms) == 1 else planner.apply(lambda x, y: x + y, *terms)
    return {"x": above, "pre_state": states, "weight_list": weights}
