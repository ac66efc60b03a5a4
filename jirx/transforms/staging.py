"""Runs a block as a few compiled stages, with the host between them where a size depends on data.

A stage traces ops until one raises NotStaticError. The host then reads what that op needs, and the next stage
goes on from there. Most programs are one stage. Under a caller's `jit` the host can read nothing, and the
error reaches the caller.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jirx import ir
from jirx.errors import NotStaticError
from jirx.ops import faults
from jirx.ops.registry import OPS, OpDef
from jirx.ops.static import concrete, is_static, known, to_jax_array
from jirx.transforms.interpreter import Context, Env, describe, run_op

_WAYS_OUT = "Call the model outside jit and vmap, or cut it before this op with outputs=."


@jax.tree_util.register_static
class Static:
    """A NumPy value that stays static from one stage to the next, which is compiled for its contents."""

    def __init__(self, array: Any) -> None:
        self.array = array = np.asarray(array)
        self._key = array.dtype, array.shape, tuple(array.flat) if array.dtype == object else array.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Stop:
    """Where a stage ended, and the values that it hands on."""

    position: int
    made: tuple[ir.Value, ...]


class StagedBlock:
    """A block with the compiled stages that its calls have needed so far."""

    def __init__(self, block: ir.Block, wanted_static: frozenset[ir.Value]) -> None:
        self.block = block
        self._wanted_static = wanted_static
        self._last_read = {value: position for position, op in enumerate(block.ops) for value in op.reads}
        self._last_read.update(dict.fromkeys(block.yields, len(block.ops)))
        self._stages: dict[int, tuple[tuple[ir.Value, ...], Callable[..., Any]]] = {}

    def __call__(self, args: Sequence[Any], key: jax.Array | None) -> tuple[list[Any], jax.Array | None]:
        """Takes the block's arguments and then its captures, and returns its yields and the fault code."""
        block, position, fault = self.block, 0, None
        env = dict(zip(block.args + block.captures, args, strict=True))
        while True:
            needs, stage = self._stages.get(position) or self._new_stage(position)
            stop, made, code = stage([env[value] for value in needs], key)
            env.update(zip(stop.made, made, strict=True))
            if code is not None:
                fault = code if fault is None else jax.numpy.where(fault == 0, code, fault)
            if stop.position == len(block.ops):
                return [env[value] for value in block.yields], fault
            if fault is not None and (value := known(fault)) is not None:
                faults.raise_fault(value)
            position = self._on_host(stop.position, env, key)

    def _new_stage(self, start: int) -> tuple[tuple[ir.Value, ...], Callable[..., Any]]:
        needs = ir.Block(ops=self.block.ops[start:]).captures
        self._stages[start] = needs, jax.jit(functools.partial(self._trace, start, needs))
        return self._stages[start]

    def _trace(self, start: int, needs: Sequence[ir.Value], given: Sequence[Any], key: Any) -> Any:
        env: Env = {value: _unwrapped(x) for value, x in zip(needs, given, strict=True)}
        position, context = start, Context(key, self._wanted_static)
        with faults.collecting() as collector:
            for op in self.block.ops[start:]:
                try:
                    run_op(op, env, context)
                except NotStaticError:
                    break
                position += 1
        results = (value for op in self.block.ops[start:position] for value in ir.values_in(op.results))
        made = tuple(value for value in results if self._last_read.get(value, -1) >= position)
        return _Stop(position, made), [self._handed_on(value, env[value]) for value in made], collector.code

    def _handed_on(self, value: ir.Value, x: Any) -> Any:
        if not is_static(x):
            return x
        is_yielded = self._last_read[value] == len(self.block.ops)
        return Static(x) if value in self._wanted_static and not is_yielded else to_jax_array(x)

    def _on_host(self, position: int, env: Env, key: jax.Array | None) -> int:
        """Gets past an op that could not be traced, and returns where the next stage starts."""
        op = self.block.ops[position]
        parameters = OPS[op.name].parameters
        sizes = ir.values_in(tuple(nest for name, nest in op.arguments.items() if parameters[name].static))
        unknown = [value for value in sizes if not isinstance(env[value], Static)]
        local = {value: _unwrapped(env[value]) for value in op.reads}
        try:
            if unknown:
                env.update({v: Static(concrete(env[v], f"{describe(op, local)}: a size")) for v in unknown})
                return position
            run_op(op, local, Context(key, frozenset()), _call_eagerly)
        except NotStaticError as error:
            raise NotStaticError(f"{error}. {_WAYS_OUT}") from None
        env.update({value: local[value] for value in ir.values_in(op.results)})
        return position + 1


def _unwrapped(x: Any) -> Any:
    return x.array if isinstance(x, Static) else x


def _call_eagerly(definition: OpDef, arguments: dict[str, Any], location: str) -> Any:
    return definition(**arguments)
