"""Chains of elementwise work, traced from JAX functions, and the vector code for their primitives.

No activation is written here. An op fuses if its own function comes down to the primitives below.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jirx.kernels.machine import functions
from jirx.kernels.machine.language import LANE_TYPES, Vector, select
from jirx.kernels.views import UncoveredError

_LARGEST_POWER = 16
_FLOATS, _NUMBERS = frozenset({"float32"}), frozenset({"float32", "int32", "int64"})
_BITS, _ALL = frozenset({"bool", "int32", "int64"}), frozenset(LANE_TYPES)


def _sign(x: Vector) -> Vector:
    return select(x > 0, x.like(1), select(x < 0, x.like(-1), x))


# For each primitive: its code, and the dtypes of its first operand for which that is right.
_PRIMITIVES: dict[str, tuple[Callable[..., Vector], frozenset[str]]] = {
    "add": (operator.add, _NUMBERS),
    "add_any": (operator.add, _NUMBERS),
    "sub": (operator.sub, _NUMBERS),
    "mul": (operator.mul, _NUMBERS),
    "div": (operator.truediv, _FLOATS),
    "neg": (operator.neg, _NUMBERS),
    "abs": (functions.magnitude, _NUMBERS),
    "sign": (_sign, _NUMBERS),
    "max": (functions.maximum, _NUMBERS),
    "min": (functions.minimum, _NUMBERS),
    "at_least": (functions.at_least, _NUMBERS),
    "at_most": (functions.at_most, _NUMBERS),
    "square": (lambda x: x * x, _NUMBERS),
    "sqrt": (lambda x: x.intrinsic("sqrt"), _FLOATS),
    "rsqrt": (lambda x: 1 / x.intrinsic("sqrt"), _FLOATS),
    "floor": (lambda x: x.intrinsic("floor"), _FLOATS),
    "ceil": (lambda x: x.intrinsic("ceil"), _FLOATS),
    "round_to_even": (lambda x: x.intrinsic("roundeven"), _FLOATS),
    "round": (lambda x: x.intrinsic("round"), _FLOATS),
    **{name: (getattr(functions, name), _FLOATS) for name in "exp expm1 log log1p logistic tanh erf".split()},
    "lt": (operator.lt, _ALL),
    "le": (operator.le, _ALL),
    "gt": (operator.gt, _ALL),
    "ge": (operator.ge, _ALL),
    "eq": (Vector.equals, _ALL),
    "ne": (lambda x, y: ~x.equals(y), _ALL),
    "is_finite": (lambda x: functions.magnitude(x) < np.inf, _FLOATS),
    "and": (operator.and_, _BITS),
    "or": (operator.or_, _BITS),
    "xor": (operator.xor, _BITS),
    "not": (operator.invert, _BITS),
    "select_n": (lambda which, no, yes: select(which, yes, no), frozenset({"bool"})),
}
_IDENTITIES = frozenset({"stop_gradient", "copy", "reshape", "broadcast_in_dim", "squeeze"})
ELEMENTWISE = frozenset(
    {*_PRIMITIVES, "convert_element_type", "clamp", "integer_pow", "stop_gradient", "copy"}
)
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


class Step(NamedTuple):
    """A primitive on the results of earlier steps. "input" and "number" take their position instead."""

    name: str
    operands: tuple[int, ...]
    dtype: str


class Code(NamedTuple):
    """What a chain computes. Its numbers are read at run time, so that none from a model becomes code."""

    steps: tuple[Step, ...]
    result: int

    def dtypes(self, kind: str) -> list[str]:
        """The dtypes of the inputs or of the numbers."""
        return [step.dtype for step in self.steps if step.name == kind]

    @property
    def dtype(self) -> str:
        return self.steps[self.result].dtype

    def evaluate(self, inputs: Sequence[Vector], numbers: Sequence[Vector]) -> Vector:
        """Writes the code for one vector of each input."""
        given, values = {"input": inputs, "number": numbers}, list[Vector]()
        for name, operands, dtype in self.steps:
            if name in given:
                values.append(given[name][operands[0]])
            elif name == "convert":
                values.append(values[operands[0]].astype(dtype))
            else:
                values.append(_PRIMITIVES[name][0](*(values[operand] for operand in operands)))
        return values[self.result]


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    """A function of the elements at one place in several tensors."""

    code: Code
    numbers: tuple[np.generic, ...]

    @functools.cached_property
    def inputs(self) -> list[str]:
        return self.code.dtypes("input")

    @functools.cached_property
    def number_words(self) -> list[int]:
        return [int.from_bytes(n.tobytes().ljust(8, b"\0"), "little", signed=True) for n in self.numbers]

    @functools.cached_property
    def is_copy(self) -> bool:
        return len(self.code.steps) == 1


class ChainBuilder:
    """Joins chains. A term is the index of a step."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._numbers: list[np.generic] = []
        self._input_count = 0

    def dtype(self, term: int) -> str:
        return self._steps[term].dtype

    def step(self, name: str, operands: tuple[int, ...], dtype: str) -> int:
        if dtype not in LANE_TYPES:
            raise UncoveredError(f"a value is {dtype}")
        self._steps.append(Step(name, operands, dtype))
        return len(self._steps) - 1

    def input(self, dtype: str) -> int:
        self._input_count += 1
        return self.step("input", (self._input_count - 1,), dtype)

    def number(self, number: np.generic) -> int:
        self._numbers.append(number)
        return self.step("number", (len(self._numbers) - 1,), number.dtype.name)

    def repeat(self, chain: Chain, step: Step, terms: dict[int, int]) -> int:
        """Adds a step of another chain, given the terms for its earlier steps."""
        if step.name == "input":
            return self.input(step.dtype)
        if step.name == "number":
            return self.number(chain.numbers[step.operands[0]])
        return self.step(step.name, tuple(terms[operand] for operand in step.operands), step.dtype)

    def apply(self, chain: Chain, inputs: Sequence[int]) -> int:
        terms: dict[int, int] = {}
        for index, step in enumerate(chain.code.steps):
            terms[index] = (
                inputs[step.operands[0]] if step.name == "input" else self.repeat(chain, step, terms)
            )
        return terms[chain.code.result]

    def chain(self, result: int) -> Chain:
        return Chain(Code(tuple(self._steps), result), tuple(self._numbers))


