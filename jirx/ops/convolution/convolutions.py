"""Convolutions. Every layout and rank comes down to one channels-last function."""

from typing import Any

import jax.numpy as jnp

from jirx.core.legacy_names import Legacy
from jirx.core.registry import op
from jirx.core.signatures import Ints, Tensor
from jirx.core.traits import Product, convolution_cost
from jirx.errors import InputError
from jirx.ops.convolution import convolving
from jirx.ops.convolution.sliding import Geometry
from jirx.ops.nn.windows import explicit_padding


def _require_positive(window: Ints, strides: Ints, dilations: Ints, groups: int) -> None:
    if not len(window) == len(strides) == len(dilations) or min(*window, *strides, *dilations, groups) < 1:
        raise InputError(
            f"a window of {list(window)} cannot take the strides {list(strides)}, "
            f"the dilations {list(dilations)} and {groups} groups"
        )


def _require_fit(x: Tensor, filter_shape: Ints, geometry: Geometry, groups: int) -> None:
    outputs, per_group, *window = filter_shape
    if x.shape[-1] != per_group * groups or outputs % groups:
        raise InputError(
            f"a filter of {outputs} outputs and {per_group} inputs in each of {groups} groups "
            f"does not fit {x.shape[-1]} channels"
        )
    if any(isinstance(n, int) and n < 1 for n in geometry.output_sizes(x.shape[1:-1], filter_shape[2:])):
        raise InputError(f"a window of {window} does not fit the spatial sizes {x.shape[1:-1]}")


def geometry_of(
    x: Any, filter_shape: Ints, strides: Ints, paddings: Ints, algorithm: str, dilations: Ints, groups: int
) -> Geometry:
    """Reads Paddle's attributes, and checks that the filter fits the shape of a channels-last `x`."""
    dilations = (1,) * (x.ndim - 2) if algorithm == "SAME" else dilations
    _require_positive(filter_shape[2:], strides, dilations, groups)
    padding = explicit_padding(paddings, algorithm, x.shape[1:-1], filter_shape[2:], strides)
    geometry = Geometry(strides, dilations, tuple((*pair, 0) for pair in padding))
    _require_fit(x, filter_shape, geometry, groups)
    return geometry


@op(internal=True, product=Product("x", "filter"), cost=convolution_cost)
def conv_channels_last(
    x: Tensor,
    filter: Tensor,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
) -> Tensor:
    """Convolves `[batch, *sizes, channels]` with a filter of `[outputs, channels / groups, *window]`."""
    geometry = geometry_of(x, filter.shape, strides, paddings, padding_algorithm, dilations, groups)
    return convolving.with_filter(x, filter, geometry, groups)


def _channels_last(x: Tensor, filter: Tensor, rank: int, data_format: str) -> Tensor:
    if x.ndim != rank + 2 or filter.ndim != rank + 2:
        raise InputError(f"a {rank}-D convolution cannot take shapes {x.shape} and {filter.shape}")
    if data_format not in ("NCHW", "NHWC", "NCDHW", "NDHWC", "AnyLayout"):
        raise InputError(f"{data_format!r} is not a data format")
    return x if data_format.endswith("C") else jnp.moveaxis(x, 1, -1)


def _in_layout(y: Tensor, data_format: str) -> Tensor:
    return y if data_format.endswith("C") else jnp.moveaxis(y, -1, 1)


@op(layout="data_format", product=Product("input", "filter"), cost=convolution_cost)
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
    x = _channels_last(input, filter, 2, data_format)
    y = conv_channels_last(x, filter, strides, paddings, padding_algorithm, dilations, groups)
    return _in_layout(y, data_format)


@op(layout="data_format", product=Product("input", "filter"), cost=convolution_cost)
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


@op(layout="data_format", product=Product("input", "filter"), cost=convolution_cost)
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
    x = _channels_last(input, filter, 3, data_format)
    y = conv_channels_last(x, filter, strides, paddings, padding_algorithm, dilations, groups)
    return _in_layout(y, data_format)


