import functools
import re
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import paddle
from absl.testing import absltest, parameterized
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from paddle import nn

import jirx
import jirx.nnx
from jirx import ops
from jirx.distributed import Partial, ProcessMesh, Replicate, Shard, placements, shard_tensor
from tests import legacy_programs as legacy
from tests.distributed.helpers import collectives, grid, layout
from tests.reference import PaddleTestCase, export_layer, run_saved, static_mode

LINE = ProcessMesh(range(8), ["dp"])
SQUARE = ProcessMesh(np.arange(8).reshape(4, 2), ["dp", "mp"])
NETWORKS = {
    "convolutional": (
        lambda: nn.Sequential(
            nn.Conv2D(2, 8, 3, padding=1, bias_attr=False),
            nn.BatchNorm2D(8),
            nn.ReLU(),
            nn.MaxPool2D(2),
            nn.Flatten(),
            nn.Linear(32, 8),
        ),
        (16, 2, 4, 4),
    ),
    "transformer": (
        lambda: nn.TransformerEncoderLayer(16, 4, 32, dropout=0.1, activation="gelu"),
        (16, 3, 16),
    ),
}


@functools.cache
def network(name):
    """Returns an exported network, and a batch for it."""
    make, shape = NETWORKS[name]
    paddle.seed(0)
    layer = make()
    layer.eval()
    with tempfile.TemporaryDirectory() as folder:
        model = jirx.load(export_layer(layer, [(None, *shape[1:])], folder))
    return model, np.random.default_rng(0).standard_normal(shape, np.float32)


def train(model, x):
    """Returns the output, the first gradients, and the losses, weights and state of ten steps."""
    optimizer = optax.sgd(0.05, momentum=0.9)

    def loss(params, state, x, key):
        y, state = model.apply(params, state, x, key=key, training=True)
        return jnp.mean((y - jnp.cos(jnp.arange(y.size)).reshape(y.shape)) ** 2), state

    @jax.jit
    def step(params, state, moments, x, index):
        key = jax.random.fold_in(jax.random.key(0), index)
        (value, state), grads = jax.value_and_grad(loss, has_aux=True)(params, state, x, key)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), state, moments), value, grads

    carry, history = (model.params, model.state, optimizer.init(model.params)), []
    for index in range(10):
        carry, *record = jax.block_until_ready(step(*carry, x, index))
        history.append(record)
    return model(x), history[0][1], np.array([value for value, _ in history]), *carry


@functools.cache
def trained_on_one_device(name):
    return train(*network(name))


def share_of_one_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)


def linear(x, name, shape):
    init = jax.nn.initializers.normal(0.3)
    return x @ jirx.parameter(f"{name}.w", shape, init=init) + jirx.parameter(
        f"{name}.b", shape[1:], init=init
    )


def build(function, *shape):
    return jirx.build(function, key=jax.random.key(0), x=jirx.TensorType((None, *shape)))


@functools.cache
def mlp():
    return build(lambda x: linear(ops.tanh(linear(x, "up", (8, 16))), "down", (16, 8)), 8)


def specs(sharded):
    """The specs of the weights that are split."""
    return {name: s.spec for name, s in sharded.shardings.items() if not s.is_fully_replicated}


