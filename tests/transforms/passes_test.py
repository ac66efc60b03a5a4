"""Each pass on a printed example, and on random networks whose numbers it must keep."""

import re
import textwrap

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jirx
from jirx import TensorType, ir, ops, transforms
from jirx.ir.copying import copied
from jirx.transforms.prepared_weights import Preparation
from tests.reference import PaddleTestCase


def brief(program):
    """The printed program without its types, names and quotes."""
    lines = str(program).splitlines()[1:-1]
    return "\n".join(re.sub(r' : .*|"pd_op\.|"builtin\.|"| \{\}', "", line).strip() for line in lines)


def ones(name, *shape):
    return jirx.parameter(name, shape, init=1.0)


def random_network(rng):
    """Builds a few layers of the kinds that the passes rewrite, with branches that share values."""
    names = (f"p{i}" for i in range(1000))

    def weight(*shape, low=-0.5):
        return jirx.parameter(next(names), shape, init=rng.uniform(low, 1, shape))

    def batch_norm(x):
        statistics = [
            jirx.parameter(next(names), (6,), init=rng.uniform(0.5, 2, 6), trainable=False) for _ in "mv"
        ]
        return ops.batch_norm(x, *statistics, weight(6), weight(6), is_test=True, use_global_stats=True)[0]

    def shuffle(x):
        grid = ops.transpose(ops.reshape(x, [0, 2, 3, 4, 5]), [0, 2, 1, 3, 4])
        return ops.reshape(grid, [-1, 6, 4, 5])

    def convolve(x):
        return ops.conv2d(x, weight(6, 6, 1, 1))

    layers = [
        lambda x: batch_norm(ops.conv2d(x, weight(6, 6, 3, 3), paddings=[1, 1]) + weight(6, 1, 1)),
        lambda x: (
            ops.depthwise_conv2d(x, weight(6, 1, 3, 1), paddings=[1, 0], groups=6) * weight(1) + weight(1)
        ),
        lambda x: (lambda y: y * weight(1, 6, 1, 1) + y)(convolve(x)),
        lambda x: convolve(x) * weight(5) + weight(4, 1),
        lambda x: (x @ weight(5, 5) + weight(5)) * weight(5),
        lambda x: x * ops.sigmoid(convolve(ops.mean(x, [2, 3], keepdim=True))),
        lambda x: ops.concat(ops.split(convolve(x), [2, 4], 1)[::-1], -3),
        lambda x: ops.roll(ops.softmax(convolve(x), 1), [1, 2], [1, -1]) + ops.roll(x, 3),
        lambda x: ops.concat([convolve(x)[:, :2], ops.assign(ops.scale(x))[:, 2:]], 1),
        lambda x: ops.pool2d(convolve(x), [3, 3], strides=[1, 1], paddings=[1, 1], pooling_type="avg"),
        lambda x: (
            ops.transpose(ops.transpose(convolve(x), [1, 3, 0, 2]), [2, 0, 3, 1]) + ops.tanh(x) * ops.tanh(x)
        ),
        lambda x: shuffle(batch_norm(convolve(x))),
        lambda x: ops.matmul(x, weight(5, 5), transpose_y=True) * weight(5),
        lambda x: ops.dropout(convolve(x), p=0.25, is_test=True)[0],
    ]

    def network(x):
        for index in rng.permutation(len(layers))[:6]:
            x = ops.tanh(layers[index](x) * 0.3)
        return x

    return jirx.build(network, x=TensorType((None, 6, 4, 5)))


