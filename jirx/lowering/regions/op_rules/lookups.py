"""Rules for the ops that read the rows which ids or lengths name."""

import functools
from typing import Any

import numpy as np

from jirx import ir
from jirx.core.data_formats import require_choice, require_rank
from jirx.kernels import lookup, pending, sequences
from jirx.kernels.chains import Chain, traced
from jirx.kernels.pending import Tensor
from jirx.kernels.views import UncoveredError
from jirx.lowering.regions.planner import Planner
from jirx.lowering.regions.rules import rule
from jirx.ops.ragged import TOO_FEW_ROWS
from jirx.ops.sequence.lod import SUMMING_POOLS, pooled_sums


@rule("embedding", is_heavy=True, indices="x")
def _embedding(planner: Planner, x: Any, weight: Any, padding_idx: int, sparse: bool) -> Tensor:
    require_rank(weight, 2)
    fault = planner.fault_code(f"an id is outside the table of {weight.shape[0]} rows")
    blank = None if padding_idx == -1 else padding_idx
    return lookup.look_up(planner.plan, planner.tensor(weight), planner.tensor(x), fault, blank=blank)


def _takes_rows(op: ir.Op) -> bool:
    return (
        op.attributes.get("axis") == 0
        and op["index"].rank == 1
        and (op["x"].rank, op["x"].dtype) == (2, np.float32)
    )


@rule("gather index_select", admits=_takes_rows)
def _take_rows(planner: Planner, x: Any, index: Any, axis: int) -> Tensor:
    fault = planner.fault_code(f"an index is out of range for size {x.shape[0]}")
    return lookup.look_up(planner.plan, planner.tensor(x), planner.tensor(index), fault, wraps=True)


@rule("lookup_table", is_heavy=True, indices="ids")
def _fluid_embedding(planner: Planner, w: Any, ids: Any, is_sparse: bool, padding_idx: int) -> Tensor:
    if ids.shape[-1:] != (1,):
        raise UncoveredError(f"the ids are {ids.shape}")
    return _embedding(planner, planner.reshape(ids, *ids.shape[:-1]), w, padding_idx, is_sparse)


@functools.cache
def _pooling(pooltype: str) -> Chain:
    return traced(functools.partial(pooled_sums, pooltype), ["float32", "int32", "float32"])


@rule("pool_by_lengths", is_heavy=True, indices="lengths")
def _pool_by_lengths(planner: Planner, x: Any, lengths: Any, pooltype: str, pad_value: float) -> Tensor:
    require_choice("pooltype", pooltype, *SUMMING_POOLS)
    counts = planner.store(lengths)
    sums = sequences.sum_sequences(planner.plan, planner.tensor(x), counts, planner.fault_code(TOO_FEW_ROWS))
    operands: list[Tensor] = [sums, counts.reshape((counts.size, 1)), planner.tensor(np.float32(pad_value))]
    return pending.mapped(planner.plan, _pooling(pooltype), operands)
