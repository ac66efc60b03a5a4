"""Helpers for the code that builds and rewrites loops and branches."""

import dataclasses
from collections.abc import Mapping

from jirx.ir.core import Block, Op, Value, map_values

# Paddle's exporter gives this number to a variable that has no value yet.
UNDEFINED = 1.77113e27


def substituted(block: Block, replacements: Mapping[Value, Value]) -> Block:
    """Returns a block that reads the replacements in place of the values, in its regions too."""

    def replace(value: Value) -> Value:
        return replacements.get(value, value)

    def rewrite(op: Op) -> Op:
        if not any(value in replacements for value in op.reads):
            return op
        arguments = {name: map_values(replace, nest) for name, nest in op.arguments.items()}
        regions = tuple(substituted(region, replacements) for region in op.regions)
        return dataclasses.replace(op, arguments=arguments, regions=regions)

    return Block(block.args, tuple(map(rewrite, block.ops)), tuple(map(replace, block.yields)))


def unchanged_variables(loop: Op) -> list[int]:
    """Returns the positions of the loop variables that the body hands on as they came."""
    (body,) = loop.regions
    return [index for index, arg in enumerate(body.args) if body.yields[index + 1] is arg]
