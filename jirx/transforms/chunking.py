"""Runs a batch on the CPU a few samples at a time, as far as the program keeps samples apart.

XLA allocates its scratch memory for each call. Past 32 MB the C library maps fresh pages every time, which
can cost as much as the arithmetic, and the tensors fall out of the cache besides. And XLA's threads share a
small layer badly, so a direct call runs several chunks at once.
"""

import concurrent.futures
import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jirx import ir
from jirx.errors import InputError
from jirx.ops import faults
from jirx.ops.static import is_direct_call, namespace
from jirx.transforms.lowering import COMPILED_SHAPES, Lowered
from jirx.transforms.rewriting import fixed_and_rest
from jirx.transforms.samples import split_at_mixing

# The bytes of the largest tensor of a chunk. Two or three such are alive at once.
_LARGEST_TENSOR = 10 << 20
# A batch of fewer bytes is done before a thread has started.
_SMALLEST_BATCH = 320 << 10
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# It starts no thread until it gets work.
_THREADS = concurrent.futures.ThreadPoolExecutor(_CORES, "jirx")


@dataclasses.dataclass
class _Plan:
    """How many samples of one shape of batch go in a chunk."""

    size: int = 0
    is_compiled: bool = False


class Chunked(Lowered):
    """A lowered program that takes its first batch of images or sequences in chunks."""

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        types: list[Any] = [value.type for value in program.inputs.values()]
        batches = [i for i, type in enumerate(types) if type.rank > 2 and type.shape[0] != 1]
        self._index = batches[0] if batches and not any(type.ragged for type in types) else None
        self._plans = functools.lru_cache(COMPILED_SHAPES)(lambda shape, threads: _Plan())

    @functools.cached_property
    def _halves(self) -> tuple[Lowered, ...]:
        x = list(self.program.inputs.values())[self._index or 0]
        return tuple(map(Lowered, split_at_mixing(self.program, x) or ()))

    def run(self, weights: list[Any], inputs: list[Any], key: jax.Array | None) -> tuple[Any, dict[str, Any]]:
        if self._index is None or not _is_large(x := inputs[self._index]) or not self._halves:
            return super().run(weights, inputs, key)
        plan = self._plans(x.shape, threads := _CORES if is_direct_call() else 1)
        plan.size = plan.size or _chunk_size(self._halves[0].program, weights, x, threads)
        if plan.size == len(x):
            return super().run(weights, inputs, key)

        def run_chunk(chunk: Any) -> list[Any]:
            return jax.tree.leaves(self._halves[0].run(weights, [chunk], None)[0])

        results = (_on_threads if is_direct_call() else _in_a_loop)(run_chunk, x, plan)
        return self._halves[1].run(weights, [*inputs, *results], key)


def _is_large(x: Any) -> bool:
    if not isinstance(x.size, int) or x.size * x.dtype.itemsize < _SMALLEST_BATCH or len(x) < 2:
        return False
    return jax.typeof(x).sharding.mesh.empty  # A batch that is spread over devices stays as it is.


def _chunk_size(program: ir.Program, weights: list[Any], x: Any, threads: int) -> int:
    """Returns a number of samples that keeps every tensor small, and gives the threads equal work."""
    values = (value for op in fixed_and_rest(program)[1] for value in ir.values_in(op.results[:1]))
    fetches = (ir.Op("fetch", {"name": str(i), "x": value}) for i, value in enumerate(values))
    every_value = Lowered(ir.Program((*(op for op in program.ops if op.name != "fetch"), *fetches)))
    sample = jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype)
    try:
        tensors = jax.eval_shape(lambda sample: every_value.run(weights, [sample], None)[0], sample)
    except InputError:
        return len(x)  # The program has the size of the batch written into it, or the input is bad.
    most = max(_LARGEST_TENSOR // max(y.size * y.dtype.itemsize for y in tensors), 1)
    threads = min(threads, 2 * x.size * x.dtype.itemsize // _SMALLEST_BATCH)
    fewest = math.ceil(len(x) / (most * threads))
    # A few more rounds may leave less of an overlap.
    rounds = min(range(fewest, 2 * fewest), key=lambda n: n * math.ceil(len(x) / (n * threads)))
    return math.ceil(len(x) / (rounds * threads))


def _starts(batch: int, size: int) -> np.ndarray:
    """The last chunk overlaps the one before it, so that all share their compiled code."""
    return np.minimum(np.arange(0, batch, size, dtype=np.int32), batch - size)


def _joined(head: Any, last: Any, batch: int, size: int) -> Any:
    """Joins the results of the chunks, without the rows of the last that are repeats."""
    return namespace(last).concatenate([*head, last[-batch % size * len(last) // size :]])


def _on_threads(run: Callable[[Any], list[Any]], x: Any, plan: _Plan) -> list[Any]:
    """XLA runs the calls of one thread in turn, and those of several at once."""

    def finish(start: int) -> list[Any]:
        return jax.block_until_ready(run(x[start : start + plan.size]))

    starts = _starts(len(x), plan.size).tolist()
    # Otherwise every thread would compile.
    parts = [] if plan.is_compiled else [finish(0)]
    plan.is_compiled = True
    try:
        others = _THREADS.map(finish, starts[len(parts) :])
    except RuntimeError:  # Python closes every pool when the main thread ends, though others may run on.
        others = map(finish, starts[len(parts) :])
    return [_joined(head, last, len(x), plan.size) for *head, last in zip(*parts, *others, strict=True)]


def _in_a_loop(run: Callable[[Any], list[Any]], x: Any, plan: _Plan) -> list[Any]:
    def with_code(start: jax.Array) -> Any:
        with faults.collecting() as collector:
            return run(lax.dynamic_slice_in_dim(x, start, plan.size)), collector.code

    stacks, codes = lax.map(with_code, _starts(len(x), plan.size))
    results = [_joined([lax.collapse(y[:-1], 0, 2)], y[-1], len(x), plan.size) for y in stacks]
    return faults.settle(None if codes is None else codes.max(), results)
