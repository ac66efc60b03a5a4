"""For each op that has a rule: how to draw a call of it, with any of its attributes."""

import math
from typing import NamedTuple
from unittest import mock

import numpy as np

from jirx import ops
from jirx.core.registry import OPS
from jirx.lowering.regions.rules import RULES
from tests.kernels.examples import SCALE


class Family(NamedTuple):
    """`call` takes a `Draw` and the op. With a tolerance of 0 the op only moves numbers."""

    call: object
    examples: int
    tolerance: float


FAMILIES = {}
# For the slower tests: the first of the ops that are drawn alike, or all of them in a long run.
REPRESENTATIVES = []


def family(names, examples=2, tolerance=0.0):
    def register(function):
        REPRESENTATIVES.extend(names.split()[: None if SCALE > 1 else 1])
        for name in names.split():
            FAMILIES[name] = Family(lambda d, name=name: function(d, OPS[name]), examples, tolerance)
        return function

    return register


def arithmetic(names, examples=2):
    return family(names, examples, 2e-5)


def data_format_of(d, rank):
    letters = "DHW"[-rank:]
    return d.choice(f"NC{letters}", f"N{letters}C")


def _images(d, data_format, channels, sizes):
    batch = d.integer(1, 3)
    return d.view(*((batch, channels, *sizes) if data_format[1] == "C" else (batch, *sizes, channels)))


def factor(d, *shape):
    """A weight, or what a program computes in its place."""
    if d.integer(0, 2):
        return d.weight(*shape)
    with mock.patch.object(d, "has_specials", False):  # Whether padding is multiplied is up to each method.
        return d.view(*shape)


def _sizes(d, rank, least=0):
    return [least + d.size(*{1: (40, 900), 2: (12, 44), 3: (5, 12)}[rank]) for _ in range(rank)]


def _padding(d, rank, most=3):
    return {
        "paddings": d.integers(0, most, d.choice(rank, 2 * rank)),
        "padding_algorithm": d.choice("EXPLICIT", "EXPLICIT", "EXPLICIT", "SAME", "VALID"),
    }


def _sliding(d, rank):
    return {name: d.integers(1, d.choice(1, 3), rank) for name in ("strides", "dilations")} | _padding(
        d, rank
    )