@functools.cache
def copying(dtype: str) -> Chain:
    builder = ChainBuilder()
    return builder.chain(builder.input(dtype))


@functools.lru_cache(4096)
def composed(outer: Chain, position: int, inner: Chain, inner_first: bool = False) -> Chain:
    """Feeds `inner` to one input of `outer`. The inputs of `inner` take the place of that, or come first."""
    builder, count = ChainBuilder(), len(inner.inputs)
    others, start = outer.inputs[:position] + outer.inputs[position + 1 :], 0 if inner_first else position
    terms = [builder.input(dtype) for dtype in (*others[:start], *inner.inputs, *others[start:])]
    inputs = terms[:start] + terms[start + count :]
    inputs.insert(position, builder.apply(inner, terms[start : start + count]))
    return builder.chain(builder.apply(outer, inputs))


@functools.lru_cache(4096)
def pruned(chain: Chain) -> tuple[Chain, tuple[int, ...]]:
    """Drops what the result does not need. Also returns the positions of the inputs that remain."""
    steps, needed = chain.code.steps, {chain.code.result}
    for index in reversed(range(len(steps))):
        if index in needed and steps[index].name not in ("input", "number"):
            needed.update(steps[index].operands)
    builder, terms = ChainBuilder(), dict[int, int]()
    for index in sorted(needed):
        terms[index] = builder.repeat(chain, steps[index], terms)
    kept = tuple(steps[index].operands[0] for index in sorted(needed) if steps[index].name == "input")
    return builder.chain(terms[chain.code.result]), kept


