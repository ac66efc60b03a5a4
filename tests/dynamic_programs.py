"""Exports Python functions with loops and branches, as `paddle.jit.to_static` converts them."""

import atexit
import concurrent.futures
import contextlib
import functools
import multiprocessing

import jax
import numpy as np
import paddle

import jirx
from tests.reference import PaddleTestCase, flatten


@contextlib.contextmanager
def counting_compilations():
    """Yields a list that gets an entry for each program that XLA compiles."""
    compiled = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def primitives(jaxpr):
    """Yields the name of every primitive in a jaxpr, nested ones too."""
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        for inner in jax.tree.leaves(eqn.params):
            if hasattr(inner, "eqns"):
                yield from primitives(inner)


@functools.cache
def _exporter():
    """A process of its own. After other uses of Paddle, its converter sometimes breaks a loop."""
    process = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    atexit.register(process.shutdown)
    return process


def _export(function, examples, folder):
    specs = [
        paddle.static.InputSpec([None, *x.shape[1:]] if x.ndim > 1 else x.shape, x.dtype.name)
        for x in examples
    ]
    paddle.jit.save(paddle.jit.to_static(function, specs, full_graph=True), str(folder / "model"))


class DynamicTestCase(PaddleTestCase):
    """The reference is the Python function in eager Paddle, where loops are unrolled."""

    def convert(self, function, *examples):
        """Returns the model of a function. The first size of each matrix is left open."""
        folder = self.folder()
        _exporter().submit(_export, function, list(map(np.asarray, examples)), folder).result()
        return jirx.load(folder)

    def assert_matches(self, run, function, *inputs):
        expected = flatten(function(*map(paddle.to_tensor, inputs)))
        actual = flatten(run(*inputs))
        self.assertLen(actual, len(expected))
        for index, (ours, paddles) in enumerate(zip(actual, expected, strict=True)):
            self.assert_close(ours, paddles.numpy(), what=f"output {index}")

    def assert_gradient_matches(self, run, function, x, *others, transform=lambda f: f):
        """Compares the gradient in `x` of the sum of the sines of the first output."""
        tensor = paddle.to_tensor(x, stop_gradient=False)
        loss = flatten(function(tensor, *map(paddle.to_tensor, others)))[0].sin().sum()
        gradient = transform(jax.grad(lambda x, *others: jax.numpy.sin(flatten(run(x, *others))[0]).sum()))
        self.assert_close(gradient(x, *others), paddle.grad(loss, tensor)[0].numpy(), 1e-4, "gradient")
