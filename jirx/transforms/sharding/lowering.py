"""The function of a sharded program, which brings its arguments to the mesh."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jirx import ir
from jirx.distributed.arrays import put
from jirx.distributed.placement import Splits, spec_of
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
        self.check(inputs)
        outer = explicit_form(mesh, inputs)
        if outer is None:
            return super().run(weights, self._placed(inputs), key)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            weights, inputs, key = jax.tree.map(lambda x: retyped(x, mesh), (weights, inputs, key))
            outputs, updates = super().run(weights, self._placed(inputs), key)
        leaves, structure = jax.tree.flatten(outputs)
        names = list(self.program.outputs) if len(leaves) == len(self.program.outputs) else [""] * len(leaves)
        leaves = [
            retyped(y, outer, self._output_layout(n, y, inputs)) for n, y in zip(names, leaves, strict=True)
        ]
        updates = {name: retyped(x, outer, self.plan.stored.get(name, ())) for name, x in updates.items()}
        return structure.unflatten(leaves), updates

    def check(self, inputs: Sequence[Any]) -> None:
        """Raises unless the devices can share each input equally."""
        for (name, splits), x in zip(self.plan.inputs.items(), inputs, strict=True):
            check_input(name, splits, self.plan.mesh, x.shape)

    def _placed(self, inputs: Sequence[Any]) -> list[Any]:
        """Sends each input of a direct call to its shards. In a trace, the program's constraints do that."""
        if not is_direct_call():
            return list(inputs)
        shardings = [NamedSharding(self.plan.mesh, spec_of(splits)) for splits in self.plan.inputs.values()]
        with jax.enable_x64(True):
            return [put(x, sharding) for x, sharding in zip(inputs, shardings, strict=True)]

    def _output_layout(self, name: str, y: Any, inputs: Sequence[Any]) -> Splits:
        """The layout that was asked for, or that of the batch if the output is as long."""
        if name in self.plan.outputs:
            return self.plan.outputs[name]
        pairs = zip(self.plan.inputs.values(), inputs, strict=True)
        return next((splits[:1] for splits, x in pairs if any(splits[:1]) and x.shape[:1] == y.shape[:1]), ())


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
