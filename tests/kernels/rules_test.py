"""Every rule and kernel against its op, in guarded memory, at every width of vector that this CPU has."""

import collections
import contextlib
import dataclasses
import functools
import importlib
import itertools
import pkgutil
from unittest import mock

from absl.testing import absltest, parameterized

import jirx
from jirx import kernels, ops
from jirx.kernels import sinks
from jirx.kernels.machine import compiler, runtime
from jirx.kernels.machine.routines import Routine
from jirx.kernels.machine.targets import Target
from jirx.kernels.plans import Plan
from jirx.kernels.products import general
from jirx.lowering.regions.rules import RULES
from tests.kernels import composite_families  # noqa: F401
from tests.kernels.examples import TARGETS, Draw, Example, KernelTestCase, examples, fallbacks
from tests.kernels.families import FAMILIES, REPRESENTATIVES, epilogue, winograd

_SAMPLE = "depthwise_conv2d matmul pool2d softmax sum embedding pool_by_lengths rnn transpose".split()
# The examples reach these by way of fixed weights and of gradients.
_MADE_BY_PASSES = "unpack_weight", "pullback", "renormalize"
_AARCH64_IN_ELF = 183


@contextlib.contextmanager
def watching(name):
    with mock.patch.dict(RULES, {name: RULES[name]._replace(plan=mock.Mock(wraps=RULES[name].plan))}):
        yield RULES[name].plan


def kernels_of(plans):
    return {variant.routine.body.__name__ for plan in plans for variant in plan.variants}


def _sample_plans(target, rounds):
    """Yields the plans, forward and backward, of large examples that between them use every kernel."""
    for seed, call in itertools.product(
        range(rounds), [winograd, *(FAMILIES[name].call for name in _SAMPLE)]
    ):
        with contextlib.suppress(jirx.InputError):
            example = Example.of(call, Draw(seed, is_large=True))
            yield example.plans(target) + dataclasses.replace(example, is_gradient=True).plans(target)


