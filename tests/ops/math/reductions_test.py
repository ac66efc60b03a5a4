import jax
import numpy as np
import paddle
from absl.testing import absltest, parameterized
from paddle import _C_ops

import jirx
from jirx import ops
from tests.ops.paddle_ops import each
from tests.reference import PaddleTestCase

NAN, INF = np.nan, np.inf


class ReductionsTest(PaddleTestCase):
    @parameterized.parameters(
        lambda y: ops.max(y, [1]),
        lambda y: ops.min(y, [1], split_ties=False),
        lambda y: ops.pool2d(y, [2, 2], [2, 2]),
        lambda y: ops.pool2d(y, [1, 1], global_pooling=True),
    )
    def test_gradient_of_an_extreme_bears_a_tensor_that_xla_computes_twice(self, extreme):
        x, vectors = (self.rng.standard_normal(shape, "float32") for shape in ((2, 7, 8, 8), (4, 7)))

        def total(x, mean, variance, scale, bias):
            y = ops.batch_norm(ops.roll(x, [1], [2]), mean, variance**2, scale, bias, is_test=True)[0]
            return jax.numpy.sin(extreme(y)).sum() + jax.numpy.sin(y).sum()

        gradient = jax.grad(total, range(5))
        for actual, expected in zip(jax.jit(gradient)(x, *vectors), gradient(x, *vectors), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())

    @parameterized.parameters(range(4))
    def test_random_axes(self, rank):
        names = "sum mean prod max min amax amin logsumexp"
        # Few distinct values make ties, and none is 0, where Paddle's gradient of prod is NaN.
        x = self.integers(1, 4, *self.rng.integers(2, 4, rank), dtype="float32") / 2
        axis = [int(i) - rank * (i % 2) for i in self.rng.permutation(rank)[: max(rank - 1, 1)].tolist()]

        def reductions(x):
            functions = [getattr(paddle, name) for name in names.split()]
            return [(f(x, axis or None, keepdim=rank % 2 == 0), f(x)) for f in functions]

        self.check(names, reductions, np.asarray(x))

    @parameterized.parameters("bool", "int16", "int32", "int64")
    def test_dtypes_of_sums(self, dtype):
        def sums(x):
            return x.sum(), x.sum(0, "float32"), _C_ops.mean(x, [1], False)

        self.check("sum", sums if dtype != "int16" else paddle.sum, self.integers(-9, 4, 2, 3, dtype=dtype))

    def test_half_precision_adds_up_in_float32(self):
        self.assert_close(ops.mean(np.full(100_000, 3, np.float16)), np.float16(3))
        self.assert_close(ops.cumsum(np.ones(3000, np.float16))[-1], np.float16(3000))

    def test_empty_and_nan(self):
        def reductions(empty, x):
            return empty.sum(0), empty.mean(0), empty.prod(0), empty.max(1), x.max(1), x.min(1)

        self.check("sum max", reductions, self.normal(0, 3), np.float32([[1, NAN], [2, -INF]]), grad=False)

    def test_all_and_any(self):
        x = np.array([[True, False], [True, True], [False, False]])
        self.check("all any", lambda x: (x.all(1), x.any(-1, keepdim=True), x.all(), x.any()), x)

    def test_prod_has_a_gradient_at_zero(self):
        self.assert_close(jax.grad(ops.prod)(np.float32([0, 2, 3])), np.float32([6, 0, 0]))

    def test_moments(self):
        def moments(x):
            return (
                _C_ops.var(x, [0], True, True, 1.0),
                _C_ops.std(x, [], False, False, 0.0),
                _C_ops.mean_all(x),
            )

        x = self.normal(4, 3)
        self.check("var std mean_all", moments, x)
        self.assert_close(ops.variance(x, [1]), x.var(1))

    def test_nansum(self):
        self.assert_close(ops.nansum(np.float32([[1, NAN], [2, 3]]), [1]), np.float32([1, 5]))

    def test_reduce_as(self):
        def reduced(x, target):
            return paddle.reduce_as(x, target), paddle.reduce_as(x, x.detach())

        self.check("reduce_as", reduced, self.normal(2, 3, 4), self.normal(3, 1), grad=[0])
        with self.assertRaisesRegex(jirx.InputError, "does not reduce"):
            ops.reduce_as(self.normal(2, 3), self.normal(2))

    def test_an_axis_out_of_range_raises(self):
        with self.assertRaisesRegex(jirx.InputError, "axis 2"):
            ops.sum(self.normal(2, 3), [2])

    @parameterized.parameters("sum", "mean", "max", "prod")
    def test_legacy_reduce_all_beats_dim(self, name):
        x = self.normal(2, 3)
        attributes = {"dim": [1], "keep_dim": True, "reduce_all": True, "in_dtype": -1, "out_dtype": -1}
        expected = getattr(x, name)(keepdims=True)
        self.check_legacy(f"reduce_{name}", {"X": x}, {"Out": ((1, 1), "float32")}, attributes, expected)


