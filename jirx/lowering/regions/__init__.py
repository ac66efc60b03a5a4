"""Runs the `region` op: neighbouring ops that become one call of jirx's own kernels on the CPU.

A region keeps its ops as its body, which is the definition. `forming` makes regions. `rules` lists, and
`op_rules` says, how the kernels stand in for each op, and `planner` applies them to the sizes at hand.
`primitive` picks the kernels or the body for the platform being compiled for. `differentiation` turns a
region into two more, one for each pass of a gradient. `direct` runs a lone region without compiling it.
"""

# These register themselves.
from jirx.lowering.regions import eager, op_rules, packed_weights, running  # noqa: F401
