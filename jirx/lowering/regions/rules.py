"""Which ops the kernels can stand in for."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jirx import ir
from jirx.core import faults
from jirx.core.registry import OPS, OpDef, standard_numerics
from jirx.core.static import WIDE_DTYPES
from jirx.errors import JirxError
from jirx.kernels.chains import Chain, pruned, traced
from jirx.kernels.machine.targets import Target
from jirx.kernels.products.panels import Packing
from jirx.kernels.views import UncoveredError


def _always(op: ir.Op) -> bool:
    return True


class Rule(NamedTuple):
    """How to plan an op.

    Attributes:
      plan: Takes the planner, and then the op's arguments by keyword, with their defaults.
      is_heavy: The op takes floats only, and is worth a region. Other ops merely keep one in one piece.
      is_for_sizes: The rule only makes a result static that follows from sizes.
      indices: The operands of a heavy op that are not floats.
      samples: The operand whose first axis is a batch of samples that stay apart, if no trait says so.
      admits: Whether the kernels cover the op as far as its attributes tell.
      results: The places of the results that the rule gives. No other may be read.
      packings: Of the given weights, those that the op reads in panels, with their layout.
    """

    plan: Callable[..., Any]
    is_heavy: bool = False
    is_for_sizes: bool = False
    indices: str = ""
    samples: str = ""
    admits: Callable[[ir.Op], bool] = _always
    results: tuple[int, ...] = (0,)
    packings: Callable[[ir.Op, Target, list[ir.Value]], dict[ir.Value, Packing]] | None = None


RULES: dict[str, Rule] = {}


def rule(names: str, **fields: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(plan: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names.split(), Rule(plan, **fields)))
        return plan

    return register


def is_elementwise(op: ir.Op) -> bool:
    """Whether an op is elementwise in all its operands, and so may have a chain."""
    definition = OPS[op.name]
    if not definition.elementwise or definition.parameters.is_open or not op.operands:
        return False
    computed = op.arguments.keys() - op.attributes.keys()
    settings = [name for name in computed if definition.parameters[name].is_setting]
    return all(
        not definition.parameters[name].static and all(v.rank == 0 for v in ir.values_in(op[name]))
        for name in settings
    )


def chain_of(op: ir.Op, dtypes: tuple[str, ...]) -> Chain | None:
    """Traces an elementwise op on operands of these dtypes. None if no vector code can be made of it."""
    return _chain(op, dtypes, None)


def gradient_chain_of(op: ir.Op, dtypes: tuple[str, ...], place: int) -> tuple[Chain, tuple[int, ...]] | None:
    """The VJP in the operand at `place`, and the places that it reads. The cotangent's is the last."""
    chain = _chain(op, dtypes, place)
    return pruned(chain) if chain else None


def _chain(op: ir.Op, dtypes: tuple[str, ...], place: int | None) -> Chain | None:
    skeleton = tuple([(name, ir.map_values(_hole, nest)) for name, nest in op.arguments.items()])
    has_wide = set(dtypes) != {"float32"} or op.arguments.get("dtype") in WIDE_DTYPES
    return _traced(OPS[op.name], Arguments(skeleton), dtypes, has_wide and jax.enable_x64.value, place)


def _hole(value: ir.Value) -> Any:
    return ...


class Arguments:
    """An op's arguments with `...` for each operand. Their text is the key, as it tells 1 from 1.0."""

    def __init__(self, items: tuple[tuple[str, Any], ...]) -> None:
        self.items, self._text = items, repr(items)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Arguments) and self._text == other._text

    def applied(self, definition: OpDef, operands: Sequence[jax.Array]) -> Any:
        rest = iter(operands)

        def filled(nest: Any) -> Any:
            return (
                tuple(map(filled, nest)) if isinstance(nest, tuple) else next(rest) if nest is ... else nest
            )

        with faults.collecting() as collector:
            result = definition.apply({name: filled(nest) for name, nest in self.items})
        if collector.code is not None:
            raise UncoveredError(f"{definition.name} can fault")
        return result


@functools.lru_cache(4096)
def _traced(
    definition: OpDef, arguments: Arguments, dtypes: tuple[str, ...], x64: bool, place: int | None
) -> Chain | None:
    def function(*operands: jax.Array) -> Any:
        return arguments.applied(definition, operands)

    def gradient(*inputs: jax.Array) -> Any:
        *operands, cotangent = inputs
        varied = jax.vjp(lambda x: function(*operands[:place], x, *operands[place + 1 :]), operands[place])  # type: ignore[index, operator]
        return varied[1](cotangent)[0]

    try:
        with jax.enable_x64(x64), standard_numerics():
            return traced(function, dtypes) if place is None else traced(gradient, (*dtypes, "float32"))
    except (UncoveredError, JirxError, TypeError, ValueError):
        return None  # If the operands are bad, the op says so when it runs.
