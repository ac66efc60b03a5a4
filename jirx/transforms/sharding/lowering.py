"""The function of a sharded program, which brings its arguments to the mesh."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jirx import ir
from jirx.distributed.arrays import put, summed
from jirx.distributed.placement import Splits, spec_of, splits_of
from jirx.ops.static import is_direct_call
from jirx.transforms.lowering import Lowered
from jirx.transforms.pipeline import optimize
from jirx.transforms.sharding.constraints import follow_layouts, impose_annotations, impose_plan
from jirx.transforms.sharding.plan import Plan, check_input


class ShardedLowered(Lowered):
    """A program with a plan imposed on it. It runs on Auto axes, where XLA partitions any op."""

    def __init__(self, program: ir.Program, plan: Plan) -> None:
        super().__init__(follow_layouts(impose_plan(optimize(impose_annotations(program, plan)), plan)))
        self.plan = plan

    def run(self, weights: list[Any], inputs: list[Any], key: jax.Array | None) -> tuple[Any, dict[str, Any]]:
        mesh = self.plan.mesh
        outer = explicit_form(mesh, inputs)
        if outer is None:
            return super().run(weights, self._placed(inputs), key)
        arguments = jax.tree.map(summed, (weights, inputs, key))
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            weights, on_auto, key = jax.tree.map(lambda x: retyped(x, mesh), arguments)
            outputs, updates = super().run(weights, self._placed(on_auto), key)

        def leave(name: str, output: Any) -> Any:
            return jax.tree.map(lambda y: retyped(y, outer, self._output_layout(name, y, inputs)), output)

        names = list(self.program.outputs)
        outputs = leave(names[0], outputs) if len(names) == 1 else tuple(map(leave, names, outputs))
        return outputs, {
            name: retyped(x, outer, self.plan.stored.get(name, ())) for name, x in updates.items()
        }

    def input_shardings(self, inputs: Sequence[Any]) -> list[NamedSharding | None]:
        """Returns where each input goes, after checking that the devices can share it equally."""
        shardings: list[NamedSharding | None] = []
        for name, x in zip(self.program.inputs, inputs, strict=True):
            if (splits := self.plan.inputs.get(name)) is not None:
                check_input(name, splits, self.plan.mesh, x.shape)
            shardings.append(None if splits is None else NamedSharding(self.plan.mesh, spec_of(splits)))
        return shardings

    def _placed(self, inputs: Sequence[Any]) -> list[Any]:
        """Sends inputs to their shards. The program's constraints do that for those that a trace holds."""
        is_direct = is_direct_call()

        def place(x: Any, sharding: NamedSharding | None) -> Any:
            is_array = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
            return put(x, sharding) if sharding and (is_direct or is_array) else x

        with jax.enable_x64(True):
            return list(map(place, inputs, self.input_shardings(inputs)))

    def _output_layout(self, name: str, y: Any, inputs: Sequence[Any]) -> Splits:
        """The layout that was asked for, or else that of the batch if the output is as long."""
        if name in self.plan.outputs:
            return self.plan.outputs[name]
        for input_name, x in zip(self.program.inputs, inputs, strict=True):
            planned = self.plan.inputs.get(input_name, ())[:1]
            if any(planned) and x.shape[:1] == y.shape[:1]:
                # The caller's labels are likely to lie as the caller's batch does.
                given = splits_of(jax.typeof(x).sharding.spec, x.ndim)[:1]
                return given if any(given) else planned
        return ()


def explicit_form(mesh: Mesh, arrays: Sequence[Any] = ()) -> Mesh | None:
    """Returns `mesh` with the Explicit axes of the `jax.set_mesh` context or of an array, if any."""
    meshes: list[AbstractMesh] = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(x).sharding.mesh for x in arrays if isinstance(x, jax.Array)]
    found = next((other for other in meshes if other.explicit_axes and other.shape == mesh.shape), None)
    return None if found is None else Mesh(mesh.devices, mesh.axis_names, axis_types=found.axis_types)


def retyped(x: Any, mesh: Mesh, splits: Splits = ()) -> Any:
    """Moves an array to the same devices under other axis types. A tracer also needs its layout stated."""
    if not isinstance(x, jax.Array) or jax.typeof(x).sharding.mesh.shape != mesh.shape:
        return x
    if isinstance(x, jax.core.Tracer):
        explicit = tuple(tuple(axis for axis in axes if axis in mesh.explicit_axes) for axes in splits)
        return jax.sharding.reshard(x, NamedSharding(mesh, spec_of(explicit)))
    with jax.core.eval_context():
        return jax.device_put(x, x.sharding.update(mesh=mesh))  # type: ignore[attr-defined]