class RulesTest(KernelTestCase):
    def test_every_rule_has_examples(self):
        self.assertCountEqual(RULES, [*FAMILIES, *_MADE_BY_PASSES])

    @parameterized.named_parameters((name, name) for name in FAMILIES)
    def test_rule(self, name):
        call, count, tolerance = FAMILIES[name]
        with watching(name) as rule:
            for turn, example in enumerate(examples(call, name, count)):
                self.check(example, tolerance, [name], turn)
        rule.assert_called()

    @parameterized.named_parameters((name, name) for name in REPRESENTATIVES)
    def test_gradient(self, name):
        call, count, _ = FAMILIES[name]
        for turn, example in enumerate(examples(call, f"gradient of {name}", count / 4, specials=False)):
            self.check_gradient(example, turn=turn)

    @parameterized.parameters(
        {"window": window} for window in [(3, 3), (5, 5), (2, 4), (7, 1), (3,), (11,), (3, 3, 3), (3, 1, 1)]
    )
    def test_winograd(self, window):
        drawn = examples(functools.partial(winograd, window=window), f"winograd {window}", 2)
        plans = [plan for turn, example in enumerate(drawn) for plan in self.check(example, turn=turn)]
        for target in TARGETS:
            self.assertIn("winograd", kernels_of(plan for plan in plans if plan.target == target))

    @parameterized.parameters({"window": window} for window in [(3, 3), (2, 3, 3)])
    def test_gradient_by_winograd(self, window):
        # Of a million results, one may round to the other side of a ReLU's kink.
        convolution = functools.partial(winograd, window=window, has_epilogue=False)
        drawn = examples(convolution, f"gradient {window}", 3, specials=False)
        plans = [self.check_gradient(example, turn=2 * turn) for turn, example in enumerate(drawn)]
        self.assertIn("winograd_products", kernels_of(itertools.chain(*plans)))

    @parameterized.parameters((3, 16, 1), (16, 16, 2), (40, 16, 2), (24, 48, 2))
    def test_groups_of_whole_vectors(self, inputs, outputs, stride):
        def function(d):
            x = d.view(2, *d.integers(5, 20, 2), 3 * inputs)
            filter = d.weight(3 * outputs, inputs, 3, 3)
            return ops.conv2d(x, filter, [stride] * 2, [1, 1], groups=3, data_format="NHWC")

        drawn = examples(function, "groups", 2)
        plans = [plan for turn, example in enumerate(drawn) for plan in self.check(example, turn=turn)]
        self.assertEqual("depthwise" in kernels_of(plans), 3 * max(t.lanes for t in TARGETS) >= outputs)

    def test_winograd_by_groups(self):
        def function(d):
            x, filter = d.view(1, 30, 41, 3 * 40), d.weight(3 * 33, 40, 3, 3)
            return epilogue(d, ops.conv2d(x, filter, paddings=[1, 1], groups=3, data_format="NHWC"))

        for turn, example in enumerate(examples(function, "winograd by groups", 2)):
            self.assertIn("winograd", kernels_of(self.check(example, turn=turn)))

    @parameterized.product(depth=[1, 24], columns=[1, 2, 25])
    def test_a_transposed_matrix_may_be_thin(self, depth, columns):
        def function(d):
            return ops.matmul(d.input(21, depth), d.input(columns, depth), transpose_y=True)

        self.check(Example.of(function, Draw(0)))

    @parameterized.parameters(
        lambda x: ops.max(x, [1]),
        lambda x: ops.log_softmax(x, 1),
        lambda x: ops.group_norm(x, groups=2)[0],
        lambda x: ops.einsum([x, x[0, 0]], "nchw,vw->nchv"),
    )
    def test_a_gradient_without_a_rule_stays_in_the_kernels(self, function):
        with fallbacks() as reasons:
            self.check_gradient(Example.of(lambda d: function(d.input(2, 4, 5, 9)), Draw(0)))
        self.assertEmpty(reasons)

    def test_a_batch_sweeps_over_panels(self):
        example = Example.of(lambda d: d.input(170, 30) @ d.weight(30, 333) + d.input(170, 333), Draw(0))
        with mock.patch.object(general, "_LARGE_RESULT", 1000):
            self.check(example)

    def test_fetching_ahead_stays_harmless(self):
        example = Example.of(lambda d: d.input(70, 30) @ d.weight(30, 50) + d.input(70, 50), Draw(0))
        with mock.patch.object(sinks, "_UNCACHED", 1000):
            self.assertIn("from afar", str(self.check(example)[0].variants))

    def test_examples_reach_every_routine_in_several_tasks(self):
        names = (module.name for module in pkgutil.walk_packages(kernels.__path__, "jirx.kernels."))
        members = (x for name in names for x in vars(importlib.import_module(name)).values())
        unseen = {x.body.__name__ for x in members if isinstance(x, Routine)}
        most_tasks, run = collections.Counter(), Plan.run

        def counting(plan, kernel, tasks, *others, **arguments):
            most_tasks[kernel.routine.name] = max(most_tasks[kernel.routine.name], tasks)
            run(plan, kernel, tasks, *others, **arguments)

        with mock.patch.object(Plan, "run", counting):
            for plans in _sample_plans(TARGETS[0], rounds=20):
                unseen -= kernels_of(plans)
                if not unseen and min(most_tasks.values()) > 1:
                    return
        self.fail(f"{unseen} never run, and the most tasks are {most_tasks}")

    def test_code_compiles_for_arm(self):
        target = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", lanes=4, registers=32)
        writers = {"handler": functools.partial(runtime.write_handler, seats=2)}
        for plans in _sample_plans(target, rounds=1):
            writers |= {variant.routine.name: variant.write for plan in plans for variant in plan.variants}
        self.assertGreater(len(writers), 8)
        for name, write in writers.items():
            code = compiler.object_code(write, "kernel", target)
            self.assertEqual((code[:4], code[18]), (b"\x7fELF", _AARCH64_IN_ELF), name)


if __name__ == "__main__":
    absltest.main()
