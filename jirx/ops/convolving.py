"""Picks the way to run a channels-last convolution, and gives the ways for the CPU their transposes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jirx.ops import dense, depthwise
from jirx.ops.linear import LinearPrimitive
from jirx.ops.parameters import Ints, Tensor
from jirx.ops.scheduling import stored
from jirx.ops.sliding import Geometry, as_kernel, xla_convolution

# Past this many taps, a depthwise convolution as shifted slices takes too long to compile.
_MOST_TAPS = 128
# XLA is slow on many groups of up to this many channels.
_NARROW_GROUP = 8
_LINEAR = LinearPrimitive("convolve")


def with_filter(x: Tensor, filter: Tensor, geometry: Geometry, groups: int) -> Tensor:
    """Convolves with a filter as Paddle stores it, `[outputs, channels / groups, *window]`."""
    if groups > 1 or not _is_tuned_for(x):
        kernel = as_kernel(filter)
        return with_kernel(x, stored(kernel) if _is_tuned_for(x) else kernel, geometry, groups)
    if math.prod(filter.shape[2:]) == 1:
        return dense.with_filter(x, filter, geometry)  # A matrix product transposes well as it is.
    return _differentiable(_DENSE, x, filter, geometry)


def with_kernel(x: Tensor, kernel: Tensor, geometry: Geometry, groups: int) -> Tensor:
    """Convolves with a kernel of `[*window, channels / groups, outputs]`."""
    *window, per_group, outputs = kernel.shape
    if groups == 1 and _is_tuned_for(x):
        return dense.with_kernel(x, kernel, geometry)
    is_wide = per_group > _NARROW_GROUP // 2 and not geometry.is_spread
    if is_wide and _is_tuned_for(x) and dense.samples_at_once(x, tuple(window), geometry):
        return dense.by_groups(x, kernel, geometry, groups)
    if groups == 1 or jax.default_backend() != "cpu" or math.prod(window) * per_group > _MOST_TAPS:
        return xla_convolution(x, kernel, geometry, groups)
    if per_group > 1:
        strides, dilations, (*others, (left, right, between)) = geometry
        if not per_group <= _NARROW_GROUP < groups or dilations[-1] > 1 or between:
            return xla_convolution(x, kernel, geometry, groups)
        # With the channels of each group laid out along the width, the convolution is depthwise.
        x = lax.collapse(x.reshape(*x.shape[:-1], groups, per_group).swapaxes(-1, -2), -3, -1)
        edges = left * per_group, right * per_group, 0
        geometry = Geometry((*strides[:-1], strides[-1] * per_group), dilations, (*others, edges))
    x = x if outputs == groups else jnp.repeat(x, outputs // groups, axis=-1)
    return _differentiable(_DEPTHWISE, x, lax.collapse(kernel, -3, -1), geometry)


def _is_tuned_for(x: Tensor) -> bool:
    """The ways for the CPU are picked by size, which a symbolic export does not know."""
    return jax.default_backend() == "cpu" and isinstance(x.size, int) and x.size > 0


@dataclasses.dataclass(frozen=True, eq=False)
class _Way:
    """A convolution, where its weight has the window, and the parts of its transpose."""

    convolve: Callable[[Tensor, Tensor, Geometry], Tensor]
    window_axes: slice
    swap_channels: Callable[[Tensor], Tensor]
    weight_gradient: Callable[[Tensor, Tensor, Ints, Geometry], Tensor]


_DENSE = _Way(dense.with_filter, slice(2, None), lambda w: w.swapaxes(0, 1), dense.filter_gradient)
_DEPTHWISE = _Way(depthwise.shifted_sum, slice(-1), lambda w: w, depthwise.kernel_gradient)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 3))
def _differentiable(way: _Way, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    return way.convolve(x, weight, geometry)


@_differentiable.defjvp
def _jvp(way: _Way, geometry: Geometry, primals: Any, dots: Any) -> tuple[Tensor, Tensor]:
    """The derived transpose would pad and add a whole tensor for each tap. This one is a convolution too."""

    def forward(fixed: list[Tensor], dots: list[Tensor]) -> list[Tensor]:
        (x, weight), (x_dot, weight_dot) = fixed, dots
        return [_differentiable(way, x_dot, weight, geometry) + _differentiable(way, x, weight_dot, geometry)]

    def transpose(fixed: list[Tensor], cotangents: list[Tensor]) -> list[Tensor]:
        (x, weight), (cotangent,) = fixed, cotangents
        window, axes = weight.shape[way.window_axes], range(weight.ndim)[way.window_axes]
        flipped = lax.rev(way.swap_channels(weight), axes)
        return [
            _differentiable(way, cotangent, flipped, geometry.transposed(x.shape[1:-1], window)),
            way.weight_gradient(x, cotangent, window, geometry),
        ]

    return _differentiable(way, *primals, geometry), _LINEAR(forward, transpose, primals, dots)[0]
