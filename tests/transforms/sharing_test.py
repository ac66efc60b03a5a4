"""Code that many input sizes share must give each size the numbers of its own code."""

from unittest import mock

import jax
import numpy as np
import paddle
from absl.testing import absltest, parameterized
from paddle import nn
from paddle.nn import functional
from paddle.static import InputSpec

import jirx
from jirx import TensorType, ops
from jirx.transforms import buckets, sharing
from tests.reference import PaddleTestCase, export_layer, flatten, randomize_statistics


class Pyramid(nn.Layer):
    """A text detector in small. Its sizes must be even."""

    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(nn.Conv2D(3, 32, 3, padding=1), nn.BatchNorm2D(32), nn.Hardswish())
        self.coarse = nn.Sequential(
            nn.Conv2D(32, 32, 5, 2, 2, groups=32), nn.Conv2D(32, 32, 3, padding="SAME"), nn.Sigmoid()
        )
        self.gate, self.head = nn.Conv2D(32, 32, 1), nn.Conv2DTranspose(64, 1, 2, 2)

    def forward(self, x):
        fine = self.fine(x)
        coarse = self.coarse(fine)
        coarse = coarse * functional.hardsigmoid(self.gate(functional.adaptive_avg_pool2d(coarse, 1)))
        return self.head(paddle.concat([fine, fine + functional.interpolate(coarse, scale_factor=2)], 1))


