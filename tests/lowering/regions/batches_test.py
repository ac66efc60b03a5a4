"""A batch that runs part by part gives what it gives whole, whichever ops follow and mix its samples."""

from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

from jirx import ops
from jirx.lowering.regions.op_rules import gradients, norms
from tests.kernels.examples import TARGETS, Draw, Example, KernelTestCase, examples
from tests.kernels.rules_test import kernels_of


def _conv(d, x):
    return ops.conv2d(x, d.weight(d.size(20), x.shape[1], 3, 3, scale=0.2), paddings=[1, 1])


def _batch_norm(d, x, is_test, data_format="NCHW"):
    mean, variance, scale, bias = (d.weight(x.shape[data_format.index("C")]) for _ in range(4))
    return ops.batch_norm(x, mean, ops.exp(variance), scale, bias, is_test=is_test, data_format=data_format)[
        0
    ]


# Each takes images and gives images. With axis 0, or where it is named so, it mixes samples.
_STEPS = (
    _conv,
    _conv,
    lambda d, x: ops.relu(x) + d.view(*(d.choice(1, n) for n in x.shape[d.integer(0, 3) :])),
    lambda d, x: x * ops.sigmoid(ops.mean(x, d.axes(4), keepdim=True)),
    lambda d, x: ops.softmax(x, d.axis(4)),
    lambda d, x: ops.concat([x, d.choice(x, d.view(*x.shape))], d.axis(4)),
    lambda d, x: ops.flip(x, d.axes(4)),
    lambda d, x: ops.roll(x, [1], [d.axis(4)]),
    lambda d, x: ops.transpose(x, d.choice([0, 3, 2, 1], [1, 0, 2, 3])),
    lambda d, x: ops.reshape(x, d.choice([0, -1, 1, 0], [1, -1, 0, 0], [-1, 1, 0, 0])),
    lambda d, x: ops.slice(x, [0], [(x.shape[0] + 1) // 2], [d.axis(4)]),
    lambda d, x: ops.pool2d(x, [2, 2], paddings=[1, 1], pooling_type=d.choice("max", "avg")),
    lambda d, x: ops.matmul(x, d.view(*x.shape[d.integer(0, 2) : 2], x.shape[3], 5)),
    lambda d, x: ops.layer_norm(x, begin_norm_axis=d.integer(1, 3))[0],
    lambda d, x: x + ops.cast(ops.shape(x), "float32")[0],
    lambda d, x: x + ops.full_like(x, 2.0),
    lambda d, x: _batch_norm(d, x, is_test=d.flag()),
)


def _network(d):
    made = [_conv(d, d.view(d.choice(2, 4, 5, 10), d.size(9), *d.integers(2, 9, 2)))]
    for _ in range(d.integer(2, 6)):
        made.append(d.choice(*_STEPS)(d, d.choice(made[-1], made[-1], *made)))
    return made[-1], d.choice(*made)


def _trained_block(d):
    """Convolutions of every kind between batch norms, with smooth activations that no rounding can flip."""
    x = d.view(d.choice(2, 4, 10), *d.integers(9, 14, 2), d.choice(3, 16, 24))
    for _ in range(3):
        channels, window = x.shape[-1], d.choice(1, 1, 3)
        groups = d.choice(1, 1, channels, max(channels // 8, 1))
        filter = d.weight(d.choice(16, 24) if groups == 1 else channels, channels // groups, window, window)
        y = ops.conv2d(
            x, filter * 0.2, [d.choice(1, 1, 2)] * 2, [window // 2] * 2, groups=groups, data_format="NHWC"
        )
        y = ops.tanh(_batch_norm(d, y, is_test=False, data_format="NHWC"))
        x = x + y if x.shape == y.shape and d.flag() else y
    return x


class BatchesTest(KernelTestCase):
    def test_parts_give_the_whole(self):
        in_parts = [
            "each_part" in kernels_of(self.check(example, 1e-4, turn=turn))
            for turn, example in enumerate(examples(_network, "parts", 16, specials=False))
        ]
        self.assertGreater(np.mean(in_parts), 0.8)

    @mock.patch.multiple(gradients, _LEAST_FOR_PARTS=0, _FLOATS_PER_WEIGHT=0)
    @mock.patch.object(norms, "_LEAST_FOR_ONE_PASS", 0)
    def test_gradients_in_parts_give_the_whole(self):
        backward = [
            self.check_gradient(example, 3e-4, turn=2 * turn)[-1]
            for turn, example in enumerate(examples(_trained_block, "training", 8, specials=False))
        ]
        self.assertGreater(np.mean(["each_part" in kernels_of([plan]) for plan in backward]), 0.5)

    @parameterized.parameters((1000, 0), (0, 1000), (0, np.inf), (0, np.nan))
    def test_statistics_in_one_pass_bear_an_offset_and_an_odd_first_sample(self, offset, odd):
        x = np.random.default_rng(0).standard_normal((8, 64, 64, 16), "float32") + offset
        x[0, ..., :8] += odd

        def statistics(d):
            zeros = [d.given(np.zeros(16, "float32")) for _ in range(2)]
            return ops.batch_norm(d.given(x), *zeros, is_test=False, momentum=0.0, data_format="NHWC")[1:3]

        mean, variance, _ = Example.of(statistics, Draw(0)).in_kernels(TARGETS[0], fixed_weights=False)[0]
        with np.errstate(invalid="ignore"):
            true_mean, true_variance = (f(x, (0, 1, 2), "float64") for f in (np.mean, np.var))
        # A mean matters in deviations, by which the batch is then divided.
        np.testing.assert_allclose(mean, true_mean, 1e-6, 1e-6 * np.nanmax(true_variance) ** 0.5)
        np.testing.assert_allclose(variance, true_variance, 1e-5)


if __name__ == "__main__":
    absltest.main()
