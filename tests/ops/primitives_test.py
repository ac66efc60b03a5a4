import jax
import jax.numpy as jnp
import numpy as np
import paddle
from absl.testing import absltest, parameterized
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jirx import ops
from tests.distributed.helpers import AXIS_TYPES, collectives, grid
from tests.reference import PaddleTestCase

X = np.arange(6, dtype=np.int32).reshape(2, 3)


class RollTest(PaddleTestCase):
    @parameterized.parameters(
        (1, None, [[5, 0, 1], [2, 3, 4]]),
        ([1], [], [[5, 0, 1], [2, 3, 4]]),
        (1, -1, [[2, 0, 1], [5, 3, 4]]),
        (7, 1, [[2, 0, 1], [5, 3, 4]]),
        (-1, 1, [[1, 2, 0], [4, 5, 3]]),
        (2**40 + 1, 1, [[1, 2, 0], [4, 5, 3]]),
        (np.array([2**40 + 1]), 1, [[1, 2, 0], [4, 5, 3]]),
        ([1, 1], [0, 1], [[5, 3, 4], [2, 0, 1]]),
        ([1, 1], [1, -1], [[1, 2, 0], [4, 5, 3]]),
    )
    def test_values(self, shifts, axis, expected):
        self.assertEqual(ops.roll(X, shifts, axis).tolist(), expected)
        self.assertEqual(jax.jit(lambda x: ops.roll(x, shifts, axis))(X).tolist(), expected)

    def test_tensor_shifts(self):
        one = jnp.int32(1)
        self.assertEqual(ops.roll(X, one, -1).tolist(), [[2, 0, 1], [5, 3, 4]])
        for shifts in (jnp.array([1, 1]), [one, 1], [one[None], one]):
            self.assertEqual(ops.roll(X, shifts, [0, 1]).tolist(), [[5, 3, 4], [2, 0, 1]])
            self.assertEqual(
                jax.jit(lambda s: ops.roll(X, s, [0, 1]))(shifts).tolist(), [[5, 3, 4], [2, 0, 1]]
            )

    @parameterized.parameters(("int8", -128), ("uint8", 7), ("uint32", 2**32 - 1), ("int32", -(2**31)))
    def test_traced_shift_at_the_limits_of_its_dtype(self, dtype, shift):
        x = self.normal(300)
        y, pull = jax.vjp(lambda x: jax.jit(ops.roll)(x, np.array(shift, dtype)), x)
        self.assert_close(y, np.roll(x, shift % 300))
        self.assert_close(pull(y)[0], x)

    def test_traced_shift_beyond_32_bits(self):
        with jax.enable_x64(True):
            y = jax.jit(lambda s: ops.roll(X, s, 1))(np.int64(2**40 + 1))
        self.assertEqual(y.tolist(), [[1, 2, 0], [4, 5, 3]])

    @parameterized.parameters(((0, 3), 1, 0), ((0, 3), 1, 1), ((0, 3), 1, None), ((4, 0, 3), [1, 2], [0, 1]))
    def test_empty(self, shape, shifts, axis):
        x = jnp.zeros(shape)
        self.assertEqual(ops.roll(x, shifts, axis).shape, shape)
        gradient = jax.jit(jax.grad(lambda x, s: ops.roll(x, s, axis).sum()))(x, jnp.array(shifts))
        self.assertEqual(gradient.shape, shape)

    def test_scalar(self):
        self.assert_close(ops.roll(np.float32(3), 1), np.float32(3))

    @parameterized.parameters("bool", "int8", "uint8", "int16", "float16", "int64", "float64", "complex64")
    def test_dtypes(self, dtype):
        self.assert_close(ops.roll(X.astype(dtype), 1, 1), np.roll(X, 1, 1).astype(dtype))

    @parameterized.parameters(
        ((), 1, 0, ValueError, r"axis \[0\]"),
        ((), 1, -1, ValueError, r"axis \[-1\]"),
        ((2, 3), 1, [0, 1], ValueError, r"shifts \[1\] for axis \[0, 1\]"),
        ((2, 3), [1, 2], 0, ValueError, r"shifts \[1, 2\]"),
        ((2, 3), [1, 2], None, ValueError, "axis None"),
        ((2, 3), 1, 2, ValueError, r"axis \[2\]"),
        ((0, 3), 1, -3, ValueError, r"axis \[-3\]"),
        ((2, 3), 1.5, 1, TypeError, "1.5"),
    )
    def test_bad_arguments(self, shape, shifts, axis, error, message):
        with self.assertRaisesRegex(error, message):
            ops.roll(jnp.zeros(shape), shifts, axis)

    def test_against_paddle(self):
        x, shifts = self.normal(3, 5, 4), self.integers(-9, 9, 2)
        self.check(
            "roll",
            lambda x, s: [paddle.roll(x, [1, -2], [0, 1]), paddle.roll(x, s, [2, 1]), x.roll(7)],
            x,
            shifts,
        )
        attributes = {"shifts": ("longs", [2]), "axis": ("longs", [1])}
        self.check_legacy("roll", {"X": x}, {"Out": (x.shape, x.dtype)}, attributes)


