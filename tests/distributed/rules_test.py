import math

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import AxisType

import jirx
from jirx import ops
from jirx.distributed import ProcessMesh, placements, rules, shard_tensor
from jirx.distributed.placement import spec_of, splits_of
from tests.distributed.helpers import AXIS_TYPES, collectives, grid, layout

MESH = ProcessMesh([[0, 1], [2, 3]], dim_names=["x", "y"])
# What four real Paddle ranks give: shape, layout, target, the result's layout and local shape, and whether
# Paddle moves data between them.
CASES = (
    ((4, 6, 8), "x,y,-", (192,), "xy", (48,), True),
    ((4, 6, 8), "-,x,y", (192,), "-", (192,), True),
    ((4, 6, 8), "xy,-,-", (192,), "xy", (48,), False),
    ((2, 12, 8), "x,y,-", (192,), "x", (96,), True),
    ((192,), "xy", (4, 6, 8), "xy,-,-", (1, 6, 8), False),
    ((192,), "xy", (6, 4, 8), "-,-,-", (6, 4, 8), True),
    ((4, 6, 8), "x,y,-", (2, 12, 8), "x,-,-", (1, 12, 8), True),
    ((4, 6, 8), "xy,-,-", (2, 12, 8), "-,-,-", (2, 12, 8), True),
    ((4, 6, 8), "x,y,-", (12, 2, 8), "xy,-,-", (3, 2, 8), True),
    ((4, 6, 8), "xy,-,-", (12, 2, 8), "xy,-,-", (3, 2, 8), False),
    ((4, 6, 8), "x,y,-", (8, 6, 4), "xy,-,-", (2, 6, 4), True),
    ((4, 6, 8), "-,x,y", (8, 6, 4), "-,-,-", (8, 6, 4), True),
    ((4, 6, 8), "x,-,y", (8, 6, 4), "x,-,-", (4, 6, 4), True),
    ((4, 6, 8), "xy,-,-", (8, 6, 4), "xy,-,-", (2, 6, 4), False),
    ((4, 6, 8), "-,-,xy", (24, 2, 4), "-,-,-", (24, 2, 4), True),
    ((4, 6, 8), "-,-,xy", (24, 4, 2), "-,xy,-", (24, 1, 2), False),
    ((4, 6, 8), "-,y,x", (24, 4, 2), "-,x,-", (24, 2, 2), True),
    ((4, 2), "x,y", (8,), "xy", (2,), True),
    ((4, 6, 8), "yx,-,-", (192,), "yx", (48,), False),
    ((4, 6, 8), "y,x,-", (192,), "yx", (48,), True),
    ((4, 6, 8), "x,-,y", (24, 8), "x,y", (12, 4), False),
    ((4, 6, 8), "x,y,-", (4, 1, 48), "x,-,y", (2, 1, 24), False),
)


