import textwrap

import numpy as np
import paddle
from absl.testing import absltest, parameterized

import jirx
from jirx import TensorType, ops, transforms
from tests.legacy_programs import add_feed, add_fetch, add_op, add_var, new_program
from tests.reference import PaddleTestCase, export_function, export_layer
from tests.transforms.passes_test import brief

SWAP = (0, 2, 1, 3, 4)


def spelled(first, second, perm=SWAP):
    return lambda x: ops.reshape(ops.transpose(ops.reshape(x, first), perm), second)


def shuffles(program):
    fused = (op for op in transforms.detect_shuffle_channel(program).walk() if "shuffle" in op.name)
    return [op.arguments.get("group") or op["groups"] for op in fused]


class ShufflesTest(PaddleTestCase):
    def assert_groups(self, model, shape, groups):
        self.assertEqual(shuffles(model.program), groups)
        x, fused = self.normal(*shape), transforms.detect_shuffle_channel(model.program)
        np.testing.assert_equal(
            *(np.asarray(transforms.to_jax(p)({}, {}, x)[0]) for p in (model.program, fused))
        )

    @parameterized.parameters(
        ((5, 64, 2, 3), (0, 8, -1, 2, 3), (0, -1, 2, 3), SWAP, [8]),
        ((2, 6, 4, 5), (2, 2, 3, 4, 5), (2, 6, 4, 5), SWAP, [2]),
        ((None, 6, 4, 5), (-1, 2, 3, 4, 5), (0, 6, 4, 5), SWAP, [2]),
        ((None, 6, 4, 5), (0, 2, -1, 4, 5), (0, -1, 4, 5), SWAP, [2]),
        ((None, 6, 4, 5), (0, -1, 2, 4, 5), (-1, 6, 4, 5), SWAP, [3]),
        ((2, 6, 4, 5), (2, 1, 6, 4, 5), (2, 6, 4, 5), (0, 1, 2, 3, 4), [1]),
        ((2, 6, 4, 5), (2, 2, 3, 4, 5), (2, 6, 4, 5), (0, 1, 2, 3, 4), []),
        ((None, 4, 5, 6), (0, 0, 0, 2, 3), (0, 0, 0, 6), (0, 1, 2, 4, 3), [2]),
        ((None, 4, 5, 6), (0, -1, 2, 3), (0, 4, 5, 6), (0, 1, 3, 2), [2]),
        ((None, 6, 4, 5), (0, 2, 3, -1), (0, 6, 4, 5), (0, 2, 1, 3), [2]),
        # Paddle's pass rewrites these three wrongly.
        ((2, 6, 4, 5), (2, 2, 3, 4, 5), (2, 6, 5, 4), SWAP, []),
        ((2, 6, 4, 5), (1, 2, 6, 4, 5), (1, 12, 4, 5), SWAP, []),
        ((2, 8, 4, 5), (2, 2, 2, 8, 5), (2, 4, 8, 5), SWAP, []),
    )
    def test_spellings(self, shape, first, second, perm, groups):
        model = jirx.build(spelled(first, second, perm), x=TensorType(shape))
        self.assert_groups(model, [size or 3 for size in shape], groups)

    @parameterized.parameters((False, [2]), (True, []))
    def test_sizes_from_shape_ops(self, swaps_height_and_width, groups):
        def shuffle(x):
            n, _, h, w = paddle.shape(x)
            x = x.reshape([n, 6, h, w])
            n, _, h, w = paddle.shape(x)
            grid = x.reshape([n, 2, 3, h, w]).transpose(SWAP)
            return grid.reshape([n, 6, w, h] if swaps_height_and_width else [-1, 6, h, w])

        model = jirx.load(export_function(shuffle, [self.normal(1, 6, 1, 1)], self.folder(), dynamic=True))
        self.assert_groups(model, (2, 6, 4, 5), groups)

    @parameterized.named_parameters(
        ("through_floats", lambda h: paddle.ceil(h.astype("float32") / 2).astype("int64")),
        ("through_a_comparison", lambda h: (h > 3).astype("int64") + 1),
    )
    def test_sizes_that_symbols_cannot_express_are_left_alone(self, count_rows):
        def interlace(x):
            n, _, h, w = paddle.shape(x)
            blocks = x.reshape([n, 6, count_rows(h), 2, w])
            return blocks.transpose([0, 1, 3, 2, 4]).reshape([n, 6, h, w])

        model = jirx.load(export_function(interlace, [self.normal(1, 6, 1, 1)], self.folder(), dynamic=True))
        self.assert_groups(model, (2, 6, 4, 5), [])

    def test_random_rearrangements_keep_their_numbers(self):
        shape, found = (2, 6, 2, 6), 0
        middles = [(2, 2, 3, 2, 6), (2, 6, 2, 3, 2), (2, 3, 2, 12), (2, 12, 2, 3), (4, 3, 2, 6), (2, 2, 6, 6)]
        for middle in middles:
            for axis in range(len(middle) - 1):
                perm = [*range(axis), axis + 1, axis, *range(axis + 2, len(middle))]
                model = jirx.build(spelled(middle, shape, perm), x=TensorType(shape))
                self.assert_groups(model, shape, groups := shuffles(model.program))
                found += len(groups)
        self.assertEqual(found, 4)

    def test_a_shared_intermediate_is_kept(self):
        def function(x):
            grid = ops.transpose(ops.reshape(x, (1, 2, 3, 1, 1)), SWAP)
            return {"y": ops.reshape(grid, (1, 6, 1, 1)), "grid": grid}

        program = jirx.build(function, x=TensorType((1, 6, 1, 1))).program
        text = """\
            (%0) = data () {name:x}
            (%1) = reshape (%0) {shape:[1,2,3,1,1]}
            (%2) = transpose (%1) {perm:[0,2,1,3,4]}
            (%3) = LAST
            () = fetch (%3) {name:y,persistable:[true]}
            () = fetch (%2) {name:grid,persistable:[true]}"""
        before, after = "reshape (%2) {shape:[1,6,1,1]}", "shuffle_channel (%0) {group:2}"
        self.assertEqual(brief(program), textwrap.dedent(text).replace("LAST", before))
        self.assertEqual(
            brief(transforms.detect_shuffle_channel(program)), textwrap.dedent(text).replace("LAST", after)
        )

    def test_legacy_format(self):
        program, block = new_program()
        last = add_feed(block, "x", (-1, 6, 4, 5))
        for type, shape, attributes in (
            ("reshape2", (-1, 2, 3, 4, 5), {"shape": [0, 2, 3, 4, 5]}),
            ("transpose2", (-1, 3, 2, 4, 5), {"axis": list(SWAP)}),
            ("reshape2", (-1, 6, 4, 5), {"shape": [-1, 6, 4, 5]}),
        ):
            add_op(block, type, {"X": last}, {"Out": (last := add_var(block, f"{last}_", shape))}, attributes)
        add_fetch(block, last)
        (path := self.folder() / "model.pdmodel").write_bytes(program.SerializeToString())
        self.assert_groups(jirx.load(path), (2, 6, 4, 5), [2])

    def test_shufflenet(self):
        network = paddle.vision.models.shufflenet_v2_x0_25()
        network.eval()
        program = jirx.load(export_layer(network, [(None, 3, 64, 64)], self.folder())).program
        self.assertEqual(shuffles(program), [2] * 16)
        self.assertEqual(shuffles(transforms.eliminate_common_subexpressions(program)), [2] * 16)


if __name__ == "__main__":
    absltest.main()
