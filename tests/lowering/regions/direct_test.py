"""A network that is one region runs without XLA's compiler, and is in every other way a jitted call."""

import concurrent.futures
import contextlib
import gc
import tempfile
import weakref
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jirx
from jirx import inference, ir, ops
from jirx.kernels.machine import runtime, targets
from jirx.lowering.regions import direct
from jirx.transforms import to_jax

_RNG = np.random.default_rng(0)
_WEIGHT, _TABLE = (_RNG.standard_normal(shape, np.float32) for shape in ((24, 24), (5000, 24)))


def _layer(x):
    return ops.tanh(x @ jirx.parameter("w", _WEIGHT.shape, init=_WEIGHT))


def _text_model(ids):
    """It numbers its positions as ERNIE does, from nothing but the size of its input."""
    table, ones = jirx.parameter("table", _TABLE.shape, init=_TABLE), ops.ones_like(ids)
    return _layer(ops.embedding(ids, table) + ops.embedding(ops.cumsum(ones, 1) - ones, table))


def _dense(function=_layer):
    return jirx.build(function, x=jirx.TensorType((None, 24)))


def _rows(count):
    return np.random.default_rng(count).standard_normal((count, 24), np.float32)


def _executables():
    return len(jax.devices()[0].client.live_executables())


class ChoiceTest(parameterized.TestCase):
    @parameterized.parameters(
        ((None, None, 24), 4000, True),
        ((None, None, 24), 40, False),
        ((None, 4000, 24), 4000, False),
        ((None, 20000, 24), 20000, True),
    )
    def test_a_call_is_compiled_unless_it_is_large_or_its_sizes_change(self, declared, rows, is_direct):
        model = jirx.build(
            lambda x: x @ jirx.parameter("w", (24, 600), init=1.0), x=jirx.TensorType(declared)
        )
        host = runtime.runtime(targets.host())
        with mock.patch.object(host, "run", wraps=host.run) as ran:
            np.testing.assert_array_equal(model(np.ones((1, rows, 24), "float32")), 24)
        self.assertEqual(ran.called, is_direct)


class DirectCallsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(direct, "_LEAST_COPIED", 0))
        self.runtime = runtime.runtime(targets.host())
        self.ran = self.enter_context(mock.patch.object(self.runtime, "run", wraps=self.runtime.run))

    def test_new_sizes_compile_nothing(self):
        model = jirx.build(_text_model, ids=jirx.TensorType((None, None), "int64"))
        model(np.zeros((1, 1), int))
        gc.collect()
        before = _executables()
        for shape in (2, 3), (3, 700), (9, 2000):
            ids = _RNG.integers(5000, size=shape)
            expected = np.tanh((_TABLE[ids] + _TABLE[: shape[1]]) @ _WEIGHT)
            np.testing.assert_allclose(model(ids), expected, atol=2e-5)
        self.assertEqual(_executables(), before)
        with self.assertRaisesRegex(jirx.InputError, "outside the table of 5000 rows"):
            model(np.full((2, 3), 5000))

    @parameterized.named_parameters(
        ("dense", lambda x: x),
        ("columns_first", np.asfortranarray),
        ("strided", lambda x: np.repeat(x, 2, 0)[::2]),
        ("reversed", lambda x: x[::-1].copy()[::-1]),
        (
            "at_an_odd_address",
            lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        ),
        ("other_byte_order", lambda x: x.astype(">f4")),
        ("jax", jax.numpy.asarray),
    )
    def test_bits_are_those_of_jit(self, arrange):
        model, x = _dense(), _rows(300)
        y = model(arrange(x))
        self.ran.assert_called_once()
        self.assertIsInstance(y, jax.Array)
        self.assertFalse(y.committed)
        np.testing.assert_array_equal(y, jax.jit(model)(x))

    @parameterized.parameters(
        lambda x: (_layer(x), x),
        lambda x: (_layer(x),) * 2,
        lambda x: (_layer(x), ops.shape(x)),
        lambda x: (y := _layer(x), ops.max(y, [1]))[::-1],
    )
    def test_each_output_has_its_own_memory(self, function):
        model, x = _dense(function), _rows(40)
        expected, first = jax.device_get(jax.jit(model)(x)), model(x)
        x[:] = 0
        model(x)
        for y, wanted in zip(first, expected, strict=True):
            np.testing.assert_array_equal(y, wanted)
        self.assertFalse(np.shares_memory(*map(np.asarray, first)))
        np.testing.assert_array_equal(jax.jit(lambda y: y * 2, donate_argnums=0)(first[0]), 2 * expected[0])

    def test_network_before_a_size_that_depends_on_data(self):
        model, x = _dense(lambda x: ops.nms(ops.abs(_layer(x))[:, :4], 0.5)), _rows(30)
        np.testing.assert_array_equal(model(x), ops.nms(np.abs(np.tanh(x @ _WEIGHT))[:, :4], 0.5))
        self.ran.assert_called_once()

    def test_quantized_network(self):
        def quantized(x):
            weight, scale = (
                jirx.parameter("w", _WEIGHT.shape, init=_WEIGHT),
                jirx.parameter("s", (1,), init=2),
            )
            x = ops.fake_quantize_dequantize_moving_average_abs_max(x, scale, is_test=True)
            weight = ops.fake_channel_wise_quantize_dequantize_abs_max(weight, quant_axis=1)
            return x[0] @ weight[0], x[1], weight[1]

        def writing_scales(program):
            """As in an export, the input's scale is written back, and the weight's only written."""
            names = dict(zip(list(program.outputs)[1:], ("s", "w.scale"), strict=True))
            return ir.Program(
                tuple(
                    ir.Op("set_parameter", {"x": op["x"], "name": names[op["name"]]})
                    if op.name == "fetch" and op["name"] in names
                    else op
                    for op in program.ops
                )
            )

        built, x = _dense(quantized), _rows(30)
        y = jirx.Model(writing_scales(built.program), built.weights)(x)
        self.ran.assert_called_once()
        np.testing.assert_allclose(y, to_jax(built.program)(built.params, {}, x)[0][0], atol=1e-5)

    def test_result_is_where_jax_would_put_it(self):
        model, x, device = _dense(), _rows(7), jax.devices()[1]
        model(x)
        self.assertEqual(model(jax.device_put(x, device)).devices(), {device})
        with jax.default_device(device):
            self.assertEqual(model(x).devices(), {device})
        self.ran.assert_called_once()

    def test_predictor_compiles_nothing_either(self):
        folder, x = self.enter_context(tempfile.TemporaryDirectory()), _rows(7)
        _dense().save(f"{folder}/model")
        predictor = inference.create_predictor(
            inference.Config(f"{folder}/model.json", f"{folder}/model.pdiparams")
        )
        predictor.get_input_handle("x").copy_from_cpu(x)
        predictor.run()
        y = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
        np.testing.assert_allclose(y, np.tanh(x @ _WEIGHT), atol=1e-5)
        self.ran.assert_called_once()

    def test_debugging_switches_hold(self):
        model, x = _dense(), _rows(7) * np.nan
        model(x)
        with jax.debug_nans(True), self.assertRaises(FloatingPointError):
            model(x)
        x = jax.device_put(_rows(7))
        with jax.transfer_guard("disallow"):
            y = model(x)
        np.testing.assert_array_equal(y, model(x))

    def test_from_eight_threads(self):
        model, inputs = _dense(), [_rows(100 + 7 * (n % 5)) for n in range(80)]
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            for x, y in zip(inputs, pool.map(model, inputs), strict=True):
                np.testing.assert_allclose(y, np.tanh(x @ _WEIGHT), atol=1e-5)

    @parameterized.parameters(True, False)
    def test_only_an_interrupted_call_keeps_its_memory(self, is_interrupted):
        model, x = _dense(), _rows(7)
        interrupt = mock.patch.object(self.runtime, "_requesting", side_effect=KeyboardInterrupt)
        with (
            contextlib.suppress(KeyboardInterrupt),
            interrupt if is_interrupted else contextlib.nullcontext(),
        ):
            model(x)
        reference = weakref.ref(x)
        del x
        self.ran.reset_mock()
        gc.collect()
        self.assertEqual(reference() is not None, is_interrupted)


if __name__ == "__main__":
    absltest.main()
