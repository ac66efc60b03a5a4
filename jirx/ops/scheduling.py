"""Identities that steer XLA on the CPU, which drops `optimization_barrier` before it fuses and schedules."""

import jax
import jax.numpy as jnp
from jax import lax

from jirx.ops.parameters import Tensor


@jax.custom_jvp
def stored(x: Tensor) -> Tensor:
    """Returns `x`, computed once and laid out in order, and not again inside each loop that reuses it."""
    # XLA does not repeat a gather.
    return x.at[lax.iota("int32", len(x))].get(mode="promise_in_bounds", wrap_negative_indices=False)


stored.defjvps(lambda dot, result, x: dot)


def after(x: Tensor, other: Tensor) -> Tensor:
    """Returns `x`, but not before `other` exists. They have one rank, and the same first size.

    XLA then computes a cheap `x`, such as a normalized activation, again for the backward pass. Otherwise it
    would keep the one from the forward pass.
    """
    if other.size == 0:
        return x
    corner = lax.stop_gradient(other[(slice(None), *[slice(1)] * (other.ndim - 1))])
    always = lax.bitcast_convert_type(corner.astype("float32"), "uint32") | 1 != 0
    return jnp.where(always, x, 0)
