"""Keeps the fixed weights of a region in one array, each in the layout that its kernel reads.

A pass puts `pack_weights` before the region, where it runs once for each model, and `unpack_weight` in its
body. The kernels read the weight where it lies. The body, which has no other copy, undoes the packing.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jirx.core.registry import op
from jirx.core.signatures import Ints, Tensor, Tensors
from jirx.core.static import ALIGNMENT, aligned_bytes
from jirx.kernels.products.panels import Packed, Packing, pieces
from jirx.kernels.views import View, dense_strides, rounded_up
from jirx.lowering.regions.planner import Planner
from jirx.lowering.regions.rules import rule


class Place(NamedTuple):
    """Where a weight lies in the array, and the fields of its `Packing` if it has one."""

    start: int
    shape: Ints
    packing: tuple[Any, ...]

    @property
    def stored_shape(self) -> Ints:
        return Packing(*self.packing).packed_shape(self.shape) if self.packing else self.shape

    @property
    def next_start(self) -> int:
        return rounded_up(self.start + math.prod(self.stored_shape), ALIGNMENT // 4)

    def stored(self, packed: Any) -> Any:
        return packed[self.start : self.start + math.prod(self.stored_shape)].reshape(self.stored_shape)


@op(folds=True, internal=True)
def pack_weights(weights: Tensors, places: Any) -> np.ndarray:
    """Lays out weights, which must be static, at their places."""
    packed = aligned_bytes(4 * Place(*places[-1]).next_start, np.zeros).view(np.float32)
    for weight, place in zip(weights, (Place(*fields) for fields in places), strict=True):
        out = place.stored(packed)
        for part, where in (
            pieces(Packing(*place.packing).matrices(weight), out) if place.packing else [(weight, out)]
        ):
            where[...] = part
    return packed


@op(internal=True)
def unpack_weight(packed: Tensor, place: Any) -> Tensor:
    """Returns one of the weights of `pack_weights`."""
    place = Place(*place)
    return (
        Packing(*place.packing).unpacked(place.stored(packed), place.shape)
        if place.packing
        else place.stored(packed)
    )


@rule("unpack_weight")
def _in_place(planner: Planner, packed: Any, place: Any) -> View | Packed:
    place, whole = Place(*place), planner.tensor(packed)
    view = whole.strided(shape := place.stored_shape, dense_strides(shape), place.start)
    return Packed(view, place.shape, Packing(*place.packing)) if place.packing else view
