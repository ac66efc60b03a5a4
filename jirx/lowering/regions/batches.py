"""Tells which ops of a region keep the samples of a batch apart, and when to run them part by part."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jirx import ir
from jirx.core.registry import named_axes, named_by, traits_of
from jirx.lowering.regions.rules import RULES
from jirx.lowering.regions.schedule import Group

# A part has about this many floats of input, if samples are smaller.
_PART_FLOATS = 1 << 17
# Each part reads the weights again. That is cheap if they fit the cache, or are few beside its own tensors.
_FEW_WEIGHTS, _WEIGHTS_PER_INPUT = 1 << 17, 4


def batched_operands(
    node: ir.Op | Group, env: Mapping[ir.Value, Any], in_parts: Collection[ir.Value], batch: int
) -> list[ir.Value] | None:
    """The operands whose first axis is the batch, or None unless each sample provably stays by itself.

    `in_parts` are the values that have been computed part by part. They must be among those operands.
    """
    tensors = list(node.operands)
    rank = max(env[value].ndim for value in tensors if value in in_parts)
    if isinstance(node, Group):
        if max(env[value].ndim for value in tensors) > rank:
            return None
        found = [v for v in tensors if env[v].ndim == rank and (v in in_parts or env[v].shape[0] != 1)]
    elif node.name == "transpose":
        found = tensors if node.attributes.get("perm", (1,))[0] == 0 else []
    elif names := RULES[node.name].samples.split() or named_by(traits_of(node).rows, node):
        found = [value for name in names for value in ir.values_in(node.arguments.get(name))]
    else:
        axes = named_axes(node, rank) if traits_of(node).axes else ()
        found = tensors if axes and 0 not in axes else []
    is_fit = all(env[v].ndim == rank and (v in in_parts or env[v].shape[0] == batch) for v in found)
    return found if is_fit and all(value in found for value in tensors if value in in_parts) else None


def has_few_weights(node: ir.Op | Group, env: Mapping[ir.Value, Any], floats: int) -> bool:
    """Whether an op is worth running on a part of `floats` inputs."""
    if isinstance(node, Group) or not RULES[node.name].packings:
        return True
    weight = env[node[traits_of(node).product.weight]]  # type: ignore[union-attr]
    return weight.size <= max(_FEW_WEIGHTS, _WEIGHTS_PER_INPUT * floats)


def can_start(node: ir.Op | Group) -> bool:
    """Parts begin at a convolution."""
    return (
        not isinstance(node, Group)
        and node.name in RULES
        and bool(RULES[node.name].samples and RULES[node.name].packings)
    )


def part_size(batch: int, floats: int, threads: int, pays: Callable[[int], bool]) -> int | None:
    """How many samples of so many floats make a part, or None for all. `pays` takes a part's floats."""
    sizes = [size for size in range(1, batch // 2 + 1) if batch % size == 0]
    # The threads must get about as many parts each.
    sizes = [size for size in sizes if math.ceil(batch // size / threads) * threads <= 1.25 * (batch // size)]
    sizes = [size for size in sizes if pays(size * floats)]
    return max((size for size in sizes if size * floats <= _PART_FLOATS), default=min(sizes, default=None))
