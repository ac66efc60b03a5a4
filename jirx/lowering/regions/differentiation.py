"""Turns a region into a forward one that also yields residuals, and the ops of a backward pass.

The backward pass is a `pullback` for each op, in reverse order. What those read is kept from the forward pass
only if it is dear to compute: an activation is computed again from the convolution's result, in the loop that
needs it. Both passes are ordinary ops, and so are right on any platform and under any further transform.
"""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from jirx import ir
from jirx.core.registry import OPS, traits_of
from jirx.core.static import is_static
from jirx.ir.liveness import live_ops
from jirx.kernels.chains import Chain
from jirx.lowering.regions.forming import Former, region_of
from jirx.lowering.regions.op_rules.norms import BATCH_NORMS, renormalizing
from jirx.lowering.regions.planner import Spec
from jirx.lowering.regions.pullbacks import GRADIENT_RULES, Derivative
from jirx.lowering.regions.rules import RULES, chain_of, gradient_chain_of

# Beside elementwise ops and those that only move elements, these are cheap enough to run twice.
_CHEAP = frozenset({"unpack_weight", "softmax", "log_softmax", "layer_norm", "prelu", *BATCH_NORMS})
# A value is computed again if that takes at most so many ops, which read at most so many large tensors.
_MOST_REPEATED_OPS = 10
_MOST_READ_IN_PASSING, _MOST_READ_TO_STORE = 2.5, 1.5


class Gradient:
    """The two passes of a region at one set of sizes.

    Args:
      region: The op.
      yields: The values whose cotangents may be given, apart from those that are not floats.
      variables: For each gradient that is wanted, the captured values that it is the sum for.
      facts: For the values that the planner met, their static contents or their `Spec`.

    Attributes:
      forward: A region that yields `yields`, and then the `residuals`.
      statics: The static values that a backward pass may read.
      given: Those, and the values that the region captures. They are there for the backward pass anyway.
      ops: The ops of the region, with constant settings.
      active: The values that move with the variables.
    """

    def __init__(
        self,
        region: ir.Op,
        yields: Sequence[ir.Value],
        variables: Sequence[Sequence[ir.Value]],
        facts: dict[ir.Value, Any],
    ) -> None:
        (body,), self.variables = region.regions, variables
        self.statics = {value: x for value, x in facts.items() if is_static(x)}
        self.specs = {value: Spec(x.shape, x.dtype.name) if is_static(x) else x for value, x in facts.items()}
        self.given = {*body.captures, *self.statics}
        self.active = {value for values in variables for value in values}
        self.producers: dict[ir.Value, ir.Op] = {}
        self.ops = [op if region["on_sizes"] & set(op.defined) else self._studied(op) for op in body.ops]
        self.yields = [value for value in yields if self.specs[value].dtype == "float32"]
        self._stored_reads = {
            value
            for op in self.producers.values()
            if op.name in RULES and RULES[op.name].is_heavy
            for value in op.operands
        }
        self.sources = functools.cache(self._sources_of)
        for value in self.producers:
            self.sources(value)  # In order, so that no call goes deep.
        self.residuals = _Backward(self, [True] * len(self.yields)).residuals
        self.forward = region_of(
            ir.Block((), tuple(self.ops), (*yields, *self.residuals)), region["on_sizes"]
        )

    def backward(self, is_given: Sequence[bool]) -> tuple[ir.Block, list[ir.Value | None]]:
        """Returns a block that takes the given cotangents, and its value for each gradient, if any."""
        built = _Backward(self, is_given)
        yields = tuple(dict.fromkeys(value for value in built.gradients if value is not None))
        block = ir.Block(tuple(built.seeds), live_ops(built.ops, yields), yields)
        former = Former(block)
        block = former.regrouped(block)
        if left_out := sorted({op["derivative"].forward.name for op in block.ops if op.name == "pullback"}):
            logging.getLogger(__name__).info("on the CPU, XLA runs the gradients of: %s", ", ".join(left_out))
        return block, built.gradients

    def _studied(self, op: ir.Op) -> ir.Op:
        """Notes the types of an op's results, and whether they move. Returns it with constant settings."""
        definition = OPS[op.name]
        computed = [
            n for n in op.arguments.keys() - op.attributes.keys() if definition.parameters[n].is_setting
        ]
        if settings := {n: op[n] for n in computed if self.statics.keys() >= set(ir.values_in(op[n]))}:
            op = op.updated(
                **definition.convert({n: ir.map_values(self.statics.get, v) for n, v in settings.items()})
            )
        if op.name in BATCH_NORMS:
            results = (*op.results, *[None] * 5)[:5]
            op = dataclasses.replace(op, results=(*results[:3], *(r or ir.Value() for r in results[3:])))
            self.specs |= dict.fromkeys(op.results[3:], self.specs[op["mean"]])  # type: ignore[arg-type]
        if op.result not in self.specs:
            specs = [self.specs[value] for value in op.operands]
            chain = chain_of(op, tuple(spec.dtype for spec in specs))
            assert chain
            self.specs[op.result] = Spec(
                np.broadcast_shapes(*(spec.shape for spec in specs)), chain.code.dtype
            )
        known = [value for value in op.defined if value in self.specs]
        self.producers |= dict.fromkeys(known, op)
        if self.wanted_of(op):
            self.active.update(value for value in known if self.specs[value].dtype == "float32")
        return op

    def wanted_of(self, op: ir.Op) -> list[ir.Value]:
        return list(dict.fromkeys(value for value in op.operands if value in self.active))

    def _sources_of(self, value: ir.Value) -> tuple[frozenset[ir.Value], int]:
        """The kept values from which `value` is computed again, and by how many ops: 0 if it is kept."""
        op = self.producers.get(value)
        if op is None or (op.name in BATCH_NORMS and value is not op.result):
            return frozenset({value}), 0
        traits = traits_of(op)
        if not (traits.elementwise or traits.moves or op.name in _CHEAP):
            return frozenset({value}), 0
        parts = [self.sources(operand) for operand in op.operands]
        sources, count = frozenset().union(*(s for s, _ in parts)), 1 + sum(n for _, n in parts)
        sizes = [self.specs[source].size for source in sources]
        most = _MOST_READ_TO_STORE if value in self._stored_reads else _MOST_READ_IN_PASSING
        is_cheap = count <= _MOST_REPEATED_OPS and sum(sizes) <= most * max(sizes)
        return (sources, count) if is_cheap else (frozenset({value}), 0)


