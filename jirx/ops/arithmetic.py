"""Elementwise arithmetic, with NumPy's broadcasting."""

import jax.numpy as jnp

from jirx.ops.parameters import DType, Scalar, Tensor
from jirx.ops.registry import op
from jirx.ops.spellings import Legacy
from jirx.ops.static import canonical, namespace, to_jax_array


@op(folds=True)
def add(x: Tensor, y: Tensor) -> Tensor:
    """Returns `x + y`."""
    return x + y


@op(folds=True)
def subtract(x: Tensor, y: Tensor) -> Tensor:
    """Returns `x - y`."""
    return x - y


@op(folds=True)
def multiply(x: Tensor, y: Tensor) -> Tensor:
    """Returns `x * y`."""
    return x * y


@op(Legacy("scale", scale="ScaleTensor scale"), folds=True)
def scale(x: Tensor, scale: Scalar = 1.0, bias: Scalar = 0.0, bias_after_scale: bool = True) -> Tensor:
    """Returns `x * scale + bias`, or `(x + bias) * scale`.

    Both numbers are first cast to the dtype of `x`, so on integers 7 * 2.5 + 0.7 is 14.
    """
    xp = namespace(x)
    # An object array holds symbolic sizes, which are integers.
    dtype = int if x.dtype == object else x.dtype
    factor, offset = (xp.asarray(number).astype(dtype) for number in (scale, bias))
    return x * factor + offset if bias_after_scale else (x + offset) * factor


@op(folds=True)
def assign(x: Tensor) -> Tensor:
    """Returns `x`."""
    return x


@op(Legacy("cast", dtype="out_dtype", ignored="in_dtype"), folds=True)
def cast(x: Tensor, dtype: DType) -> Tensor:
    """Converts to another dtype. Floats are truncated towards zero."""
    if x.dtype == object:
        return x if jnp.issubdtype(dtype, jnp.integer) else to_jax_array(x).astype(canonical(dtype))
    return x.astype(dtype)
