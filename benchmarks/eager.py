"""Times eager ops beside Paddle, on a tiny tensor and on one of 25 MB.

python -m benchmarks.eager [OP ...]
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.timing import isolated, median_seconds, print_header, print_row

SHAPES = {"tiny": (2, 4, 4, 4), "25 MB": (8, 64, 112, 112)}
Calls = dict[str, Callable[[Any], Any]]


def paddle_calls(shape: tuple[int, ...]) -> tuple[Callable[..., Any], Calls]:
    import paddle
    from paddle.nn import functional

    from benchmarks.engines import THREADS

    paddle.base.core.set_num_threads(THREADS)
    kernel, index = paddle.ones([shape[1], shape[1], 3, 3]), paddle.arange(shape[1])[::-1]
    vector, labels = paddle.ones(shape[-1:]), paddle.zeros([*shape[:-1], 1], "int64")
    return paddle.to_tensor, {
        "roll": lambda x: paddle.roll(x, 1, 2),
        "reshape": lambda x: paddle.reshape(x, [0, -1]),
        "shuffle_channel": lambda x: functional.channel_shuffle(x, 2),
        "add": lambda x: paddle.add(x, x),
        "gelu": functional.gelu,
        "sum": lambda x: paddle.sum(x, 1),
        "cumsum": lambda x: paddle.cumsum(x, -1),
        "argmax": lambda x: paddle.argmax(x, -1),
        "topk": lambda x: paddle.topk(x, 3),
        "argsort": paddle.argsort,
        "transpose": lambda x: paddle.transpose(x, [0, 2, 3, 1]).contiguous(),
        "gather": lambda x: paddle.gather(x, index, 1),
        "nonzero": paddle.nonzero,
        "matmul": lambda x: paddle.matmul(x, x),
        "conv2d": lambda x: functional.conv2d(x, kernel),
        "pool2d": lambda x: functional.max_pool2d(x, 3, 2),
        "bilinear_interp": lambda x: functional.interpolate(x, size=[70, 70], mode="bilinear"),
        "layer_norm": lambda x: functional.layer_norm(x, shape[-1], vector, vector),
        "softmax": functional.softmax,
        "cross_entropy": lambda x: paddle._C_ops.cross_entropy_with_softmax(
            x, labels, False, True, True, -100, -1
        ),
        "fft": paddle.fft.rfft,
        "slogdet": paddle.linalg.slogdet,
        "bernoulli": lambda x: paddle.bernoulli(functional.sigmoid(x)),
    }


def jirx_calls(shape: tuple[int, ...]) -> tuple[Callable[..., Any], Calls]:
    import jax
    import jax.numpy as jnp

    from jirx import ops

    kernel, index = jnp.ones([shape[1], shape[1], 3, 3]), jnp.arange(shape[1])[::-1]
    vector, labels, key = jnp.ones(shape[-1:]), jnp.zeros([*shape[:-1], 1], int), jax.random.key(0)
    return jnp.asarray, {
        "roll": lambda x: ops.roll(x, 1, 2),
        "reshape": lambda x: ops.reshape(x, [0, -1]),
        "shuffle_channel": lambda x: ops.shuffle_channel(x, group=2),
        "add": lambda x: ops.add(x, x),
        "gelu": ops.gelu,
        "sum": lambda x: ops.sum(x, 1),
        "cumsum": lambda x: ops.cumsum(x, -1),
        "argmax": lambda x: ops.argmax(x, -1),
        "topk": lambda x: ops.topk(x, 3),
        "argsort": ops.argsort,
        "transpose": lambda x: ops.transpose(x, [0, 2, 3, 1]),
        "gather": lambda x: ops.gather(x, index, 1),
        "nonzero": ops.nonzero,
        "matmul": lambda x: ops.matmul(x, x),
        "conv2d": lambda x: ops.conv2d(x, kernel),
        "pool2d": lambda x: ops.pool2d(x, [3, 3], strides=[2, 2], pooling_type="max"),
        "bilinear_interp": lambda x: ops.bilinear_interp(
            x, out_h=70, out_w=70, align_corners=False, align_mode=0
        ),
        "layer_norm": lambda x: ops.layer_norm(x, vector, vector, begin_norm_axis=3),
        "softmax": ops.softmax,
        "cross_entropy": lambda x: ops.cross_entropy_with_softmax(x, labels),
        "fft": lambda x: ops.fft_r2c(x, axes=[3]),
        "slogdet": ops.slogdet,
        "bernoulli": lambda x: ops.bernoulli(ops.sigmoid(x), key=key),
    }


def plain_jax_calls(shape: tuple[int, ...]) -> tuple[Callable[..., Any], Calls]:
    import jax
    import jax.numpy as jnp

    roll = jax.jit(lambda x: jnp.roll(x, 1, 2))
    reshape = jax.jit(lambda x: x.reshape(shape[0], -1))
    shuffle = jax.jit(lambda x: x.reshape(shape[0], 2, -1, *shape[2:]).swapaxes(1, 2).reshape(shape))
    return jnp.asarray, {"roll": roll, "reshape": reshape, "shuffle_channel": shuffle}


def measure(make_calls: Callable[..., Any], shape: tuple[int, ...], names: list[str]) -> dict[str, float]:
    """Returns the microseconds of each call, until its result is ready."""
    to_tensor, calls = make_calls(shape)
    x = to_tensor(np.random.default_rng(0).standard_normal(shape, np.float32))

    def finished(call: Callable[[Any], Any]) -> None:
        result = call(x)
        result = result[0] if isinstance(result, tuple) else result
        if hasattr(result, "block_until_ready"):
            result.block_until_ready()

    chosen = {name: call for name, call in calls.items() if name in names or not names}
    return {
        name: 1e6 * median_seconds(lambda call=call: finished(call), 0.1) for name, call in chosen.items()
    }


def main() -> None:
    print_header(["op", "input", "Paddle, µs", "jitted jax.numpy, µs", "jirx, µs", "jirx / Paddle"])
    for size, shape in SHAPES.items():
        theirs, plain, ours = (
            isolated(measure, f, shape, sys.argv[1:]) for f in (paddle_calls, plain_jax_calls, jirx_calls)
        )
        for name, time in ours.items():
            print_row([name, size, theirs[name], plain.get(name, ""), time, time / theirs[name]])


if __name__ == "__main__":
    main()
