"""Regions refuse what the ops refuse, with the same words, and take what they take."""

import dataclasses
import functools

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jirx
from jirx import ir, ops
from jirx.core.registry import OPS
from jirx.transforms.rewriting import eliminate_dead_code
from tests.kernels import composite_families  # noqa: F401
from tests.kernels.examples import TARGETS, Draw, Example, KernelTestCase, examples
from tests.kernels.families import FAMILIES, REPRESENTATIVES


def _retyped(example, arrays):
    """The example on other arrays. Its sizes are open, so that only the ops can object."""
    shapes = {value: arrays[name].shape for name, value in example.program.parameters.items()}
    shapes |= {value: (None,) * arrays[name].ndim for name, value in example.program.inputs.items()}

    @functools.cache
    def opened(value):
        shape = shapes.get(value, (None,) * value.rank)
        return ir.Value(ir.TensorType(shape, value.dtype), value.name)

    def changed(op):
        arguments = {name: ir.map_values(opened, nest) for name, nest in op.arguments.items()}
        return dataclasses.replace(op, arguments=arguments, results=ir.map_values(opened, op.results))

    program = eliminate_dead_code(ir.Program(tuple(map(changed, example.program.ops))))
    return Example(program, {n: arrays[n] for n in program.parameters}, [arrays[n] for n in program.inputs])


def _changed_shape(d, shape):
    shape, axis = list(shape), d.integer(0, max(len(shape) - 1, 0))
    size = shape[axis] if shape else 1
    shape[axis : axis + 1] = d.choice(
        [0], [0], [1], [size + 1], [max(size - 1, 0)], [2 * size], [], [size, 2]
    )
    return shape


def _changed_setting(d, x):
    if isinstance(x, tuple):
        place = d.integer(0, max(len(x) - 1, 0))
        item = x[place] if x and isinstance(x[place], int) else 1
        return (*x[:place], *d.choice((), (item, item), *[(_changed_setting(d, item),)] * 3), *x[place + 1 :])
    if isinstance(x, bool):
        return not x
    if isinstance(x, int | float):
        return type(x)(d.choice(0, -1, -2, -7, x + 1, x - 1, 11))
    return d.choice("nonsense", "NCHW", "NHWC", "NCDHW") if isinstance(x, str) else x


def spoilt(d, example, name):
    """Changes the shape of one tensor, or one attribute of the op. That is often an error."""
    arrays = example.weights | dict(zip(example.program.inputs, example.inputs, strict=True))
    op = [op for op in example.program.ops if op.name == name][-1]
    if op.attributes and d.flag():
        setting = d.choice(*op.attributes)
        new = dataclasses.replace(op, arguments={**op.arguments, setting: _changed_setting(d, op[setting])})
        program = ir.Program(tuple(new if old is op else old for old in example.program.ops))
        return _retyped(dataclasses.replace(example, program=program), arrays)
    chosen = d.choice(*sorted(arrays.keys() - list(example.program.inputs)[-1:]))
    return _retyped(
        example, arrays | {chosen: np.resize(arrays[chosen], _changed_shape(d, arrays[chosen].shape))}
    )


def outcome(function):
    try:
        return function()
    except ValueError as error:
        # A fault is raised by the call without regions, which adds the shapes, and here by the test.
        return f"{type(error).__name__}: {error}".partition(" (with input")[0]


class _OutcomeTestCase(KernelTestCase):
    def check_outcome(self, example, fixed_weights):
        what = f"{[x.shape for x in example.inputs]}, {fixed_weights=}\n{example.program}"
        expected = outcome(example.without_regions)
        actual = outcome(lambda: example.in_kernels(TARGETS[0], fixed_weights)[0])
        if isinstance(expected, str) or isinstance(actual, str):
            self.assertEqual(*(x if isinstance(x, str) else "a result" for x in (actual, expected)), what)
        else:
            self.assert_same(actual, expected, what=what)


