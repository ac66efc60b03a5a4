"""The op that a gradient is made of: the VJP of one other op."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jirx import ir
from jirx.core import faults
from jirx.core.registry import OPS, op
from jirx.core.signatures import Key, Tensor, Tensors
from jirx.kernels import pending
from jirx.kernels.chains import Chain
from jirx.kernels.reductions import reduce
from jirx.kernels.views import UncoveredError
from jirx.lowering.regions.equations import Equations
from jirx.lowering.regions.planner import Planner, Spec, arguments_for
from jirx.lowering.regions.rules import RULES, rule


class GradientRule(NamedTuple):
    """How to plan the VJP of an op.

    Attributes:
      plan: Takes the planner, the cotangent of the first result, the names of the parameters that want a
        gradient, and then the op's arguments by keyword. Returns the gradients by name.
      reads: For each parameter that can have a gradient, those whose elements that gradient depends on. The
        others only give their shapes.
      hints: The results of the op that `plan` takes as `hints`, to spare computing them again.
      admits: Whether the kernels cover the op as far as its attributes tell.
      pulled: The results that may have cotangents. If they are several, `plan` takes a list.
      takes_chains: `plan` decides itself whether to store a chain of views that it reads more than once.
    """

    plan: Callable[..., Mapping[str, Any]]
    reads: Callable[[ir.Op], Mapping[str, str]]
    hints: tuple[int, ...] = ()
    admits: Callable[[ir.Op], bool] = lambda op: True
    pulled: tuple[int, ...] = (0,)
    takes_chains: bool = False


GRADIENT_RULES: dict[str, GradientRule] = {}


def gradient_rule(names: str, reads: Any, **fields: Any) -> Callable[[Any], Any]:
    def register(plan: Any) -> Any:
        GRADIENT_RULES.update(
            dict.fromkeys(
                names.split(), GradientRule(plan, reads if callable(reads) else lambda op: reads, **fields)
            )
        )
        return plan

    return register


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Derivative:
    """Which VJP a `pullback` op is. Tensors are named by the values of `forward`.

    Attributes:
      forward: The op, whose settings are constants.
      specs: The shape and the dtype of each of its operands and results.
      read: The operands whose elements are given.
      pulled: The results whose cotangents are given.
      wanted: The operands whose gradients are the results.
      chain: If the op is elementwise, takes what is read and then the cotangent to the one gradient.
      has_rule: Whether there is a chain or a rule.
    """

    forward: ir.Op
    specs: Mapping[ir.Value, Spec]
    read: tuple[ir.Value, ...]
    pulled: tuple[ir.Value, ...]
    wanted: tuple[ir.Value, ...]
    chain: Chain | None
    has_rule: bool

    def __repr__(self) -> str:
        return self.forward.name

    @functools.cached_property
    def equations(self) -> Equations | None:
        """Takes what is read and then the cotangents to the gradients, if kernels can do that."""
        if self.forward.name not in RULES:
            return None

        def function(*operands: Tensor) -> list[Tensor]:
            return pullback.function(operands[: len(self.read)], operands[len(self.read) :], (), self)

        try:
            return Equations(function, [self.specs[value] for value in (*self.read, *self.pulled)])
        except UncoveredError:
            return None


def results_of(forward: ir.Op, operands: Mapping[ir.Value, Any], key: Key = None) -> dict[ir.Value, Any]:
    """Applies an op's function. Its faults are dropped, as the forward pass reports them."""
    arguments = {name: ir.map_values(operands.__getitem__, nest) for name, nest in forward.arguments.items()}
    if key is not None and OPS[forward.name].is_random:
        arguments["key"] = key
    with faults.collecting():
        returned = OPS[forward.name].apply(arguments, forward.location)
    pairs = zip(forward.results, returned if type(returned) is tuple else (returned,), strict=False)
    nested = (zip(r, x, strict=True) if isinstance(r, tuple) else [(r, x)] for r, x in pairs if r is not None)
    return {value: x for part in nested for value, x in part}


@op(internal=True)
def pullback(
    read: Tensors, cotangents: Tensors, hints: Tensors, derivative: Any, *, key: Key = None
) -> list[Tensor]:
    """Returns the gradients that `derivative` describes. Only a kernel has a use for the `hints`."""
    forward, specs = derivative.forward, derivative.specs
    given = dict(zip(derivative.read, read, strict=True))
    operands = {
        v: given[v] if v in given else jnp.zeros_like(cotangents[0], *specs[v][::-1])
        for v in forward.operands
    }

    def function(*varied: Tensor) -> list[Tensor]:
        results = results_of(forward, operands | dict(zip(derivative.wanted, varied, strict=True)), key)
        return [results[value] for value in derivative.pulled]

    return list(jax.vjp(function, *(operands[value] for value in derivative.wanted))[1](list(cotangents)))


@rule(
    "pullback",
    is_heavy=True,
    indices="read",
    admits=lambda op: op["derivative"].has_rule or bool(op["derivative"].equations),
)
def _pullback(
    planner: Planner,
    read: Sequence[Any],
    cotangents: Sequence[Any],
    hints: Sequence[Any],
    derivative: Derivative,
    key: None,
) -> list[Any]:
    forward, specs = derivative.forward, derivative.specs
    if derivative.chain:
        gradient = pending.mapped(
            planner.plan, derivative.chain, [*map(planner.tensor, (*read, *cotangents))]
        )
        return [summed_to(planner, gradient, specs[derivative.wanted[0]].shape)]
    if not derivative.has_rule and derivative.equations:
        return derivative.equations.plan(planner, (*read, *cotangents))
    planner.op, gradient_of = forward, GRADIENT_RULES[forward.name]
    stored = functools.partial(pending.stored, planner.plan)

    def keep(x: Any) -> Any:
        """The gradient of each operand may read a tensor again."""
        is_left = len(derivative.wanted) == 1 or (gradient_of.takes_chains and pending.is_plain_map(x))
        return stored(x) if isinstance(x, pending.Pending) and not is_left else x

    operands = {
        **specs,
        **{value: keep(planner.tensor(x)) for value, x in zip(derivative.read, read, strict=True)},
    }
    pulled = {value: keep(planner.tensor(x)) for value, x in zip(derivative.pulled, cotangents, strict=True)}
    names = {
        name
        for name in gradient_of.reads(forward)
        if set(ir.values_in(forward.arguments.get(name))) & set(derivative.wanted)
    }
    extra = {"hints": [stored(planner.tensor(x)) for x in hints]} if hints else {}
    results = tuple(
        forward.results[place] if place < len(forward.results) else None for place in gradient_of.pulled
    )
    given = ir.map_values(lambda value: pulled.get(value, specs.get(value)), results)
    found = gradient_of.plan(
        planner,
        given if len(given) > 1 else given[0],
        names,
        **arguments_for(forward, operands.__getitem__),
        **extra,
    )
    by_value: dict[ir.Value, Any] = {}
    for name in names:
        nest = forward[name]
        by_value |= zip(nest, found[name], strict=True) if isinstance(nest, tuple) else [(nest, found[name])]
    return [
        pending.reshaped(planner.plan, by_value[value], specs[value].shape) for value in derivative.wanted
    ]


def summed_to(planner: Planner, gradient: pending.Tensor, shape: tuple[int, ...]) -> pending.Tensor:
    """Undoes broadcasting."""
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != gradient.shape[axis]]
    return pending.reshaped(planner.plan, reduce(planner.plan, gradient, axes, "sum"), shape)
