"""Products that skip the zeros of their left factor, against their ops and against the tiles' bits."""

import contextlib
import dataclasses
import inspect
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

from jirx import ops
from jirx.kernels.gradients import outer_products
from jirx.kernels.machine.language import constant, lanes, loop
from jirx.kernels.machine.routines import Routine
from jirx.kernels.products import general, strips
from tests.kernels.examples import TARGETS, Draw, Example, KernelTestCase, examples

_WITH_STRIPS = [target for target in TARGETS if target.is_x86 and target.lanes >= 8]


def _rectified(draw, *shape, floor=0.7):
    return ops.relu(draw.view(*shape) - floor)


def _product(draw):
    rows, depth, columns = draw.integer(100, 700), draw.integer(130, 400), draw.integer(128, 300)
    left = _rectified(draw, *draw.choice([], [2]), rows, depth)
    return left @ draw.choice(draw.weight, draw.input)(depth, columns) + draw.input(columns)


def _convolution(draw):
    window, stride, groups = draw.choice((1, 1, 1), (1, 2, 1), (3, 2, 1), (2, 2, 2))
    x = _rectified(draw, draw.integer(1, 2), *draw.integers(30, 40, 2), 16 * draw.integer(6, 10) * groups)
    filter = draw.weight(16 * draw.integer(7, 12) * groups, x.shape[-1] // groups, window, window, scale=0.1)
    return ops.conv2d(x, filter, [stride] * 2, [window // 2] * 2, groups=groups, data_format="NHWC")


def _zeros(*arguments, vectors):
    """Stands in for strips, and makes every sum zero."""
    given = dict(zip(strips.strips.parameters, arguments, strict=True))
    with loop(0, (given["rows"] + 1) * vectors) as index:
        (given["out"] + index * lanes()).store(constant(0))


_zeros.__signature__ = inspect.signature(strips.strips.body)


@contextlib.contextmanager
def _with_routine(routine):
    """Has the plans take another routine for strips, or with None take no strips."""

    def stripping(*sizes):
        chosen = strips.stripping(*sizes)
        return (
            [*chosen[:2], routine.variant(**dict(chosen[2].choices))]
            if routine and chosen[0]
            else strips.NO_STRIPS
        )

    with (
        mock.patch.object(general, "stripping", stripping),
        mock.patch.object(outer_products, "stripping", stripping),
    ):
        yield


@absltest.skipUnless(_WITH_STRIPS, "this CPU has no strips")
class StripsTest(KernelTestCase):
    @parameterized.parameters(_product, _convolution)
    def test_matches_the_op(self, function):
        for turn, example in enumerate(examples(function, "strips", 6)):
            variants = [variant for plan in self.check(example, turn=turn) for variant in plan.variants]
            self.assertIn(strips.strips, [variant.routine for variant in variants])

    @parameterized.parameters(_product, _convolution)
    def test_gradient_matches_the_op(self, function):
        for turn, example in enumerate(examples(function, "gradient by strips", 4, specials=False)):
            self.check_gradient(example, turn=2 * turn)

    @parameterized.product(target=_WITH_STRIPS, floor=[0.7, -9])
    def test_only_zeros_lead_to_strips_and_the_bits_stay(self, target, floor):
        def function(draw):
            return ops.relu(draw.input(600, 192) - floor) @ draw.weight(192, 256)

        example = dataclasses.replace(Example.of(function, Draw(0)), is_gradient=True)
        actual = example.in_kernels(target, fixed_weights=False)[0]
        with _with_routine(None):
            self.assert_same(actual, example.in_kernels(target, fixed_weights=False)[0], tolerance=0)
        with _with_routine(Routine(_zeros)):
            spoiled = example.in_kernels(target, fixed_weights=False)[0]
        # The product and the weight's gradient have the zeros on their left.
        self.assertEqual(
            sum(not np.array_equal(x, y) for x, y in zip(actual, spoiled, strict=True)), 2 * (floor > 0)
        )

    @parameterized.parameters(np.inf, np.nan)
    def test_zero_times_a_special_is_nan(self, special):
        weight = np.ones((200, 250), "float32")
        weight[199, 249] = special
        example = Example.of(lambda d: ops.relu(d.input(300, 200) - 1) @ d.given(weight, "weight"), Draw(0))
        self.assertGreater(np.isnan(example.without_regions()[0]).sum(), 200)
        self.check(example)

    def test_zero_times_a_special_cotangent_is_nan(self):
        scale = np.ones((600, 256), "float32")
        scale[300, 100] = np.inf

        def function(draw):
            return (ops.relu(draw.input(600, 192) - 1) @ draw.weight(192, 256)) * draw.given(scale)

        for turn in range(len(TARGETS)):
            self.check_gradient(Example.of(function, Draw(0)), turn=2 * turn)


if __name__ == "__main__":
    absltest.main()