class ReshapeTest(PaddleTestCase):
    @parameterized.parameters(
        ((2, 3, 4), [0, -1], (2, 12)),
        ((2, 3, 4), [-1, 0, 2, 2], (2, 3, 2, 2)),
        ((1, 1), [], ()),
        ((), [-1], (1,)),
        ((3, 0), [0, 0], (0, 0)),
        ((0, 3), [3, 0], (3, 0)),
        ((2, 0, 4), [0, -1], (0, 8)),
        ((0, 6), [-1, 4], (0, 4)),
    )
    def test_targets(self, shape, target, expected):
        x = self.normal(*shape)
        self.assertEqual(tuple(paddle.to_tensor(x).reshape(target).shape), expected)
        self.assert_close(ops.reshape(x, target), x.reshape(expected))

    def test_target_may_hold_tensors(self):
        for target in (jnp.array([3, -1]), np.array([3, 2]), [jnp.int32(3), -1], [jnp.array([3]), 2]):
            self.assert_close(ops.reshape(X, target), X.reshape(3, 2))

    @parameterized.parameters(([-1, -1],), ([-2, 12],), ([2, 3, 4, 0],), ([5, 5],), ([5, -1],))
    def test_bad_targets(self, target):
        with self.assertRaisesWithPredicateMatch(ValueError, lambda e: f"(2, 3, 4) to {target}" in str(e)):
            ops.reshape(jnp.zeros((2, 3, 4)), target)

    def test_legacy_files_copy_a_size_on_empty_tensors_too(self):
        def check(shape, target, expected):
            outputs = {"Out": ((-1, -1), "float32"), "XShape": None}
            x, y = np.zeros(shape, np.float32), np.zeros(expected, np.float32)
            self.check_legacy("reshape2", {"X": x}, outputs, {"shape": target}, expected=y)

        check((3, 0), [0, 0], (3, 0))
        check((2, 0, 4), [0, -1], (2, 0))
        with self.assertRaisesRegex(ValueError, "numbers of elements differ"):
            check((0, 3), [3, 0], (3, 0))

    def test_against_paddle(self):
        self.check("reshape", lambda x: x.reshape([0, -1]), self.normal(3, 5, 2))
        self.check("reshape", lambda x, s: x.reshape(s), self.normal(3, 4), [2, 6])


