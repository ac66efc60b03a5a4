"""Ops that Paddle runs as views of another tensor's memory. Here they return new values, as every op does."""

import jax.numpy as jnp
from jax import lax

from jirx.errors import InputError
from jirx.ops.parameters import DType, Ints, Tensor
from jirx.ops.positions import CHECKED, checked_axis
from jirx.ops.registry import op


@op
def as_strided(input: Tensor, dims: Ints = (), stride: Ints = (), offset: int = 0) -> Tensor:
    """Reads the flattened input in the shape `dims`. `stride` counts elements, but `offset` counts bytes."""
    start, spare_bytes = divmod(offset, input.dtype.itemsize)
    reaches = [(size - 1) * step for size, step in zip(dims, stride, strict=True)]
    lowest, highest = (start + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    if spare_bytes or (0 not in dims and (lowest < 0 or highest >= input.size)):
        view = f"shape {list(dims)}, strides {list(stride)} and offset {offset}"
        raise InputError(f"{view} do not fit {input.size} elements of {input.dtype}")
    positions = jnp.full(dims, start, jnp.int32)
    for axis, step in enumerate(stride):
        positions += step * lax.broadcasted_iota(jnp.int32, dims, axis)
    return input.reshape(-1).at[positions].get(**CHECKED)


@op
def set_(x: Tensor, source: Tensor, dims: Ints = (), stride: Ints = (), offset: int = 0) -> Tensor:
    """Returns `as_strided(source, dims, stride, offset)`, which the in-place twin puts in place of `x`."""
    return as_strided.function(source, dims, stride, offset)


@op(folds=True)
def view_shape(input: Tensor, dims: Ints = ()) -> Tensor:
    """Returns the same elements in the shape `dims`, in which one size may be -1."""
    return input.reshape(dims)


@op
def view_dtype(input: Tensor, dtype: DType) -> Tensor:
    """Reads the same bytes as another dtype. The last axis grows or shrinks to hold them."""
    return input.view(dtype)


@op
def tensor_unfold(input: Tensor, axis: int, size: int, step: int) -> Tensor:
    """Slides a window along an axis. That axis counts the windows, and a new last axis spans one."""
    input, axis = jnp.atleast_1d(input), checked_axis(axis, input.ndim)
    if step < 1 or not 0 <= size <= input.shape[axis]:
        raise InputError(f"cannot slide a window of {size} by {step} along size {input.shape[axis]}")
    starts = jnp.arange(0, input.shape[axis] - size + 1, step, dtype=jnp.int32)
    windows = jnp.take(input, starts[:, None] + jnp.arange(size, dtype=jnp.int32), axis, mode="clip")
    return jnp.moveaxis(windows, axis + 1, -1)
