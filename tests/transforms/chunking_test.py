import concurrent.futures
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jirx
from jirx import TensorType, ir, ops, transforms
from jirx.transforms import chunking
from jirx.transforms.samples import split_at_mixing
from tests.reference import PaddleTestCase
from tests.transforms.passes_test import random_network

SHAPE = (6, 6, 4, 5)


def sizes(x, start, end):
    return ops.slice(ops.shape(x), [start], [end], [0])


class ChunkingTest(PaddleTestCase):
    def setUp(self):
        super().setUp()
        # Room for two samples.
        self.enter_context(mock.patch.object(chunking, "_LARGEST_TENSOR", 2 * 4 * 6 * 4 * 5))
        self.enter_context(mock.patch.object(chunking, "_SMALLEST_BATCH", 1))
        self.enter_context(mock.patch.object(chunking, "_CORES", 2))

    def assert_keeps_numbers(self, model):
        """Checks a direct call, which uses threads, and one under `jit`, which uses a loop."""
        program = transforms.optimize(model.program)
        for half in split_at_mixing(program, program.inputs["x"]) or ():
            ir.verify(half)
        x = self.normal(*SHAPE)
        expected = transforms.to_jax(model.program)(model.params, model.state, x)[0]
        self.assert_close(model(x), expected, 1e-4)
        self.assert_close(jax.jit(model)(x), expected, 1e-4)
        return str(jax.make_jaxpr(model)(x))

    def test_sizes_other_than_the_batch_do_not_end_a_chunk(self):
        def resize(x):
            y = ops.nearest_interp(ops.slice(x, [0], [2], [2]), out_size=sizes(x, 2, 4), align_corners=False)
            return ops.tanh(ops.flatten(ops.reshape(y, [sizes(x, 0, 1), -1, sizes(x, 3, 4) * 2]), 1, 2))

        model = jirx.build(resize, x=TensorType((None, 6, None, None)))
        self.assertIn("f32[2,120] = tanh", self.assert_keeps_numbers(model))

    def test_what_follows_the_chunks_gets_other_inputs_and_exact_shapes(self):
        def select(x, bound):
            return ops.nonzero(ops.sum(ops.tanh(x), [1, 2]) > bound), ops.cast(x, "int64")

        model, x = jirx.build(select, x=TensorType(SHAPE), bound=TensorType(())), self.normal(*SHAPE)
        for given in (x, jax.numpy.asarray(x)):
            places, whole = model(given, np.float32(1))
            self.assert_close(places, np.argwhere(np.tanh(x).sum((1, 2)) > 1))
            self.assert_close(whole, x.astype("int64"))

    def test_a_fault_in_one_chunk_is_reported(self):
        model = jirx.build(lambda x: ops.divide(x * 0 + 4, x), x=TensorType(SHAPE, "int32"))
        x = np.ones(SHAPE, "int32")
        x[5, 0, 0, 0] = 0
        with self.assertRaisesRegex(jirx.InputError, "divide"):
            model(x)
        with self.assertRaisesRegex(jirx.InputError, "divide"):
            jirx.raise_fault(jax.jit(jirx.with_fault(model))(x)[1])

    def test_a_thread_may_call_after_the_main_one_has_ended(self):
        with concurrent.futures.ThreadPoolExecutor() as closed:
            self.enter_context(mock.patch.object(chunking, "_THREADS", closed))
        self.assert_keeps_numbers(jirx.build(ops.tanh, x=TensorType(SHAPE)))

    @parameterized.parameters(7, 11)
    def test_an_odd_batch_with_several_rows_for_each_sample(self, batch):
        self.enter_context(mock.patch.object(chunking, "_LARGEST_TENSOR", 4 * 4 * 6 * 4 * 5))
        model = jirx.build(lambda x: ops.reshape(ops.tanh(x), [-1, 20]), x=TensorType((None, *SHAPE[1:])))
        x = self.normal(batch, *SHAPE[1:])
        for call in (model, jax.jit(model)):
            self.assert_close(call(x), np.tanh(x).reshape(-1, 20))
        self.assert_close(jax.grad(lambda x: model(x).sum())(x), 1 - np.tanh(x) ** 2)
        self.assertIn("f32[4,6,4,5] = tanh", str(jax.make_jaxpr(model)(x)))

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
        ("flatten", lambda x: ops.softmax(ops.flatten(x, 0, 3), 0)),
        ("unsqueeze", lambda x: ops.softmax(ops.unsqueeze(x, [-5]), 1)),
        ("size_of_the_batch", lambda x: ops.roll(x, sizes(x, 0, 1), 3)),
        ("last_but_three_size", lambda x: ops.roll(x, sizes(x, -4, -3), 3)),
        ("reshape_by_another_size", lambda x: ops.softmax(ops.reshape(x, [sizes(x, 2, 3), -1]), 1)),
        ("gram", lambda x: ops.matmul(rows := ops.reshape(x, [0, -1]), rows, transpose_y=True)),
    )
    def test_ops_that_mix_samples_see_the_whole_batch(self, mix):
        self.assert_keeps_numbers(jirx.build(lambda x: ops.tanh(mix(ops.tanh(x))), x=TensorType(SHAPE)))

    @parameterized.parameters(range(2))
    def test_random_networks(self, _):
        self.assert_keeps_numbers(random_network(self.rng))


if __name__ == "__main__":
    absltest.main()
