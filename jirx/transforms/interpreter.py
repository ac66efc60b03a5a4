"""Runs ops on arrays or tracers, with shapes and constants kept in NumPy."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jirx import ir
from jirx.errors import InputError, JirxError, NotStaticError
from jirx.ops.parameters import Indices
from jirx.ops.registry import OPS, OpDef
from jirx.ops.static import is_static

Env = dict[ir.Value, Any]
# These read only the sizes of their operand, which are static whatever it holds.
_SIZE_OPS = frozenset({"shape", "shape64", "numel"})


@dataclasses.dataclass(frozen=True)
class Context:
    """What the ops of one run share: the key, and the values that should be static if they can be."""

    key: jax.Array | None
    wanted_static: frozenset[ir.Value]


RegionRunner = Callable[[ir.Op, Env, Context], Sequence[Any]]
REGION_RUNNERS: dict[str, RegionRunner] = {}


def static_demand(ops: Sequence[ir.Op]) -> frozenset[ir.Value]:
    """Finds the values from which a size, an axis or a condition is computed."""
    wanted: set[ir.Value] = set()
    for op in reversed(list(ir.Block(ops=tuple(ops)).walk())):
        if op.regions:
            wanted.update(op.operands[:1])
        elif op.name not in _SIZE_OPS:
            is_wanted = not wanted.isdisjoint(ir.values_in(op.results))
            for name, nest in op.arguments.items():
                parameter = OPS[op.name].parameters[name]
                if is_wanted or parameter.static or parameter.kind == Indices:
                    wanted.update(ir.values_in(nest))
    return frozenset(wanted)


def run_block(block: ir.Block, args: Iterable[Any], outer: Env, context: Context) -> list[Any]:
    """Runs a block in the current trace and returns what it yields."""
    env = {value: outer[value] for value in block.captures} | dict(zip(block.args, args, strict=True))
    for op in block.ops:
        run_op(op, env, context)
    return [env[value] for value in block.yields]


def run_op(op: ir.Op, env: Env, context: Context, call: Callable[..., Any] | None = None) -> None:
    """Runs one op and adds its results to `env`. `call` may stand in for `OpDef.apply`."""
    if op.regions:
        results = REGION_RUNNERS[op.name](op, env, context)
    else:
        definition = OPS[op.name]
        arguments = dict(op.arguments)
        for name in op.arguments.keys() - op.attributes.keys():
            arguments[name] = ir.map_values(env.__getitem__, arguments[name])
        try:
            if definition.is_random and context.key is not None:
                arguments["key"] = jax.random.fold_in(context.key, op.serial)
            elif _should_fold(op, definition, env, context):
                call = _fold
            returned = (call or OpDef.apply)(definition, arguments, op.location)
        except (JirxError, TypeError, ValueError, IndexError) as error:
            kind = NotStaticError if isinstance(error, NotStaticError) else InputError
            raise kind(f"{describe(op, env)}: {error}") from error
        results = returned if isinstance(returned, tuple) and type(returned) is tuple else (returned,)
    for result, content in zip(op.results, results, strict=False):
        if isinstance(result, tuple):
            env.update(zip(result, content, strict=True))
        elif result is not None:
            env[result] = content
    # A file may name a result, such as a kernel's scratch space, that the function does not make.
    env.update(dict.fromkeys(ir.values_in(op.results[len(results) :])))


def _should_fold(op: ir.Op, definition: OpDef, env: Env, context: Context) -> bool:
    return (
        not definition.folds
        and not definition.is_random
        and not context.wanted_static.isdisjoint(ir.values_in(op.results))
        and all(is_static(env[value]) and env[value].dtype != object for value in op.operands)
    )


def _fold(definition: OpDef, arguments: dict[str, Any], location: str) -> Any:
    """Computes an op of static operands now, although it is written for JAX alone."""
    with jax.core.eval_context():
        return jax.tree.map(np.asarray, definition(**arguments))


def describe(op: ir.Op, env: Env) -> str:
    """Names an op, its layer and the types of its operands."""
    operands = [env.get(value) for value in op.operands]
    types = [f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else type(x).__name__ for x in operands]  # type: ignore[union-attr]
    return f"{op.name}({', '.join(types)})" + (f" in {op.location}" if op.location else "")
