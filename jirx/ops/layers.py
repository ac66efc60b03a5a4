"""Dropout, embeddings and the bilinear layer."""

import jax
import jax.numpy as jnp
import numpy as np

from jirx.errors import InputError
from jirx.ops import faults
from jirx.ops.data_formats import require_choice, require_rank, take
from jirx.ops.parameters import Key, Scalar, Tensor
from jirx.ops.registry import op, require_key
from jirx.ops.spellings import Legacy

# How a table is stored, and how its gradient travels between machines.
TABLE_PLACEMENT = (
    "is_distributed remote_prefetch entry_config entry table_class table_names trainer_id slot grad_inplace "
    "epmap height_sections"
)


@op(
    Legacy(
        "dropout",
        "Out Mask",
        seed_tensor="Seed",
        seed="seed",
        p="dropout_prob",
        mode="dropout_implementation",
    )
)
def dropout(
    x: Tensor,
    seed_tensor: Tensor | None = None,
    p: Scalar = 0.5,
    is_test: bool = False,
    mode: str = "downgrade_in_infer",
    seed: int = 0,
    fix_seed: bool = False,
    *,
    key: Key = None,
) -> tuple[Tensor, Tensor]:
    """Zeroes each element with probability `p`. Returns the result and a uint8 mask of what was kept.

    "upscale_in_train" divides what is kept by 1 - p, and does nothing with `is_test`. "downgrade_in_infer"
    multiplies by 1 - p with `is_test`. With `seed_tensor` or `fix_seed` every call draws the same mask, and
    no key is needed.

    >>> dropout(np.float32([4, 8]), p=0.25, is_test=True)[0]
    Array([3., 6.], dtype=float32)
    """
    require_choice("mode", mode, "upscale_in_train", "downgrade_in_infer", "downscale_in_infer")
    faults.require((p >= 0) & (p <= 1), "the probability of dropping must be between 0 and 1")
    upscales = mode == "upscale_in_train"
    if is_test or (not isinstance(p, jax.Array) and p == 0):
        return x if upscales else (x * (1 - p)).astype(x.dtype), jnp.ones(x.shape, np.uint8)
    if seed_tensor is not None or fix_seed:
        key = jax.random.key(seed if seed_tensor is None else seed_tensor.reshape(()))
    kept = jax.random.uniform(require_key(key), x.shape, np.float32) >= p
    # Nothing is kept when p is 1, and the divisor then only has to be finite.
    scaled = (x * (1 / (1 - p + (p == 1)))).astype(x.dtype) if upscales else x
    return jnp.where(kept, scaled, 0), kept.astype(np.uint8)


@op(Legacy("lookup_table_v2", x="Ids", weight="W", sparse="is_sparse", ignored=TABLE_PLACEMENT))
def embedding(x: Tensor, weight: Tensor, padding_idx: int = -1, sparse: bool = False) -> Tensor:
    """Returns the rows of `weight` that the ids in `x` name. An id out of range is a fault.

    The row `padding_idx` reads as zeros and gets no gradient; -1 means that there is none. The gradient is
    dense, whatever `sparse` says.

    >>> embedding(np.int32([1, 0]), np.float32([[1, 2], [3, 4]]), padding_idx=0)
    Array([[3., 4.],
           [0., 0.]], dtype=float32)
    """
    require_rank(weight, 2)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise InputError(f"ids must be integers, not {x.dtype}")
    x = x.astype(np.int32) if x.dtype.itemsize < 4 else x
    valid, rows = (x >= 0) & (x < weight.shape[0]), take(weight, x, 0)
    if padding_idx != -1:
        is_padding = x == padding_idx
        valid, rows = valid | is_padding, jnp.where(is_padding[..., None], 0, rows)
    faults.require(valid, f"an id is outside the table of {weight.shape[0]} rows")
    return rows


@op(Legacy("lookup_table", ignored=TABLE_PLACEMENT))
def lookup_table(w: Tensor, ids: Tensor, is_sparse: bool = False, padding_idx: int = -1) -> Tensor:
    """Fluid's `embedding`, whose ids have a last axis of size 1 that the rows replace."""
    if ids.shape[-1:] != (1,):
        raise InputError(f"the last axis of the ids must have size 1, not shape {ids.shape}")
    return embedding(ids[..., 0], w, padding_idx)


@op(Legacy("bilinear_tensor_product"))
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `out[b, k] = x[b] @ weight[k] @ y[b] + bias[0, k]`."""
    out = jnp.einsum("bi,kij,bj->bk", x, weight, y)
    return out if bias is None else out + bias
