"""Finds the part of a program that provably treats each sample of a batch alone."""

from typing import Any

from jirx import ir
from jirx.ops.registry import OPS, argument
from jirx.transforms.layout import AXES, ELEMENTWISE
from jirx.transforms.rewriting import eliminate_dead_code, fixed_and_rest

# Ops for which the first axis of `x` is a batch.
_BATCHED = frozenset(
    """bicubic_interp bilinear_interp channel_shuffle conv2d_transpose conv_channels_last group_norm
    nearest_interp pad3d pixel_shuffle pool2d pool3d prelu prepared_conv""".split()
)
# What exporters wrap around a size.
_WRAPPERS = ("cast", "reshape", "squeeze", "unsqueeze")


def split_at_mixing(program: ir.Program, x: ir.Value) -> tuple[ir.Program, ir.Program] | None:
    """Returns a program of the input `x` alone that keeps samples apart, and one that goes on from there.

    Both have all the parameters. The second takes the outputs of the first after the original inputs.
    """
    fixed, rest = fixed_and_rest(program)
    proof = _Proof(x, {value for op in fixed for value in ir.values_in(op.results)})
    inputs, inside, after = [], [], []
    for op in rest:
        if op.name == "data":
            inputs.append(op)
        elif proof.takes_as_samples(op):
            inside.append(op)
        else:
            after.append(op)
            if proof.takes_as_sizes(op):
                inside.append(op)  # Sizes cost nothing, so each program computes those that it needs.
    after = list(eliminate_dead_code(ir.Program(tuple(after))).ops)
    made = {value for op in inside for value in ir.values_in(op.results)}
    wanted = [value for value in ir.Block(ops=tuple(after)).captures if value in made]
    if not wanted or not proof.samples.issuperset(wanted):
        return None
    named = {f"{'/'.join(program.inputs)}/{index}": value for index, value in enumerate(wanted)}
    fetches = (ir.Op("fetch", {"name": name, "x": value}) for name, value in named.items())
    feeds = (ir.Op("data", {"name": name}, (value,)) for name, value in named.items())
    own = next(op for op in inputs if op.result is x)
    return ir.Program((*fixed, own, *inside, *fetches)), ir.Program((*fixed, *inputs, *feeds, *after))


class _Proof:
    """Sorts values by how they depend on the batch, op by op.

    Attributes:
      samples: Tensors whose first axis holds each sample's rows in turn.
    """

    def __init__(self, x: ir.Value, fixed: set[ir.Value]) -> None:
        self.samples = {x}
        self._fixed = fixed
        # The shapes of `samples`, their first sizes, and what follows from their other sizes.
        self._shapes: set[ir.Value] = set()
        self._row_counts: set[ir.Value] = set()
        self._sizes: set[ir.Value] = set()

    def takes_as_sizes(self, op: ir.Op) -> bool:
        varying = [value for value in op.operands if value not in self._fixed]
        if op.name in ("shape", "shape64") and self.samples.issuperset(varying):
            kind = self._shapes
        elif op.name == "slice" and varying == [op["input"]] and op["input"] in self._shapes:
            starts, ends = op.attributes.get("starts", (-1,)), op.attributes.get("ends")
            if starts[0] < 1 and (starts, ends) != ((0,), (1,)):
                return False
            kind = self._sizes if starts[0] else self._row_counts
        elif op.name in _WRAPPERS and varying == [op["x"]] and op["x"] in self._row_counts:
            kind = self._row_counts
        elif op.name in OPS and OPS[op.name].folds and self._sizes.issuperset(varying):
            kind = self._sizes
        else:
            return False
        kind.update(ir.values_in(op.results))
        return True

    def takes_as_samples(self, op: ir.Op) -> bool:
        if op.name not in OPS:
            return False
        tensors = {
            name: x for name, x in op.arguments.items() if not OPS[op.name].parameters[name].is_setting
        }
        settings = set(ir.values_in(tuple(x for name, x in op.arguments.items() if name not in tensors)))
        if op.name == "reshape" and isinstance(op["shape"], tuple) and op["shape"]:
            settings = set(ir.values_in(op["shape"][1:]))
        # Any other setting may have to be read on the host, or depend on the size of the batch.
        if not all(value in self._sizes or value in self._fixed for value in settings):
            return False
        operands = list(ir.values_in(tuple(tensors.values())))
        varying = [value for value in operands if value not in self._fixed]
        if not varying or not self.samples.issuperset(varying) or len({x.rank for x in varying}) > 1:
            return False
        weights = [value.shape for value in operands if value in self._fixed]
        if is_apart := bool(varying[0].rank) and self._keeps_apart(op, varying, weights):
            self.samples.update(ir.values_in(op.results[0]))
        return is_apart

    def _keeps_apart(self, op: ir.Op, varying: list[ir.Value], weights: list[Any]) -> bool:
        rank: Any = varying[0].rank
        if op.name in ELEMENTWISE:
            return all(s is not None and (len(s) < rank or (len(s) == rank and s[0] == 1)) for s in weights)
        if op.name in (*AXES, "squeeze", "unsqueeze"):
            axes = op.attributes.get(AXES.get(op.name, "axis"), ())
            axes = axes if isinstance(axes, tuple) else (axes,)
            return bool(axes) and not weights and all(axis > 0 or -rank < axis < 0 for axis in axes)
        if op.name == "matmul" and not weights:
            return rank > 2
        if varying != [op.arguments.get("x")]:
            return False
        match op.name:
            case "matmul":
                return rank > 1 + argument(op, "transpose_x") and len(weights[0] or ()) in (1, 2)
            case "reshape":
                # The rows of one sample fill whole rows of the result, or the trial with one sample fails.
                first = op["shape"][0] if isinstance(op["shape"], tuple) and op["shape"] else None
                return first in (0, -1) or first in self._row_counts
            case "flatten":
                return argument(op, "start_axis") % rank > 0
            case "transpose":
                return argument(op, "perm")[0] == 0
            case "layer_norm":
                return argument(op, "begin_norm_axis") % rank > 0
        return op.name in _BATCHED
