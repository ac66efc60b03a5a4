"""Passes that remove needless work and put ops in the forms that later passes match."""

from typing import Any

import numpy as np

from jirx import ir
from jirx.core.registry import OPS, argument
from jirx.core.signatures import Indices
from jirx.errors import JirxError
from jirx.ir.liveness import live_ops
from jirx.transforms.rewriting import Graph, rewrite


def fold_constants(program: ir.Program) -> ir.Program:
    """Turns the shapes, axes and scalars that are computed from constants into attributes."""
    return rewrite(program, _inline_settings)


def simplify(program: ir.Program) -> ir.Program:
    """Folds constants, drops identities, merges transposes, and makes a test-mode batch norm affine."""
    program = rewrite(
        program,
        _inline_settings,
        _drop_identity,
        merge_transposes,
        _expand_batch_norm,
        _keep_scales,
        _pool_without_index,
    )
    ops = [
        op
        for op in program.ops
        if op.name != "set_parameter" or op["x"] is not program.parameters.get(op["name"])
    ]
    return program if len(ops) == len(program.ops) else ir.Program(live_ops(ops))


def eliminate_common_subexpressions(program: ir.Program) -> ir.Program:
    """Computes once what several ops of one block compute. Random ops stay apart."""
    # Each entry keeps its block's list alive, so that the list's id is not used again.
    seen: dict[Any, tuple[ir.Op, list[ir.Op]]] = {}

    def merge(op: ir.Op, graph: Graph) -> tuple[ir.Result, ...] | None:
        if op.name not in OPS or OPS[op.name].is_random or op.regions:
            return None
        # The text of a constant tells 1 from 1.0, and 0.0 from -0.0.
        arguments = tuple((k, repr(v) if k in op.attributes else v) for k, v in op.arguments.items())
        key = id(graph.ops), op.name, arguments, tuple(result is None for result in op.results)
        first, _ = seen.setdefault(key, (op, graph.ops))
        return None if first is op else first.results

    return rewrite(program, merge)


def _inline_settings(op: ir.Op, graph: Graph) -> ir.Op | None:
    """Makes attributes of the settings that are constant, and gives a slice its bounds one by one.

    For `x[1:, i]` Paddle stacks 1 and `i` into one tensor, in which the 1 would no longer be known.
    """
    if not op.operands or op.name not in OPS:
        return None
    parameters, bounds, constants = OPS[op.name].parameters, {}, {}
    for name, nest in op.arguments.items():
        if name not in parameters or not parameters[name].is_setting or not any(ir.values_in(nest)):
            continue
        stacked = parameters[name].kind == Indices and graph.producer(nest, "stack")
        if stacked and all(bound.shape in ((), (1,)) for bound in stacked["x"]):
            nest = bounds[name] = stacked["x"]
        if all(graph.constant(value) is not None for value in ir.values_in(nest)):
            constants[name] = ir.map_values(graph.constant, nest)
    try:
        changes = bounds | OPS[op.name].convert(constants) if constants else bounds
    except (JirxError, TypeError):
        changes = bounds  # The op raises again if it ever runs, and then names its layer.
    return op.updated(**changes) if changes else None


def _keep_scales(op: ir.Op, graph: Graph) -> tuple[ir.Result, ...] | None:
    """In test mode a quantizer writes back the statistics that it read."""
    writes = OPS[op.name].writes if op.name in OPS and len(op.results) > 1 else ()
    if {"in_scale", "in_state"}.isdisjoint(writes) or argument(op, "is_test") is not True:
        return None
    return tuple(x if isinstance(x := op.arguments.get(name or ""), ir.Value) else None for name in writes)


def _pool_without_index(op: ir.Op, graph: Graph) -> tuple[ir.Result, ...] | None:
    """Paddle saves every adaptive max pool with its indices, which are rarely read."""
    if op.name not in ("max_pool2d_with_index", "max_pool3d_with_index"):
        return None
    if any(map(graph.uses, ir.values_in(op.results[1:]))):
        return None
    plain = op.name.removeprefix("max_").removesuffix("_with_index")
    return (graph.emit(plain, op.result.type, **op.arguments, pooling_type="max"),)


def _drop_identity(op: ir.Op, graph: Graph) -> ir.Value | None:
    if op.name == "assign":
        return op["x"] if isinstance(op["x"], ir.Value) else None
    if op.name == "scale" and (argument(op, "scale"), argument(op, "bias")) == (1, 0):
        return op["x"]
    if op.name == "dropout" and argument(op, "is_test"):
        mode, rate = argument(op, "mode"), argument(op, "p")
        if mode == "upscale_in_train":
            return op["x"]
        if mode == "downgrade_in_infer" and isinstance(rate, float) and 0 <= rate <= 1:
            return graph.emit("scale", op["x"].type, x=op["x"], scale=1 - rate)
    return None


def transposed(graph: Graph, x: ir.Value, perm: tuple[int, ...]) -> ir.Value:
    """Emits a transpose, merged with the one that made `x`, if any."""
    if inner := graph.producer(x, "transpose"):
        x, perm = inner["x"], tuple(inner["perm"][axis] % len(perm) for axis in perm)
    if perm == tuple(range(len(perm))):
        return x
    type = (
        None if x.shape is None or x.rank != len(perm) else ir.TensorType([x.shape[i] for i in perm], x.dtype)
    )
    return graph.emit("transpose", type, x=x, perm=perm)


def merge_transposes(op: ir.Op, graph: Graph) -> ir.Value | None:
    """A rule that makes one transpose of two."""
    if op.name == "transpose" and graph.producer(op["x"], "transpose"):
        return transposed(graph, op["x"], op["perm"])
    return None


def _expand_batch_norm(op: ir.Op, graph: Graph) -> tuple[ir.Result, ...] | None:
    """With stored statistics a batch norm is `x * factor + offset`, and both can be computed ahead."""
    if op.name not in ("batch_norm", "sync_batch_norm"):
        return None
    x, mean, variance = op["x"], op["mean"], op["variance"]
    is_frozen = argument(op, "use_global_stats") or (
        argument(op, "is_test") and not argument(op, "trainable_statistics")
    )
    if not is_frozen or x.rank is None or x.dtype not in (np.float32, np.float64) or mean.dtype != x.dtype:
        return None
    spread = graph.emit("sqrt", x=graph.emit("scale", x=variance, bias=argument(op, "epsilon")))
    scale, bias = op.arguments.get("scale"), op.arguments.get("bias")
    factor = graph.emit("divide", x=scale or graph.emit("full", shape=(), value=1, dtype=x.dtype), y=spread)
    shift = graph.emit("multiply", x=mean, y=factor)
    offset = graph.emit("subtract", x=bias, y=shift) if bias else graph.emit("scale", x=shift, scale=-1)
    axis = x.rank - 1 if argument(op, "data_format").endswith("C") else 1
    shape = tuple(-1 if i == axis else 1 for i in range(x.rank))
    type = ir.TensorType([mean.shape[0] if n == -1 else n for n in shape], x.dtype)
    factor, offset = (graph.emit("reshape", type, x=vector, shape=shape) for vector in (factor, offset))
    return (
        graph.emit("add", x.type, x=graph.emit("multiply", x.type, x=x, y=factor), y=offset),
        mean,
        variance,
    )