class TrainingTest(PaddleTestCase):
    @parameterized.parameters(
        ("convolutional", LINE, {}),
        ("convolutional", SQUARE, {"params": {"conv2d_*": P("mp"), "linear_*.w_0": P(None, "mp")}}),
        ("transformer", LINE, {"fully_sharded": True}),
        ("transformer", SQUARE, {"tensor_parallel": "mp", "fully_sharded": True}),
    )
    def test_equals_one_device(self, name, mesh, options):
        model, x = network(name)
        sharded = model.shard(mesh, **options)
        actual, expected = train(sharded, x), trained_on_one_device(name)
        for ours, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            self.assert_close(ours, wanted, 1e-4)
        _, grads, losses, params, state, moments = actual
        self.assertLess(losses[-1], 0.9 * losses[0])
        for key, array in (*grads.items(), *params.items(), *state.items()):
            self.assertTrue(array.sharding.is_equivalent_to(sharded.shardings[key], array.ndim), key)
        if options.get("fully_sharded"):
            self.assertLessEqual(share_of_one_device((params, moments)), 0.15)

    def test_training_program(self):
        folder, x, y = self.folder(), self.normal(8, 8), self.normal(8, 8)
        with static_mode() as (main, startup):
            feeds = [paddle.static.data(name, [-1, 8]) for name in "xy"]
            layers = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8))
            loss = nn.functional.mse_loss(layers(feeds[0]), feeds[1])
            paddle.optimizer.Adam(0.01).minimize(loss)
            paddle._C_ops.fetch(loss, "loss", 0)
            for name, program in (("main", main), ("startup", startup)):
                paddle.core.serialize_pir_program(program, str(folder / f"{name}.json"))
        model = jirx.load(folder / "main.json", startup=folder / "startup.json", key=jax.random.key(0))
        sharded = model.shard(SQUARE, tensor_parallel="mp", fully_sharded=True)

        def run(model):
            state, losses = model.state, []
            for _ in range(10):
                loss, state = model.apply(model.params, state, x=x, y=y)
                losses.append(float(loss))
            return np.float32(losses), state

        (losses, state), (wanted, _) = run(sharded), run(model)
        self.assert_close(losses, wanted, 1e-4)
        self.assertLessEqual(share_of_one_device(state), 0.15)
        self.assertContainsSubset(sharded.report(x=x, y=y).collectives, {"all-gather", "all-reduce"})
        # Both moments of each matrix lie as the matrix does.
        matrices = [array.sharding.spec for array in state.values() if array.shape == (64, 8)]
        self.assertLen(matrices, 3)
        self.assertLen(set(matrices), 1)

    def test_nnx(self):
        x, sharded = self.normal(8, 8), mlp().shard(LINE, fully_sharded=True)

        def gradients(model):
            return jax.tree.leaves(nnx.jit(nnx.grad(lambda m: (m(x) ** 2).sum()))(jirx.nnx.Module(model)))

        ours = gradients(sharded)
        for actual, wanted in zip(ours, gradients(mlp()), strict=True):
            self.assert_close(actual, wanted)
        self.assertEqual(share_of_one_device(ours), 1 / 8)

    def test_loop_and_its_gradient(self):
        def repeated(x):
            def body(i, h):
                return i + 1, h + linear(ops.tanh(linear(h, "up", (8, 16))), "down", (16, 8))

            limit = ops.cast(ops.max(x) > -100, "int32") * 3
            return ops.while_loop(lambda i, h: i < limit, body, [np.int32(0), x])[1]

        model, x = build(repeated, 8), self.normal(8, 8)
        sharded = model.shard(SQUARE, tensor_parallel="mp")
        self.assertEqual(specs(sharded), {"up.w": P(None, "mp"), "up.b": P("mp"), "down.w": P("mp", None)})

        def gradients(model):
            return jax.jit(jax.value_and_grad(lambda p: model.apply(p, {}, x)[0].mean()))(model.params)

        jax.tree.map(self.assert_close, gradients(sharded), gradients(model))

    def test_explicit_mesh(self):
        model, x, mesh = mlp(), self.normal(8, 8), grid(AxisType.Explicit)
        sharded = model.shard(mesh, tensor_parallel="y")

        def gradients(model, x):
            return jax.jit(jax.grad(lambda p, x: (model.apply(p, {}, x)[0] * x).sum()))(model.params, x)

        wanted, expected = gradients(model, x), model(x)
        jax.tree.map(self.assert_close, gradients(sharded, x), wanted)
        with jax.set_mesh(mesh):
            x = jax.device_put(x, P("x"))
            jax.tree.map(self.assert_close, found := gradients(sharded, x), wanted)
            self.assert_close(sharded(x) + x - x, expected)
        self.assertEqual(placements(found["up.w"]), layout("-,y"))

    @parameterized.parameters(*NETWORKS)
    def test_a_plain_model_takes_a_batch_on_explicit_axes(self, name):
        (model, x), mesh = network(name), grid(AxisType.Explicit)

        @jax.jit
        def step(params, x):
            def loss_of(params):
                y, state = model.apply(params, model.state, x, key=jax.random.key(0), training=True)
                return (y * y).mean(), (y, state)

            return jax.grad(loss_of, has_aux=True)(params)

        wanted, expected = step(model.params, x), model(x)
        x = jax.device_put(x, jax.NamedSharding(mesh, P("x")))
        self.assert_close(y := model(x), expected)
        self.assertEqual(placements(y), layout("x"))
        jax.tree.map(self.assert_close, step(model.params, x), wanted)
        with jax.set_mesh(mesh):
            jax.tree.map(self.assert_close, found := step(jax.device_put(model.params, P()), x), wanted)
        self.assertEqual(placements(found[1][0]), layout("x"))

    def test_gradients_through_shard_map(self):
        layers = nn.Sequential(nn.Conv2D(2, 4, 1), nn.Conv2D(4, 4, 3, groups=4), nn.Conv2D(4, 2, 2))
        model = jirx.load(export_layer(layers, [(None, 2, 5, 5)], self.folder()))
        x = self.normal(4, 2, 5, 5)

        def total(params, x):
            return (model.apply(params, model.state, x)[0] ** 2).sum()[None]

        mapped = jax.shard_map(total, mesh=grid(), in_specs=(P(), P("x")), out_specs=P("x"))
        found, wanted = (
            jax.jit(jax.grad(lambda p, f=f: f(p, x).sum()))(model.params) for f in (mapped, total)
        )
        jax.tree.map(self.assert_close, found, wanted)

    def test_each_shard_of_a_padded_model_has_its_own_size(self):
        def mean_of_positive(x):
            return ops.mean(kept := ops.masked_select(x, x > 0)), kept

        model = jirx.build(mean_of_positive, x=jirx.TensorType((3,))).padded()
        x = np.float32([1, -2, 5, -1, -1, 4])
        mapped = jax.shard_map(
            lambda x: jax.tree.map(lambda y: y[None], model(x)),
            mesh=grid(),
            in_specs=P("x"),
            out_specs=P("x"),
        )
        self.assertEqual(jax.jit(mapped)(x)[0].tolist(), [3, 4])
        self.assertEqual(jax.jit(jax.grad(lambda x: mapped(x)[0].sum()))(x).tolist(), [0.5, 0, 0.5, 0, 0, 1])


