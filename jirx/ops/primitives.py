"""roll, reshape and the channel shuffles: JAX primitives whose VJPs are written by hand."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jirx.errors import InputError
from jirx.ops.linear import LinearPrimitive
from jirx.ops.parameters import Indices, Ints, Tensor
from jirx.ops.registry import op
from jirx.ops.spellings import Legacy
from jirx.ops.static import is_static

_ROLL, _RESHAPE, _SHUFFLE = map(LinearPrimitive, ("roll", "reshape", "shuffle_channel"))


def _bind(
    primitive: LinearPrimitive,
    forward: Callable[..., Tensor],
    inverse: Callable[..., Tensor],
    x: Tensor,
    *fixed: Any,
) -> Tensor:
    """Applies a rearrangement of elements, whose transpose is its inverse."""
    return primitive(lambda f, xs: [forward(*xs, *f)], lambda f, xs: [inverse(*xs, *f)], fixed, [x])[0]


@op(Legacy("roll", shifts="ShiftsTensor shifts"))
def roll(x: Tensor, shifts: Indices, axis: Ints = ()) -> Tensor:
    """Rotates `x`: along an axis of length n, element k comes from element `(k - shift) % n`.

    With no axis, `x` is rolled as if flat. Shifts on a repeated axis add up, and may be traced. Unlike
    `jnp.roll`, one shift is not broadcast over several axes. The VJP is the roll by the opposite shifts.

    >>> roll(jnp.arange(6).reshape(2, 3), 1, axis=1).tolist()
    [[2, 0, 1], [5, 3, 4]]
    """
    if len(shifts) != max(len(axis), 1):
        raise InputError(
            f"roll needs one shift for each axis, but got {len(shifts)} for axis {list(axis) or None}"
        )
    if any(not -x.ndim <= dim < x.ndim for dim in axis):
        raise InputError(f"roll got axis {list(axis)} for a tensor of shape {x.shape}")
    lengths = [x.shape[dim] for dim in axis] or [x.size]
    # An empty axis has nothing to move, and no length to divide by.
    shifts = tuple(0 if n == 0 else _remainder(shift, n) for shift, n in zip(shifts, lengths, strict=True))
    traced = {i: shift for i, shift in enumerate(shifts) if isinstance(shift, jax.Array)}
    constants = [None if i in traced else shift for i, shift in enumerate(shifts)]

    def rotation(sign: int) -> Callable[..., Tensor]:
        def rotate(x: Tensor, *given: Tensor) -> Tensor:
            rest = iter(given)
            for shift, dim in zip(constants, axis or [None], strict=True):
                x = jnp.roll(x, sign * (next(rest) if shift is None else shift), dim)
            return x

        return rotate

    return _bind(_ROLL, rotation(1), rotation(-1), x, *traced.values())


def _remainder(shift: Any, length: Any) -> Any:
    if isinstance(shift, jax.Array):
        # A narrow dtype could not hold the length, nor an unsigned one the opposite shift.
        return (shift.astype(jnp.int32) if shift.dtype.itemsize < 4 else shift) % length
    return shift if jax.export.is_symbolic_dim(length) else shift % length


def resolve_shape(source: Ints, target: Ints) -> Ints:
    """Returns the shape that a reshape's target stands for.

    >>> resolve_shape((2, 3, 4), (-1, 0, 2, 2))
    (2, 3, 2, 2)
    """
    problem = f"cannot reshape {tuple(source)} to {list(target)}"
    if any(isinstance(n, int) and n < -1 for n in target) or target.count(-1) > 1:
        raise InputError(f"{problem}: only one size may be negative, and it must be -1")
    size = math.prod(source)
    if size == 0 and 0 in target:
        # On an empty tensor a 0 is a size, and -1 is inferred from the sizes that are not 0.
        full, rest = (math.prod(n for n in shape if n not in (0, -1)) for shape in (source, target))
        if -1 in target and full % rest:
            raise InputError(f"{problem}: the sizes other than 0 do not divide")
        return tuple(full // rest if n == -1 else n for n in target)
    if 0 in target[len(source) :]:
        raise InputError(f"{problem}: a 0 copies a size, but lies beyond the tensor's rank")
    shape = [source[i] if n == 0 else n for i, n in enumerate(target)]
    if -1 in shape:
        shape[shape.index(-1)] = size // math.prod(n for n in shape if n != -1)
    if math.prod(shape) != size:
        raise InputError(f"{problem}: the numbers of elements differ")
    return tuple(shape)


@op(
    Legacy("reshape2", shape="ShapeTensor Shape shape"),
    Legacy("reshape", shape="ShapeTensor Shape shape", ignored="inplace"),
    folds=True,
)
def reshape(x: Tensor, shape: Ints) -> Tensor:
    """Gives `x` another shape, in which one -1 is inferred and a 0 copies the size at that position.

    On an empty tensor a 0 is taken literally, as in Paddle 3. The VJP is the reshape back.

    >>> reshape(jnp.zeros((2, 3, 4)), [0, -1]).shape
    (2, 12)
    """
    source, target = x.shape, resolve_shape(x.shape, shape)
    if is_static(x):
        return np.reshape(x, target)  # type: ignore[return-value]
    return _bind(_RESHAPE, lambda x: x.reshape(target), lambda y: y.reshape(source), x)


@op
def channel_shuffle(x: Tensor, groups: int, data_format: str = "NCHW") -> Tensor:
    """Interleaves `groups` groups of m channels: channel `i * m + j` goes to `j * groups + i`.

    The VJP is the inverse permutation, which is the shuffle with m groups.
    """
    if x.ndim != 4 or data_format not in ("NCHW", "NHWC"):
        raise InputError(f"a channel shuffle needs a 4-D NCHW or NHWC tensor, not {data_format} {x.shape}")
    axis = data_format.index("C")
    channels = x.shape[axis]
    if groups < 1 or channels % groups:
        raise InputError(f"cannot split {channels} channels into {groups} groups")

    def shuffle(rows: int, columns: int) -> Callable[[Tensor], Tensor]:
        def permute(x: Tensor) -> Tensor:
            grid = x.reshape(*x.shape[:axis], rows, columns, *x.shape[axis + 1 :])
            return grid.swapaxes(axis, axis + 1).reshape(x.shape)

        return permute

    return _bind(_SHUFFLE, shuffle(groups, channels // groups), shuffle(channels // groups, groups), x)


@op
def shuffle_channel(x: Tensor, group: int = 1) -> Tensor:
    """The older name of `channel_shuffle`, for NCHW. Paddle's gradient for it is wrong, and this one is not.

    >>> shuffle_channel(jnp.arange(6).reshape(1, 6, 1, 1), group=2).ravel().tolist()
    [0, 3, 1, 4, 2, 5]
    """
    return channel_shuffle(x, group)
