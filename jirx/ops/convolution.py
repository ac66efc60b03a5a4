"""Convolutions. Every layout and rank comes down to one channels-last function."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jirx.errors import InputError
from jirx.ops.depthwise import depthwise
from jirx.ops.narrow_convolutions import Convolution, narrow_convolution
from jirx.ops.parameters import Ints, Tensor
from jirx.ops.registry import op
from jirx.ops.spellings import Legacy
from jirx.ops.windows import Padding, explicit_padding

# Past this many taps, a depthwise convolution as shifted slices takes too long to compile.
_MOST_TAPS = 128
# XLA is slow on many groups of up to this many channels.
_NARROW_GROUP = 8


@op(internal=True)
def pointwise_conv(x: Tensor, weight: Tensor, strides: Ints) -> Tensor:
    """A channels-last 1 x 1 convolution as a matrix product. `weight` is `[outputs, channels]`, as stored."""
    x = lax.slice(x, (0,) * x.ndim, x.shape, (1, *strides, 1)) if max(strides) > 1 else x
    product = lax.dot_general(lax.collapse(x, 0, -1), weight, (((1,), (1,)), ((), ())))
    return product.reshape(*x.shape[:-1], weight.shape[0])


def _convolve(
    x: Tensor, kernel: Tensor, strides: Ints, padding: Padding, dilations: Ints, groups: int, spread: Ints
) -> Tensor:
    """Picks the fastest way. `spread` spaces out the input, as a transposed convolution needs."""
    rank, (*window, per_group, outputs) = x.ndim - 2, kernel.shape
    if x.shape[-1] != per_group * groups or outputs % groups:
        raise InputError(
            f"a filter of {outputs} outputs and {per_group} inputs in each of {groups} groups "
            f"does not fit {x.shape[-1]} channels"
        )
    for n, size, (low, high), dilation, gap in zip(
        x.shape[1:-1], window, padding, dilations, spread, strict=True
    ):
        if isinstance(n, int) and (n - 1) * gap + low + high < (size - 1) * dilation:
            raise InputError(f"a window of {window} does not fit the spatial sizes {x.shape[1:-1]}")
    taps, is_padded = math.prod(window), any(pair != (0, 0) for pair in padding) or max(spread) > 1
    if taps == 1 and groups == 1 and not is_padded:
        return pointwise_conv(x, kernel.reshape(per_group, outputs).T, strides)
    spatial = "DHW"[-rank:]

    def general(x: Tensor, kernel: Tensor) -> Tensor:
        layout = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
        return lax.conv_general_dilated(x, kernel, strides, padding, spread, dilations, layout, groups)

    if jax.default_backend() != "cpu":
        return general(x, kernel)
    gaps = tuple((low, high, gap - 1) for (low, high), gap in zip(padding, spread, strict=True))
    if per_group == 1 and groups > 1 and taps <= _MOST_TAPS:
        x = x if outputs == groups else jnp.repeat(x, outputs // groups, axis=-1)
        return depthwise(x, kernel.reshape(*window, outputs), strides, gaps, dilations)
    is_narrow = per_group <= _NARROW_GROUP < groups and taps * per_group <= _MOST_TAPS
    if is_narrow and dilations[-1] == spread[-1] == 1:
        # With the channels of each group laid out along the width, the convolution is depthwise.
        members = lax.collapse(x.reshape(*x.shape[:-1], groups, per_group).swapaxes(-1, -2), -3, -1)
        members = jnp.repeat(members, outputs // groups, axis=-1)
        steps, edges = (*strides[:-1], strides[-1] * per_group), tuple(n * per_group for n in gaps[-1])
        return depthwise(members, lax.collapse(kernel, -3, -1), steps, (*gaps[:-1], edges), dilations)
    if groups == 1 and (faster := narrow_convolution(x, kernel, strides, gaps, dilations)):
        return _with_derivative_of(general, faster, x, kernel)
    return general(x, kernel)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_derivative_of(general: Convolution, faster: Convolution, x: Tensor, kernel: Tensor) -> Tensor:
    return faster(x, kernel)


@_with_derivative_of.defjvp
def _general_jvp(general: Convolution, faster: Convolution, primals: Any, dots: Any) -> tuple[Tensor, Tensor]:
    return _with_derivative_of(general, faster, *primals), jax.jvp(general, primals, dots)[1]


@op(internal=True)
def conv_channels_last(
    x: Tensor,
    kernel: Tensor,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
) -> Tensor:
    """Convolves `[batch, *sizes, channels]` with `[*window, channels / groups, outputs]`.

    The default passes turn convolutions into this, so that a filter is rearranged once per model.
    """
    ones = (1,) * (x.ndim - 2)
    padding = explicit_padding(paddings, padding_algorithm, x.shape[1:-1], kernel.shape[:-2], strides)
    return _convolve(
        x, kernel, strides, padding, ones if padding_algorithm == "SAME" else dilations, groups, ones
    )


def _channels_last(x: Tensor, filter: Tensor, rank: int, data_format: str) -> Tensor:
    if x.ndim != rank + 2 or filter.ndim != rank + 2:
        raise InputError(f"a {rank}-D convolution cannot take shapes {x.shape} and {filter.shape}")
    if data_format not in ("NCHW", "NHWC", "NCDHW", "NDHWC", "AnyLayout"):
        raise InputError(f"{data_format!r} is not a data format")
    return x if data_format.endswith("C") else jnp.moveaxis(x, 1, -1)


def _in_layout(y: Tensor, data_format: str) -> Tensor:
    return y if data_format.endswith("C") else jnp.moveaxis(y, -1, 1)


@op
def conv2d(
    input: Tensor,
    filter: Tensor,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    padding_algorithm: str = "EXPLICIT",
    dilations: Ints = (1, 1),
    groups: int = 1,
    data_format: str = "NCHW",
) -> Tensor:
    """Cross-correlates images with a filter, which is `[outputs, channels / groups, h, w]` in any layout.

    Four paddings are top, bottom, left and right. SAME resets the dilations to 1, as Paddle does.

    >>> conv2d(jnp.ones((1, 2, 3, 3)), jnp.ones((1, 2, 2, 2))).tolist()
    [[[[8.0, 8.0], [8.0, 8.0]]]]
    """
    x, kernel = _channels_last(input, filter, 2, data_format), filter.transpose(2, 3, 1, 0)
    y = conv_channels_last(x, kernel, strides, paddings, padding_algorithm, dilations, groups)
    return _in_layout(y, data_format)


@op
def depthwise_conv2d(
    input: Tensor,
    filter: Tensor,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    dilations: Ints = (1, 1),
    data_format: str = "NCHW",
) -> Tensor:
    """The name that Paddle gives `conv2d` when each channel is a group."""
    return conv2d(input, filter, strides, paddings, padding_algorithm, dilations, groups, data_format)


@op
def conv3d(
    input: Tensor,
    filter: Tensor,
    strides: Ints = (1, 1, 1),
    paddings: Ints = (0, 0, 0),
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    dilations: Ints = (1, 1, 1),
    data_format: str = "NCDHW",
) -> Tensor:
    """`conv2d` for volumes."""
    x, kernel = _channels_last(input, filter, 3, data_format), filter.transpose(2, 3, 4, 1, 0)
    y = conv_channels_last(x, kernel, strides, paddings, padding_algorithm, dilations, groups)
    return _in_layout(y, data_format)


def _transposed(
    x: Tensor,
    filter: Tensor,
    output_size: Ints,
    strides: Ints,
    paddings: Ints,
    output_padding: Ints,
    algorithm: str,
    groups: int,
    dilations: Ints,
) -> Tensor:
    """The transpose of a convolution, on a channels-last `x`."""
    sizes, (inputs, per_group, *window), ones = x.shape[1:-1], filter.shape, (1,) * (x.ndim - 2)
    dilations = ones if algorithm == "SAME" else dilations
    padding = []
    for axis, (low, high) in enumerate(explicit_padding(paddings, algorithm, sizes, window, strides)):
        reach, extra = (window[axis] - 1) * dilations[axis], output_padding[axis] if output_padding else 0
        if output_size:
            extra = output_size[axis] - ((sizes[axis] - 1) * strides[axis] + reach + 1 - low - high)
            if not 0 <= extra < strides[axis]:
                raise InputError(
                    f"sizes {sizes} and strides {strides} cannot give the output size {output_size}"
                )
        padding.append((reach - low, reach - high + extra))
    tiles = tuple(window) == strides and dilations == ones and padding == [(n - 1, n - 1) for n in window]
    if tiles and groups == 1:
        # The windows do not overlap, so each input pixel makes its own tile in one matrix product.
        y = jnp.tensordot(x, jnp.moveaxis(filter, 1, -1), axes=1)
        interleaved = [axis + offset for axis in range(1, len(sizes) + 1) for offset in (0, len(sizes))]
        grown = (n * stride for n, stride in zip(sizes, strides, strict=True))
        return y.transpose(0, *interleaved, y.ndim - 1).reshape(x.shape[0], *grown, per_group)
    kernel = jnp.flip(filter, range(2, x.ndim)).reshape(groups, inputs // groups, per_group, *window)
    kernel = kernel.transpose(*range(3, kernel.ndim), 1, 0, 2).reshape(*window, inputs // groups, -1)
    return _convolve(x, kernel, ones, padding, dilations, groups, strides)


@op(Legacy("conv2d_transpose", x="Input"))
def conv2d_transpose(
    x: Tensor,
    filter: Tensor,
    output_size: Ints = (),
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    output_padding: Ints = (),
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    dilations: Ints = (1, 1),
    data_format: str = "NCHW",
) -> Tensor:
    """The transpose of `conv2d`, with a filter of `[channels, outputs / groups, h, w]`.

    SAME pads as a forward convolution of `x` would, so stride 2 and a window of 3 take 4 to 8 but 5 to 9.
    """
    x = _channels_last(x, filter, 2, data_format)
    y = _transposed(
        x, filter, output_size, strides, paddings, output_padding, padding_algorithm, groups, dilations
    )
    return _in_layout(y, data_format)


# Paddle's name for the same op when each channel is a group.
depthwise_conv2d_transpose = op(
    Legacy("depthwise_conv2d_transpose", x="Input"), name="depthwise_conv2d_transpose"
)(conv2d_transpose.function)


@op(Legacy("conv3d_transpose", x="Input"))
def conv3d_transpose(
    x: Tensor,
    filter: Tensor,
    strides: Ints = (1, 1, 1),
    paddings: Ints = (0, 0, 0),
    output_padding: Ints = (),
    output_size: Ints = (),
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    dilations: Ints = (1, 1, 1),
    data_format: str = "NCDHW",
) -> Tensor:
    """`conv2d_transpose` for volumes."""
    x = _channels_last(x, filter, 3, data_format)
    y = _transposed(
        x, filter, output_size, strides, paddings, output_padding, padding_algorithm, groups, dilations
    )
    return _in_layout(y, data_format)
