"""Plans a JAX function from its jaxpr, if that comes down to products, reductions, moves and chains.

Tracing takes a millisecond or two for each size. That is too slow for the ops that a network has hundreds of,
which have rules of their own, and far quicker than XLA's compiler.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jirx.kernels import pending
from jirx.kernels.chains import CALLS, ELEMENTWISE, Chain, traced
from jirx.kernels.pending import Tensor
from jirx.kernels.products import matrices
from jirx.kernels.views import ITEM_SIZES, UncoveredError, View
from jirx.lowering.regions.planner import Planner, Spec

# Floats count no further without gaps.
_MOST_POSITIONS = 1 << 24
# A variable is a number, and a constant is an array.
_Operand = int | np.ndarray


class _Equation(NamedTuple):
    """A primitive, and the type of its first output."""

    primitive: Any
    settings: dict[str, Any]
    inputs: list[_Operand]
    outputs: list[int]
    type: Spec


def _variables(operands: Sequence[_Operand]) -> list[int]:
    return [x for x in operands if isinstance(x, int)]


class Equations:
    """What the results of a function need. Raises `UncoveredError` unless kernels can compute all of it."""

    def __init__(self, function: Callable[..., Sequence[Any]], specs: Sequence[Spec]) -> None:
        try:
            with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                closed = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(*spec) for spec in specs))
        except Exception as error:  # If the operands are bad, the op says so when it runs.
            raise UncoveredError(f"a function cannot be traced: {error}") from None
        self._types, self._equations = list(specs), list[_Equation]()
        self._results = self._inline(closed, range(len(specs)))
        self._uses, live = collections.Counter(_variables(self._results)), []
        for equation in reversed(self._equations):
            if any(self._uses[variable] for variable in equation.outputs):
                live.append(equation)
                self._uses.update(_variables(equation.inputs))
        self._steps = [(self._planning(equation), equation) for equation in reversed(live)]

    def _inline(self, closed: Any, inputs: Sequence[_Operand]) -> list[_Operand]:
        jaxpr: Any = getattr(closed, "jaxpr", closed)
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        names.update(zip(jaxpr.constvars, map(np.asarray, getattr(closed, "consts", ())), strict=True))

        def name_of(x: Any) -> Any:
            return np.asarray(x.val, cast(Any, x.aval).dtype) if isinstance(x, Literal) else names[x]

        for equation in jaxpr.eqns:
            name, types = equation.primitive.name, [x.aval for x in equation.outvars]
            given = [name_of(x) for x in equation.invars if name != "concatenate" or x.aval.size]
            made: list[Any] = list(range(len(self._types), len(self._types) + len(types)))
            if name in CALLS:
                made = self._inline(equation.params[CALLS[name]], given)
            elif name == "convert_element_type" and not _variables(given):
                made = [given[0].astype(types[0].dtype)]  # A Python number may be a float64.
            elif types:
                unsigned = "u" if name == "iota" else ""
                self._types += [Spec(type.shape, type.dtype.name.removeprefix(unsigned)) for type in types]
                self._equations.append(
                    _Equation(equation.primitive, equation.params, given, made, self._types[made[0]])
                )
            names.update(zip(equation.outvars, made, strict=True))
        return list(map(name_of, jaxpr.outvars))

    def _planning(self, equation: _Equation) -> Callable[..., Any]:
        name, settings = equation.primitive.name, equation.settings
        inputs = [
            self._types[x] if isinstance(x, int) else Spec(x.shape, x.dtype.name) for x in equation.inputs
        ]
        outputs = [self._types[x] for x in equation.outputs if self._uses[x]]
        if all(type.size and type.dtype in ITEM_SIZES for type in inputs + outputs):
            if name in ELEMENTWISE:
                chain = _chain(equation.primitive, tuple(settings.items()), tuple(x.dtype for x in inputs))
                return lambda planner, _, *operands: pending.mapped(planner.plan, chain, operands)
            if name in _ON_FLOATS and all(x.dtype == "float32" for x in inputs):
                if not name.startswith("arg") or inputs[0].shape[settings["axes"][0]] <= _MOST_POSITIONS:
                    return _ON_FLOATS[name]
            elif name == "pad":
                if not _variables(equation.inputs[1:]) and not any(n for *_, n in settings["padding_config"]):
                    return _pad
            elif name in _MOVES:
                return _MOVES[name]
        raise UncoveredError(f"no kernel has this {name} of {inputs}")

    def plan(self, planner: Planner, operands: Sequence[Any]) -> list[Tensor]:
        values: dict[int, Tensor] = {}

        def define(variables: Sequence[int], tensors: Sequence[Any]) -> None:
            for variable, x in zip(variables, tensors, strict=True):
                values[variable] = planner.store(x) if self._uses[variable] > 1 else planner.tensor(x)

        def read(x: _Operand) -> Tensor:
            return values[x] if isinstance(x, int) else planner.tensor(x)

        define(range(len(operands)), operands)
        for step, equation in self._steps:
            made = step(planner, equation, *map(read, equation.inputs))
            define(equation.outputs, made if isinstance(made, list) else [made])
        return list(map(read, self._results))


@functools.lru_cache(1024)
def _chain(primitive: Any, settings: tuple[tuple[str, Any], ...], dtypes: tuple[str, ...]) -> Chain:
    return traced(functools.partial(primitive.bind, **dict(settings)), dtypes)


def _product(planner: Planner, equation: _Equation, x: Tensor, y: Tensor) -> Tensor:
    def as_matrices(z: Tensor, summed: Sequence[int], batch: Sequence[int]) -> Tensor:
        free = [axis for axis in range(z.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(z.shape[axis] for axis in axes) for axes in (free, summed)]
        moved = pending.transposed(z, (*batch, *free, *summed))
        return planner.reshape(moved, *moved.shape[: len(batch)], *sizes)

    left, right = map(as_matrices, (x, y), *equation.settings["dimension_numbers"])
    if right.shape[-2] == 1:  # One column would leave most of a vector empty.
        product = planner.reduce(planner.apply(lambda x, y: x * y, left, right), [left.ndim - 1])
    else:
        product = matrices.matmul(planner.plan, left, right, transpose_y=True)
    return planner.reshape(product, *equation.type.shape)


def _reduction(kind: str, planner: Planner, equation: _Equation, x: Tensor) -> Tensor:
    return planner.reshape(planner.reduce(x, equation.settings["axes"], kind), *equation.type.shape)


def _counting(size: int, axis: int, rank: int, dtype: str) -> np.ndarray:
    return np.arange(size, dtype=dtype).reshape([size if other == axis else 1 for other in range(rank)])


def _position(kind: str, planner: Planner, equation: _Equation, tensor: Tensor) -> Tensor:
    """The first place of the extreme, or of a NaN."""
    (axis,), x = equation.settings["axes"], planner.store(tensor)
    places = planner.apply(
        lambda x, best, place: jnp.where((x == best) | jnp.isnan(x), place, np.inf),
        x,
        planner.store(planner.reduce(x, [axis], kind)),
        _counting(x.shape[axis], axis, x.ndim, "float32"),
    )
    first = planner.reshape(planner.reduce(places, [axis], "min"), *equation.type.shape)
    return pending.mapped(planner.plan, _cast(equation.type.dtype), [first])


@functools.cache
def _cast(dtype: str) -> Chain:
    return traced(lambda x: x.astype("int32").astype(dtype), ["float32"])


def _iota(planner: Planner, equation: _Equation) -> Tensor:
    (shape, dtype), axis = equation.type, equation.settings["dimension"]
    counted = _counting(shape[axis], axis, len(shape), dtype)
    return planner.tensor(np.broadcast_to(counted, shape))


def _broadcast(planner: Planner, equation: _Equation, x: Tensor) -> Tensor:
    shape, sizes = (
        equation.type.shape,
        dict(zip(equation.settings["broadcast_dimensions"], x.shape, strict=True)),
    )
    spread = planner.reshape(x, *(sizes.get(axis, 1) for axis in range(len(shape))))
    return spread if spread.shape == shape else planner.store(spread).broadcast_to(shape)


def _slice(planner: Planner, equation: _Equation, x: Tensor) -> Tensor:
    starts, ends, steps = (equation.settings[name] for name in ("start_indices", "limit_indices", "strides"))
    return planner.store(x)[tuple(map(slice, starts, ends, steps or [1] * x.ndim))]


def _reverse(planner: Planner, equation: _Equation, x: Tensor) -> Tensor:
    steps = (-1 if axis in equation.settings["dimensions"] else 1 for axis in range(x.ndim))
    return planner.store(x)[tuple(slice(None, None, step) for step in steps)]


def _split(planner: Planner, equation: _Equation, x: Tensor) -> list[View]:
    view, ends = planner.store(x), itertools.accumulate(map(int, equation.settings["sizes"]), initial=0)
    return [view.cut(equation.settings["axis"], *bounds) for bounds in itertools.pairwise(ends)]


def _pad(planner: Planner, equation: _Equation, x: Tensor, _: Tensor) -> Tensor:
    edges, filler = equation.settings["padding_config"], cast(Any, equation.inputs[1])
    return pending.padded(planner.plan, x, [(int(low), int(high)) for low, high, _ in edges], filler.item())


def _reshape(planner: Planner, equation: _Equation, x: Tensor) -> Tensor:
    order = equation.settings["dimensions"] if equation.primitive.name == "reshape" else None
    return planner.reshape(pending.transposed(x, order or ()), *equation.type.shape)


_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "dot_general": _product,
    **{f"reduce_{kind}": functools.partial(_reduction, kind) for kind in ("sum", "max", "min")},
    **{f"arg{kind}": functools.partial(_position, kind) for kind in ("max", "min")},
}
_MOVES: dict[str, Callable[..., Any]] = {
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda planner, equation, x: pending.transposed(x, equation.settings["permutation"]),
    "slice": _slice,
    "rev": _reverse,
    "split": _split,
    "stack": lambda planner, equation, *parts: pending.stacked(
        planner.plan, parts, equation.settings["axis"]
    ),
    "concatenate": lambda planner, equation, *parts: pending.joined(
        planner.plan, parts, equation.settings["dimension"]
    ),
}
