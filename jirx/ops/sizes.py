"""Results whose size depends on data."""

from jax import lax

from jirx.ops.parameters import Tensor
from jirx.ops.static import concrete


def trimmed(padded: Tensor, count: Tensor, axis: int = 0) -> Tensor:
    """Returns the first `count` entries of `padded` along `axis`.

    An op computes a result of the largest possible size, with the real entries first, and ends with this.
    Results that share a `count` have the same length.
    """
    return lax.slice_in_dim(padded, 0, int(concrete(count)), axis=axis)
