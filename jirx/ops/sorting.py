"""Sorting, selection by rank, and searching. NaN sorts above every number."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jirx.errors import InputError
from jirx.ops.operands import as_rows, axis_of, from_rows, is_integral
from jirx.ops.parameters import DType, Tensor
from jirx.ops.registry import op
from jirx.ops.spellings import Legacy
from jirx.ops.static import canonical

_INT64 = np.dtype(np.int64)


def _picked(x: Tensor, axis: int, positions: Tensor, keepdim: bool = True) -> tuple[Tensor, Tensor]:
    """Returns the elements at `positions` in the rows of `x` along `axis`, and those positions as int64."""
    values = jnp.take_along_axis(as_rows(x, axis), positions, -1, mode="promise_in_bounds")
    indices = positions.astype(canonical(np.int64))
    return from_rows(values, x, axis, keepdim), from_rows(indices, x, axis, keepdim)


def _order(rows: Tensor, descending: bool = False) -> Tensor:
    return jnp.argsort(lax.stop_gradient(rows), descending=descending, dtype=np.int32)


def _position_of(
    find: Callable[..., Tensor], x: Tensor, axis: int, keepdims: bool, flatten: bool, dtype: DType
) -> Tensor:
    if flatten or x.ndim == 0:
        return find(x.reshape(-1), 0, canonical(dtype)).reshape((1,) * x.ndim if keepdims else ())
    axis = axis_of(axis, x.ndim)
    positions = find(x, axis, canonical(dtype))
    return jnp.expand_dims(positions, axis) if keepdims else positions


@op
def argmax(
    x: Tensor, axis: int = -1, keepdims: bool = False, flatten: bool = False, dtype: DType = _INT64
) -> Tensor:
    """Returns the position of the first largest element along `axis`, or with `flatten` among all."""
    return _position_of(lax.argmax, x, axis, keepdims, flatten, dtype)


@op
def argmin(
    x: Tensor, axis: int = -1, keepdims: bool = False, flatten: bool = False, dtype: DType = _INT64
) -> Tensor:
    """Returns the position of the first smallest element along `axis`, or with `flatten` among all."""
    return _position_of(lax.argmin, x, axis, keepdims, flatten, dtype)


@op(Legacy("argsort", "Out Indices"))
def argsort(
    x: Tensor, axis: int = -1, descending: bool = False, stable: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the sorted elements and their positions. Equal elements keep their order, `stable` or not."""
    return _picked(x, axis, _order(as_rows(x, axis), descending))


@op(Legacy("top_k_v2", "Out Indices", k="K k"), Legacy("top_k", "Out Indices", k="K k"))
def topk(
    x: Tensor, k: int = 1, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """Returns the `k` largest or smallest elements and their positions, best first, `sorted` or not.

    Of equal elements the earlier comes first, where Paddle's order is arbitrary.

    >>> values, indices = topk(np.float32([3, 9, 1, 7]), k=2)
    >>> print(values, indices)
    [9. 7.] [1 3]
    """
    keys = lax.stop_gradient(as_rows(x, axis))
    if isinstance(keys.shape[-1], int) and not 0 <= k <= keys.shape[-1]:
        raise InputError(f"k is {k}, and the axis has {keys.shape[-1]} elements")
    if is_integral(keys):
        keys = keys if largest else ~keys
    else:
        # XLA orders NaN by its sign bit.
        keys = jnp.where(jnp.isnan(keys), jnp.nan if largest else -jnp.nan, keys if largest else -keys)
    return _picked(x, axis, lax.top_k(keys, k)[1])
