"""Puts fixed weights in the forms that XLA's CPU kernels read fastest.

The new forms are ops on the old weights, which a `Preparation` then runs once. It does not look into loops
and branches, so this pass leaves those alone.
"""

import math

from jirx import ir
from jirx.ops import dense, winograd
from jirx.ops.registry import argument
from jirx.transforms.rewriting import Graph, rewrite
from jirx.transforms.simplifying import transposed

# With this many elements a matrix is out of the cache, and XLA reads it faster one output at a time.
_LARGE_MATRIX = 1 << 19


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
    if op["groups"] > 1:
        form = "kernel"
    elif math.prod(filter.shape[2:]) == 1:
        return None
    # The batch is not known yet. This takes it to be a few samples.
    elif None not in sizes and dense.is_a_product(filter.shape, 4 * math.prod(sizes)):  # type: ignore[arg-type]
        form = "matrix"
    else:
        form = (
            "winograd"
            if winograd.suits(filter.shape, filter.dtype, op["strides"], op["dilations"])
            else "kernel"
        )
    kernels = tuple(ir.Value(None) for _ in range(winograd.SPAN if form == "winograd" else 1))
    graph.add("prepared_filter", {"filter": filter, "form": form}, (kernels,))
    others = {name: x for name, x in op.arguments.items() if name != "filter"} | {
        "filter_shape": filter.shape
    }
    return graph.emit("prepared_conv", op.result.type, kernels=kernels, form=form, **others)
