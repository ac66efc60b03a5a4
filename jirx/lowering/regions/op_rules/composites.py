"""One rule for the rarer ops, which are planned from their own functions."""

import functools
from typing import Any

import jax
import numpy as np

from jirx import ir
from jirx.core.registry import OPS
from jirx.kernels.pending import Tensor
from jirx.lowering.regions.equations import Equations
from jirx.lowering.regions.planner import Planner, Spec
from jirx.lowering.regions.rules import Arguments, rule

_PRODUCTS = "einsum addmm baddbmm fc fused_gemm_epilogue gemm_epilogue dot mv"
_REDUCTIONS = "rms_norm norm variance var std mean_all frobenius_norm argmax argmin"
_OTHERS = "temporal_shift pixel_unshuffle repeat_interleave expand_as unfold tril triu maxout swiglu"


@functools.lru_cache(256)
def _equations(name: str, arguments: Arguments, specs: tuple[Spec, ...], x64: bool) -> Equations:
    return Equations(lambda *operands: jax.tree.leaves(arguments.applied(OPS[name], operands))[:1], specs)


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
    equations = _equations(planner.op.name, Arguments(skeleton), specs, jax.enable_x64.value)
    return equations.plan(planner, operands)[0]
