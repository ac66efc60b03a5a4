"""The passes that a model runs by default."""

from jirx import ir
from jirx.transforms.rewriting import eliminate_dead_code


def optimize(program: ir.Program) -> ir.Program:
    """Returns a faster program with the same inputs, outputs, updates and gradients."""
    return eliminate_dead_code(program)