def counting(shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


class ReshapeTest(parameterized.TestCase):
    def check(self, function, x, target, expected, local):
        y = function(x)
        np.testing.assert_array_equal(y, counting(target))
        self.assertEqual(placements(y), layout(expected))
        self.assertEqual({shard.data.shape for shard in y.addressable_shards}, {local})
        (gradient,) = jax.vjp(function, x)[1](y)
        np.testing.assert_array_equal(gradient, counting(x.shape))

    @parameterized.parameters(*CASES)
    def test_eagerly(self, shape, given, target, expected, local, communicates):
        x = shard_tensor(counting(shape), MESH, layout(given))
        self.check(lambda x: ops.reshape(x, target), x, target, expected, local)
        if not communicates:
            self.assertEmpty(collectives(lambda x: ops.reshape(x, target), x))

    @parameterized.parameters(*CASES)
    def test_jitted_on_explicit_axes(self, shape, given, target, expected, local, communicates):
        x = shard_tensor(counting(shape), grid(AxisType.Explicit), layout(given))
        function = jax.jit(lambda x: ops.reshape(x, target))
        self.check(function, x, target, expected, local)
        self.assertEqual(bool(collectives(function, x)), communicates)

    @parameterized.parameters(*CASES)
    def test_in_a_sharded_program(self, shape, given, target, expected, local, communicates):
        model = jirx.build(lambda x: ops.reshape(x, target), x=jirx.TensorType(shape))
        sharded = model.shard(MESH, inputs=layout(given))
        self.check(sharded, shard_tensor(counting(shape), MESH, layout(given)), target, expected, local)
        self.assertEqual(bool(sharded.report(counting(shape)).collectives), communicates)

    def test_layout_is_followed_through_a_program(self):
        def function(x):
            y = ops.transpose(ops.roll(ops.relu(x) + x * 2, 1, 2), [1, 0, 2])
            return ops.reshape(ops.reshape(y, [0, 0, 2, 4]), [-1])

        model = jirx.build(function, x=jirx.TensorType((None, 4, 8)))
        x = counting((6, 4, 8))
        sharded = model.shard(MESH, inputs=layout("x,y,-"))
        self.assertIn("derive_layout", {op.name for op in sharded._compiled.lowered().program.walk()})
        y = sharded(x)
        self.assertEqual(placements(y), layout("yx"))
        np.testing.assert_array_equal(y, model(x))

    def random_case(self, rng):
        sizes = dict(zip("xyz", [(2, 2), (4, 2), (2, 3), (2, 2, 2), (8,)][rng.integers(5)], strict=False))
        factors = rng.choice([2, 2, 2, 3], rng.integers(3, 8))

        def random_shape():
            rank = rng.integers(1, 5)
            owners = rng.integers(rank, size=len(factors))
            return tuple(int(factors[owners == dim].prod()) for dim in range(rank))

        source, target = random_shape(), random_shape()
        splits = [()] * len(source)
        for axis in map(str, rng.permutation(list(sizes))):
            dim = rng.integers(len(source))
            if source[dim] % math.prod(sizes[a] for a in (*splits[dim], axis)) == 0:
                splits[dim] += (axis,)
        return sizes, source, tuple(splits), target

    def test_random_layouts_are_valid_and_come_back(self):
        rng, kept = np.random.default_rng(0), 0
        for _ in range(2000):
            sizes, source, splits, target = case = self.random_case(rng)
            result = rules.reshaped(splits, source, target, sizes)
            for size, axes in zip(target, result, strict=True):
                self.assertEqual(size % math.prod(sizes[axis] for axis in axes), 0, case)
            # Axes may be dropped, but they keep their order.
            survivors = sum(result, ())
            self.assertEqual(survivors, tuple(a for a in sum(splits, ()) if a in survivors), case)
            back = rules.reshaped(result, target, source, sizes)
            self.assertEqual(rules.reshaped(back, source, target, sizes), result, case)
            self.assertEqual(rules.reshaped(splits, source, source, sizes), splits, case)
            kept += bool(survivors)
        self.assertGreater(kept, 500)

    def test_random_arrays(self):
        rng = np.random.default_rng(1)
        for _ in range(25):
            sizes, source, splits, target = case = self.random_case(rng)
            y = ops.reshape(shard_tensor(counting(source), grid(**sizes), spec_of(splits)), target)
            np.testing.assert_array_equal(y, counting(target))
            found = splits_of(y.sharding.spec, y.ndim)
            self.assertEqual(found, rules.reshaped(splits, source, target, sizes), case)
            # Whatever the rule chose, undoing the reshape leaves each device the elements that it has.
            back = ops.reshape(y, source)
            for ours, theirs in zip(back.addressable_shards, y.addressable_shards, strict=True):
                np.testing.assert_array_equal(np.ravel(ours.data), np.ravel(theirs.data), str(case))

    @parameterized.named_parameters(*AXIS_TYPES)
    def test_other_ops_keep_a_co_shard(self, axis_type):
        whole = counting((2, 12, 2, 2))
        x = shard_tensor(whole, grid(axis_type), layout("-,yx"))
        for function, expected in (
            (lambda x: ops.roll(x, 5, 1), "-,yx"),
            (lambda x: ops.roll(x, 5), "-,yx"),
            (lambda x: ops.shuffle_channel(x, 3), "-,yx"),
            (lambda x: ops.transpose(x, [1, 0, 2, 3]), "yx"),
            (lambda x: ops.add(ops.tanh(x), x), "-,yx"),
        ):
            y = function(x)
            self.assertEqual(placements(y), layout(expected))
            np.testing.assert_allclose(y, function(whole), rtol=1e-6)


if __name__ == "__main__":
    absltest.main()