class InferenceTest(PaddleTestCase):
    @parameterized.parameters(*NETWORKS)
    def test_data_parallel_needs_no_collective(self, name):
        model, x = network(name)
        sharded = model.shard(SQUARE)
        self.assertEmpty(collectives(sharded, x))
        self.assertEqual(placements(sharded(x)), [Shard(0), Shard(0, shard_order=1)])

    def test_tensor_parallel_layer_needs_two_all_reduces(self):
        model, x = network("transformer")
        sharded = model.shard(grid(dp=2, mp=4), tensor_parallel="mp")
        self.assertEqual(collectives(sharded, x), {"all-reduce": 2})
        self.assertCountEqual(specs(sharded).values(), [P(None, "mp"), P("mp")] * 4 + [P("mp", None)] * 2)

    def test_heads_that_do_not_divide_stay_whole(self):
        sharded = network("transformer")[0].shard(LINE, tensor_parallel="dp")
        self.assertCountEqual(specs(sharded).values(), [P(None, "dp"), P("dp"), P("dp", None)])

    def test_fused_projection_stays_whole(self):
        def attention(x):
            qkv = ops.transpose(ops.reshape(linear(x, "qkv", (8, 24)), [0, 0, 3, 2, 4]), [2, 0, 3, 1, 4])
            q, k, v = ops.unbind(qkv, 0)
            mixed = ops.softmax(ops.matmul(q, k, transpose_y=True)) @ v
            return linear(ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), [0, 0, 8]), "out", (8, 8))

        model, x = build(attention, 3, 8), self.normal(4, 3, 8)
        sharded = model.shard(SQUARE, tensor_parallel="mp")
        self.assertEqual(specs(sharded), {"out.w": P("mp", None)})
        self.assertEqual(sharded.report(x).collectives, {"all-reduce": 1})

    def test_value_that_leaves_a_block_spoils_the_match(self):
        def leaky(x):
            hidden = ops.tanh(linear(x, "up", (8, 16)))
            return linear(hidden, "down", (16, 8)), ops.sum(hidden)

        with self.assertRaisesRegex(jirx.InputError, "no attention or MLP block"):
            build(leaky, 8).shard(SQUARE, tensor_parallel="mp")

    def test_rules(self):
        rules = {"up.w": [Replicate(), Shard(1)], re.compile(r"\w+\.w"): P("mp"), "*": P()}
        sharded = mlp().shard(SQUARE, params=rules, outputs=P(None, "dp"))
        self.assertEqual(specs(sharded), {"up.w": P(None, "mp"), "down.w": P("mp", None)})
        y = sharded(x := self.normal(4, 8))
        self.assert_close(y, mlp()(x))
        self.assertEqual(placements(y), [Shard(1), Replicate()])

    def test_only_batched_inputs_are_split(self):
        types = {"x": (None, 2), "mask": (None, 2), "table": (3, 2), "gain": ()}
        model = jirx.build(lambda **xs: xs, **{n: jirx.TensorType(s, "int64") for n, s in types.items()})
        feeds = {n: self.integers(0, 2**40, *(size or 8 for size in shape)) for n, shape in types.items()}
        for options, rows in (({}, 1), ({"inputs": {"x": P("mp")}}, 4)):
            sharded = model.shard(SQUARE, **options)
            local = {value.name: value.local_shape for value in sharded.report(feeds).values}
            self.assertEqual(local, {"x": (rows, 2), "mask": (rows, 2), "table": (3, 2), "gain": ()})
        self.assert_close(sharded(feeds)[0], feeds["x"])

    def test_size_that_depends_on_data(self):
        model = build(lambda x: ops.masked_select(ops.reshape(x, [-1]), ops.reshape(x > 0, [-1])) * 2, 3)
        x = self.normal(8, 3)
        self.assert_close(model.shard(LINE)(x), x[x > 0] * 2)

    def test_ragged_input_stays_whole(self):
        program, block = legacy.new_program()
        rows, total = legacy.add_feed(block, "x", (-1, 2), lod_level=1), legacy.add_var(block, "y", (-1, 2))
        legacy.add_op(block, "sequence_pool", {"X": rows}, {"Out": total}, {"pooltype": "SUM"})
        legacy.add_fetch(block, total)
        (path := self.folder() / "model.pdmodel").write_bytes(program.SerializeToString())
        sequences = [self.normal(3, 2), self.normal(2, 2)]
        self.assert_close(jirx.load(path).shard(LINE)(sequences), np.stack([x.sum(0) for x in sequences]))

    def test_weights_go_straight_to_their_shards(self):
        model = build(lambda x: x @ jirx.parameter("w", (56, 72), init=np.float32(1)), 56)
        sharded = model.shard(LINE, fully_sharded=True)
        self.assertEqual(share_of_one_device(sharded.params), 1 / 8)
        self.assertEqual([x for x in jax.live_arrays() if x.shape == (56, 72) and x.is_fully_replicated], [])

    def test_replace_transform_and_save(self):
        model, x = network("convolutional")
        sharded = model.shard(LINE, fully_sharded=True)
        tuned = sharded.replace(params={name: np.asarray(w) * 0.5 for name, w in sharded.params.items()})
        tuned = tuned.replace(state=sharded.state).transform(jirx.transforms.optimize)
        self.assertEqual(share_of_one_device(tuned.params), 1 / 8)
        sharded.replace(params=tuned.params).save(prefix := self.folder() / "tuned")
        (expected,) = run_saved(f"{prefix}.json", f"{prefix}.pdiparams", [x])
        self.assert_close(tuned(x), expected)

    def test_first_use_may_be_inside_a_transform(self):
        model, xs = mlp().replace(params=mlp().params), self.normal(2, 8, 8)
        sharded = model.shard(SQUARE, tensor_parallel="mp")
        self.assert_close(jax.jit(jax.vmap(sharded))(xs)[1], model(xs[1]))
        self.assert_close(
            jax.grad(lambda x: sharded(x).sum())(xs[0]), jax.grad(lambda x: model(x).sum())(xs[0])
        )

    def test_inputs_may_lie_anywhere(self):
        sharded, x = mlp().shard(grid()), self.normal(4, 8)
        for given in (jax.device_put(x, jax.devices()[7]), shard_tensor(x, grid(), [Partial(), Shard(1)])):
            self.assert_close(sharded(given), mlp()(x))

    def test_fault_on_one_device_raises(self):
        def lookup(ids):
            return ops.embedding(ids, jirx.parameter("table", (4, 2), init=1.0))

        sharded = jirx.build(lookup, ids=jirx.TensorType((None,), "int64")).shard(LINE)
        with self.assertRaisesRegex(jirx.InputError, "embedding"):
            sharded([0, 0, 0, 0, 0, 0, 0, 4])

    def test_report(self):
        report = mlp().shard(SQUARE, tensor_parallel="mp").report(self.normal(8, 8), values=True)
        self.assertEqual(report.weight_bytes_per_device, 4 * (64 + 8 + 64 + 8))
        text = " ".join(str(report).split())
        self.assertIn("weight up.w float32[8, 16] [-, mp] [8, 8] 256", text)
        self.assertIn("value tanh_0 float32[8, 16] [dp, mp] [2, 8] 64", text)
        self.assertEndsWith(text, "collectives: 1 all-reduce")

    @parameterized.parameters(
        ({"inputs": P("data")}, "unknown mesh axis 'data'"),
        ({"tensor_parallel": "model"}, "unknown mesh axis 'model'"),
        ({"params": {"up.w": P("z")}}, "parameter 'up.w': unknown mesh axis 'z'"),
        ({"params": {"up.v": P("mp")}}, "'up.v' matches no parameter.*'up.w'"),
        ({"params": {"up.*": P(None, "mp")}}, "parameter 'up.b'.*rank 1"),
        ({"inputs": {"image": P("dp")}}, "matches no input"),
        ({"inputs": [P(), P()]}, "2 layouts"),
        ({"inputs": P(), "fully_sharded": True}, "name the axes"),
    )
    def test_bad_options(self, options, message):
        with self.assertRaisesRegex(jirx.InputError, message):
            mlp().shard(SQUARE, **options)

    def test_batch_that_does_not_divide(self):
        sharded = mlp().shard(LINE)
        for call in (sharded, jax.jit(sharded), sharded.report):
            with self.assertRaisesRegex(jirx.InputError, "batch of input 'x'.* size 6.* 8 devices"):
                call(self.normal(6, 8))


