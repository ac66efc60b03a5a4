"""Times a 1,000-trip loop with a 16 x 64 carry, alone and with its gradient, beside Paddle's executor.

python -m benchmarks.loops
"""

import numpy as np

from benchmarks.timing import isolated, median_seconds, print_header, print_row

_RNG = np.random.default_rng(0)
X, W = _RNG.standard_normal((16, 64), np.float32), _RNG.standard_normal((64, 64), np.float32) / 8
TRIPS = np.array(1000, np.int32)


def in_paddle(with_gradient: bool) -> tuple[np.ndarray, float]:
    import paddle
    from paddle import static

    paddle.enable_static()
    x, w, trips = static.data("x", X.shape), static.data("w", W.shape), static.data("trips", [], "int32")
    x.stop_gradient = w.stop_gradient = not with_gradient
    start = [paddle.zeros([], "int32"), x]
    _, y = static.nn.while_loop(lambda i, h: i < trips, lambda i, h: [i + 1, paddle.tanh(h @ w + x)], start)
    fetched, executor = static.gradients(y.sum(), w) if with_gradient else [y], static.Executor()

    def run() -> np.ndarray:
        return executor.run(feed={"x": X, "w": W, "trips": TRIPS}, fetch_list=fetched)[0]

    return run(), median_seconds(run)


def in_jirx(with_gradient: bool) -> tuple[np.ndarray, float]:
    import jax

    import jirx
    from jirx import TensorType, ops

    def loop(x, w, trips):
        start = [np.int32(0), x]
        return ops.while_loop(lambda i, h: i < trips, lambda i, h: [i + 1, ops.tanh(h @ w + x)], start)[1]

    model = jirx.build(loop, x=TensorType(X.shape), w=TensorType(W.shape), trips=TensorType((), "int32"))
    call = jax.jit(jax.grad(lambda *inputs: model(*inputs).sum(), 1)) if with_gradient else model
    return np.asarray(call(X, W, TRIPS)), median_seconds(lambda: np.asarray(call(X, W, TRIPS)))


def main() -> None:
    print_header(["loop", "Paddle, ms", "jirx, ms", "speedup"])
    for name, with_gradient in (("forward", False), ("with its gradient", True)):
        (expected, theirs), (actual, ours) = (isolated(f, with_gradient) for f in (in_paddle, in_jirx))
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
        print_row([name, 1000 * theirs, 1000 * ours, theirs / ours])


if __name__ == "__main__":
    main()
