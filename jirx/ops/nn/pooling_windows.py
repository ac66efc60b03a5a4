"""The windows of a pool along one axis. Sums and maxima are separable, so a pool takes its axes in turn."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jirx.core.data_formats import along, positions, take
from jirx.core.extremes import larger, largest
from jirx.core.signatures import Tensor
from jirx.core.static import namespace
from jirx.errors import InputError

# Up to this length a window is taken as shifted slices, which XLA fuses with their neighbours.
_LONGEST_UNROLLED = 16


@jax.custom_jvp
def _max_of(parts: Sequence[Tensor]) -> Tensor:
    """The elementwise maximum. The first part that reaches it gets the whole gradient."""
    return functools.reduce(larger, parts)


@_max_of.defjvp
def _max_of_jvp(primals: Any, tangents: Any) -> tuple[Tensor, Tensor]:
    (parts,), (dots,) = primals, tangents
    best, dot = parts[-1], dots[-1]
    # No part is compared with the result, for which XLA may have computed and rounded it anew.
    for part, part_dot in zip(parts[-2::-1], dots[-2::-1], strict=True):
        wins = (part >= best) | (part != part)
        best, dot = lax.select(wins, part, best), lax.select(wins, part_dot, dot)
    return _max_of(parts), dot


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _max_along(x: Tensor, axis: int) -> Tensor:
    """The maximum along an axis. The first element that reaches it gets the whole gradient."""
    return largest(x, axis)


@_max_along.defjvp
def _max_along_jvp(axis: int, primals: Any, tangents: Any) -> tuple[Tensor, Tensor]:
    (x,), (dot,) = primals, tangents
    best, index = _max_along(x, axis), lax.broadcasted_iota(np.int32, x.shape, axis)
    first = jnp.expand_dims(lax.argmax(x, axis, np.int32), axis)
    return best, jnp.where(index == first, dot, 0).sum(axis)


def _lowest(dtype: Any) -> Any:
    """The maximum of a window that lies wholly in the padding."""
    if jnp.issubdtype(dtype, jnp.integer):
        return dtype.type(jnp.iinfo(dtype).min)
    return dtype.type(max(float(jnp.finfo(dtype).min), float(np.finfo(np.float32).min)))


@dataclasses.dataclass(frozen=True)
class Windows(abc.ABC):
    """`count` windows of at most `length` cells, along an axis of `size` cells."""

    axis: int
    size: int
    count: int
    length: int

    @abc.abstractmethod
    def bounds(self) -> tuple[Any, Any]:
        """Where each window starts and ends, without the padding."""

    def cells(self, exclusive: bool) -> Any:
        """The number by which an average divides each window. As in Paddle, it is negative past the end."""
        starts, ends = self.bounds()
        return ends - starts

    def gather(self, x: Tensor) -> Tensor:
        """Replaces the axis by two: windows and cells. A short window repeats its last cell."""
        starts, ends = self.bounds()
        offsets = positions(self.length)
        table = namespace(ends, offsets).minimum(starts[:, None] + offsets, ends[:, None] - 1)
        return take(x, table, self.axis)

    def sum(self, x: Tensor) -> Tensor:
        inside = along(positions(self.length), self.axis + 1, x.ndim + 1) < along(
            self.cells(exclusive=True), self.axis, x.ndim + 1
        )
        return jnp.where(inside, self.gather(x), 0).sum(self.axis + 1)

    def max(self, x: Tensor) -> Tensor:
        return _max_along(self.gather(x), self.axis + 1)


@dataclasses.dataclass(frozen=True)
class Uneven(Windows):
    """Windows that a table describes."""

    starts: Any
    ends: Any

    def bounds(self) -> tuple[Any, Any]:
        return self.starts, self.ends


@dataclasses.dataclass(frozen=True)
class Sliding(Windows):
    """Windows at a fixed stride, of which the first starts `padding` cells before the axis."""

    stride: int
    padding: int = 0

    @property
    def is_whole(self) -> bool:
        """Whether there is one window, which is the whole axis."""
        return (self.count, self.length, self.padding) == (1, self.size, 0)

    def bounds(self) -> tuple[Any, Any]:
        starts = self._padded_starts()
        xp = namespace(starts) if isinstance(self.size, int) else jnp
        return xp.maximum(starts, 0), xp.minimum(starts + xp.asarray(self.length), xp.asarray(self.size))

    def cells(self, exclusive: bool) -> Any:
        if exclusive:
            return super().cells(exclusive)
        # Paddle counts the padding, taking that after the axis to equal that before it, but no overhang.
        starts = self._padded_starts()
        xp = namespace(starts) if isinstance(self.size, int) else jnp
        return xp.minimum(xp.asarray(self.size + self.padding) - starts, xp.asarray(self.length))

    def sum(self, x: Tensor) -> Tensor:
        if self._is_short:
            return functools.reduce(lax.add, self._shifted(x, x.dtype.type(0)))
        if self._tiles:
            return self._split(x).sum(self.axis + 1)
        return self._reduce_window(self._padded(x, x.dtype.type(0)), 0.0, lax.add)

    def max(self, x: Tensor) -> Tensor:
        if self._is_short:
            return _max_of(self._shifted(x, _lowest(x.dtype)))
        if self._tiles:
            return _max_along(self._split(x), self.axis + 1)
        return self._reduce_window(self._padded(x, _lowest(x.dtype)), -np.inf, lax.max)

    @property
    def _is_short(self) -> bool:
        return isinstance(self.length, int) and self.length <= _LONGEST_UNROLLED

    @property
    def _tiles(self) -> bool:
        side_by_side = self.count == 1 or self.stride == self.length
        return side_by_side and self.padding == 0 and self.count * self.length == self.size

    def _padded_starts(self) -> Any:
        indices = positions(self.count) if isinstance(self.stride, int) else jnp.arange(self.count)
        return indices * self.stride - self.padding

    def _split(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[: self.axis], self.count, self.length, *x.shape[self.axis + 1 :])

    def _padded(self, x: Tensor, fill: Any) -> Tensor:
        """Pads or crops the axis to just what the windows cover."""
        after = (self.count - 1) * self.stride + self.length - self.size - self.padding
        if (self.padding, after) == (0, 0):
            return x
        edges = [(self.padding, after, 0) if axis == self.axis else (0, 0, 0) for axis in range(x.ndim)]
        return lax.pad(x, fill, edges)

    def _shifted(self, x: Tensor, fill: Any) -> list[Tensor]:
        """The first cell of every window, the second of every window, and so on."""
        x, span = self._padded(x, fill), (self.count - 1) * self.stride + 1
        return [lax.slice_in_dim(x, i, i + span, self.stride, self.axis) for i in range(self.length)]

    def _reduce_window(self, x: Tensor, identity: float, combine: Any) -> Tensor:
        lengths, strides = [1] * x.ndim, [1] * x.ndim
        lengths[self.axis], strides[self.axis] = self.length, self.stride
        return lax.reduce_window(x, identity, combine, lengths, strides, "VALID")


def sliding(axis: int, size: int, length: int, stride: int, padding: tuple[int, int], ceil: bool) -> Sliding:
    """The windows of an ordinary pool. With `ceil`, one that overhangs the padding is kept."""
    if stride < 1 or (isinstance(length, int) and length < 1):
        raise InputError(f"the kernel size and stride must be positive, not {length} and {stride}")
    room = size + sum(padding) - length + (stride - 1 if ceil else 0)
    if isinstance(room, int) and room < 0:
        # Paddle's division rounds towards zero, so a window a little longer than the axis still counts.
        if room <= -stride:
            raise InputError(f"a window of {length} does not fit an axis of {size} padded by {padding}")
        room = 0
    return Sliding(axis, size, room // stride + 1, length, stride, padding[0])


def adaptive(axis: int, size: int, count: int) -> Windows:
    """`count` windows that cover the axis: window i is from floor(i n / count) to ceil((i + 1) n / count)."""
    if isinstance(count, int) and count < 1:
        raise InputError(f"the output size must be positive, not {count}")
    if size % count == 0:
        return Sliding(axis, size, count, size // count, 1 if count == 1 else size // count)
    indices = positions(count) if isinstance(size, int) else jnp.arange(count, dtype=np.int32)
    starts, ends = indices * size // count, ((indices + 1) * size + count - 1) // count
    length = int((ends - starts).max()) if isinstance(ends, np.ndarray) else size // count + 2
    return Uneven(axis, size, count, length, starts, ends)
