"""Runs a function that is one region and nothing else, as most networks are, without compiling it.

XLA would take longer to compile its one custom call than the planner takes to plan it, for each new size, and
would copy every NumPy input that is not aligned as it likes.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jirx.core.static import aligned_bytes, is_direct_call
from jirx.kernels.machine.runtime import MOST_REQUESTED, runtime
from jirx.lowering.regions.primitive import region_p

# JAX's own dispatch is about 0.2 ms quicker. That is made up for by so many bytes that XLA would copy. Where
# sizes keep changing, it is also a small price for not compiling, from so many vector operations on.
_LEAST_COPIED, _LEAST_WORK = 1_500_000, 5_000_000


class DirectCalls(dict[Hashable, Callable[..., Any] | None]):
    """By the types of its arguments, what stands in for a jitted function and gives the same bits, if any.

    The function takes a list of values and a key.
    """

    def types_of(self, given: Sequence[Any], key: jax.Array | None) -> Hashable | None:
        """Returns None for a call that is JAX's to make."""
        if key is not None or (self and not any(self.values())) or not _are_on_host(given):
            return None
        return jax.enable_x64.value, *[(x.shape, x.dtype) for x in given]


def _are_on_host(given: Sequence[Any]) -> bool:
    """Whether JAX would run a call on these at once, on its first CPU, and do nothing else."""
    settings: Any = jax.config
    return (
        len(given) < MOST_REQUESTED
        and is_direct_call()
        and all(type(x) is np.ndarray or _is_unplaced(x) for x in given)
        and (settings.jax_default_device is None or settings.jax_default_device == jax.local_devices()[0])
        and not (settings.jax_disable_jit or settings.jax_debug_nans or settings.jax_debug_infs)
        and settings.jax_transfer_guard_host_to_device in (None, "allow")
        and jax.sharding.get_abstract_mesh().empty
        and jax.default_backend() == "cpu"
    )


def _is_unplaced(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and not x.committed


class OneRegion:
    """The plan of a traced function, and where its operands come from and its results go."""

    def __init__(self, traced: Any, equation: Any, sources: dict[Any, Any]) -> None:
        plan = equation.params["call"].plan
        self._runtime, self._table = runtime(plan.target), plan.table()
        # For each operand, its contents or its place among the arguments, and its dtype.
        self._sources = [
            (np.asarray(x.val) if isinstance(x, Literal) else sources[x], x.aval.dtype)
            for x in equation.invars[: len(plan.operands)]
        ]
        self._types = [(view.buffer.size, np.dtype(view.dtype), view.shape) for view in plan.results]
        self._places = list(map(equation.outvars.index, traced.jaxpr.jaxpr.outvars))
        self._structure: Any = jax.tree.structure(traced.out_info)

    @classmethod
    def of(cls, traced: Any, given: Sequence[Any], has_open_sizes: bool) -> "OneRegion | None":
        """Returns None unless one region makes all outputs from the inputs. Other equations are then dead."""
        jaxpr = traced.jaxpr.jaxpr
        regions = [equation for equation in jaxpr.eqns if equation.primitive is region_p]
        if len(regions) != 1 or jaxpr.effects:
            return None
        (equation,), sources = regions, dict[Any, Any](zip(jaxpr.constvars, traced.jaxpr.consts, strict=True))
        sources.update((variable, place) for place, variable in enumerate(jaxpr.invars))
        plan, copied = equation.params["call"].plan, sum(x.nbytes for x in given if type(x) is np.ndarray)
        is_fit = (
            (
                copied >= _LEAST_COPIED
                or (has_open_sizes and sum(work for _, work in plan.work) >= _LEAST_WORK)
            )
            and len(plan.operands) + len(plan.results) <= MOST_REQUESTED
            and all(isinstance(x, Literal) or x in sources for x in equation.invars[: len(plan.operands)])
            # No output may share its memory with an input or with another output.
            and sum(result in jaxpr.outvars for result in equation.outvars) == len(jaxpr.outvars)
        )
        return cls(traced, equation, sources) if is_fit else None

    def __call__(self, given: Sequence[Any], key: None) -> Any:
        operands = [np.asarray(given[x] if type(x) is int else x, dtype, "C") for x, dtype in self._sources]
        results = [aligned_bytes(size).view(dtype).reshape(shape) for size, dtype, shape in self._types]
        self._runtime.run(self._table, operands + results)
        return self._structure.unflatten(jax.device_put([results[place] for place in self._places]))
