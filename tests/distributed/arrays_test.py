import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import PartitionSpec as P

import jirx
from jirx.distributed import (
    Partial,
    ProcessMesh,
    ReduceType,
    Replicate,
    Shard,
    placements,
    reshard,
    shard_tensor,
    unshard_dtensor,
)
from tests.distributed.helpers import AXIS_TYPES, grid, held, layout

MESH = ProcessMesh([[0, 1], [2, 3]], dim_names=["x", "y"])
X = np.arange(8, dtype=np.float32).reshape(4, 2)


class ProcessMeshTest(parameterized.TestCase):
    def test_describes_itself_as_in_paddle(self):
        mesh = ProcessMesh([[2, 4, 5], [0, 1, 3]], dim_names=["x", "y"])
        self.assertEqual((mesh.shape, mesh.ndim, mesh.process_ids), ([2, 3], 2, [2, 4, 5, 0, 1, 3]))
        self.assertEqual((mesh.get_dim_size("y"), mesh.get_dim_size(0)), (3, 2))
        self.assertEqual(mesh[1], ProcessMesh([0, 1, 3], ["y"]))
        self.assertEqual(mesh[:, 1], ProcessMesh([4, 1], ["x"]))
        self.assertEqual(mesh[1, 2], ProcessMesh([3], ["d0"]))
        self.assertEqual(mesh.get_mesh_with_dim("y"), ProcessMesh([[2, 0], [4, 1], [5, 3]], ["y", "x"]))
        self.assertLen({mesh, ProcessMesh(None, ["x", "y"], [2, 3], mesh.process_ids), MESH}, 2)

    def test_process_ids_pick_the_devices(self):
        x = shard_tensor([0, 1], ProcessMesh([5, 2]), [Shard(0)])
        self.assertEqual({s.device.id: s.data.item() for s in x.addressable_shards}, {5: 0, 2: 1})

    @parameterized.parameters(
        ([0, 0], None, "distinct"),
        ([-1, 0], None, "negative"),
        ([0.5], None, "process ids"),
        ([[0, 1]], ["x"], "2 distinct names"),
        ([[0, 1]], ["x", "x"], "2 distinct names"),
        ([0, 99], None, "process 99"),
    )
    def test_bad_mesh(self, ids, names, message):
        with self.assertRaisesRegex(jirx.InputError, message):
            shard_tensor(X, ProcessMesh(ids, names), P())


class ArraysTest(parameterized.TestCase):
    def test_placements_compare_by_value(self):
        self.assertLen({Shard(0), Shard(0, shard_order=0), Shard(0, split_factor=1)}, 1)
        different = {Shard(0), Shard(1), Shard(0, shard_order=1), Shard(0, split_factor=2)}
        self.assertLen(different | {Replicate(), Replicate(), Partial(), Partial()}, 6)
        self.assertTrue(Shard(1).is_shard(1) and Replicate().is_replicated() and Partial().is_partial())
        self.assertFalse(Shard(1).is_shard(0) or Replicate().is_shard() or Shard(0).is_partial())

    @parameterized.parameters(
        (layout("xy"), "xy", [[0], [1], [2], [3]]),
        ([Shard(0), Shard(-1)], "xy", [[0], [1], [2], [3]]),
        (layout("yx"), "yx", [[0], [2], [1], [3]]),
        (layout("y"), "y", [[0, 1], [2, 3], [0, 1], [2, 3]]),
    )
    def test_what_each_rank_holds(self, given, found, ranks):
        x = shard_tensor(np.arange(4), MESH, given)
        self.assertEqual((held(x), placements(x)), (ranks, layout(found)))

    @parameterized.named_parameters(*AXIS_TYPES)
    def test_takes_jax_meshes_and_specs(self, axis_type):
        mesh = grid(axis_type)
        x = shard_tensor(X, mesh, P("y", "x"), dtype="float16")
        self.assertEqual((placements(x), x.dtype, x.sharding.mesh), (layout("y,x"), np.float16, mesh))
        for move in (
            lambda x: reshard(x, mesh, layout("yx")),
            jax.jit(lambda x: reshard(x, mesh, layout("yx"))),
        ):
            self.assertEqual(placements(move(x)), layout("yx"))
            np.testing.assert_array_equal(move(x), X)
        self.assertEqual(placements(unshard_dtensor(x)), layout("-"))

    def test_moves_between_meshes(self):
        x = reshard(shard_tensor(X, MESH, layout("x")), ProcessMesh([7, 6]), [Shard(1)])
        self.assertEqual(held(x), [X[:, 1:].tolist(), X[:, :1].tolist()])

    def test_gradient_flows_unless_stopped(self):
        def total(x, stop):
            return (shard_tensor(x, MESH, layout("x,y"), stop_gradient=stop) * X).sum()

        np.testing.assert_array_equal(jax.grad(total)(X, None), X)
        np.testing.assert_array_equal(jax.grad(total)(X, True), 0 * X)

    def test_does_not_share_memory_with_the_caller(self):
        source = np.zeros((64, 64), np.float32)
        x = shard_tensor(source, MESH, layout("x")).block_until_ready()
        source += 1
        np.testing.assert_array_equal(x, 0)

    def test_partial(self):
        x = shard_tensor([1.0, 2.0], MESH, [Partial(), Replicate()])
        self.assertEqual(held(x), [[1, 2], [1, 2], [0, 0], [0, 0]])
        self.assertEqual(placements(x), [Partial(), Replicate()])
        summed = reshard(x + x, MESH, layout("y"))
        self.assertEqual((summed.tolist(), placements(summed)), ([2, 4], layout("y")))
        self.assertEqual(unshard_dtensor(x).tolist(), [1, 2])

    def test_partial_passes_through_rearrangements(self):
        x = shard_tensor(X, MESH, [Partial(), Shard(0)])
        y = jirx.ops.roll(jirx.ops.reshape(x, [2, 4]), 1, 1)
        self.assertEqual(placements(y), [Partial(), Shard(0)])
        np.testing.assert_array_equal(unshard_dtensor(y), np.roll(X.reshape(2, 4), 1, 1))
        with self.assertRaisesRegex(jirx.InputError, "reshard it first"):
            jirx.ops.roll(x, 1, 0)

    @parameterized.parameters(
        (5, layout("x"), "size 5, which does not divide"),
        (6, layout("xy"), "over the 4 devices"),
        (4, [Shard(0, split_factor=2), Replicate()], "cannot hold .*split_factor=2"),
        (4, [Partial(ReduceType.kRedMax), Replicate()], "only partial sums"),
        (4, [Shard(1), Replicate()], "out of range"),
        (4, [Shard(0)], "one placement each"),
        (4, ["x", "y"], "list of placements"),
        (4, P("z"), "unknown mesh axis 'z'"),
        (4, P(("x", "x")), "used twice"),
        (4, P("x", "y"), "rank 1"),
    )
    def test_refuses_what_jax_cannot_hold(self, size, given, message):
        with self.assertRaisesRegex(jirx.InputError, message):
            shard_tensor(np.arange(size), MESH, given)

    def test_refuses_to_truncate(self):
        with self.assertRaisesRegex(jirx.InputError, "do not fit int32"):
            shard_tensor([2**40], MESH, P())

    def test_unknown_layouts(self):
        with self.assertRaisesRegex(jirx.InputError, "not on a mesh"):
            placements(jnp.zeros(2))
        with self.assertRaisesRegex(jirx.InputError, "not known until XLA"):
            jax.jit(placements)(shard_tensor(X, MESH, layout("x")))


if __name__ == "__main__":
    absltest.main()
