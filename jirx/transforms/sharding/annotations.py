"""The placements that a PIR file records in the types of its values."""

import numpy as np
from jax.sharding import Mesh

from jirx import ir
from jirx.distributed import ProcessMesh
from jirx.distributed.placement import Splits
from jirx.errors import InputError


def annotated(program: ir.Program) -> dict[ir.Value, ir.Distribution]:
    """Returns the distribution of each value that has one."""
    values = (value for op in program.walk() for value in ir.values_in(op.results))
    types = {value: value.type for value in values if isinstance(value.type, ir.TensorType)}
    return {value: type.distribution for value, type in types.items() if type.distribution}


def recorded_mesh(program: ir.Program) -> ProcessMesh:
    """Returns the one mesh of a program's annotations."""
    meshes = {
        ProcessMesh(np.reshape(found.process_ids, found.mesh_shape), found.axis_names)
        for found in annotated(program).values()
    }
    if len(meshes) != 1:
        raise InputError(
            f"the program is annotated with {len(meshes)} meshes, so shard needs one to be given"
        )
    return meshes.pop()


def recorded_layouts(program: ir.Program, mesh: Mesh) -> dict[ir.Value, Splits]:
    """Returns the annotated layouts on a mesh with the same axis names. Partial values are left to XLA.

    An input or a weight with no annotation takes that of the first `shard_tensor` of it.
    """
    distributions = annotated(program)
    if len({found.process_ids for found in distributions.values()}) > 1:
        raise InputError(
            "the program's annotations put its values on different sets of processes, as a pipeline does, "
            "but XLA runs a program on one: pass annotations=False"
        )
    layouts: dict[ir.Value, Splits] = {}
    for value, found in distributions.items():
        splits = tuple((found.axis_names[axis],) if axis >= 0 else () for axis in found.dims_mapping)
        if missing := {axis for axes in splits for axis in axes} - set(mesh.axis_names):
            raise InputError(
                f"the program's annotations use the axes {sorted(missing)}, but the mesh has "
                f"{list(mesh.axis_names)}: name its axes so, or pass annotations=False"
            )
        if not found.partial_axes and len(splits) == value.rank:
            layouts[value] = splits
    boundary = {*program.inputs.values(), *program.parameters.values()}
    for op in program.ops:
        if op.name == "assign" and op["x"] in boundary and op.result in layouts:
            layouts.setdefault(op["x"], layouts[op.result])
    return layouts
