"""The layout in which a product reads its right factor: in panels, each as wide as a tile."""

import math
from typing import Any, NamedTuple

import numpy as np

from jirx.kernels import elementwise
from jirx.kernels.pending import Tensor, dense, require_floats, stored
from jirx.kernels.plans import Plan
from jirx.kernels.views import Shape, View, divided_up, remembered


class Packing(NamedTuple):
    """Takes a weight to `[groups, panels, taps, depth, width]`. The last panel may have columns to spare.

    The weight is `[groups * columns, depth, *window]` if `columns_first`, and otherwise
    `[groups * depth, columns, *window]`.
    """

    columns_first: bool
    groups: int
    width: int

    def _sizes(self, shape: Shape) -> tuple[Shape, Shape]:
        """The weight's shape with its groups apart, and the order of `[groups, taps, depth, columns]`."""
        apart = self.groups, shape[0] // self.groups, shape[1], math.prod(shape[2:])
        return apart, (0, 3, 2, 1) if self.columns_first else (0, 3, 1, 2)

    def matrices(self, weight: Any) -> Any:
        apart, order = self._sizes(weight.shape)
        return weight.reshape(apart).transpose(order)

    @remembered
    def packed_shape(self, shape: Shape) -> Shape:
        apart, order = self._sizes(shape)
        groups, taps, depth, columns = (apart[axis] for axis in order)
        return groups, divided_up(columns, self.width), taps, depth, self.width

    def unpacked(self, packed: Any, shape: Shape) -> Any:
        """The weight that was packed."""
        apart, order = self._sizes(shape)
        joined = packed.transpose(0, 2, 3, 1, 4).reshape(packed.shape[0], *packed.shape[2:4], -1)
        return joined[..., : apart[order[-1]]].transpose(np.argsort(order)).reshape(shape)


def pieces(matrices: Any, packed: Any) -> list[tuple[Any, Any]]:
    """Pairs the parts of `[*groups, taps, depth, columns]` with where they go, for arrays and views alike."""
    *groups, columns = matrices.shape
    width, last = packed.shape[-1], len(groups)
    leading, whole = (slice(None),) * last, columns // width
    order = (*range(last - 2), last, last - 2, last - 1, last + 1)
    pairs = []
    for first, count, size in ((0, whole, width), (whole, 1, columns % width)):
        if count and size:
            part = matrices[(*leading, slice(first * width, first * width + count * size))]
            place = packed[(*leading[2:], slice(first, first + count), *leading[:2], slice(size))]
            pairs.append((part.reshape((*groups, count, size)).transpose(order), place))
    return pairs


class Packed(NamedTuple):
    """A weight of `shape` that was packed ahead."""

    panels: View
    shape: Shape
    packing: Packing
    dtype: str = "float32"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def unpacked(self, plan: Plan) -> View:
        weight = View.fresh(self.shape)
        for part, place in pieces(self.packing.matrices(weight), self.panels):
            elementwise.copy(plan, place, part)
        return weight


def panels_of(plan: Plan, weight: Tensor | Packed, packing: Packing, rows: int) -> View:
    """Returns the panels of a weight, by which `rows` rows will be multiplied."""
    if isinstance(weight, Packed):
        if weight.packing == packing:
            return weight.panels
        weight = weight.unpacked(plan.plan_for(weight.panels))
    require_floats(weight)
    plan = plan.plan_for(weight) if isinstance(weight, View) else plan
    view = stored(plan, weight) if weight.ndim == 2 else dense(plan, weight)
    return packed_now(plan, packing.matrices(view), packing.width, rows)


def packed_now(plan: Plan, matrices: View, width: int, rows: int) -> View:
    """Packs `[*groups, taps, depth, columns]` as a step of the plan, unless it can be read where it is."""
    *groups, taps, depth, columns = matrices.shape
    shape, rank = (*groups, divided_up(columns, width), taps, depth, width), matrices.ndim + 1
    # Rows that lie far apart are slow to read, which a copy makes up for only if they are read often.
    if matrices.column_stride == 1 and columns % width == 0 and (rows <= 8 or columns == width):
        *outer, tap_stride, pitch, _ = matrices.strides
        return matrices.strided(shape, (*outer, width, tap_stride, pitch, 1))
    # With the taps next to the width, as they are in a filter, packing transposes plain matrices.
    order = (
        (*range(rank - 3), rank - 2, rank - 3, rank - 1)
        if (width != columns and depth == 1) or depth >= plan.lanes
        else None
    )
    packed = View.fresh(shape, order=order)
    for source, place in pieces(matrices, packed):
        elementwise.copy(plan, source, place)
    return packed
