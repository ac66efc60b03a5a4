import jax
import numpy as np
from absl.testing import absltest

import jirx
from jirx import TensorType, ops
from tests.reference import PaddleTestCase

lecun = jax.nn.initializers.lecun_normal()


def network(x):
    hidden = ops.relu(x @ jirx.parameter("w", (4, 3), init=lecun) + jirx.parameter("b", (3,), init=0.5))
    return {"scores": ops.roll(hidden, 1, 1) * jirx.parameter("gain", (), init=2, trainable=False)}


class BuilderTest(PaddleTestCase):
    def test_gives_a_model_like_a_loaded_one(self):
        model = jirx.build(network, x=TensorType((None, 4)), key=jax.random.key(0))
        self.assertEqual(model.outputs, {"scores": TensorType((None, 3))})
        self.assertEqual((list(model.params), list(model.state)), (["w", "b"], ["gain"]))
        x, w = self.normal(5, 4), model.params["w"]
        self.assert_close(model(x), 2 * np.roll(np.maximum(x @ w + 0.5, 0), 1, 1))
        gradient = jax.grad(lambda params: model.apply(params, model.state, x)[0].sum())(model.params)
        self.assert_close(gradient["b"], 2 * (x @ w + 0.5 > 0).sum(0).astype("f"))

    def test_initializers_follow_the_key(self):
        def weights(seed):
            return jirx.build(network, x=TensorType((1, 4)), key=jax.random.key(seed)).params["w"]

        self.assert_close(weights(1), weights(1))
        self.assertFalse(np.allclose(weights(1), weights(2)))
        with self.assertRaisesRegex(jirx.InputError, "'w' is random: pass key="):
            jirx.build(network, x=TensorType((1, 4)))

    def test_shape_arithmetic_stays_static(self):
        def fold(x):
            batch, length = ops.shape64(x)
            return ops.reshape(x, [batch * 2, length // 2])

        model = jirx.build(fold, x=TensorType((None, None)))
        self.assertEqual(jax.jit(model)(np.zeros((3, 10), "f")).shape, (6, 5))

    def test_infers_open_sizes(self):
        def shapes(x):
            return x[:5], x[:, 1:], ops.nonzero(x), ops.concat([x, x], 1), ops.argmax(x, 1)

        types = list(jirx.build(shapes, x=TensorType((None, 4))).outputs.values())
        self.assertEqual([t.shape for t in types], [(None, 4), (None, 3), (None, 2), (None, 8), (None,)])
        self.assertEqual(types[-1].dtype, np.int64)

    def test_operators(self):
        def compute(x, y):
            return 1 - x / y, -(x**2), np.float32([1, 2]) * x, (x > y) | ~(x != 0), x[1] % 2, 7 // y

        x, y = np.float32([3, -5]), np.float32([2, 4])
        model = jirx.build(compute, x=TensorType((2,)), y=TensorType((2,)))
        for actual, expected in zip(model(x, y), compute(x, y), strict=True):
            self.assert_close(actual, expected)

    def test_loops_branches_and_growing_variables(self):
        def double_until(x, limit):
            (grown,) = ops.while_loop(lambda x: ops.sum(x) < limit, lambda x: [ops.concat([x, x * 2])], [x])
            return ops.cond(limit > 5, lambda: grown, lambda: -grown)

        model = jirx.build(double_until, x=TensorType((1,)), limit=TensorType(()))
        self.assertEqual(model([1], 6).tolist(), [1, 2, 2, 4])
        self.assertEqual(model([1], 2).tolist(), [-1, -2])

    def test_random_ops_draw_from_the_calls_key(self):
        model = jirx.build(lambda x: (ops.bernoulli(x), ops.bernoulli(x)), x=TensorType((64,)))
        first, second = model(np.full(64, 0.5), key=jax.random.key(0))
        self.assertFalse(np.array_equal(first, second))
        with self.assertRaisesRegex(jirx.InputError, "needs a key"):
            model(np.full(64, 0.5))

    def test_mistakes_are_explained(self):
        for function, error, message in (
            (lambda x: x @ x, jirx.InputError, r"matmul\(tensor<2x3xf32>\)"),
            (lambda x: x if x > 0 else -x, TypeError, "jirx.ops.cond"),
            (lambda x: np.tanh(x), TypeError, ""),
            (lambda x: ops.cond(x > 0, lambda: x, lambda: x), TypeError, "one bool"),
            (lambda x: [jirx.parameter("w", (n,), init=0) for n in (1, 2)], jirx.InputError, "already"),
        ):
            with self.subTest(message), self.assertRaisesRegex(error, message):
                jirx.build(function, x=TensorType((2, 3)))
        with self.assertRaisesRegex(jirx.InputError, "jirx.build"):
            jirx.parameter("w", (1,), init=0)


if __name__ == "__main__":
    absltest.main()