class AnnotationsTest(PaddleTestCase):
    def annotated(self):
        dist, path = paddle.distributed, self.folder() / "model.json"
        # Paddle's ProcessMesh switches the whole process to its distributed mode.
        flags = paddle.base.framework.global_var
        self.enter_context(absltest.mock.patch.object(flags, "_in_auto_parallel_", False, create=True))
        with static_mode() as (main, _):
            mesh = dist.ProcessMesh([[0, 1], [2, 3]], ["x", "y"])
            a = dist.shard_tensor(paddle.static.data("a", [4, 6]), mesh, [dist.Shard(0), dist.Replicate()])
            b = dist.shard_tensor(paddle.static.data("b", [6, 8]), mesh, [dist.Replicate(), dist.Shard(0)])
            moved = dist.reshard(paddle.matmul(a, b), mesh, [dist.Shard(1), dist.Replicate()])
            paddle._C_ops.fetch(paddle.tanh(moved), "out", 0)
            paddle.core.serialize_pir_program(main, str(path))
        return jirx.load(path)

    def test_are_honoured(self):
        model, a, b = self.annotated(), self.normal(4, 6), self.normal(6, 8)
        self.assert_close(model(a, b), np.tanh(a @ b))
        sharded = model.shard()
        self.assertIn("constrain_layout", {op.name for op in sharded._compiled.lowered().program.walk()})
        y = sharded(shard_tensor(a, sharded.mesh, P()), b)
        self.assert_close(y, np.tanh(a @ b))
        self.assertEqual(placements(y), layout("-,x"))
        self.assertEqual(
            [value.local_shape for value in sharded.report(a, b).values], [(2, 6), (3, 8), (4, 4)]
        )

    def test_need_their_axes(self):
        with self.assertRaisesRegex(jirx.InputError, r"annotations use the axes \['x'\]"):
            self.annotated().shard(SQUARE)
        self.assertEmpty(specs(self.annotated().shard(grid(dp=2), annotations=False)))
        with self.assertRaisesRegex(jirx.InputError, "0 meshes"):
            mlp().shard()


if __name__ == "__main__":
    absltest.main()
