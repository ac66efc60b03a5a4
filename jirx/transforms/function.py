"""Turns a program into a pure JAX function."""

import collections
import functools
import logging
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jirx import ir
from jirx.core import faults
from jirx.core.registry import unsupported
from jirx.core.static import WIDE_DTYPES, detached, finished, narrowed, paddle_dtypes
from jirx.distributed.explicit import (
    auto_form,
    batch_layout,
    explicit_meshes,
    layout_of,
    on_auto_axes,
    retyped,
)
from jirx.distributed.placement import Splits
from jirx.errors import InputError, UnsupportedOpError
from jirx.lowering.boundary import bind_inputs, checked_array, pack_outputs
from jirx.lowering.interpreter import static_demand
from jirx.lowering.regions.direct import DirectCalls, OneRegion
from jirx.lowering.staging import StagedBlock
from jirx.lowering.values import unwrapped
from jirx.transforms.loop_cleanup import has_slice_sizes, without_slice_sizes
from jirx.transforms.ragged import carry_sequences

Arrays = Mapping[str, Any]
_ForShapes = tuple[StagedBlock, DirectCalls]
# How many sets of input shapes stay compiled. The least recently used goes first.
COMPILED_SHAPES = 64
_recent_lock = threading.Lock()


class Lowered:
    """A program as the function `(params, state, *inputs, key=None) -> (outputs, state)`."""

    def __init__(self, program: ir.Program) -> None:
        if missing := unsupported(program):
            raise UnsupportedOpError(missing)
        self.program = program = carry_sequences(program)
        ops = tuple(op for op in program.ops if op.name not in ir.BOUNDARY_OPS)
        args = (*program.parameters.values(), *program.inputs.values())
        block = ir.Block(args, ops, (*program.outputs.values(), *program.updates.values()))
        self._new_staged = functools.partial(StagedBlock, block, static_demand(ops))
        self._recent: collections.OrderedDict[Hashable, _ForShapes] = collections.OrderedDict()
        results = (value for op in program.walk() for value in ir.values_in(op.results))
        self._is_wide = any(value.dtype in WIDE_DTYPES for value in results)
        # A batch size alone takes few values.
        self._has_open_sizes = any(x.shape is None or None in x.shape[1:] for x in program.inputs.values())
        self._wide_weights = [
            (index, name)
            for index, (name, v) in enumerate(program.parameters.items())
            if v.dtype in WIDE_DTYPES
        ]

    def __call__(
        self, params: Arrays, state: Arrays, /, *args: Any, key: jax.Array | None = None, **kwargs: Any
    ) -> tuple[Any, dict[str, Any]]:
        weights = self.weights_in({**state, **params})
        outputs, updates = finished(self.run(weights, bind_inputs(self.program, args, kwargs), key), weights)
        # The caller may refill a NumPy array, so one that the program leaves alone is not passed on.
        kept = {name: np.array(x) for name, x in state.items() if isinstance(x, np.ndarray)}
        return outputs, {**state, **kept, **updates}

    def weights_in(self, arrays: Arrays) -> list[Any]:
        """Returns the arrays of the program's parameters, in order, after checking their shapes."""
        weights = []
        for name, value in self.program.parameters.items():
            if name not in arrays:
                raise InputError(f"neither params nor state has {name!r}")
            x = arrays[name]
            if isinstance(value.type, ir.TensorType):
                if isinstance(x, int | float):  # Such as a new learning rate.
                    x = np.full((1,) * value.type.rank, x, value.dtype)
                elif not isinstance(x, jax.Array):
                    x = checked_array(x, repr(name))
                if not value.type.admits(x.shape):
                    raise InputError(f"{name!r} must be {value.type.describe()}, not of shape {x.shape}")
            weights.append(x)
        return weights

    def _staged(self, shapes: Hashable) -> _ForShapes:
        with _recent_lock:
            if shapes not in self._recent:
                self._recent[shapes] = self._new_staged(), DirectCalls()
            self._recent.move_to_end(shapes)
            if len(self._recent) > COMPILED_SHAPES:
                # Otherwise its code waits for the cycle collector, which may take hundreds of sizes.
                _, (oldest, _) = self._recent.popitem(last=False)
                oldest.first_stage.clear_cache()
            return self._recent[shapes]

    def run(self, weights: list[Any], inputs: list[Any], key: jax.Array | None) -> tuple[Any, dict[str, Any]]:
        """Returns the outputs and the written persistables, given arrays that have been checked."""
        if meshes := explicit_meshes((*inputs, *weights[:1])):
            return self._run_for_explicit(meshes[0], auto_form(meshes[0]), weights, inputs, key)
        given, shapes = [*weights, *inputs], tuple([x.shape for x in inputs])
        staged, direct = self._staged(shapes)
        try:
            with paddle_dtypes(self._is_wide) as handed_back:
                for index, name in self._wide_weights:
                    given[index] = narrowed(given[index], f"the weight {name!r}")
                if (types := direct.types_of(given, key)) and types not in direct:
                    traced = staged.first_stage.trace(given, key)
                    direct[types] = OneRegion.of(traced, given, self._has_open_sizes)
                    if direct[types]:
                        staged.first_stage.clear_cache()  # The trace is many small objects, and a table one.
                first = (direct.get(types) or staged.first_stage)(given, key)
                if staged.is_whole(first):
                    results, code = finished(first[1], inputs), first[2]
                else:
                    results, code = staged.resume(first, given, key)
                    results = detached(list(map(unwrapped, results)), given)
                results = handed_back(faults.settle(code, results))
        except InputError as error:
            if self._with_open_slices:
                return self._with_open_slices.run(weights, inputs, key)
            fed = ", ".join(f"{n!r} of shape {s}" for n, s in zip(self.program.inputs, shapes, strict=True))
            raise InputError(f"{error} (with input {fed})" if fed else str(error)) from error.__cause__
        if not self.program.updates:
            return pack_outputs(self.program, results, inputs), {}
        count = len(self.program.outputs)
        updates = dict(zip(self.program.updates, results[count:], strict=True))
        return pack_outputs(self.program, results[:count], inputs), updates

    def _run_for_explicit(
        self,
        outer: Mesh | AbstractMesh,
        auto: Mesh | AbstractMesh,
        weights: list[Any],
        inputs: list[Any],
        key: jax.Array | None,
    ) -> tuple[Any, dict[str, Any]]:
        """Runs on the mesh `auto`, and brings the results back to the Explicit axes of `outer`."""
        outputs, updates = on_auto_axes(self.run, auto, weights, inputs, key)

        def leave(name: str, output: Any) -> Any:
            return jax.tree.map(lambda y: retyped(y, outer, self._output_layout(name, y, inputs)), output)

        names, named = list(self.program.outputs), dict(zip(self.program.parameters, weights, strict=True))
        outputs = leave(names[0], outputs) if len(names) == 1 else tuple(map(leave, names, outputs))
        return outputs, {n: retyped(x, outer, self._update_layout(n, named)) for n, x in updates.items()}

    def _output_layout(self, name: str, y: Any, inputs: Sequence[Any]) -> Splits:
        return batch_layout(y, inputs)

    def _update_layout(self, name: str, weights: Arrays) -> Splits:
        return layout_of(weights.get(name))

    @functools.cached_property
    def _with_open_slices(self) -> "Lowered | None":
        """The slower form to try after a fault, which may only be that a fixed-size slice was cut short."""
        if not any(map(has_slice_sizes, self.program.walk())):
            return None
        logging.getLogger(__name__).info(
            "a call that fails runs again with the sizes of its slices read from the data, "
            "as one may only have been cut short"
        )
        return Lowered(without_slice_sizes(self.program))


def to_jax(program: ir.Program) -> Lowered:
    """Returns the pure function `(params, state, *inputs, key=None) -> (outputs, state)` of a program.

    The program runs op for op as it is given: `optimize` is what adds the default passes.
    """
    return Lowered(program)