class ShuffleTest(PaddleTestCase):
    CHANNELS = np.arange(6, dtype=np.float32).reshape(1, 6, 1, 1)

    @parameterized.parameters((2, [0, 3, 1, 4, 2, 5]), (3, [0, 2, 4, 1, 3, 5]), (1, range(6)), (6, range(6)))
    def test_values(self, group, expected):
        self.assertEqual(ops.shuffle_channel(self.CHANNELS, group).ravel().tolist(), list(expected))

    def test_gradient_is_the_inverse_permutation(self):
        _, pull = jax.vjp(lambda x: ops.shuffle_channel(x, 2), self.CHANNELS)
        self.assertEqual(pull(self.CHANNELS)[0].ravel().tolist(), [0, 2, 4, 1, 3, 5])

    def test_float64(self):
        x = self.normal(2, 6, 2, 3, dtype="float64")
        np.testing.assert_array_equal(ops.shuffle_channel(x, 2), x[:, [0, 3, 1, 4, 2, 5]], strict=True)

    @parameterized.parameters(
        ((1, 6, 2), 2, r"\(1, 6, 2\)"),
        ((1, 6, 1, 1), 4, "6 channels into 4"),
        ((1, 6, 1, 1), 0, "into 0"),
        ((1, 6, 1, 1), -2, "into -2"),
    )
    def test_bad_arguments(self, shape, group, message):
        with self.assertRaisesRegex(ValueError, message):
            ops.shuffle_channel(jnp.zeros(shape), group)

    def test_against_paddle(self):
        x, shuffle = self.normal(2, 6, 2, 12), paddle.nn.functional.channel_shuffle
        self.check("channel_shuffle", lambda x: [shuffle(x, 2), shuffle(x, 3, "NHWC")], x)
        self.check_legacy("shuffle_channel", {"X": x}, {"Out": (x.shape, x.dtype)}, {"group": 2})


# The primitive's name, a call of it, and the same in plain JAX. The operand's shape is (n, 6, 2, 2).
@parameterized.named_parameters(
    ("roll", "roll", lambda x: ops.roll(x, [1, 2], [2, 1]), lambda x: jnp.roll(x, (1, 2), (2, 1))),
    ("reshape", "reshape", lambda x: ops.reshape(x, [0, 4, -1]), lambda x: x.reshape(-1, 4, 6)),
    ("shuffle", "shuffle_channel", lambda x: ops.shuffle_channel(x, 2), lambda x: x[:, [0, 3, 1, 4, 2, 5]]),
)
class TransformsTest(PaddleTestCase):
    def loss(self, function):
        """A function whose first and second derivatives depend on where each element goes."""
        return lambda x: (jnp.sin(y := function(x)) * np.arange(24, dtype="f").reshape(y.shape[1:])).sum()

    def test_is_one_primitive_both_ways(self, name, function, plain):
        x = self.normal(4, 6, 2, 2)
        self.assertEqual(str(jax.make_jaxpr(function)(x)).count(f" {name}["), 1)
        backward = jax.make_jaxpr(jax.linear_transpose(function, x))(plain(x))
        self.assertEqual(str(backward).count(f" {name}[\n") + str(backward).count(f" {name}[map="), 1)

    def test_xla_fuses_through_it(self, name, function, plain):
        fused = jax.jit(lambda x: jnp.tanh(function(x)) + 1).lower(self.normal(4, 6, 2, 2)).compile()
        self.assertNotRegex(fused.as_text(), r" (custom-)?call\(")

    def test_derivatives_and_batching(self, name, function, plain):
        x, t, batch = self.normal(1, 6, 2, 2), self.normal(1, 6, 2, 2), self.normal(1, 6, 3, 2, 2)

        def everything(f):
            gradient = jax.grad(self.loss(f))
            return [
                *jax.jvp(f, (x,), (t,)),
                gradient(x),
                jax.hessian(self.loss(f))(x),
                jax.grad(lambda x: (gradient(x) * t).sum())(x),
                jax.vmap(gradient, in_axes=2)(batch),
                jax.grad(lambda xs: jax.vmap(self.loss(f), in_axes=2)(xs).sum())(batch),
            ]

        ours, expected = jax.jit(lambda: (everything(function), everything(plain)))()
        for actual, wanted in zip(ours, expected, strict=True):
            self.assert_close(actual, wanted)
        self.assert_close(jax.vmap(function, in_axes=2)(batch), jax.vmap(plain, in_axes=2)(batch))

    def test_shard_map(self, name, function, plain):
        x = self.normal(4, 6, 2, 2)
        mapped = jax.shard_map(function, mesh=grid(), in_specs=P(("x", "y")), out_specs=P(("x", "y")))
        self.assert_close(mapped(x), plain(x))
        self.assert_close(jax.jit(jax.grad(self.loss(mapped)))(x), jax.jit(jax.grad(self.loss(plain)))(x))

    def test_sharded_jit(self, name, function, plain):
        x, batch = self.normal(4, 6, 2, 2), self.normal(2, 4, 6, 2, 2)

        def everything(f, x, batch):
            return f(x), jax.grad(self.loss(f))(x), jax.vmap(jax.grad(self.loss(f)))(batch)

        expected = jax.jit(everything, static_argnums=0)(plain, x, batch)
        for kind, axis_type in AXIS_TYPES:
            with self.subTest(kind), jax.set_mesh(grid(axis_type)):
                given = jax.device_put(x, P("x", "y")), jax.device_put(batch, P("x", None, "y"))
                ours = jax.jit(everything, static_argnums=0)(function, *given)
                for actual, wanted in zip(ours, expected, strict=True):
                    self.assert_close(actual, wanted)
                self.assertEmpty(collectives(function, jax.device_put(x, P(("x", "y")))))

    def test_symbolic_export(self, name, function, plain):
        symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6, 2, 2"), np.float32)
        exported = jax.export.export(jax.jit(jax.value_and_grad(self.loss(function))))(symbolic)
        x = self.normal(3, 6, 2, 2)
        for actual, wanted in zip(exported.call(x), jax.value_and_grad(self.loss(plain))(x), strict=True):
            self.assert_close(actual, wanted)


