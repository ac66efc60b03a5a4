import concurrent.futures
import gc
import pickle
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import paddle
from absl.testing import absltest

import jirx
from jirx import TensorType, ops
from tests.reference import PaddleTestCase, export_function, export_layer, randomize_statistics


class ModelTest(PaddleTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        paddle.seed(0)
        nn = paddle.nn
        cls.layer = nn.Sequential(
            *(nn.Conv2D(3, 4, 3, padding=1), nn.BatchNorm2D(4), nn.Hardswish()),
            *(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Dropout(0.5), nn.Linear(4, 2)),
        )
        randomize_statistics(cls.layer, np.random.default_rng(0))
        cls.layer.eval()
        spec = paddle.static.InputSpec([None, 3, None, None], name="image")
        cls.path = export_layer(cls.layer, [spec], cls.enter_context(tempfile.TemporaryDirectory()))
        cls.model = jirx.load(cls.path)

    def test_matches_paddle_at_any_size(self):
        for shape in ((1, 3, 5, 4), (3, 3, 2, 9)):
            x = self.normal(*shape)
            self.assert_close(self.model(x), self.layer(paddle.to_tensor(x)))

    def test_inputs_come_in_any_ordinary_form(self):
        x = self.normal(1, 3, 4, 4)
        for y in (
            self.model(image=x),
            self.model({"image": x}),
            self.model(x.tolist()),
            self.model(x.astype(np.float64)),
            self.model(np.asfortranarray(x)),
            self.model(jnp.asarray(x)),
        ):
            self.assert_close(y, self.model(x))

    def test_the_caller_may_reuse_its_array_at_once(self):
        room = self.normal(4 * 3 * 256 * 256 + 16)
        # JAX reads an array in place if it is aligned like this.
        x = room[-room.ctypes.data % 64 // 4 :][: room.size - 16].reshape(4, 3, 256, 256)
        for call in (self.model, lambda x: ops.cumsum(x, 0)):
            for _ in range(5):
                x[...] = self.normal(256)
                expected, actual = np.asarray(call(x)), call(x)
                x[...] = 0
                self.assert_close(actual, expected)

    def test_a_model_that_has_run_can_be_pickled_and_saved(self):
        x = self.normal(1, 3, 4, 4)
        expected, copy = self.model(x), pickle.loads(pickle.dumps(self.model))
        copy.save(prefix := self.folder() / "copy")
        np.testing.assert_array_equal(copy(x), expected)
        np.testing.assert_array_equal(jirx.load(prefix)(x), expected)

    def test_loading_leaves_the_garbage_collector_as_it_was(self):
        self.addCleanup(gc.enable)
        for switch in (gc.disable, gc.enable):
            switch()
            jirx.load(self.path)
            self.assertEqual(gc.isenabled(), switch is gc.enable)

    def test_donating_the_params_does_not_spoil_the_model(self):
        model = jirx.load(self.path)
        jax.jit(lambda params: jax.tree.map(jnp.negative, params), donate_argnums=0)(model.params)
        for name, x in model.params.items():
            np.testing.assert_array_equal(x, self.model.params[name])

    def test_bad_inputs_are_named(self):
        x = self.normal(1, 3, 4, 4)
        for call, message in (
            (lambda: self.model(x=x), r"takes the inputs \['image'\].*\['x'\]"),
            (lambda: self.model(x, x), "2 by position"),
            (
                lambda: self.model(x[0]),
                r"'image' must be float32\[\?, 3, \?, \?\], but has shape \(3, 4, 4\)",
            ),
            (lambda: self.model(x[:, :2]), r"'image'.*\(1, 2, 4, 4\)"),
            (lambda: self.model(x.astype(complex)), "'image' must be float32, not complex128"),
        ):
            with self.subTest(message), self.assertRaisesRegex(jirx.InputError, message):
                call()

    def test_a_failing_op_is_named_with_its_operands_and_the_inputs(self):
        model = jirx.build(lambda x, y: x + y, x=TensorType((None,)), y=TensorType((None,)))
        with self.assertRaisesRegex(
            jirx.InputError, r"add\(float32\[2\], float32\[3\]\).*'y' of shape \(3,\)"
        ):
            model(np.zeros(2), np.zeros(3))

    def test_buckets_pad_open_sizes_with_zeros(self):
        x = self.normal(3, 3, 5, 8)
        self.assert_close(self.model.bucketed(4)(x), self.model(np.pad(x, [(0, 0), (0, 0), (0, 3), (0, 0)])))

    def test_half_precision_is_close_and_keeps_dtypes(self):
        x, half = self.normal(2, 3, 6, 6), self.model.transform(jirx.transforms.half_precision)
        self.assertIn("bf16", str(jax.make_jaxpr(half)(x)))
        self.assert_close(half(x), self.model(x), 2e-2)
        self.assertFalse(np.allclose(half(x), self.model(x), 1e-6, 0))

    def test_params_and_state(self):
        self.assertLen(self.model.params, 6)
        self.assertEqual(sorted(name[-3:] for name in self.model.state), ["w_1", "w_2"])

    def test_composes_with_transforms(self):
        model, x, v = self.model, self.normal(2, 3, 4, 4), self.normal(2, 3, 4, 4)
        tensor = paddle.to_tensor(x, stop_gradient=False)
        weight = self.layer[0].weight
        of_x, of_weight = (g.numpy() for g in paddle.grad(self.layer(tensor).sum(), [tensor, weight]))
        self.assert_close(jax.jit(model)(x), model(x))
        self.assert_close(jax.vmap(model)(x[:, None])[:, 0], model(x))
        self.assert_close(jax.grad(lambda x: model(x).sum())(x), of_x)
        self.assert_close(jax.jvp(lambda x: model(x).sum(), (x,), (v,))[1], (of_x * v).sum(), 1e-4)
        gradient = jax.jit(jax.grad(lambda params: model.apply(params, model.state, x)[0].sum()))(
            model.params
        )
        self.assert_close(gradient[weight.name], of_weight)

    def test_folded_weights_never_go_stale(self):
        model, x = self.model, self.normal(1, 3, 4, 4)
        before = model(x)
        params = {name: np.array(w) * 2 for name, w in model.params.items()}
        expected, _ = jirx.transforms.to_jax(model.program)(params, model.state, x)
        self.assertFalse(np.allclose(expected, before))
        self.assert_close(model.apply(params, model.state, x)[0], expected)
        self.assert_close(jax.jit(lambda params: model.replace(params=params)(x))(params), expected)
        doubled = model.replace(params=params)
        for w in params.values():
            w[...] = 0
        self.assert_close(doubled(x), expected)
        self.assert_close(model(x), before)

    def test_replace_and_apply_check_their_arrays(self):
        name, x = next(iter(self.model.params)), self.normal(1, 3, 4, 4)
        with self.assertRaisesRegex(jirx.InputError, "no weight named 'nope'"):
            self.model.replace(params={"nope": x})
        with self.assertRaisesRegex(jirx.InputError, name):
            self.model.replace(params={name: x})
        with self.assertRaisesRegex(jirx.InputError, "neither params nor state"):
            self.model.apply(self.model.params, {}, x)

    def test_cuts_at_a_named_value(self):
        x = self.normal(2, 3, 4, 4)
        features = jirx.load(self.path, outputs=["hardswish_0", "flatten_0"])
        self.assertLen(features.params, 4)
        for actual, depth in zip(features(x), (3, 5), strict=True):
            self.assert_close(actual, self.layer[:depth](paddle.to_tensor(x)))
        with self.assertRaisesRegex(jirx.InputError, "nearest are.*flatten_0"):
            jirx.load(self.path, outputs=["flaten_0"])

    def test_every_unsupported_op_is_counted_at_once(self):
        path = export_function(lambda x: x.exp().exp().sin().cos(), [self.normal(2)], self.folder())
        path.write_text(path.read_text().replace("1.exp", "1.first").replace("1.sin", "1.second"))
        with self.assertRaisesRegex(jirx.UnsupportedOpError, r"first \(x2\), second \(x1\)"):
            jirx.load(path)

    def test_64_bit_values(self):
        model = jirx.build(lambda x: ops.cumsum(x, 0), x=TensorType((2,), "int64"))
        big = np.array([2**40, 1])
        self.assertEqual(model(big).tolist(), [2**40, 2**40 + 1])
        self.assertEqual(jax.jit(model)(jnp.array([1, 2])).dtype, np.int32)
        with self.assertRaisesRegex(jirx.InputError, "input 'x'.*jax.enable_x64"):
            jax.jit(lambda: model(big))()
        with self.assertRaisesRegex(jirx.InputError, "jax.enable_x64"):
            jax.jit(jirx.build(ops.exp, x=TensorType((), "float64")))(1.0)
        with self.assertRaisesRegex(jirx.InputError, "do not fit int32"):
            jirx.build(ops.abs, x=TensorType((2,), "int32"))(big)

    def test_eight_threads_get_their_own_answers(self):
        model, inputs = jirx.load(self.path), [self.normal(1 + i % 2, 3, 4, 4) for i in range(32)]
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            for x, y in zip(inputs, pool.map(model, inputs), strict=True):
                self.assert_close(y, self.model(x))


if __name__ == "__main__":
    absltest.main()