class BadInputTest(_OutcomeTestCase):
    @parameterized.named_parameters((name, name) for name in REPRESENTATIVES)
    def test_spoilt_call(self, name):
        for number, example in enumerate(examples(FAMILIES[name].call, f"bad {name}", 1)):
            d = Draw([number, *name.encode()])
            for turn in range(4):
                self.check_outcome(spoilt(d, example, name), fixed_weights=turn % 2 == 0)

    @parameterized.parameters(((0, 3, 4, 4),), ((2, 3, 0, 4),))
    def test_empty_input_of_a_network(self, shape):
        def network(d):
            y = ops.relu(ops.conv2d(d.input(2, 3, 4, 4), d.weight(5, 3, 1, 1)))
            return ops.softmax(y, 1), ops.sum(y, [0, 2]) @ d.weight(4, 2), ops.concat([y, y], 1)

        example = Example.of(network, Draw(0))
        arrays = dict(
            zip(example.program.inputs, [np.ones(shape, "float32"), *example.inputs[1:]], strict=True)
        )
        self.check_outcome(_retyped(example, example.weights | arrays), fixed_weights=True)

    @parameterized.named_parameters(
        ("sum", lambda x: ops.sum(x, [1])),
        ("max", lambda x: ops.max(x, [1])),
        ("softmax", ops.softmax),
        ("matmul", lambda x: ops.matmul(x, x, transpose_y=True)),
        ("stack", lambda x: ops.stack([x, x])),
        ("roll", lambda x: ops.roll(x, [1], [1])),
        ("pad", lambda x: ops.pad(x, 1.0, [1, 1, 1, 1])),
        ("add", lambda x: x + 1),
    )
    def test_empty_slice(self, function):
        example = Example.of(lambda d: function(ops.softmax(d.input(3, 4))[:, 2:]), Draw(0))
        arrays = zip(example.program.inputs, [np.ones((3, 2), "float32"), *example.inputs[1:]], strict=True)
        self.check_outcome(_retyped(example, dict(arrays)), fixed_weights=True)


def _rnn(d, lengths):
    weights = [d.weight(12, 4), d.weight(12, 4), d.weight(12), d.weight(12)]
    return ops.rnn(
        d.input(3, lengths.shape[0], 4), [d.input(1, lengths.shape[0], 4)], weights, lengths, mode="GRU"
    )[0]


_LOOKUPS = {
    "pool_by_lengths": lambda d, lengths: OPS["pool_by_lengths"](d.input(600, 3), lengths, "SUM"),
    "embedding": lambda d, ids: ops.embedding(ids, d.weight(5, 40)),
    "gather": lambda d, ids: ops.gather(ops.softmax(d.input(5, 40)), ids, 0),
    "index_select": lambda d, ids: ops.index_select(ops.softmax(d.input(5, 40)), ids, 0),
    "rnn": _rnn,
}


class FaultsTest(_OutcomeTestCase):
    @parameterized.parameters(
        ("embedding", "int64", [5, -1, 2**32, -(2**63)]),
        ("embedding", "int32", [5, 2**31 - 1, -(2**31)]),
        ("gather", "int64", [5, -6, 2**63 - 1]),
        ("index_select", "int32", [5, -6]),
        ("pool_by_lengths", "int32", [2, -1, 2**31 - 1]),
        ("rnn", "int64", [-1, -(2**32)]),
    )
    def test_bad_number_raises_or_spoils(self, name, dtype, numbers):
        example = Example.of(lambda d: _LOOKUPS[name](d, d.given(np.ones(600, dtype))), Draw(0))
        self.assertTrue(example.covers(name))
        model, good = example.model, example.inputs[0]
        compiled = jax.jit(lambda *inputs: model(*inputs))
        for number in numbers:
            inputs = [np.append(good[1:], good.dtype.type(number)), *example.inputs[1:]]
            bad = dataclasses.replace(example, inputs=inputs)
            self.assertStartsWith(outcome(bad.without_regions), f"InputError: {name}")
            self.check_outcome(bad, fixed_weights=True)
            with self.assertRaisesRegex(jirx.InputError, name):
                model(*inputs)
            with jax.enable_x64(True):
                self.assertTrue(np.isnan(compiled(*inputs)[0]).all())
        self.assert_same(model(*example.inputs), example.without_regions())

    def test_first_of_two_faults_is_raised(self):
        def two(d):
            ids = d.given(np.int32([9]))
            return ops.embedding(ids, d.weight(5, 8)) + ops.embedding(ids, d.weight(7, 8))

        example = Example.of(two, Draw(0))
        self.assertIn("5 rows", outcome(example.without_regions))
        self.check_outcome(example, fixed_weights=True)


if __name__ == "__main__":
    absltest.main()