class _Backward(ir.Emitter):
    """The ops of one backward pass."""

    def __init__(self, gradient: Gradient, is_given: Sequence[bool]) -> None:
        super().__init__()
        self._of, self._specs = gradient, gradient.specs
        self._kept: dict[ir.Value, None] = {}
        self._stored: dict[ir.Value, ir.Value] = {}
        self._totals: dict[ir.Value, ir.Value] = {}
        given = [value for value, flag in zip(gradient.yields, is_given, strict=True) if flag]
        self.seeds = list(map(self._like, given))
        for value, seed in zip(given, self.seeds, strict=True):
            self._add_to(value, seed)
        for op in reversed(gradient.ops):
            pulled = [value for value in op.defined if value in self._totals and value in gradient.active]
            if pulled:
                self._pull(op, pulled)
        sums = ([self._totals[v] for v in values if v in self._totals] for values in gradient.variables)
        self.gradients = [functools.reduce(self._sum, terms) if terms else None for terms in sums]
        self.residuals = tuple(self._kept)

    def _like(self, value: ir.Value) -> ir.Value:
        return ir.Value(ir.TensorType(*self._specs[value]))

    def _sum(self, x: ir.Value, y: ir.Value) -> ir.Value:
        return self.emit("add", x.type, x=x, y=y)

    def _add_to(self, value: ir.Value, term: ir.Value) -> None:
        self._totals[value] = self._sum(self._totals[value], term) if value in self._totals else term

    def _pull(self, op: ir.Op, pulled: list[ir.Value]) -> None:
        wanted = self._of.wanted_of(op)
        if op.name in BATCH_NORMS:
            # The running statistics follow the old ones, but not the batch.
            running = [value for value in pulled if value in op.results[1:3]]
            if old := [value for value in wanted if value in (op["mean"], op["variance"])]:
                self._emit(op, list(dict.fromkeys(op.operands)), running, old)
            pulled, wanted = [v for v in pulled if v not in running], [v for v in wanted if v not in old]
        if op.name not in RULES:
            dtypes = tuple(self._specs[value].dtype for value in op.operands)
            places = [place for place, value in enumerate(op.operands) if value in wanted]
            if all(chains := [gradient_chain_of(op, dtypes, place) for place in places]):
                for place, chain in zip(places, chains, strict=True):
                    self._pull_elementwise(op, place, *chain)  # type: ignore[misc]
                return
        rule = GRADIENT_RULES.get(op.name)
        names = [name for name, nest in op.arguments.items() if set(ir.values_in(nest)) & set(wanted)]
        taken = rule.pulled if rule else ()
        is_taken = set(pulled) <= set(ir.values_in(tuple(r for i, r in enumerate(op.results) if i in taken)))
        is_distinct = all(op.operands.count(value) == 1 for value in wanted)
        if rule and is_taken and is_distinct and rule.reads(op).keys() >= set(names) and rule.admits(op):
            read = {
                v
                for name in names
                for n in rule.reads(op)[name].split()
                for v in ir.values_in(op.arguments.get(n))
            }
            hints = [self._recalled(op.results[place], True) for place in rule.hints]  # type: ignore[arg-type]
            self._emit(
                op,
                [v for v in dict.fromkeys(op.operands) if v in read],
                pulled,
                wanted,
                hints,
                has_rule=True,
            )
        else:
            self._emit(op, list(dict.fromkeys(op.operands)), pulled, wanted)

    def _pull_elementwise(self, op: ir.Op, place: int, chain: Chain, inputs: tuple[int, ...]) -> None:
        """The chain takes the op's operands at `inputs`, where the one after the last is the cotangent."""
        operand = op.operands[place]
        if len(op.operands) not in inputs:
            return  # The op stops the gradient, or is constant in places.
        if chain.is_copy and self._specs[operand] == self._specs[op.result]:
            return self._add_to(operand, self._totals[op.result])
        # An operand that is there twice is a value of its own in each place.
        twins = [self._like(value) for value in op.operands]
        self._specs |= {twin: self._specs[value] for twin, value in zip(twins, op.operands, strict=True)}
        rest = iter(twins)
        apart = dataclasses.replace(
            op, arguments={n: ir.map_values(lambda _: next(rest), v) for n, v in op.arguments.items()}
        )
        derivative = Derivative(
            apart,
            self._specs,
            tuple(twins[i] for i in inputs[:-1]),
            (op.result,),
            (twins[place],),
            chain,
            True,
        )
        read = tuple(self._recalled(op.operands[i], False) for i in inputs[:-1])
        arguments = {
            "read": read,
            "cotangents": (self._totals[op.result],),
            "hints": (),
            "derivative": derivative,
        }
        self._add_to(operand, self.add("pullback", arguments, ((self._like(operand),),)).result)

    def _emit(
        self,
        op: ir.Op,
        read: Sequence[ir.Value],
        pulled: Sequence[ir.Value],
        wanted: Sequence[ir.Value],
        hints: Sequence[ir.Value] = (),
        has_rule: bool = False,
    ) -> None:
        if not pulled or not wanted:
            return
        arguments = {
            "read": tuple(self._recalled(value, True) for value in read),
            "cotangents": tuple(self._totals[value] for value in pulled),
            "hints": tuple(hints),
            "derivative": Derivative(
                op, self._specs, tuple(read), tuple(pulled), tuple(wanted), None, has_rule
            ),
        }
        terms = tuple(map(self._like, wanted))
        self.ops.append(ir.Op("pullback", arguments, (terms,), (), op.location, op.serial))
        for value, term in zip(wanted, terms, strict=True):
            self._add_to(value, term)

    def _recalled(self, value: ir.Value, is_stored: bool) -> ir.Value:
        """A value of the forward pass. Unless stored, it is computed anew in each reader's own loop."""
        if value in self._of.given:
            return value
        if value in self._stored:
            return self._stored[value]
        if self._of.sources(value)[1] == 0:
            self._kept[value] = None
            return value
        op = self._of.producers[value]
        op = renormalizing(op) if op.name in BATCH_NORMS else op
        is_fused = traits_of(op).elementwise or op.name == "renormalize"
        arguments = {
            n: ir.map_values(lambda v: self._recalled(v, not is_fused), nest)
            for n, nest in op.arguments.items()
        }
        copies = {v: self._like(v) for v in ir.values_in(op.results[0])}
        self.add(op.name, arguments, (ir.map_values(copies.get, op.results[0]),))
        if is_stored or not is_fused:
            self._stored |= copies
        return copies[value]