class PassesTest(PaddleTestCase):
    def assert_rewrites(self, a_pass, function, shape, before, after):
        program = jirx.build(function, x=TensorType(shape)).program
        self.assertMultiLineEqual(brief(program), textwrap.dedent(before).strip())
        self.assertMultiLineEqual(brief(a_pass(program)), textwrap.dedent(after).strip())

    def test_dead_code(self):
        before = """
            (%0) = parameter () {name:w,trainable:true}
            (%1) = data () {name:x}
            (%2) = add (%1, %0)
            () = fetch (%1) {name:y,persistable:[true]}"""
        after = """
            (%0) = data () {name:x}
            () = fetch (%0) {name:y,persistable:[true]}"""
        self.assert_rewrites(
            transforms.eliminate_dead_code, lambda x: {"y": (x + ones("w", 2), x)[1]}, (2,), before, after
        )

    def test_fold_constants(self):
        before = """
            (%0) = data () {name:x}
            (%1) = full_int_array () {value:[1,3]}
            (%2) = add (%1, %1)
            (%3) = reshape (%0, %2)
            () = fetch (%3) {name:y,persistable:[true]}"""
        after = """
            (%0) = data () {name:x}
            (%1) = reshape (%0) {shape:[2,6]}
            () = fetch (%1) {name:y,persistable:[true]}"""

        def function(x):
            half = ops.full_int_array([1, 3])
            return {"y": ops.reshape(x, half + half)}

        self.assert_rewrites(transforms.fold_constants, function, (12,), before, after)

    def test_simplify(self):
        before = """
            (%0) = data () {name:x}
            (%1) = transpose (%0) {perm:[1,2,0]}
            (%2) = assign (%1)
            (%3) = transpose (%2) {perm:[1,2,0]}
            () = fetch (%3) {name:y,persistable:[true]}"""
        after = """
            (%0) = data () {name:x}
            (%1) = transpose (%0) {perm:[2,0,1]}
            () = fetch (%1) {name:y,persistable:[true]}"""

        def function(x):
            return {"y": ops.transpose(ops.assign(ops.transpose(x, [1, 2, 0])), [1, 2, 0])}

        self.assert_rewrites(transforms.simplify, function, (2, 3, 4), before, after)

    @parameterized.product(rank=[2, 3], is_adaptive=[False, True], reads_index=[False, True])
    def test_a_max_pool_loses_an_index_that_nothing_reads(self, rank, is_adaptive, reads_index):
        name, x = (
            f"max_pool{rank}d_with_index",
            np.random.default_rng(0).random((2, 3, *[7] * rank), "float32"),
        )

        def pool(x):
            return getattr(ops, name)(x, [3] * rank, [2] * rank, [1] * rank, adaptive=is_adaptive)[
                : 1 + reads_index
            ]

        model = jirx.build(pool, x=TensorType(x.shape))
        simple = model.transform(transforms.simplify)
        self.assertEqual(name in brief(simple.program), reads_index)
        np.testing.assert_array_equal(jax.tree.leaves(simple(x)), pool(x))

    def test_common_subexpressions(self):
        before = """
            (%0) = data () {name:x}
            (%1) = exp (%0)
            (%2) = exp (%0)
            (%3) = bernoulli (%1)
            (%4) = bernoulli (%2)
            (%5) = add (%3, %4)
            () = fetch (%5) {name:y,persistable:[true]}"""
        after = """
            (%0) = data () {name:x}
            (%1) = exp (%0)
            (%2) = bernoulli (%1)
            (%3) = bernoulli (%1)
            (%4) = add (%2, %3)
            () = fetch (%4) {name:y,persistable:[true]}"""

        def function(x):
            first, second = ops.exp(x), ops.exp(x)
            return {"y": ops.bernoulli(first) + ops.bernoulli(second)}

        self.assert_rewrites(transforms.eliminate_common_subexpressions, function, (2,), before, after)

    def test_a_setting_may_come_from_a_long_chain_of_constants(self):
        block = ir.Emitter()
        x = block.emit("data", TensorType((3,)), name="x")
        shift = block.emit("full", shape=(1,), value=0, dtype="int64")
        for _ in range(3001):
            shift = block.emit("increment", x=shift)
        block.add("fetch", {"x": block.emit("roll", x=x, shifts=shift), "name": "y"})
        _, roll, _ = transforms.simplify(ir.Program(tuple(block.ops))).ops
        self.assertEqual(roll["shifts"], (3001,))

    def test_each_random_op_that_a_rewrite_makes_has_a_stream_of_its_own(self):
        def dropping(name, make):
            return lambda p: transforms.rewrite(p, lambda op, g: make(op, g) if op.name == name else None)

        def emit(op, graph):
            return graph.emit("dropout", op.result.type, x=op["x"])

        def construct(op, graph):
            return ir.Op("dropout", {"x": op["x"]}, op.results)

        def function(x):
            return ops.dropout(x)[0], ops.relu(x), ops.relu(x), ops.tanh(x), ops.exp(x), ops.sin(x)

        model, x, key = jirx.build(function, x=TensorType((64,))), np.ones(64, "f"), jax.random.key(0)
        rules = {"relu": emit, "tanh": emit, "exp": construct, "sin": construct}
        masks = model.transform(*(dropping(*rule) for rule in rules.items()))(x, key=key)
        self.assertLen({np.asarray(mask).tobytes() for mask in masks}, 6)
        np.testing.assert_array_equal(masks[0], model(x, key=key)[0])

    def test_copies_of_an_op_share_the_stream_of_what_replaces_them(self):
        data, relu, fetch = jirx.build(ops.relu, x=TensorType((4,))).program.ops
        copy = copied(relu, {})
        program = ir.Program((data, relu, copy, fetch, fetch.updated(x=copy.result, name="copy")))
        noisy = transforms.rewrite(
            program, lambda op, g: g.emit("dropout", x=op["x"]) if op.name == "relu" else None
        )
        first, second = (op.serial for op in noisy.ops if op.name == "dropout")
        self.assertEqual(first, second)

    def test_channels_last(self):
        before = """
            (%0) = parameter () {name:w,trainable:true}
            (%1) = data () {name:x}
            (%2) = conv2d (%1, %0)
            (%3) = relu (%2)
            (%4) = concat ([%3, %2]) {axis:1}
            () = fetch (%4) {name:y,persistable:[true]}"""
        after = """
            (%0) = parameter () {name:w,trainable:true}
            (%1) = data () {name:x}
            (%2) = transpose (%1) {perm:[0,2,3,1]}
            (%3) = conv_channels_last (%2, %0) {dilations:[1,1],groups:1,padding_algorithm:EXPLICIT,paddings:[0,0],strides:[1,1]}
            (%4) = relu (%3)
            (%5) = concat ([%4, %3]) {axis:3}
            (%6) = transpose (%5) {perm:[0,3,1,2]}
            () = fetch (%6) {name:y,persistable:[true]}"""  # noqa: E501

        def function(x):
            y = ops.conv2d(x, ones("w", 2, 3, 2, 1))
            return {"y": ops.concat([ops.relu(y), y], 1)}

        self.assert_rewrites(transforms.channels_last, function, (1, 3, 4, 4), before, after)

    def test_channels_last_keeps_the_layout_of_every_result(self):
        def function(x):
            return ops.lrn(ops.conv2d(x, ones("w", 2, 3, 1, 1)), n=3)

        model, x = jirx.build(function, x=TensorType((1, 3, 4, 5))), self.normal(1, 3, 4, 5)
        jax.tree.map(self.assert_close, model(x), transforms.to_jax(model.program)(model.params, {}, x)[0])

    def test_fold_scales(self):
        before = """
            (%0) = parameter () {name:w,trainable:true}
            (%1) = parameter () {name:b,trainable:true}
            (%2) = parameter () {name:a,trainable:true}
            (%3) = data () {name:x}
            (%4) = matmul (%3, %0)
            (%5) = add (%4, %1)
            (%6) = multiply (%5, %2)
            () = fetch (%6) {name:y,persistable:[true]}"""
        after = """
            (%0) = parameter () {name:w,trainable:true}
            (%1) = parameter () {name:b,trainable:true}
            (%2) = parameter () {name:a,trainable:true}
            (%3) = data () {name:x}
            (%4) = reshape (%2) {shape:[-1]}
            (%5) = multiply (%0, %4)
            (%6) = matmul (%3, %5)
            (%7) = multiply (%1, %2)
            (%8) = add (%6, %7)
            () = fetch (%8) {name:y,persistable:[true]}"""

        def function(x):
            return {"y": (x @ ones("w", 3, 2) + ones("b", 2)) * ones("a", 2)}

        self.assert_rewrites(transforms.fold_scales, function, (None, 3), before, after)
        folded = transforms.fold_scales(jirx.build(function, x=TensorType((None, 3))).program)
        names = [op.name for op in Preparation(folded).main.ops]
        self.assertEqual(names, ["parameter", "parameter", "data", "matmul", "add", "fetch"])

    @parameterized.parameters(range(5))
    def test_every_pass_keeps_values_and_gradients(self, _):
        model, x = random_network(self.rng), self.normal(2, 6, 4, 5)

        def evaluate(program):
            ir.verify(program)
            function = transforms.to_jax(program)
            y, pull_back = jax.vjp(lambda params: function(params, model.state, x)[0], model.params)
            return y, pull_back(np.cos(x))

        expected = jax.jit(evaluate, static_argnums=0)(model.program)
        optimized = transforms.fold_scales(
            transforms.optimize(transforms.eliminate_common_subexpressions(model.program))
        )
        jax.tree.map(
            lambda a, b: self.assert_close(a, b, 1e-4),
            jax.jit(evaluate, static_argnums=0)(optimized),
            expected,
        )
        self.assert_close(model(x), expected[0], 1e-4)


if __name__ == "__main__":
    absltest.main()
