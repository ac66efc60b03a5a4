"""Paddle's placements, one for each mesh axis, and JAX's specs, which list mesh axes for each dimension."""

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from jirx.distributed.mesh import check_axes
from jirx.errors import InputError

# For each dimension of a tensor, the mesh axes that split it, the major one first.
Splits = tuple[tuple[str, ...], ...]
AxisSizes = Mapping[str, int]


class ReduceType(enum.Enum):
    """How the parts of a Partial tensor combine. JAX holds only sums."""

    kRedSum, kRedMax, kRedMin, kRedProd, kRedAvg, kRedAny, kRedAll = range(7)


class Placement:
    """What one mesh axis does to a tensor. Placements compare by value."""

    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicated(self) -> bool:
        return isinstance(self, Replicate)

    def is_partial(self) -> bool:
        return isinstance(self, Partial)


@dataclasses.dataclass(frozen=True)
class Replicate(Placement):
    """Every device along the axis holds the same data."""


@dataclasses.dataclass(frozen=True)
class Partial(Placement):
    """The tensor is the sum of what the devices along the axis hold."""

    reduce_type: ReduceType = ReduceType.kRedSum


@dataclasses.dataclass(frozen=True, repr=False)
class Shard(Placement):
    """The axis splits dimension `dim` into equal blocks.

    Attributes:
      dim: The tensor's dimension.
      shard_order: Where several axes split one dimension (a co-shard), the lowest order makes the first cut.
        Equal orders follow the mesh.
      split_factor: Each device takes one block from each of this many parts. A JAX array holds only 1.
    """

    dim: int
    _: dataclasses.KW_ONLY
    shard_order: int = 0
    split_factor: int = 1

    def get_dim(self) -> int:
        return self.dim

    def get_co_shard_order(self) -> int:
        return self.shard_order

    def get_split_factor(self) -> int:
        return self.split_factor

    def __repr__(self) -> str:
        order = f", shard_order={self.shard_order}" if self.shard_order else ""
        factor = f", split_factor={self.split_factor}" if self.split_factor != 1 else ""
        return f"Shard(dim={self.dim}{order}{factor})"


# How a user says where a tensor lies.
Layout = Sequence[Placement] | PartitionSpec


def splits_of(spec: PartitionSpec, rank: int) -> Splits:
    """Returns the mesh axes of each of `rank` dimensions."""
    entries = (*spec.partitions, *[None] * (rank - len(spec)))
    return tuple((entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries)


def spec_of(splits: Splits) -> PartitionSpec:
    """The inverse of `splits_of`."""
    return PartitionSpec(*(axes or None for axes in splits))


def device_count(axes: Sequence[str], sizes: AxisSizes) -> int:
    """Returns the number of blocks into which these axes cut a dimension."""
    return math.prod(sizes[axis] for axis in axes)


def to_spec(layout: Layout, sizes: AxisSizes, shape: Sequence[Any], what: str) -> PartitionSpec:
    """Returns the spec of a layout, after checking that it suits the mesh and a tensor of `shape`."""
    try:
        spec = layout if isinstance(layout, PartitionSpec) else _from_placements(layout, sizes, len(shape))
        if len(spec) > len(shape) or PartitionSpec.UNCONSTRAINED in spec.partitions:
            raise InputError(f"{spec} does not describe a tensor of rank {len(shape)}")
        splits = splits_of(spec, len(shape))
        check_axes([axis for axes in (*splits, spec.unreduced) for axis in axes], list(sizes))
    except InputError as error:
        raise InputError(f"cannot shard {what}: {error}") from None
    check_divides(splits, sizes, shape, what)
    return spec


def check_divides(splits: Splits, sizes: AxisSizes, shape: Sequence[Any], what: str) -> None:
    """Raises unless every known size of `shape` is cut into equal blocks."""
    for dim, (size, axes) in enumerate(zip(shape, splits, strict=True)):
        if isinstance(size, int) and size % (count := device_count(axes, sizes)) != 0:
            raise InputError(
                f"cannot shard {what}: dimension {dim} has size {size}, which does not divide evenly over "
                f"the {count} devices of mesh axes {list(axes)}. JAX holds no uneven shards, so it must "
                f"be divisible by {count}"
            )


def _from_placements(layout: Sequence[Placement], sizes: AxisSizes, rank: int) -> PartitionSpec:
    if not isinstance(layout, list | tuple) or not all(isinstance(item, Placement) for item in layout):
        raise InputError(f"expected a list of placements or a PartitionSpec, not {layout!r}")
    if len(layout) != len(sizes):
        raise InputError(f"the mesh axes {list(sizes)} need one placement each, but got {list(layout)}")
    cuts: list[list[tuple[int, int, str]]] = [[] for _ in range(rank)]
    unreduced = set()
    for position, (axis, placement) in enumerate(zip(sizes, layout, strict=True)):
        if isinstance(placement, Shard):
            _check_shard(placement, rank)
            cuts[placement.dim].append((placement.shard_order, position, axis))
        elif isinstance(placement, Partial):
            if placement.reduce_type != ReduceType.kRedSum:
                raise InputError(f"JAX holds only partial sums, not {placement}")
            unreduced.add(axis)
    splits = tuple(tuple(axis for *_, axis in sorted(cut)) for cut in cuts)
    return spec_of(splits).update(unreduced=frozenset(unreduced))


def _check_shard(shard: Shard, rank: int) -> None:
    if not -rank <= shard.dim < rank:
        raise InputError(f"{shard} is out of range for a tensor of rank {rank}")
    if shard.split_factor != 1:
        raise InputError(
            f"JAX gives each device one block of a dimension, so it cannot hold {shard}. Reshape that "
            f"dimension to ({shard.split_factor}, -1) and shard the second, for the same blocks"
        )


def to_placements(spec: PartitionSpec, axis_names: Sequence[str]) -> list[Placement]:
    """Returns one placement for each mesh axis.

    >>> to_placements(PartitionSpec(None, ("y", "x")), ["x", "y", "z"])
    [Shard(dim=1, shard_order=1), Shard(dim=1), Replicate()]
    """
    found: dict[str, Placement] = dict.fromkeys(spec.unreduced, Partial())
    for dim, axes in enumerate(splits_of(spec, len(spec))):
        found.update({axis: Shard(dim, shard_order=order) for order, axis in enumerate(axes)})
    return [found.get(axis, Replicate()) for axis in axis_names]
