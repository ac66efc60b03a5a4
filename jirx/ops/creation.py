"""Ops that make a tensor from nothing, or from another's shape."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jirx.ops.parameters import DType, Ints, Scalar, Tensor
from jirx.ops.registry import op
from jirx.ops.spellings import Legacy
from jirx.ops.static import LARGEST_CONSTANT, canonical, sizes_array, to_jax_array

_FLOAT32, _INT64 = np.dtype("float32"), np.dtype("int64")


@op(folds=True)
def full(shape: Ints, value: Scalar, dtype: DType = _FLOAT32) -> Tensor | np.ndarray:
    """Returns a tensor whose every element is `value`, truncated if the dtype is an integer."""
    if isinstance(value, jax.Array):
        return jnp.full(shape, value.astype(dtype))
    symbolic = jax.export.is_symbolic_dim(value)
    element = np.array(value, object) if symbolic else np.array(value).astype(dtype)
    if all(isinstance(size, int) for size in shape) and math.prod(shape) <= LARGEST_CONSTANT:
        return np.full(shape, element)
    return jnp.full(shape, to_jax_array(element), canonical(dtype))


@op(folds=True)
def full_int_array(value: Ints, dtype: DType = _INT64) -> np.ndarray:
    """Returns a vector of integers, which PIR uses for shapes and axes."""
    return sizes_array(value, dtype)


@op(Legacy("shape"))
def shape(input: Tensor) -> np.ndarray:
    """Returns the sizes of `input` as int32. They stay static while JAX traces."""
    return sizes_array(input.shape, np.int32)


@op
def shape64(input: Tensor) -> np.ndarray:
    """Returns the sizes of `input` as int64. They stay static while JAX traces."""
    return sizes_array(input.shape)
