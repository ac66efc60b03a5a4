"""For each op that the kernels cover, and for its gradient: how they stand in for it."""

# These register themselves.
from jirx.lowering.regions.op_rules import (  # noqa: F401
    composites,
    glue,
    gradients,
    layers,
    lookups,
    norms,
    quantizers,
    recurrent,
)