class Reader(nn.Layer):
    """A text recognizer in small, whose height is open but must be 6."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2D(3, 8, 3), nn.MaxPool2D(3, 2, 1), nn.AvgPool2D(2))
        self.lstm = nn.LSTM(8, 4, direction="bidirect")
        self.attention = nn.TransformerEncoderLayer(8, 2, 16)

    def forward(self, x):
        steps = self.lstm(self.stem(x).flatten(2).transpose([0, 2, 1]))[0]
        return functional.softmax(self.attention(steps))


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8), nn.Embedding(50, 8)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16)

    def forward(self, ids, mask):
        places = paddle.cumsum(paddle.ones_like(ids), 1) - 1
        y = self.attention(self.words(ids) + self.places(places), (mask[:, None, None] - 1) * 1e4)
        return y[:, 0], y.mean(1), y.argmax(-1)


class SharingTest(PaddleTestCase):
    def setUp(self):
        super().setUp()
        self.shared_calls, run = 0, buckets.Bucket.run

        def counted(*args):
            outputs = run(*args)
            self.shared_calls += outputs is not None
            return outputs

        self.enter_context(mock.patch.object(buckets.Bucket, "run", counted))

    def check_layer(self, layer, specs, calls):
        randomize_statistics(layer, self.rng)
        layer.eval()
        model = jirx.load(export_layer(layer, specs, self.folder()))
        for inputs in calls:
            expected = flatten(layer(*map(paddle.to_tensor, inputs)))
            for ours, paddles in zip(flatten(model(*inputs)), expected, strict=True):
                self.assert_close(ours, paddles)
        self.assertEqual(self.shared_calls, len(calls) - 2)

    def cumulative_sums(self):
        """A model that has begun to share."""
        model = jirx.build(lambda x: ops.cumsum(x, 1), x=TensorType((None, None)))
        for size in (2, 3):
            model(np.ones((1, size), "float32"))
        return model

    def test_a_detector(self):
        shapes = (4, 6), (6, 4), (64, 32), (32, 32), (32, 64)
        self.check_layer(Pyramid(), [(None, 3, None, None)], [[self.normal(1, 3, *s)] for s in shapes])

    def test_a_recognizer(self):
        widths = 20, 30, 128, *self.rng.integers(33, 128, 4)
        self.check_layer(Reader(), [(None, 3, None, None)], [[self.normal(2, 3, 6, n)] for n in widths])

    def test_a_text_model_with_two_inputs(self):
        specs = [InputSpec([None, None], dtype) for dtype in ("int64", "float32")]
        calls = [[self.integers(0, 20, 2, n), self.uniform(0, 1.9, 2, n) // 1] for n in (3, 4, 50, 2, 17)]
        self.check_layer(Tagger(), specs, calls)

    @parameterized.named_parameters(
        ("max", lambda x: ops.max(-ops.exp(x), [2])),
        ("mean", lambda x: ops.mean(x + 1, [1, 2])),
        ("log_of_padding", lambda x: ops.sum(ops.log(ops.abs(x)), [2])),
        ("last", lambda x: (x + 1)[:, :, -3:-1]),
        ("roll", lambda x: ops.roll(x + 1, 2, 2)),
        ("concat", lambda x: ops.concat([x + 1, x], 2)),
        ("reshape", lambda x: ops.reshape(x + 1, [-1])),
        ("table", lambda x: x + ops.slice(np.arange(64, dtype="f"), [0], [ops.shape(x)[2]], [0])),
        ("triangle", lambda x: ops.triu(ops.matmul(x + 1, x, transpose_x=True))),
        ("shape", lambda x: ops.shape(x + 1)),
        ("resize", lambda x: ops.bilinear_interp(ops.unsqueeze(x + 1, [0]), out_h=3, out_w=7)),
    )
    def test_padding_is_never_seen(self, function):
        model = jirx.build(function, x=TensorType((1, 2, None)))
        for size in (4, 5, 6, 37):
            x = self.normal(1, 2, size)
            y = model(x)
        self.assert_close(y, function(jax.numpy.asarray(x)))
        self.assertEqual(self.shared_calls, 2)

    @parameterized.named_parameters(
        ("sort", lambda x: ops.argsort(x, 2)[0]),
        ("size_from_data", lambda x: ops.nonzero(x > 0)),
        ("fraction", lambda x: ops.nearest_interp(ops.unsqueeze(x, [0]), scale=[1, 0.7])),
        ("size_of_one", lambda x: ops.squeeze(x[:, :, 9:])),
    )
    def test_what_cannot_share_is_compiled(self, function):
        model = jirx.build(function, x=TensorType((1, 2, None)))
        for size in (11, 12, 10):
            x = self.normal(1, 2, size)
            y = model(x)
        self.assert_close(y, jirx.build(function, x=TensorType(x.shape))(x))
        self.assertEqual(self.shared_calls, 0)

    def test_bad_input_still_raises(self):
        model = jirx.build(ops.floor_divide, x=TensorType((1, 1), "int32"), y=TensorType((1, None), "int32"))
        for size in (2, 3, 4):
            self.assertEqual(model([[6]], [[2] * size]).tolist(), [[3] * size])
        with self.assertRaisesRegex(jirx.InputError, "floor_divide"):
            model([[6]], [[2, 2, 0, 2, 2]])

    def test_sizes_that_are_used_again_get_their_own_code(self):
        model = jirx.build(lambda x: ops.cumsum(x, 1), x=TensorType((None, None)))
        for size in (2, 2, 3, 3, 4, 4, 5):
            model(np.ones((1, size), "float32"))
        self.assertEqual(self.shared_calls, 0)

    def test_a_frequent_size_gets_its_own_code_in_the_end(self):
        model = self.cumulative_sums()
        for _ in range(120):
            self.assertEqual(model(np.ones((1, 4), "float32")).tolist(), [[1, 2, 3, 4]])
        self.assertEqual(self.shared_calls, 100)

    def test_dear_padding_is_not_shared(self):
        model = self.cumulative_sums()
        with mock.patch.object(sharing, "_FLOPS_OF_COMPILING", 10):
            model(np.ones((1, 4), "float32"))
        self.assertEqual(self.shared_calls, 0)

    def test_a_range_is_compiled_once_and_transforms_do_not_share(self):
        model, compiled = self.cumulative_sums(), []
        jax.monitoring.register_event_duration_secs_listener(
            listen := lambda name, *_, **__: compiled.append(name)
        )
        self.addCleanup(jax.monitoring.unregister_event_duration_listener, listen)
        for size in range(4, 65):
            self.assertEqual(np.asarray(model(np.ones((1, size), "float32")))[0, -1], size)
        self.assertLen([name for name in compiled if "backend_compile" in name], 1)
        jax.jit(model)(np.ones((1, 9), "float32"))
        self.assertEqual(self.shared_calls, 61)


if __name__ == "__main__":
    absltest.main()