def traced(function: Callable[..., Any], dtypes: Sequence[str]) -> Chain:
    """Returns the chain of a JAX function of scalars.

    >>> [step.name for step in traced(lambda x: jax.numpy.exp(x) * 2, ["float32"]).code.steps]
    ['input', 'exp', 'number', 'mul']
    """
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))
    builder = ChainBuilder()
    (result,) = _translate(builder, jaxpr, [builder.input(dtype) for dtype in dtypes])
    return builder.chain(_as_term(builder, result))


_OF_FLOATS: dict[Any, Chain] = {}


def of_floats(function: Callable[..., Any]) -> Chain:
    """The chain of a function of floats. That is known by its code, so it may be a lambda."""
    assert function.__closure__ is None
    if (code := function.__code__) not in _OF_FLOATS:
        _OF_FLOATS[code] = traced(function, ["float32"] * code.co_argcount)
    return _OF_FLOATS[code]


# A number stays in NumPy until a primitive needs it, so that a Python scalar takes the dtype of its use.
_Operand = int | np.generic


def _as_term(builder: ChainBuilder, x: _Operand) -> int:
    return builder.number(x) if isinstance(x, np.generic) else x


def _translate(
    builder: ChainBuilder, closed: ClosedJaxpr | Jaxpr, inputs: Sequence[_Operand]
) -> list[_Operand]:
    jaxpr: Any = getattr(closed, "jaxpr", closed)
    values: dict[Any, _Operand] = dict(zip(jaxpr.invars, inputs, strict=True))

    def scalar(variable: Any, content: Any) -> Any:
        if variable.aval.size != 1 or isinstance(content, jax.core.Tracer):
            raise UncoveredError("an elementwise function holds a tensor")
        return np.asarray(content, variable.aval.dtype).reshape(())[()]

    def read(variable: Any) -> _Operand:
        return scalar(variable, variable.val) if isinstance(variable, Literal) else values[variable]

    values |= {v: scalar(v, x) for v, x in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)}
    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if name in CALLS:
            results = _translate(builder, equation.params[CALLS[name]], operands)
        elif [variable.aval.size for variable in equation.outvars] == [1]:
            dtype = equation.outvars[0].aval.dtype
            results = [_primitive(builder, name, equation.params, operands, dtype)]
        else:
            raise UncoveredError(f"{name} is not elementwise")
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _primitive(
    builder: ChainBuilder, name: str, settings: dict[str, Any], operands: list[_Operand], dtype: np.dtype[Any]
) -> _Operand:
    def step(name: str, *operands: _Operand) -> _Operand:
        return _primitive(builder, name, {}, list(operands), dtype)

    first: Any = operands[0]
    last: Any = operands[-1]
    if name in _IDENTITIES:
        return first
    if name == "convert_element_type":
        if isinstance(first, np.generic) and (dtype.kind == "f" or first.dtype.kind != "f"):
            return first.astype(dtype)
        return builder.step("convert", (_as_term(builder, first),), dtype.name)
    if name == "clamp":
        return step("min", step("max", operands[1], first), last)
    if name == "integer_pow" and settings["y"] == 0:
        return dtype.type(1)
    if name == "integer_pow" and 0 < abs(settings["y"]) <= _LARGEST_POWER:
        power = functools.reduce(functools.partial(step, "mul"), [first] * abs(settings["y"]))
        return power if settings["y"] > 0 else step("div", dtype.type(1), power)
    if name == "round" and settings["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        name = "round_to_even"
    if name in ("max", "min") and type(first) is not int:
        first, last = operands = [last, first]
    if type(last) is not int and not np.isnan(last):
        if name in ("max", "min"):
            name = "at_least" if name == "max" else "at_most"
        elif name == "div" and dtype.kind == "f" and 1e-30 < abs(last) < 1e30:
            return step("mul", first, 1 / last)  # As XLA does.
    terms = tuple(_as_term(builder, x) for x in operands)
    if name not in _PRIMITIVES or builder.dtype(terms[0]) not in _PRIMITIVES[name][1]:
        raise UncoveredError(f"no vector code has {name} of {builder.dtype(terms[0])}")
    return builder.step(name, terms, dtype.name)
