"""Decides when a direct call on the CPU takes code that many sizes share, in place of compiling its own."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import jax

from jirx import ir
from jirx.ops.static import as_results, is_direct_call
from jirx.transforms.boundary import pack_outputs
from jirx.transforms.buckets import Bucket, Range
from jirx.transforms.chunking import Chunked
from jirx.transforms.lowering import COMPILED_SHAPES

# Sharing starts once this many sizes in a row were compiled for a single call.
_WASTED_COMPILATIONS = 2
# A size gets its own code once its padding has cost about as much as a compilation. Each call counts for at
# least a hundredth of that.
_FLOPS_OF_COMPILING = 1e11
_SMALLEST_BUCKET = 64
# Padding an input of more elements would take too much memory.
_LARGEST_INPUT = 1 << 23


@dataclasses.dataclass
class _Use:
    """What has happened with one set of open sizes."""

    sizes: tuple[int, ...]
    calls: int = 0
    wasted_flops: float = 0
    has_own_code: bool = False


class Sharing(Chunked):
    """A lowered program that stops compiling for each size when the sizes keep changing."""

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        types: list[Any] = [value.type for value in program.inputs.values()]
        # Each open size but the batch, as an input and an axis.
        self._open = [(i, a) for i, t in enumerate(types) for a, n in enumerate(t.shape) if a and n is None]
        if program.updates or any(type.ragged for type in types):
            self._open = []
        self._use = functools.lru_cache(4096)(_Use)
        self._compiled_last: list[_Use] = []
        self._is_sharing = False
        self._varied: set[int] = set()
        self._promotions = 0
        # A feature pyramid adds halved and doubled images, which fit only if the sizes are multiples of 32.
        self._steps = [1, 32]
        self._buckets: dict[Any, Bucket | None] = {}

    def run(self, weights: list[Any], inputs: list[Any], key: jax.Array | None) -> tuple[Any, dict[str, Any]]:
        if not self._open or not is_direct_call():
            return super().run(weights, inputs, key)
        use = self._use(tuple([inputs[i].shape[axis] for i, axis in self._open]))
        use.calls += 1
        if not use.has_own_code:
            for last in self._compiled_last:
                pairs = zip(self._open, use.sizes, last.sizes, strict=True)
                self._varied |= {axis for (_, axis), size, other in pairs if size != other}
            self._is_sharing |= [last.calls for last in self._compiled_last] == [1] * _WASTED_COMPILATIONS
            if self._is_sharing and (outputs := self._run_shared(weights, inputs, use)):
                return pack_outputs(self.program, outputs), {}
            use.has_own_code = True
            self._compiled_last = [*self._compiled_last, use][-_WASTED_COMPILATIONS:]
        return super().run(weights, inputs, key)

    def _run_shared(self, weights: list[Any], inputs: list[Any], use: _Use) -> list[Any] | None:
        given = {
            (axis, n) for (_, axis), n in zip(self._open, use.sizes, strict=True) if axis in self._varied
        }
        sizes = dict(sorted(given))
        if len(sizes) < len(given) or min(sizes.values(), default=0) < 2:
            return None
        if any(x.size > _LARGEST_INPUT or not jax.typeof(x).sharding.mesh.empty for x in inputs):
            return None
        was_wide = jax.enable_x64.value
        with jax.enable_x64(was_wide or self._is_wide):
            bucket = self._bucket(weights, inputs, sizes)
            if not bucket or self._is_worth_compiling(use, bucket, sizes):
                return None
            outputs = bucket.run(weights, inputs, tuple(sizes.values()))
        return outputs if was_wide or not outputs else as_results(outputs)

    def _is_worth_compiling(self, use: _Use, bucket: Bucket, sizes: dict[int, int]) -> bool:
        waste = bucket.flops * (1 - math.prod(n / bucket.ranges[axis].high for axis, n in sizes.items()))
        use.wasted_flops += max(waste, _FLOPS_OF_COMPILING / 100)
        # More sizes than stay compiled would push each other out, and be compiled again and again.
        if use.wasted_flops > _FLOPS_OF_COMPILING and self._promotions < COMPILED_SHAPES // 2:
            self._promotions += 1
            return True
        return waste > _FLOPS_OF_COMPILING

    def _bucket(self, weights: list[Any], inputs: list[Any], sizes: dict[int, int]) -> Bucket | None:
        """Returns the cheapest bucket so far that holds these sizes, or else a new one."""
        others = (n for x in inputs for axis, n in enumerate(x.shape) if axis not in sizes)
        kind = jax.enable_x64.value, tuple(sizes), *others
        fitting = [bucket for (of, _), bucket in self._buckets.items() if bucket and of == kind]
        if fitting := [b for b in fitting if all(n in b.ranges[axis] for axis, n in sizes.items())]:
            return min(fitting, key=lambda bucket: bucket.flops)
        for step in [step for step in self._steps if not any(n % step for n in sizes.values())]:
            ranges = {axis: _range(n, step) for axis, n in sizes.items()}
            if (key := (kind, tuple(ranges.values()))) not in self._buckets:
                bucket = None
                # Whatever stops a trace with symbolic sizes, the size's own code works or raises properly.
                with contextlib.suppress(Exception):
                    bucket = Bucket(self.program, weights, inputs, ranges)
                # A new dict, because another thread may be reading the old one.
                self._buckets = dict([*self._buckets.items(), (key, bucket)][-COMPILED_SHAPES:])
                if bucket:
                    self._steps = sorted(self._steps, key=lambda other: other != step)
                    return bucket
        return None


def _range(size: int, step: int) -> Range:
    """Reaches from a power of two down to a quarter of it. The smallest bucket holds all that is smaller."""
    high = max(1 << (size - 1).bit_length(), _SMALLEST_BUCKET)
    return Range(high // 4 + step if high > _SMALLEST_BUCKET else max(step, 2), high, step)
