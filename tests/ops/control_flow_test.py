"""`while_loop` and `cond`, called from Python."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import PartitionSpec as P

import jirx
from jirx import ops


def product(i, x):
    return ops.while_loop(lambda i, x: i < 3, lambda i, x: [i + 1, x * i], [i, x])[1]


def power(x, w):
    return ops.while_loop(lambda x: x < 100, lambda x: [x * w], [x])[0]


def last_square(i, x):
    return ops.while_loop(lambda i, x: i < 11, lambda i, x: [i + 1, i * i], [i, x])[1]


def unchanged_step(i, j):
    i, j = ops.while_loop(lambda i, j: i < 10, lambda i, j: [i + j, j], [i, j])
    return i - j


def carried_and_captured(i, x, y):
    p, q = ops.while_loop(lambda p, q: p < q, lambda p, q: [p + y, q + x], [i, x])
    return p - q


def switch(i):
    def body(i):
        return [ops.cond(i == 2, lambda: i + 3, lambda: ops.cond(i == 5, lambda: i * i, lambda: i + 1))]

    return ops.while_loop(lambda i: i < 10, body, [i])[0]


def step(x, w):
    return x + 0.01 * jnp.sin(x * w)


def looped(x, w, trips):
    return ops.while_loop(lambda i, x: i < trips, lambda i, x: [i + 1, step(x, w)], [0, x])[1].sum()


def scanned(x, w, trips):
    return jax.lax.fori_loop(0, trips, lambda _, x: step(x, w), x).sum()


class GradientTest(parameterized.TestCase):
    def assert_close(self, actual, expected):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 2e-4, 1e-6), actual, expected)

    @parameterized.named_parameters(
        ("product", product, (1, 1), 2, (3, 2)),
        ("product_no_trip", product, (5, 2), 2, (0, 1)),
        ("captured", power, (1.5, 2), 192, (128, 672)),
        ("captured_no_trip", power, (150, 2), 150, (1, 0)),
        ("overwritten", last_square, (1, 1), 100, (20, 0)),
        ("unchanged", unchanged_step, (0, 2), 8, (1, 4)),
        ("carried_and_captured", carried_and_captured, (0, 5, 10), 0, (1, -2, 1)),
        ("switch", switch, (1,), 25, (10,)),
    )
    def test_paddles_gradients(self, function, point, value, gradients):
        found = jax.jit(jax.value_and_grad(function, range(len(point))))(*map(float, point))
        self.assert_close(found, (value, gradients))

    def test_every_trip_count_around_the_number_of_checkpoints(self):
        x, w = jnp.array([0.3, -1.2]), jnp.array([1.5, 0.7])
        gradient = jax.jit(jax.grad(looped, (0, 1)))
        forward = jax.jit(jax.jacfwd(scanned, (0, 1)))
        for trips in (*range(70), 560, 561, 562, 1500):
            self.assert_close(gradient(x, w, trips), forward(x, w, trips))

    def test_forward_mode_and_second_order(self):
        x, w = jnp.array([0.3, -1.2]), jnp.array([1.5, 0.7])
        expected = jax.hessian(scanned, 1)(x, w, 40)
        self.assert_close(jax.jit(jax.jacfwd(looped, 1))(x, w, 40), jax.grad(scanned, 1)(x, w, 40))
        self.assert_close(jax.jit(jax.hessian(looped, 1))(x, w, 40), expected)
        self.assert_close(jax.jit(jax.grad(jax.grad(power, 1), 1))(1.5, 2.0), 1.5 * 42 * 2**5)

    def test_lanes_finish_at_different_times_with_no_nan(self):
        def shrink(x):
            # One more trip would take the root of a negative number.
            return ops.while_loop(lambda x: x > 1, lambda x: [jnp.sqrt(x - 1)], [x])[0]

        def by_hand(x):
            return by_hand(jnp.sqrt(x - 1)) if x > 1 else x

        xs = jnp.array([0.5, 1.5, 30.0, 1e6])
        expected = np.array([jax.grad(by_hand)(x) for x in xs])
        self.assert_close(jax.jit(jax.vmap(jax.grad(shrink)))(xs), expected)
        self.assert_close(jax.jit(jax.grad(lambda xs: jax.vmap(shrink)(xs).sum()))(xs), expected)

    def test_nested_loops(self):
        def nested(x, w):
            return ops.while_loop(lambda i, x: i < 4, lambda i, x: [i + 1, looped(x, w, i)], [0, x])[1]

        self.assert_close(jax.jit(jax.grad(nested, (0, 1)))(0.3, 1.5), jax.grad(scanned, (0, 1))(0.3, 1.5, 6))

    def test_scratch_memory_does_not_grow_with_the_trips(self):
        def scratch(trips):
            gradient = jax.jit(jax.grad(lambda x: looped(x, 0.5, trips)))
            return gradient.lower(jnp.ones((16, 64))).compile().memory_analysis().temp_size_in_bytes

        self.assertLessEqual(scratch(200_000), short := scratch(2_000))
        self.assertLess(short, 80 * 16 * 64 * 4)

    def test_a_branch_that_is_not_taken_gives_no_nan(self):
        def root(x):
            return ops.cond(x > 0, lambda: jnp.sqrt(x), lambda: -x)

        xs = jnp.array([4.0, -4.0, 0.0])
        self.assert_close(jax.grad(lambda xs: jax.vmap(root)(xs).sum())(xs), np.array([0.25, -1, -1]))

    def test_carries_take_the_layout_that_the_body_gives_them(self):
        def total(x):
            def body(i, y):
                return [i + 1, ops.cond(i > 0, lambda: y + x * x, lambda: jnp.ones(x.shape))]

            return ops.while_loop(lambda i, y: i < 3, body, [0, jnp.zeros(x.shape)])[1]

        with jax.set_mesh(jax.make_mesh((2,), ("x",))):
            x = jax.device_put(jnp.arange(4.0), P("x"))
            for function in (total, jax.shard_map(total, out_specs=P("x"))):
                found = jax.jit(jax.grad(lambda x, f=function: f(x).sum()))(x)
                self.assert_close(found, 4 * np.arange(4.0))


class CallTest(parameterized.TestCase):
    def test_variables_nest_and_carry_a_key(self):
        def body(i, state):
            key, fresh = jax.random.split(state["key"])
            return i + 1, {"key": key, "draws": (state["draws"][1], jax.random.uniform(fresh))}

        start = {"key": jax.random.key(0), "draws": [0.0, 0.0]}
        count, state = ops.while_loop(lambda i, _: i < np.array([2]), body, (0, start))
        self.assertEqual(count, 2)
        self.assertLen({0.0, *map(float, state["draws"])}, 3)

    def test_a_direct_call_keeps_int64(self):
        (x,) = ops.while_loop(lambda x: x < 2**40, lambda x: ops.multiply(x, x), [np.int64(3)])
        self.assertEqual((x.dtype, x), (np.int64, 3**32))

    def test_a_fault_ends_the_loop(self):
        def forever(x):
            return ops.while_loop(lambda x: True, lambda x: ops.floor_divide(x, x - 1), [x])[0]

        with self.assertRaisesRegex(jirx.InputError, "floor_divide"):
            forever(jnp.array(3))
        self.assertEqual(jax.jit(forever)(3), np.iinfo(np.int32).min)

    def test_a_variable_may_grow_outside_jit(self):
        def doubling(x):
            body = lambda i, y: [i + 1, jnp.concatenate([y, 2 * y[-1:]])]  # noqa: E731
            return ops.while_loop(lambda i, y: i < 3, body, [0, x])[1]

        np.testing.assert_array_equal(doubling(jnp.ones(1)), [1, 2, 4, 8])
        self.assertEqual(jax.grad(lambda x: doubling(x).sum())(jnp.ones(1)), 15)
        with self.assertRaisesRegex(jirx.NotStaticError, r"loop_vars\[1\] from float32\[1\] to float32\[2\]"):
            jax.jit(doubling)(jnp.ones(1))

    @parameterized.parameters(
        (TypeError, r"must be one bool, not bool\[2\]", lambda x: x < 1, lambda x: x, [np.ones(2)]),
        (TypeError, "must be one bool, not float32", lambda x: x, lambda x: x, [1.0]),
        (TypeError, "body of while_loop must be callable", lambda x: x < 1, 3, [1.0]),
        (TypeError, "must be a list or a tuple", lambda x: x < 1, lambda x: x, 1.0),
        (ValueError, "at least one", lambda: True, lambda: [], []),
        (ValueError, "its body returns 2", lambda x: x < 1, lambda x: [x, x], [0.0]),
        (ValueError, r"structure of loop_vars\[0\]", lambda x: True, lambda x: [{"b": x["a"]}], [{"a": 0}]),
        (ValueError, r"loop_vars\[0\] from int32", lambda x: x < 1, lambda x: x + 0.5, [np.int32(0)]),
    )
    def test_malformed_loops(self, error, message, cond, body, loop_vars):
        with self.assertRaisesRegex(error, message):
            ops.while_loop(cond, body, loop_vars)

    def test_a_known_condition_runs_one_branch(self):
        self.assertEqual(ops.cond(np.array([False]), lambda: 1 / 0, lambda: "other"), "other")
        self.assertIsNone(ops.cond(False, lambda: 1))

    def test_traced_branches_must_agree(self):
        with self.assertRaisesRegex(jirx.NotStaticError, r"result\['y'\] as float32\[1\] and float32\[2\]"):
            jax.jit(lambda p: ops.cond(p, lambda: {"y": jnp.ones(1)}, lambda: {"y": jnp.ones(2)}))(True)
        pair = jax.jit(lambda p: ops.cond(p, lambda: (1.0, 2.0), lambda: [3.0, 4.0]))(False)
        self.assertEqual(pair, (3, 4))


class TensorArrayTest(absltest.TestCase):
    def test_calls(self):
        array = ops.create_array()
        for index, size in enumerate((1, 3, 2)):
            array = ops.array_write(array, np.full(size, index, np.float32), index)
        joined, sizes = ops.array_to_tensor(ops.assign_array(array))
        self.assertEqual((joined.tolist(), sizes.tolist()), ([0, 1, 1, 1, 2, 2], [1, 3, 2]))
        self.assertEqual(ops.array_length(ops.slice_array(array, 1, 9)).tolist(), [2])
        self.assertEqual(ops.slice_array_dense(array, -1).tolist(), [2, 2])
        rest, item = ops.array_pop(array, 1)
        self.assertEqual((ops.array_to_tensor(rest)[0].tolist(), item.tolist()), ([0, 2, 2], [1, 1, 1]))
        self.assertEqual(ops.array_read(ops.create_array_like(array, 7), 2).tolist(), [7, 7])
        with self.assertRaisesRegex(jirx.InputError, "out of range"):
            ops.array_read(array, 3)
        with self.assertRaisesRegex(jirx.InputError, "nothing was written"):
            ops.array_read(ops.array_write(array, item, 5), 4)


if __name__ == "__main__":
    absltest.main()