def _channels(d, op):
    """The groups, and the inputs and outputs of each."""
    if "depthwise" in op.name or d.integer(0, 5) == 0:
        return d.size(40, 130), 1, d.choice(1, 1, 1, 2)
    if d.integer(0, 4) == 0:  # A vector holds several whole groups.
        return d.size(12, 40), *[d.choice(2, 4, 8)] * 2
    if d.integer(0, 4) == 0:  # A group fills a few whole vectors.
        return d.integer(2, 5), d.size(17), d.choice(8, 16, 24, 48)
    groups = d.choice(1, 1, 2, 3)
    return groups, d.size(20, 70 // groups), d.size(70, 140 // groups)


def epilogue(d, y):
    """What may follow a layer and fuse with it."""
    kind = d.choice("none", "none", "bias", "residual", "concat")
    if kind == "bias" and y.ndim:
        return ops.relu(y + d.weight(*(n if d.flag() else 1 for n in y.shape)))
    if kind == "concat" and y.ndim:
        return ops.concat([d.input(*y.shape), y], d.axis(y.ndim))
    return y + d.view(*y.shape) if kind == "residual" else y


@arithmetic("conv2d depthwise_conv2d conv3d conv_channels_last", 4)
def _convolution(d, op):
    rank = {"conv3d": 3, "conv_channels_last": d.integer(2, 3)}.get(op.name, 2)
    (groups, inputs, outputs), window = _channels(d, op), d.integers(1, d.choice(1, 3, 3, 7 - rank), rank)
    if d.integer(0, 5) == 0:
        window[d.axis(rank)] = d.size(9, 70)
    layout = {} if op.name == "conv_channels_last" else {"data_format": data_format_of(d, rank)}
    x = _images(d, layout.get("data_format", "NHWC"), groups * inputs, np.maximum(_sizes(d, rank), window))
    y = op(x, factor(d, groups * outputs, inputs, *window), groups=groups, **_sliding(d, rank), **layout)
    d.may_decline = 0 in y.shape
    return epilogue(d, y)


def winograd(d, window=(3, 3), has_epilogue=True):
    """A convolution with enough channels and pixels for Winograd's method. A window of one axis is a row."""
    rank, inputs, outputs = max(len(window), 2), 31 + d.size(40, 130 // len(window)), 31 + d.size(40, 100)
    dilations, strides = d.integers(1, d.choice(1, 5 - rank), rank), [1] * rank
    sizes = _sizes(d, rank, 13 if rank == 2 else 7)
    if len(window) == 1:
        window, sizes = (1, *window), [d.integer(1, 3), 60 + d.size(70, 400)]
    if rank == 3 or 1 in window:
        strides[window.index(1) if 1 in window else 0] = d.integer(1, 2)
    sizes = np.where(np.equal(window, 1), sizes, (np.add(sizes, window) - 1) * dilations)
    data_format, filter = data_format_of(d, rank), d.weight(outputs, inputs, *window)
    settings = {"strides": strides, "dilations": dilations, "data_format": data_format, **_padding(d, rank)}
    y = OPS[f"conv{rank}d"](_images(d, data_format, inputs, sizes), filter, **settings)
    return epilogue(d, y) if has_epilogue else y


@arithmetic("conv2d_transpose depthwise_conv2d_transpose conv3d_transpose", 3)
def _transposed_convolution(d, op):
    rank = 3 if "3d" in op.name else 2
    (groups, inputs, outputs), data_format = _channels(d, op), data_format_of(d, rank)
    x = _images(d, data_format, groups * inputs, [(n + 1) // 2 for n in _sizes(d, rank)])
    filter = factor(d, groups * inputs, outputs, *d.integers(1, 4, rank))
    settings = {"groups": groups, "data_format": data_format, **_sliding(d, rank)}
    extra = [d.integer(0, stride - 1) for stride in settings["strides"]]
    kind = d.choice("plain", "output_padding", "output_size")
    if kind == "output_size":
        shape = op(x, filter, **settings).shape
        extra = np.add(extra, shape[2:] if data_format[1] == "C" else shape[1:-1]).tolist()
    y = op(x, filter, **settings, **({} if kind == "plain" else {kind: extra}))
    d.may_decline = 0 in y.shape
    return epilogue(d, y)


def _product_sizes(d):
    return d.choice(1, d.size(40, 200), d.size(40, 200)), d.size(70, 1200), d.size(70, 300)


@arithmetic("matmul", 8)
def _matmul(d, op):
    (m, k, n), flips, batch = _product_sizes(d), (d.flag(), d.flag()), d.integers(1, 3, d.integer(0, 2))

    def shape(rows, columns, is_flipped):
        own = [d.choice(1, size, size) for size in batch[d.integer(0, len(batch)) :]]
        return [k] if d.integer(0, 7) == 0 else own + ([columns, rows] if is_flipped else [rows, columns])

    return epilogue(d, op(d.view(*shape(m, k, flips[0])), factor(d, *shape(k, n, flips[1])), *flips))


@arithmetic("bmm", 2)
def _bmm(d, op):
    batch, (m, k, n) = d.integer(1, 4), _product_sizes(d)
    return op(d.view(batch, m, k), factor(d, batch, k, n))


@arithmetic("linear_v2")
def _linear(d, op):
    (m, k, n), is_flipped = _product_sizes(d), d.flag()
    x = d.view(*d.choice([], [m], [2, m]), k)
    return epilogue(
        d, op(x, d.weight(*((n, k) if is_flipped else (k, n))), d.weight(d.choice(n, n, 1)), is_flipped)
    )


@arithmetic("matmul_with_flatten", 3)
def _flattening_product(d, op):
    rows, inner, columns = ([d.size(9, 24) for _ in range(d.integer(1, 2))] for _ in range(3))
    depth = d.choice(inner, [math.prod(inner)])
    return op(d.view(*rows, *inner), factor(d, *depth, *columns), len(rows), len(depth))


@arithmetic("pool2d pool3d", 6)
def _pool(d, op):
    rank = int(op.name[4])
    data_format, window = data_format_of(d, rank), d.integers(1, 7 - rank, rank)
    flags = {name: d.flag() for name in ("ceil_mode", "exclusive")}
    flags |= {name: d.integer(0, 4) == 0 for name in ("global_pooling", "adaptive", "count_overhang")}
    settings = _padding(d, rank, min(window) - 1) | flags | {"pooling_type": d.choice("max", "avg")}
    x = _images(d, data_format, d.size(40, 70), _sizes(d, rank))
    y = op(x, window, d.integers(1, 3, rank), data_format=data_format, **settings)
    d.may_decline = flags["ceil_mode"] or 0 in y.shape  # A last window may lie wholly in the padding.
    return epilogue(d, y)


@arithmetic("nearest_interp linear_interp bilinear_interp trilinear_interp bicubic_interp")
def _resize(d, op):
    rank = {"linear_interp": 1, "trilinear_interp": 3, "nearest_interp": d.integer(2, 3)}.get(op.name, 2)
    data_format, sizes = data_format_of(d, rank), _sizes(d, rank)
    wanted = d.choice(sizes, *[_sizes(d, rank)] * 5)
    size = d.choice(
        dict(zip(("out_d", "out_h", "out_w")[-rank:], wanted, strict=True)),
        {"scale": [d.choice(1.0, 2.0, 1.5, 2.3, 0.5 if n > 1 else 3.0) for n in sizes]},
        {"size_tensor": [ops.full([1], n, "int32") for n in wanted]},
    )
    flags = {name: d.flag() for name in ("align_corners", "step_from_sizes", "single_cell_at_start")}
    x = _images(d, data_format, d.size(20, 40), sizes)
    return op(x, data_format=data_format, align_mode=d.integer(0, 1), **size, **flags)


@arithmetic("softmax log_softmax")
def _softmax(d, op):
    x = d.view(*d.shape(d.integer(1, 4)))
    return epilogue(d, op(x * d.choice(1.0, 60.0), d.axis(x.ndim)))


@arithmetic("sum mean max min amax amin")
def _reduction(d, op):
    x = d.view(*d.shape(d.integer(0, 4)))
    return epilogue(d, op(x, d.axes(x.ndim, least=0), keepdim=d.flag()))


@arithmetic("p_norm")
def _length(d, op):
    x = d.view(*d.shape(d.integer(1, 4)))
    return op(x, axis=d.integer(-x.ndim, x.ndim - 1), keepdim=d.flag(), asvector=d.flag())


def _scale_and_bias(d, size):
    return [d.weight(size) if d.integer(0, 3) else None for _ in range(2)]


def first_of(results):
    return results[0] if isinstance(results, tuple) else results


@arithmetic("layer_norm")
def _layer_norm(d, op):
    x = d.view(*d.shape(d.integer(2, 4)))
    first = d.integer(1, x.ndim - 1)
    return first_of(op(x, *_scale_and_bias(d, math.prod(x.shape[first:])), d.choice(1e-3, 0.5), first))


@arithmetic("group_norm instance_norm")
def _group_norm(d, op):
    rank, groups = d.integer(1, 3), d.integer(1, 5)
    data_format, channels = data_format_of(d, rank), groups * d.size(9)
    settings = {"groups": groups, "data_format": data_format} if op.name == "group_norm" else {}
    x = _images(d, data_format if settings else "NCHW", channels, _sizes(d, rank))
    return first_of(op(x, *_scale_and_bias(d, channels), d.choice(1e-3, 0.5), **settings))


@arithmetic("batch_norm sync_batch_norm", 3)
def _batch_norm(d, op):
    """On the statistics of the batch. A pass folds the other kind away."""
    rank, channels = d.integer(1, 3), d.size(40)
    data_format = data_format_of(d, rank)
    x = _images(d, data_format, channels, _sizes(d, rank, 2))
    settings = {
        "is_test": False,
        "momentum": 0.75,
        "epsilon": d.choice(1e-3, 0.5),
        "data_format": data_format,
    }
    return op(x, d.input(channels), d.input(channels), *_scale_and_bias(d, channels), **settings)[:3]


@arithmetic("prelu")
def _prelu(d, op):
    data_format, channels, mode = data_format_of(d, 2), d.size(40), d.choice("all", "channel")
    x = _images(d, data_format, channels, _sizes(d, 2))
    return op(x, d.weight(1 if mode == "all" else channels), data_format, mode)


@family("embedding lookup_table gather index_select", 4)
def _lookup(d, op):
    rows, dtype = d.size(40, 400), d.choice("int32", "int64")
    table = factor(d, rows, d.size(70, 2500))
    if op.name in ("gather", "index_select"):
        return op(table, d.given(d.rng.integers(-rows, rows, d.size(20, 600), dtype)), 0)
    ids = d.rng.integers(0, rows, [d.size(6, 24) for _ in range(d.integer(0, 2))], dtype)
    blank = d.choice(-1, int(ids.flat[0]))
    if op.name == "lookup_table":
        return op(table, d.given(np.asarray(ids)[..., None]), padding_idx=blank)
    return op(d.given(np.asarray(ids)), table, blank)


@arithmetic("pool_by_lengths", 4)
def _pool_by_lengths(d, op):
    lengths = d.rng.integers(0, d.size(6, 30) + 1, d.size(20, 900), "int32")
    x = d.view(lengths.sum() + d.integer(1, 4), d.size(40))
    return op(x, d.given(lengths), d.choice("SUM", "AVERAGE", "SQRT"), d.choice(0.0, 2.5))


@arithmetic(" ".join(name for name in RULES if "quantize" in name), 2)
def _quantizer(d, op):
    x, settings = (
        d.view(*d.shape(d.integer(1, 3))),
        {"bit_length": d.choice(4, 8), "round_type": d.integer(0, 1)},
    )
    scale_count = 1
    if "quant_axis" in op.parameters:
        settings["quant_axis"] = axis = d.integer(-("linear" in op.name), x.ndim - 1)
        scale_count = 1 if axis < 0 else x.shape[axis]
    if "is_test" in op.parameters:
        settings["is_test"] = True
    scale = np.float32(d.rng.uniform(0.5, 3, scale_count))
    scales = [d.given(scale, "weight")] if {"scale", "in_scale"} & op.parameters.keys() else []
    return op(x, *scales, **settings)[0]


@arithmetic("rnn", 4)
def _rnn(d, op):
    mode, gates = d.choice(("LSTM", 4), ("GRU", 3))
    layers, directions = d.integer(1, 2), d.integer(1, 2)
    steps, batch, features, size = d.size(6, 12), d.size(9, 30), d.size(20, 70), d.size(35, 130)
    widths = [features] * directions + [size * directions] * directions * (layers - 1)
    matrices = [d.weight(gates * size, n, scale=n**-0.5) for width in widths for n in (width, size)]
    biases = [d.weight(gates * size) for _ in matrices]
    states = [d.view(layers * directions, batch, size) for _ in range(gates - 2)]
    lengths = d.given(d.rng.integers(0, steps + 2, batch, d.choice("int32", "int64"))) if d.flag() else None
    settings = {"is_bidirec": directions == 2, "num_layers": layers, "mode": mode, "is_test": True}
    sizes = d.choice({}, {"input_size": features, "hidden_size": size})
    out, _, last = op(d.view(steps, batch, features), states, matrices + biases, lengths, **settings, **sizes)
    return out, last


def _dtype(d):
    return d.choice("float32", "float32", "float32", "int32", "int64", "bool")


def _any(d, least=1, most=4):
    return d.view(*d.shape(d.integer(least, most)), dtype=_dtype(d))


@family("reshape", 4)
def _reshape(d, op):
    x = _any(d, 0)
    shape = d.rng.permutation([*x.shape, 1]).tolist()
    return op(x, [-1, *shape[d.integer(1, 2) :]])


@family("flatten")
def _flatten(d, op):
    x = _any(d)
    return op(x, d.axis(x.ndim), d.axis(x.ndim))


@family("flatten_to_matrix unbind unstack")
def _along_an_axis(d, op):
    x = d.view(*d.integers(1, 5, 3), dtype=_dtype(d))
    return op(x, d.integer(0, 2))


@family("squeeze unsqueeze flip reverse")
def _along_axes(d, op):
    x = _any(d)
    return op(x, d.axes(x.ndim))


@family("transpose", 5)
def _transpose(d, op):
    x = _any(d, 2, 5)
    return op(x, d.axes(x.ndim, least=x.ndim))


@family("slice strided_slice", 4)
def _slice(d, op):
    x = _any(d)
    axes = [axis % x.ndim for axis in d.axes(x.ndim)]
    starts = [d.axis(x.shape[axis]) for axis in axes]
    ends = [d.choice(2**31 - 1, d.axis(x.shape[axis]), -x.shape[axis] - 1) for axis in axes]
    steps = [[d.choice(1, 2, 3, -1, -2) for _ in axes]] if op.name == "strided_slice" else []
    shape = op(x, starts, ends, *steps, axes).shape
    if 0 in shape:
        return _slice(d, op)
    return op(x, starts, ends, *steps, axes, decrease_axis=[i for i in axes if shape[i] == 1 and d.flag()])


@family("split split_with_num")
def _split(d, op):
    shape, count = d.shape(d.integer(1, 3)), d.integer(1, 3)
    axis = d.axis(len(shape))
    part, shape[axis] = shape[axis], shape[axis] * count
    x = d.view(*shape, dtype=_dtype(d))
    return op(x, [-1, *[part] * (count - 1)], axis) if op.name == "split" else op(x, axis, count)


@family("expand", 3)
def _expand(d, op):
    shape = d.shape(d.integer(1, 3))
    x = d.view(*(d.choice(1, n) for n in shape), dtype=_dtype(d))
    return op(x, d.integers(1, 3, d.integer(0, 1)) + [d.choice(n, n, -1) for n in shape])


@family("tile", 3)
def _tile(d, op):
    return op(_any(d, 0, 3), d.integers(1, 3, d.integer(1, 3)))


@family("concat stack", 4)
def _join(d, op):
    shape, dtype = d.shape(d.integer(1, 4)), _dtype(d)
    axis, parts = d.axis(len(shape) + (op.name == "stack")), []
    for _ in range(d.integer(1, 3)):
        parts.append(d.view(*shape, dtype=dtype))
        if op.name == "concat":
            shape[axis] = d.size(20)
    return op(parts + parts[: d.flag()], axis)


@family("channel_shuffle shuffle_channel pixel_shuffle")
def _shuffle(d, op):
    count, layout = d.integer(1, 3), [] if op.name == "shuffle_channel" else [data_format_of(d, 2)]
    return op(_images(d, *layout or ["NCHW"], count**2 * d.size(9), _sizes(d, 2)), count, *layout)


@family("roll", 3)
def _roll(d, op):
    x = _any(d)
    axes = [d.axis(x.ndim) for _ in range(d.integer(1, 3))]
    return op(x, d.integers(-9, 9, len(axes)), axes)


@family("pad", 4)
def _pad(d, op):
    x = _any(d)
    return op(x, d.choice(0.0, 1.5, -3.0), d.integers(0, 2, 2 * x.ndim))


@family("pad2d pad3d", 4)
def _pad_space(d, op):
    rank = int(op.name[3])
    data_format, modes = data_format_of(d, rank), ["edge"] if rank == 2 else ["replicate", "circular"]
    x = _images(d, data_format, d.size(20), _sizes(d, rank, 2))
    return op(x, d.integers(0, 2, 2 * rank), d.choice("constant", "reflect", *modes), 1.5, data_format)


@family("full full_with_tensor full_like zeros_like ones_like full_batch_size_like cumsum meshgrid")
def _filled(d, op):
    """A tensor whose sizes are those of a value that only the kernels have."""
    x, dtype = ops.abs(d.input(*d.shape(2))), d.choice("float32", "int32", "int64")
    filled = {
        "full": lambda: op(ops.shape(x), 3, dtype),
        "full_with_tensor": lambda: op(ops.full([1], 3, dtype), ops.shape(x), dtype),
        "full_like": lambda: op(x, 3, dtype),
        "full_batch_size_like": lambda: op(x, [-1, x.shape[1]], dtype, 3),
        "cumsum": lambda: op(ops.ones_like(x, dtype), d.axis(2), exclusive=d.flag(), reverse=d.flag()),
        "meshgrid": lambda: op([ops.arange(0, ops.shape(x)[i], 1, dtype) for i in (0, 1)])[d.axis(2)],
    }.get(op.name, lambda: op(x, dtype))()
    return filled, x + ops.cast(filled, "float32")
