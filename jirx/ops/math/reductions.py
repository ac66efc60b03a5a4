"""Reductions over axes. An empty `axis` means every axis, where in NumPy it means none."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jirx.core.extremes import largest, smallest
from jirx.core.operands import foldable, is_integral, is_symbolic, reduced_axes, widened
from jirx.core.registry import op
from jirx.core.signatures import DType, Ints, Tensor
from jirx.core.static import canonical
from jirx.core.traits import unless
from jirx.errors import InputError


@op(folds=True, axes="axis")
def sum_(x: Tensor, axis: Ints = (), dtype: DType | None = None, keepdim: bool = False) -> Tensor:
    """Adds up elements, after a cast to `dtype`. By default booleans and int32 give int64.

    >>> sum_(np.float32([[1, 2], [3, 4]]), axis=[0])
    Array([4., 6.], dtype=float32)
    """
    xp, x = foldable(x, symbolic=True)
    if is_symbolic(x):
        return np.sum(x, reduced_axes(x, axis), keepdims=keepdim)
    if dtype is None:
        dtype = x.dtype
        if dtype in (np.bool_, np.int32):
            dtype = np.dtype(np.int64) if xp is np else canonical(np.int64)
    terms = widened(x.astype(dtype))
    return xp.sum(terms, reduced_axes(x, axis), terms.dtype, keepdims=keepdim).astype(dtype)


@op(axes="axis")
def nansum(x: Tensor, axis: Ints = (), dtype: DType | None = None, keepdim: bool = False) -> Tensor:
    """Like `sum`, with NaN counted as 0."""
    return sum_.function(jnp.where(jnp.isnan(x), jnp.zeros_like(x), x), axis, dtype, keepdim)


def _integer_mean(x: Tensor, axes: Ints) -> Tensor:
    """The sum may not fit the dtype. That of the distances from a rough mean does, and makes it exact."""
    rough = jnp.mean(x, axes, np.float32, keepdims=True).astype(x.dtype)
    count = jnp.asarray(math.prod(x.shape[i] for i in axes), f"i{x.dtype.itemsize}")
    whole, rest = jnp.divmod(jnp.sum(x - rough, axes, count.dtype, keepdims=True), count)
    floor = rough + whole.astype(x.dtype)
    return floor + ((floor < 0) & (rest > 0))


@op(axes="axis")
def mean(x: Tensor, axis: Ints = (), keepdim: bool = False) -> Tensor:
    """Returns the average in the dtype of `x`, so that of integers is rounded towards zero."""
    axes = reduced_axes(x, axis)
    if is_integral(x) and x.dtype != bool:
        means = _integer_mean(x.astype(np.int32) if x.dtype.itemsize < 4 else x, axes).astype(x.dtype)
        return means if keepdim else means.squeeze(axes)
    return jnp.mean(x, axes, keepdims=keepdim).astype(x.dtype)


@op
def mean_all(x: Tensor) -> Tensor:
    """Returns the average of all elements."""
    return mean.function(x)


@op(folds=True, axes=unless("reduce_all", "axis"), on_sizes=True)
def prod(x: Tensor, axis: Ints = (), keepdim: bool = False, reduce_all: bool = False) -> Tensor:
    """Multiplies elements, in the dtype of `x`."""
    xp, x = foldable(x, symbolic=True)
    return xp.prod(x, reduced_axes(x, axis, reduce_all), x.dtype, keepdims=keepdim)


def _is_first_largest(x: Tensor, axes: Ints) -> Tensor:
    ends = tuple(range(-len(axes), 0))
    moved = jnp.moveaxis(x, axes, ends)
    rows = moved.reshape(*moved.shape[: x.ndim - len(axes)], math.prod(x.shape[axis] for axis in axes))
    first = jax.lax.argmax(rows, rows.ndim - 1, np.int32)[..., None]
    is_first = first == jax.lax.broadcasted_iota(np.int32, rows.shape, rows.ndim - 1)
    return jnp.moveaxis(is_first.reshape(moved.shape), ends, axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3, 4))
def _with_ties(x: Tensor, reduce: Callable[..., Tensor], axes: Ints, keepdim: bool, split: bool) -> Tensor:
    return reduce(x, axes, keepdims=keepdim)


@_with_ties.defjvp
def _with_ties_jvp(
    reduce: Any, axes: Ints, keepdim: bool, split: bool, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    (x,), (x_dot,) = primals, tangents
    result = _with_ties(x, reduce, axes, keepdim, split)
    # XLA may compute `x` twice and round it differently, so that no element equals the extreme.
    is_extreme = (x == (result if keepdim else jnp.expand_dims(result, axes))) | _is_first_largest(
        x if reduce is largest else -x, axes
    )
    total = jnp.sum(jnp.where(is_extreme, x_dot, 0), axes, keepdims=keepdim)
    return result, total / jnp.sum(is_extreme.astype(x.dtype), axes, keepdims=keepdim) if split else total


def _extreme(name: str, x: Tensor, axis: Ints, keepdim: bool, split_ties: bool) -> Tensor:
    xp, x = foldable(x)
    axes = reduced_axes(x, axis)
    if any(x.shape[i] == 0 for i in axes):
        raise InputError(f"shape {x.shape} has no {name} along the axes {list(axes)}")
    reduce = getattr(np, name) if xp is np else largest if name == "max" else smallest
    if xp is np or is_integral(x):
        return reduce(x, axes, keepdims=keepdim)
    return _with_ties(x, reduce, axes, keepdim, split_ties)


@op(folds=True, axes="axis", needs_element=True)
def max_(x: Tensor, axis: Ints = (), keepdim: bool = False, split_ties: bool = True) -> Tensor:
    """Returns the largest element, or NaN if there is one.

    Equal ones share the gradient. Without `split_ties`, as in legacy programs, each gets all of it.
    """
    return _extreme("max", x, axis, keepdim, split_ties)


@op(folds=True, axes="axis", needs_element=True)
def min_(x: Tensor, axis: Ints = (), keepdim: bool = False, split_ties: bool = True) -> Tensor:
    """Returns the smallest element, or NaN if there is one. `max` explains `split_ties`."""
    return _extreme("min", x, axis, keepdim, split_ties)


@op(axes="axis", needs_element=True)
def amax(x: Tensor, axis: Ints = (), keepdim: bool = False) -> Tensor:
    """Returns the largest element. Equal ones share the gradient, in every version of Paddle."""
    return _extreme("max", x, axis, keepdim, split_ties=True)


@op(axes="axis", needs_element=True)
def amin(x: Tensor, axis: Ints = (), keepdim: bool = False) -> Tensor:
    """Returns the smallest element. Equal ones share the gradient, in every version of Paddle."""
    return _extreme("min", x, axis, keepdim, split_ties=True)


@op(folds=True, axes="axis")
def all_(x: Tensor, axis: Ints = (), keepdim: bool = False) -> Tensor:
    """Returns whether every element is nonzero."""
    xp, x = foldable(x)
    return xp.all(x, reduced_axes(x, axis), keepdims=keepdim)


@op(folds=True, axes="axis")
def any_(x: Tensor, axis: Ints = (), keepdim: bool = False) -> Tensor:
    """Returns whether some element is nonzero."""
    xp, x = foldable(x)
    return xp.any(x, reduced_axes(x, axis), keepdims=keepdim)


@op(axes=unless("reduce_all", "axis"))
def logsumexp(x: Tensor, axis: Ints = (), keepdim: bool = False, reduce_all: bool = False) -> Tensor:
    """Returns `log(sum(exp(x)))`, without overflow."""
    return jax.nn.logsumexp(widened(x), reduced_axes(x, axis, reduce_all), keepdims=keepdim).astype(x.dtype)


@op
def var(
    x: Tensor, axis: Ints = (), keepdim: bool = False, unbiased: bool = True, correction: float = 1.0
) -> Tensor:
    """Returns the sum of squared deviations, divided by the count less `correction`.

    As in Paddle, `unbiased` only records how the correction was chosen.
    """
    return jnp.var(x, reduced_axes(x, axis), correction=correction, keepdims=keepdim)


@op
def std(
    x: Tensor, axis: Ints = (), keepdim: bool = False, unbiased: bool = True, correction: float = 1.0
) -> Tensor:
    """Returns the square root of `var`."""
    return jnp.sqrt(var.function(x, axis, keepdim, unbiased, correction))


@op
def variance(x: Tensor, axis: Ints = (), keepdim: bool = False) -> Tensor:
    """Returns the mean squared deviation."""
    return var.function(x, axis, keepdim, correction=0)


@op
def reduce_as(x: Tensor, target: Tensor) -> Tensor:
    """Sums `x` down to the shape of `target`, which must broadcast to that of `x`."""
    shape = (1,) * (x.ndim - target.ndim) + target.shape
    if len(shape) != x.ndim or any(size not in (1, full) for size, full in zip(shape, x.shape, strict=True)):
        raise InputError(f"shape {x.shape} does not reduce to {target.shape}")
    axes = tuple(i for i, size in enumerate(shape) if size == 1)
    # A leading axis of size 1 keeps the list of axes from being empty, which would mean all.
    return sum_.function(x[None], (0, *(i + 1 for i in axes))).reshape(target.shape)
