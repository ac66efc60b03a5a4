"""Calls of an op from Python: compiled once for each set of static arguments, in Paddle's dtypes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jirx.errors import NotStaticError
from jirx.ops import faults
from jirx.ops.static import WIDE_DTYPES, as_results, is_direct_call, is_static, narrowed, to_jax_array

_Apply = Callable[[Mapping[str, Any]], Any]
_ARRAYS = (jax.Array, np.ndarray, np.generic)


class EagerCalls:
    """The compiled forms of one op."""

    def __init__(self, apply: _Apply) -> None:
        self._variant = functools.lru_cache(maxsize=256)(functools.partial(_Variant, apply))

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        arrays = [leaf for leaf in leaves if isinstance(leaf, _ARRAYS)]
        # The type tells 1 from 1.0 and True, which are equal as keys.
        slots = tuple((None, x.dtype) if isinstance(x, _ARRAYS) else (type(x), x) for x in leaves)
        return self._variant(structure, slots)(arrays)


class _Variant:
    """An op with its static arguments and dtypes fixed. `slots` has (None, dtype) in place of an array."""

    def __init__(self, apply: _Apply, structure: Any, slots: tuple[tuple[Any, Any], ...]) -> None:
        def run(*arrays: Any) -> tuple[Any, jax.Array | None]:
            given = iter(arrays)
            leaves = [next(given) if kind is None else constant for kind, constant in slots]
            with faults.collecting() as collector:
                results = apply(structure.unflatten(leaves))
            return jax.tree.map(to_jax_array, results), collector.code

        run.__name__ = apply.__self__.name  # type: ignore[attr-defined]
        self._run = run
        self._compiled: Callable[..., Any] = jax.jit(run)
        self._wide: bool | None = None

    def __call__(self, arrays: list[Any]) -> Any:
        if jax.enable_x64.value:
            return self._call(arrays)
        if not is_direct_call():
            return self._call([narrowed(x, "an argument") if is_static(x) else x for x in arrays])
        if self._wide is None:
            self._wide = self._has_wide_values(arrays)
        if not self._wide:
            return self._call(arrays)
        with jax.enable_x64(True):
            return as_results(self._call(arrays))

    def _has_wide_values(self, arrays: list[Any]) -> bool:
        try:
            with jax.enable_x64(True):
                results = jax.eval_shape(self._compiled, *arrays)
        except NotStaticError:
            return True
        return any(x.dtype in WIDE_DTYPES for x in (*arrays, *jax.tree.leaves(results)))

    def _call(self, arrays: list[Any]) -> Any:
        try:
            results, code = self._compiled(*arrays)
        except NotStaticError:
            results, code = self._run(*map(to_jax_array, arrays))
        return faults.settle(code, results)
