"""Puts fixed weights in the forms that XLA's CPU kernels read fastest.

The new forms are ops on the old weights, which a `Preparation` then runs once. It does not look into loops
and branches, so these passes leave those alone.
"""

import collections
import math
from typing import Any

from jirx import ir
from jirx.ops import dense, winograd
from jirx.ops.registry import argument
from jirx.transforms.rewriting import Graph, fixed_and_rest, rewrite
from jirx.transforms.simplifying import transposed

# With this many elements a matrix is out of the cache, and XLA reads it faster one output at a time.
_LARGE_MATRIX = 1 << 19


def merge_products(program: ir.Program) -> ir.Program:
    """Makes one product of those that apply different weights to one tensor, as attention does."""
    fixed, rest = fixed_and_rest(program)
    weights = {value for op in fixed for value in ir.values_in(op.results)}
    families = collections.defaultdict(list)
    for op in rest:
        if (found := _weight_of(op)) and op[found[0]] in weights:
            weight, axis = op[found[0]], found[1]
            others = frozenset((name, x) for name, x in op.arguments.items() if name != found[0])
            families[op.name, others, weight.dtype, weight.shape[:axis], weight.shape[axis + 1 :]].append(op)
    siblings = {op.result: family for family in families.values() if len(family) > 1 for op in family}
    parts: dict[ir.Value, ir.Value] = {}

    def merge(op: ir.Op, graph: Graph) -> ir.Value | None:
        if not op.results or op.results[0] not in siblings:
            return None
        if op.result not in parts:
            family, (name, axis) = siblings[op.result], _weight_of(op)
            sizes = tuple(member[name].shape[axis] for member in family)
            type = _resized(op[name], axis, sum(sizes))
            joined = graph.emit("concat", type, x=tuple(member[name] for member in family), axis=axis)
            y = graph.emit(op.name, _resized(op.result, -1, sum(sizes)), **{**op.arguments, name: joined})
            parts.update({member.result: ir.Value(member.result.type) for member in family})
            pieces = tuple(parts[member.result] for member in family)
            graph.add("split", {"x": y, "sections": sizes, "axis": -1}, (pieces,))
        return parts[op.result]

    return rewrite(ir.Program((*fixed, *rest)), merge)


def _weight_of(op: ir.Op) -> Any:
    """For a product that ends in an axis of a weight of known shape: that argument's name, and the axis."""
    if op.name == "conv_channels_last" and op["groups"] == 1:
        found = "filter", 0
    elif op.name == "matmul" and op["y"].rank == 2:
        found = "y", 0 if argument(op, "transpose_y") else 1
    else:
        return None
    return found if op.result.shape and None not in (op[found[0]].shape or (None,)) else None


def _resized(value: ir.Value, axis: int, size: int) -> ir.TensorType:
    shape = list(value.shape or ())
    shape[axis] = size
    return ir.TensorType(shape, value.dtype)


def rearrange_weights(program: ir.Program) -> ir.Program:
    """Turns filters into kernels, and stores large matrices with their outputs first."""
    outermost = {op.result for op in program.ops if op.name in ("conv_channels_last", "matmul")}

    def rearrange(op: ir.Op, graph: Graph) -> ir.Op | ir.Value | None:
        if not op.results or op.results[0] not in outermost:
            return None
        weight = op["y" if op.name == "matmul" else "filter"]
        if not graph.is_fixed(weight) or not weight.shape or None in weight.shape:
            return None
        if op.name != "matmul":
            return _with_kernels(op, graph)
        if weight.rank != 2 or argument(op, "transpose_y") or math.prod(weight.shape) < _LARGE_MATRIX:
            return None
        return op.updated(y=transposed(graph, weight, (1, 0)), transpose_y=True)

    return rewrite(program, rearrange)


def _with_kernels(op: ir.Op, graph: Graph) -> ir.Value | None:
    filter, sizes = op["filter"], op.result.shape[1:-1] if op.result.shape else (None,)
    # The batch is not known yet. This takes it to be a few samples.
    pixels = math.inf if None in sizes else 4 * math.prod(sizes)  # type: ignore[arg-type]
    if op["groups"] == 1 and dense.is_a_product(filter.shape, pixels):
        return None
    is_mixed = op["groups"] == 1 and winograd.suits(
        filter.shape, filter.dtype, op["strides"], op["dilations"]
    )
    kernels = tuple(ir.Value(None) for _ in range(winograd.SPAN if is_mixed else 1))
    graph.add("prepared_filter", {"filter": filter, "for_winograd": is_mixed}, (kernels,))
    others = {name: x for name, x in op.arguments.items() if name != "filter"}
    return graph.emit("prepared_conv", op.result.type, kernels=kernels, filter_shape=filter.shape, **others)
