"""One rule for the rarer ops whose own functions come down to products, reductions, moves and chains.

The function is traced for the sizes at hand, and each primitive is planned in turn. That takes a millisecond
or two, which is too slow for the ops that a network has hundreds of, and far quicker than XLA's compiler.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jirx import ir
from jirx.core.registry import OPS
from jirx.kernels import pending
from jirx.kernels.chains import CALLS, ELEMENTWISE, Chain, traced
from jirx.kernels.pending import Tensor
from jirx.kernels.products import matrices
from jirx.kernels.views import UncoveredError, View
from jirx.lowering.regions.op_rules.glue import joined, stack
from jirx.lowering.regions.planner import Planner, Spec
from jirx.lowering.regions.rules import Arguments, rule

_PRODUCTS = "einsum addmm baddbmm fc fused_gemm_epilogue gemm_epilogue dot mv"
_REDUCTIONS = "rms_norm norm variance var std mean_all frobenius_norm argmax argmin"
_OTHERS = "temporal_shift pixel_unshuffle repeat_interleave expand_as unfold tril triu maxout swiglu"
# Floats count no further without gaps.
_MOST_POSITIONS = 1 << 24


class _Equation(NamedTuple):
    """A primitive outside any call. A variable is a number, and a constant is an array."""

    primitive: Any
    settings: dict[str, Any]
    inputs: list[int | np.ndarray]
    outputs: list[int]
    type: Spec


def _inlined(closed: Any, inputs: Sequence[Any], into: list[_Equation], numbers: Iterator[int]) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    names: dict[Any, Any] = dict(zip(jaxpr.invars, inputs, strict=True))
    names.update(zip(jaxpr.constvars, map(np.asarray, getattr(closed, "consts", ())), strict=True))

    def name_of(x: Any) -> Any:
        return np.asarray(x.val, cast(Any, x.aval).dtype) if isinstance(x, Literal) else names[x]

    for equation in jaxpr.eqns:
        name, aval = equation.primitive.name, cast(Any, equation.outvars[0].aval)
        given = [name_of(x) for x in equation.invars if name != "concatenate" or cast(Any, x.aval).size]
        if name in CALLS:
            made = _inlined(equation.params[CALLS[name]], given, into, numbers)
        elif name == "convert_element_type" and not _variables(given):
            made = [given[0].astype(aval.dtype)]  # A Python number may be a float64, which no kernel takes.
        else:
            made = [next(numbers) for _ in equation.outvars]
            into.append(
                _Equation(equation.primitive, equation.params, given, made, Spec(aval.shape, aval.dtype.name))
            )
        names.update(zip(equation.outvars, made, strict=True))
    return list(map(name_of, jaxpr.outvars))


@functools.lru_cache(256)
def _equations(
    name: str, arguments: Arguments, specs: tuple[Spec, ...], x64: bool
) -> tuple[list[_Equation], Any]:
    """What the first result of an op needs, and its variable. The operands are the variables from 0 on."""

    def function(*operands: jax.Array) -> Any:
        return jax.tree.leaves(arguments.applied(OPS[name], operands))[0]

    try:
        with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            closed = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(*spec) for spec in specs))
    except Exception as error:  # If the operands are bad, the op says so when it runs.
        raise UncoveredError(f"{name} cannot be traced: {error}") from None
    equations, live = list[_Equation](), list[_Equation]()
    (result,) = _inlined(closed, range(len(specs)), equations, itertools.count(len(specs)))
    needed = set(_variables([result]))
    for equation in reversed(equations):
        if not needed.isdisjoint(equation.outputs):
            live.append(equation)
            needed.update(_variables(equation.inputs))
    return live[::-1], result


def _variables(inputs: Sequence[Any]) -> list[int]:
    return [x for x in inputs if isinstance(x, int)]


def _takes_floats(op: Any) -> bool:
    tensors = (nest for name, nest in op.arguments.items() if not OPS[op.name].parameters[name].is_setting)
    return all(value.dtype == np.float32 for value in ir.values_in(tuple(tensors)))


@rule(_PRODUCTS, is_heavy=True, admits=_takes_floats)
@rule(f"{_REDUCTIONS} {_OTHERS}", admits=_takes_floats)
def _by_its_function(planner: Planner, **arguments: Any) -> Tensor:
    operands: list[Any] = []

    def hole(x: Any) -> Any:
        if type(x) in (tuple, list):
            return tuple(map(hole, x))
        operands.append(planner.tensor(x))
        return ...

    parameters = OPS[planner.op.name].parameters
    skeleton = tuple(
        (n, x if x is None or parameters[n].is_setting else hole(x)) for n, x in arguments.items()
    )
    specs = tuple(Spec(x.shape, x.dtype) for x in operands)
    equations, result = _equations(planner.op.name, Arguments(skeleton), specs, jax.enable_x64.value)
    uses = collections.Counter(x for equation in equations for x in _variables(equation.inputs))
    values: dict[int, Tensor] = {}

    def define(variables: Sequence[int], tensors: Sequence[Tensor]) -> None:
        values.update(
            (v, planner.store(x) if uses[v] > 1 else x) for v, x in zip(variables, tensors, strict=True)
        )

    def read(x: Any) -> Tensor:
        return values[x] if isinstance(x, int) else planner.tensor(x)

    define(range(len(operands)), operands)
    for equation in equations:
        if 0 in equation.type.shape and equation.primitive.name != "split":
            raise UncoveredError(f"{planner.op.name} makes an empty tensor")
        made = _PRIMITIVES.get(equation.primitive.name, _elementwise)(
            planner, equation, *map(read, equation.inputs)
        )
        define(equation.outputs, made if isinstance(made, list) else [made])
    return read(result)


_chains: dict[Any, Chain] = {}


def _elementwise(planner: Planner, equation: _Equation, *inputs: Tensor) -> Tensor:
    primitive, settings, dtypes = equation.primitive, equation.settings, tuple(x.dtype for x in inputs)
    if primitive.name not in ELEMENTWISE:
        raise UncoveredError(f"no kernel has {primitive.name}")
    if (key := (primitive, repr(settings), dtypes)) not in _chains:
        _chains[key] = traced(functools.partial(primitive.bind, **settings), dtypes)
    return pending.mapped(planner.plan, _chains[key], inputs)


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
    if x.shape[axis] > _MOST_POSITIONS:
        raise UncoveredError(f"{x.shape[axis]} places are too many to number")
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
    counted = _counting(shape[axis], axis, len(shape), dtype.removeprefix("u"))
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


def _split(planner: Planner, equation: _Equation, x: Tensor) -> list[View]:
    view, ends = planner.store(x), itertools.accumulate(map(int, equation.settings["sizes"]), initial=0)
    return [view.cut(equation.settings["axis"], *bounds) for bounds in itertools.pairwise(ends)]


def _pad(planner: Planner, equation: _Equation, x: Tensor, _: Tensor) -> Tensor:
    edges, filler = equation.settings["padding_config"], equation.inputs[1]
    if isinstance(filler, int) or any(between for _, _, between in edges):
        raise UncoveredError("a padding is not a constant around the edges")
    return pending.padded(planner.plan, x, [(low, high) for low, high, _ in edges], filler.item())


def _reshape(planner: Planner, equation: _Equation, x: Tensor) -> Tensor:
    order = equation.settings["dimensions"] if equation.primitive.name == "reshape" else None
    return planner.reshape(pending.transposed(x, order or ()), *equation.type.shape)


_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "dot_general": _product,
    **{f"reduce_{kind}": functools.partial(_reduction, kind) for kind in ("sum", "max", "min")},
    **{f"arg{kind}": functools.partial(_position, kind) for kind in ("max", "min")},
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda planner, equation, x: pending.transposed(x, equation.settings["permutation"]),
    "slice": _slice,
    "split": _split,
    "pad": _pad,
    "stack": lambda planner, equation, *parts: stack(planner, parts, equation.settings["axis"]),
    "concatenate": lambda planner, equation, *parts: joined(planner, parts, equation.settings["dimension"]),
}