def transposed_geometry(
    x: Any,
    filter_shape: Ints,
    output_size: Ints,
    strides: Ints,
    paddings: Ints,
    output_padding: Ints,
    padding_algorithm: str,
    groups: int,
    dilations: Ints,
) -> Geometry:
    """A transposed convolution of a channels-last `x` is an ordinary one like this, its filter flipped."""
    sizes, (inputs, per_group, *window), ones = x.shape[1:-1], filter_shape, (1,) * (x.ndim - 2)
    dilations = ones if padding_algorithm == "SAME" else dilations
    _require_positive(tuple(window), strides, dilations, groups)
    if any(0 < len(numbers) < len(sizes) for numbers in (output_padding, output_size)):
        raise InputError(f"output_padding {output_padding} or output_size {output_size} lacks an axis")
    padding = []
    for axis, (low, high) in enumerate(explicit_padding(paddings, padding_algorithm, sizes, window, strides)):
        reach, extra = (window[axis] - 1) * dilations[axis], output_padding[axis] if output_padding else 0
        if output_size:
            extra = output_size[axis] - ((sizes[axis] - 1) * strides[axis] + reach + 1 - low - high)
            if not 0 <= extra < strides[axis]:
                raise InputError(
                    f"sizes {sizes} and strides {strides} cannot give the output size {output_size}"
                )
        padding.append((reach - low, reach - high + extra))
    gaps = tuple((*pair, stride - 1) for pair, stride in zip(padding, strides, strict=True))
    if inputs % groups:
        raise InputError(f"{inputs} channels do not make {groups} groups")
    _require_fit(
        x,
        (groups * per_group, inputs // groups, *window),
        geometry := Geometry(ones, dilations, gaps),
        groups,
    )
    return geometry


def _transposed(x: Tensor, filter: Tensor, geometry: Geometry, groups: int) -> Tensor:
    """The transpose of a convolution, on a channels-last `x`."""
    sizes, (inputs, per_group, *window) = x.shape[1:-1], filter.shape
    if (
        groups == 1
        and set(geometry.dilations) == {1}
        and geometry.gaps == tuple((n - 1,) * 3 for n in window)
    ):
        # The windows do not overlap, so each input pixel makes its own tile in one matrix product.
        y = jnp.tensordot(x, jnp.moveaxis(filter, 1, -1), axes=1)
        interleaved = [axis + offset for axis in range(1, len(sizes) + 1) for offset in (0, len(sizes))]
        grown = (n * size for n, size in zip(sizes, window, strict=True))
        return y.transpose(0, *interleaved, y.ndim - 1).reshape(x.shape[0], *grown, per_group)
    flipped = jnp.flip(filter, range(2, x.ndim)).reshape(groups, inputs // groups, per_group, *window)
    flipped = flipped.swapaxes(1, 2).reshape(groups * per_group, inputs // groups, *window)
    return convolving.with_filter(x, flipped, geometry, groups)


def _transposed_cost(result: Any, x: Any, filter: Any, **_: Any) -> Any:
    return convolution_cost(x, filter)


@op(
    Legacy("conv2d_transpose", x="Input"),
    layout="data_format",
    product=Product("x", "filter"),
    cost=_transposed_cost,
)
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
    geometry = transposed_geometry(
        x, filter.shape, output_size, strides, paddings, output_padding, padding_algorithm, groups, dilations
    )
    return _in_layout(_transposed(x, filter, geometry, groups), data_format)


# Paddle's name for the same op when each channel is a group.
depthwise_conv2d_transpose = op(
    Legacy("depthwise_conv2d_transpose", x="Input"),
    name="depthwise_conv2d_transpose",
    **conv2d_transpose.traits._asdict(),
)(conv2d_transpose.function)


@op(
    Legacy("conv3d_transpose", x="Input"),
    layout="data_format",
    product=Product("x", "filter"),
    cost=_transposed_cost,
)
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
    geometry = transposed_geometry(
        x, filter.shape, output_size, strides, paddings, output_padding, padding_algorithm, groups, dilations
    )
    return _in_layout(_transposed(x, filter, geometry, groups), data_format)
