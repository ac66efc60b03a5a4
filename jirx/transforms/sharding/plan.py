"""Turns the options of `Model.shard` into a layout for every input and weight."""

import dataclasses
import difflib
import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax.sharding import AxisType, Mesh, PartitionSpec

from jirx import ir
from jirx.distributed.mesh import AnyMesh, as_jax_mesh, check_axes
from jirx.distributed.placement import (
    Layout,
    Placement,
    Splits,
    check_divides,
    device_count,
    splits_of,
    to_spec,
)
from jirx.errors import InputError
from jirx.transforms.sharding.annotations import recorded_layouts, recorded_mesh
from jirx.transforms.sharding.tensor_parallel import split_dims

# A layout for each name or pattern, one layout for everything, or a list of layouts by position.
Rules = Mapping[str | re.Pattern[str], Layout] | Layout | Sequence[Layout] | None
Axes = str | Sequence[str]
Shapes = Mapping[str, Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Plan:
    """Where the values of a program lie.

    Attributes:
      mesh: The devices, with Auto axes.
      inputs: The layout of each input, except the ragged ones, which stay whole.
      stored: The layout in which each weight is kept and updated.
      in_use: The layout in which ops read each weight. It differs for one that is fully sharded.
      outputs: The layouts that were asked for. XLA chooses the others.
      annotations: Whether the layouts that the file records are imposed.
    """

    mesh: Mesh
    inputs: Mapping[str, Splits]
    stored: Mapping[str, Splits]
    in_use: Mapping[str, Splits]
    outputs: Mapping[str, Splits]
    annotations: bool


def make_plan(
    program: ir.Program,
    weights: Shapes,
    mesh: AnyMesh | None,
    *,
    inputs: Rules = None,
    params: Rules = None,
    outputs: Rules = None,
    fully_sharded: bool | Axes = False,
    tensor_parallel: Axes = (),
    annotations: bool = True,
) -> Plan:
    """Returns the plan for a program whose weights have these shapes. `jirx.sharded.shard` lists options."""
    mesh = as_jax_mesh(recorded_mesh(program) if mesh is None else mesh, AxisType.Auto)
    recorded = recorded_layouts(program, mesh) if annotations else {}

    def recorded_for(values: Mapping[str, ir.Value]) -> dict[str, Splits]:
        return {name: recorded[value] for name, value in values.items() if value in recorded}

    chosen = recorded_for(program.parameters)
    chosen |= _tensor_parallel(program, weights, mesh, _axes(tensor_parallel, mesh))
    chosen |= _matched(params, weights, mesh, "parameter")
    chosen = _accumulators(program, weights, chosen) | chosen
    in_use = {name: chosen.get(name, ((),) * len(shape)) for name, shape in weights.items()}

    types = {name: value.type for name, value in program.inputs.items()}
    shapes: Shapes = {n: t.shape for n, t in types.items() if isinstance(t, ir.TensorType) and not t.ragged}
    given = recorded_for(program.inputs) | _matched(inputs, shapes, mesh, "input")
    batched = _batched(shapes)
    # Inputs with no rule follow the first that has one, or take the axes that the weights leave free.
    taken = {axis for splits in in_use.values() for axes in splits for axis in axes}
    free = () if recorded else tuple(axis for axis in mesh.axis_names if axis not in taken)
    batch_axes = next((given[name][0] for name in batched if name in given), free)
    layouts = {
        name: given.get(name)
        or tuple(batch_axes * (name in batched and not dim) for dim in range(len(shape)))
        for name, shape in shapes.items()
    }

    stored = in_use
    if fully_sharded:
        axes = batch_axes if fully_sharded is True else _axes(fully_sharded, mesh)
        if not axes:
            raise InputError(
                "fully_sharded=True uses the axes that split the batch, but none does: name the axes"
            )
        stored = {name: _spread(in_use[name], shape, axes, mesh) for name, shape in weights.items()}
    for name, shape in shapes.items():
        check_input(name, layouts[name], mesh, shape)
    for name, shape in weights.items():
        check_divides(stored[name], mesh.shape, shape, f"parameter {name!r}")
    wanted = _matched(outputs, {name: y.shape or () for name, y in program.outputs.items()}, mesh, "output")
    return Plan(mesh, layouts, stored, in_use, wanted, annotations)


def check_input(name: str, splits: Splits, mesh: Mesh, shape: Sequence[Any]) -> None:
    """Raises unless the devices can share an input equally."""
    is_batch = any(splits[:1]) and not any(splits[1:])
    check_divides(
        splits, mesh.shape, shape, f"the batch of input {name!r}" if is_batch else f"input {name!r}"
    )


def _axes(axes: Axes, mesh: Mesh) -> tuple[str, ...]:
    if not isinstance(axes, str | list | tuple):
        raise TypeError(f"expected the name of a mesh axis, or a list of them, not {axes!r}")
    axes = (axes,) if isinstance(axes, str) else tuple(axes)
    check_axes(axes, mesh.axis_names)
    return axes


def _batched(shapes: Shapes) -> list[str]:
    """Names the inputs whose first size is open, or else those whose first size is the first input's."""
    firsts = {name: shape[0] for name, shape in shapes.items() if shape}
    batch = None if None in firsts.values() else next(iter(firsts.values()), None)
    return [name for name, size in firsts.items() if size == batch]


def _matched(rules: Rules, shapes: Shapes, mesh: Mesh, kind: str) -> dict[str, Splits]:
    """Returns the layout of each name that a rule matches. The first rule to match a name holds."""
    layouts = {}
    for pattern, layout in _pairs(rules, shapes, kind):
        names = [name for name in shapes if _matches(pattern, name)]
        if not names:
            near = difflib.get_close_matches(str(pattern), shapes) or list(shapes)[:5]
            raise InputError(f"the rule {pattern!r} matches no {kind}. Some of the names are {near}")
        for name in (name for name in names if name not in layouts):
            spec = to_spec(layout, mesh.shape, shapes[name], f"{kind} {name!r}")
            if spec.unreduced:
                raise InputError(f"{kind} {name!r} cannot be Partial: a model takes and gives whole sums")
            layouts[name] = splits_of(spec, len(shapes[name]))
    return layouts


def _pairs(rules: Any, shapes: Shapes, kind: str) -> Iterable[tuple[Any, Layout]]:
    if rules is None or isinstance(rules, Mapping):
        return (rules or {}).items()
    if not isinstance(rules, list | tuple | PartitionSpec):
        raise TypeError(f"expected placements, a PartitionSpec, or a dict of those by {kind}, not {rules!r}")
    if isinstance(rules, PartitionSpec) or any(isinstance(item, Placement) for item in rules):
        return [(name, rules) for name, shape in shapes.items() if shape]
    if len(rules) != len(shapes):
        raise InputError(f"got {len(rules)} layouts for the {kind}s {list(shapes)}")
    return zip(shapes, rules, strict=True)


def _matches(pattern: str | re.Pattern[str], name: str) -> bool:
    if isinstance(pattern, re.Pattern):
        return bool(pattern.fullmatch(name))
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _tensor_parallel(
    program: ir.Program, weights: Shapes, mesh: Mesh, axes: tuple[str, ...]
) -> dict[str, Splits]:
    if not axes:
        return {}
    count = device_count(axes, mesh.shape)
    if not (dims := split_dims(program, count)):
        raise InputError(
            f"tensor_parallel found no attention or MLP block that {count} devices can share equally"
        )
    return {name: tuple(axes * (i == dim) for i in range(len(weights[name]))) for name, dim in dims.items()}


def _accumulators(program: ir.Program, weights: Shapes, chosen: Mapping[str, Splits]) -> dict[str, Splits]:
    """Gives the moments of a training program's optimizer the layout of the weight that they belong to."""
    names = {value: name for name, value in program.parameters.items()}
    layouts: dict[str, Splits] = {}
    for op in (op for op in program.ops if "param" in op.arguments):
        # A merged optimizer takes lists, in which the same position belongs together.
        columns = [list(ir.values_in(nest)) for nest in op.arguments.values()]
        for position, param in enumerate(ir.values_in(op["param"])):
            if (name := names.get(param)) and name in chosen:
                beside = (names.get(column[position]) for column in columns if position < len(column))
                layouts |= {
                    other: chosen[name] for other in beside if other and weights[other] == weights[name]
                }
    return layouts


def _spread(splits: Splits, shape: Sequence[int], axes: Sequence[str], mesh: Mesh) -> Splits:
    """Adds each of `axes` to the dimension with the largest blocks that it divides, if there is one."""
    spread = list(splits)
    for axis in (axis for axis in axes if not any(axis in used for used in splits)):
        blocks = [size // device_count(used, mesh.shape) for size, used in zip(shape, spread, strict=True)]
        fitting = [dim for dim, size in enumerate(blocks) if size % mesh.shape[axis] == 0]
        if fitting:
            spread[max(fitting, key=blocks.__getitem__)] += (axis,)
    return tuple(spread)
