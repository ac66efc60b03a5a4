from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jirx
from jirx import TensorType, ir, ops, transforms
from jirx.transforms import chunking
from tests.reference import PaddleTestCase
from tests.transforms.passes_test import random_network

SHAPE = (6, 6, 4, 5)


class ChunkingTest(PaddleTestCase):
    def setUp(self):
        super().setUp()
        # Room for two samples.
        self.enter_context(mock.patch.object(chunking, "_LARGEST_TENSOR", 2 * 4 * 6 * 4 * 5))

    def assert_keeps_numbers(self, model):
        ir.verify(chunking.chunk_batches(transforms.optimize(model.program)))
        x = self.normal(*SHAPE)
        self.assert_close(model(x), transforms.to_jax(model.program)(model.params, model.state, x)[0], 1e-4)
        return str(jax.make_jaxpr(model)(x))

    def test_windows_and_attention_run_in_chunks(self):
        def attend(x):
            windows = ops.layer_norm(ops.reshape(x, [-1, 4, 5]), begin_norm_axis=2)[0]
            scores = ops.softmax(ops.matmul(windows, windows, transpose_y=True), -1)
            return ops.reshape(scores @ windows, [-1, 120])

        self.assertIn(
            "length=3", self.assert_keeps_numbers(jirx.build(attend, x=TensorType((None, *SHAPE[1:]))))
        )

    @parameterized.named_parameters(
        ("softmax", lambda x: ops.softmax(x, -4)),
        ("mean", lambda x: x - ops.mean(x, [0, 2], keepdim=True)),
        ("mean_of_all", lambda x: x - ops.mean(x)),
        ("roll", lambda x: ops.roll(x, 1, 0)),
        ("flat_roll", lambda x: ops.roll(x, 1)),
        ("concat", lambda x: ops.concat([x, -x], 0)),
        ("transpose", lambda x: ops.transpose(x, [1, 0, 2, 3])),
        ("reshape", lambda x: ops.softmax(ops.reshape(x, [-1, 240]), -1)),
        ("layer_norm", lambda x: ops.layer_norm(x, begin_norm_axis=0)[0]),
        ("weight_for_each_sample", lambda x: x * np.float32(np.arange(6)).reshape(6, 1, 1, 1)),
        ("gram", lambda x: ops.matmul(rows := ops.reshape(x, [0, -1]), rows, transpose_y=True)),
    )
    def test_ops_that_mix_samples_see_the_whole_batch(self, mix):
        self.assert_keeps_numbers(jirx.build(lambda x: ops.tanh(mix(ops.tanh(x))), x=TensorType(SHAPE)))

    @parameterized.parameters(range(2))
    def test_random_networks(self, _):
        self.assert_keeps_numbers(random_network(self.rng))


if __name__ == "__main__":
    absltest.main()
