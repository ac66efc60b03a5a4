"""Gives a direct call exact shapes: an op runs compiled in its padded form, and the host cuts the results."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jirx import ir
from jirx.errors import InputError, NotStaticError
from jirx.ops import faults
from jirx.ops.sizes import leading_corner
from jirx.ops.static import known
from jirx.ops.tensor_arrays import OUT_OF_ROOM
from jirx.transforms.interpreter import Context, Env, run_op
from jirx.transforms.symbols import Sizes
from jirx.transforms.values import is_padded, unwrapped, wrapped

# A loop that runs out of room starts over with the next of these. Each call starts from the first, so that
# its numbers do not depend on the calls before it.
_MAX_STEPS = [64 * 4**level for level in range(8)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Measured:
    """A padded array and its true shape."""

    array: Any
    shape: Any

    def cut(self) -> Any:
        return leading_corner(self.array, known(self.shape).tolist())  # type: ignore[union-attr]


class ExactShapes:
    """The compiled forms of one op, or one loop, whose results have sizes that depend on data."""

    def __init__(self, op: ir.Op, wanted_static: frozenset[ir.Value]) -> None:
        self._op, self._wanted_static = op, wanted_static
        self._compiled = jax.jit(self._trace, static_argnums=0)

    def __call__(self, env: Env, key: jax.Array | None) -> list[Any] | None:
        """Returns the results, or None if the op has no padded form or the host cannot read their sizes."""
        operands = [env[value] for value in self._op.reads]
        for max_steps in _MAX_STEPS:
            results, code = self._compiled(max_steps, operands, key)
            leaves, structure = jax.tree.flatten(results, is_leaf=lambda x: isinstance(x, _Measured))
            needed = [code, *(x.shape for x in leaves if isinstance(x, _Measured))]
            if results is None or any(known(x) is None for x in needed):
                return None
            try:
                faults.raise_fault(known(code))
            except InputError as error:
                if OUT_OF_ROOM in str(error) and self._op.regions:
                    continue
                if self._op.regions:
                    raise
                return None
            return structure.unflatten(x.cut() if isinstance(x, _Measured) else x for x in leaves)
        return None

    def _trace(self, max_steps: int, operands: list[Any], key: jax.Array | None) -> tuple[Any, Any]:
        env, sizes = dict(zip(self._op.reads, map(unwrapped, operands), strict=True)), Sizes(operands)

        def measured(x: Any) -> Any:
            if is_padded(x):
                return _Measured(
                    x.array, jnp.stack([jnp.asarray(sizes.value(n), jnp.int32) for n in x.shape])
                )
            return sizes.unfrozen(x) if sizes.are_in(x) else wrapped(x)

        with faults.collecting() as collector:
            try:
                run_op(self._op, env, Context(key, self._wanted_static, sizes, max_steps))
            except (NotStaticError, InputError):
                return None, 0  # The host runs the op as it is, and meets any error that is real.
        results = [env[value] for value in ir.values_in(self._op.results)]
        return jax.tree.map(
            measured, results, is_leaf=is_padded
        ), 0 if collector.code is None else collector.code