class TracedShiftsTest(PaddleTestCase):
    def test_vmap_over_shifts(self):
        x, weights, shifts = self.normal(5), self.normal(3, 5), jnp.array([-1, 0, 7])
        y, pull = jax.vjp(lambda x: jax.vmap(lambda s: ops.roll(x, s))(shifts), x)
        self.assert_close(y, np.stack([np.roll(x, s) for s in (-1, 0, 7)]))
        self.assert_close(pull(weights)[0], sum(map(np.roll, weights, (1, 0, -7))))

    def test_shift_that_differs_between_devices(self):
        x, weights = self.normal(5), self.normal(4, 5)
        mapped = jax.shard_map(
            lambda x: ops.roll(x, jax.lax.axis_index("x"))[None],
            mesh=grid(x=4),
            in_specs=P(),
            out_specs=P("x"),
        )
        y, pull = jax.vjp(jax.jit(mapped), x)
        self.assert_close(y, np.stack([np.roll(x, s) for s in range(4)]))
        self.assert_close(pull(weights)[0], sum(map(np.roll, weights, (0, -1, -2, -3))))

    @parameterized.named_parameters(*AXIS_TYPES)
    def test_along_a_sharded_axis(self, axis_type):
        x = self.normal(8, 2)
        sharded = jax.device_put(x, NamedSharding(grid(axis_type), P(("y", "x"))))
        self.assert_close(jax.jit(lambda x, s: ops.roll(x, s, 0))(sharded, 3), np.roll(x, 3, 0))

    def test_along_a_symbolic_axis(self):
        def function(x):
            return ops.roll(x, -7, 0), ops.roll(x, 4), ops.roll(x, x.shape[0] // 2, 1)

        symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
        exported = jax.export.export(jax.jit(function))(symbolic)
        for x in (self.normal(1, 3), self.normal(5, 3)):
            expected = np.roll(x, -7, 0), np.roll(x, 4), np.roll(x, len(x) // 2, 1)
            for actual, wanted in zip(exported.call(x), expected, strict=True):
                self.assert_close(actual, wanted)


if __name__ == "__main__":
    absltest.main()