class NormsTest(PaddleTestCase):
    def test_orders(self):
        def norms(x):
            along = [_C_ops.p_norm(x, order, 0, 1e-12, False, False) for order in (0, 1, 2, 3, INF, -INF)]
            return (
                along,
                _C_ops.p_norm(x, 2, 0, 1e-12, True, True),
                _C_ops.p_norm(x[:, 0], -1.5, -1, 0, True, False),
            )

        # The columns hold a tie, a zero, and only zeros.
        self.check("p_norm", norms, np.float32([[1, 0, 0], [-1, 2, 0], [0.5, -3, 0]]), tolerance=1e-4)

    def test_whole_tensors(self):
        def norms(x, y):
            distances = [paddle.dist(x, y, p) for p in (0, 1, 2.5, INF)]
            return (
                distances,
                _C_ops.frobenius_norm(x, [0, -1], True, False),
                each("l1_norm squared_l2_norm")(x),
            )

        self.check("dist frobenius_norm l1_norm squared_l2_norm", norms, self.normal(2, 3, 2), self.normal(2))

    def test_rescaling(self):
        def rescaled(x):
            return (
                paddle.renorm(x, 2.0, 0, 1.5),
                paddle.renorm(x, 1.0, -1, 3.0),
                _C_ops.norm(x, 1, 1e-2, False)[0],
            )

        x = self.normal(3, 4) * np.float32([[0.1], [1], [3]])
        self.check("renorm norm", rescaled, x)
        self.check(
            "clip_by_norm", lambda x: [_C_ops.clip_by_norm(x, limit) for limit in (1, 99)], x, grad=False
        )


class CumulativeTest(PaddleTestCase):
    @parameterized.product(exclusive=(False, True), reverse=(False, True))
    def test_options(self, exclusive, reverse):
        def running(x):
            return (
                _C_ops.cumsum(x, 0, False, exclusive, reverse),
                _C_ops.cumsum(x, -1, True, exclusive, reverse),
                _C_ops.cumprod(x, -1, exclusive, reverse),
                _C_ops.logcumsumexp(x, 1, False, exclusive, reverse).exp(),
            )

        self.check("cumsum cumprod logcumsumexp", running, self.normal(3, 4))

    def test_scalars_integers_and_empty_tensors(self):
        def running(scalar, integers, empty):
            return paddle.cumsum(scalar), paddle.cumsum(scalar, 0), integers.cumsum(1), empty.cumsum(0)

        self.check(
            "cumsum", running, np.float32(2), self.integers(0, 2**40, 2, 3), self.normal(0, 2), grad=False
        )

    def test_extremes_name_the_last_tie(self):
        def running(x):
            return paddle.cummax(x, 1), paddle.cummin(x, 0, "int32"), paddle.cummin(x)

        x = self.integers(0, 3, 3, 6, dtype="float32")
        self.check("cummax cummin", running, x)
        x[1, 2] = x[1, 4] = NAN
        self.check("cummax cummin", running, x, grad=False)


if __name__ == "__main__":
    absltest.main()
