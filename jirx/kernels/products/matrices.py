"""Plans `matmul`, with the kernel that suits its operands."""

import functools
from collections.abc import Sequence

import numpy as np

from jirx.kernels.machine.targets import Target
from jirx.kernels.pending import Pending, Tensor, produced, require_floats, side_by_side, stored
from jirx.kernels.plans import Plan
from jirx.kernels.products import thin
from jirx.kernels.products.general import Product, multiply
from jirx.kernels.products.panels import Packed, Packing, packed_now, panels_of
from jirx.kernels.products.tiles import (
    best_width,
)
from jirx.kernels.views import UncoveredError, View, divided_up

_MOST_ROWS_TO_PACK_IN_PASSING = 1024


def matrix_packing(shape: Sequence[int], is_transposed: bool, target: Target) -> Packing:
    return Packing(is_transposed, 1, best_width(shape[0 if is_transposed else 1], target))


def _is_packed_in_passing(left: View, matrix: View) -> bool:
    """Each block of rows then transposes the matrix anew, which for a few beats a copy in memory."""
    is_transposed = min(matrix.shape) > 1 and matrix.strides[0] == 1 and matrix.strides[1] > 1
    is_few = left.size <= _MOST_ROWS_TO_PACK_IN_PASSING * left.shape[-1]
    return matrix.dtype == "float32" and is_transposed and is_few


def matmul(plan: Plan, x: Tensor, y: Tensor | Packed, transpose_y: bool = False) -> Pending:
    """NumPy's `matmul`, for operands of two axes or more."""
    left = side_by_side(plan, x)
    depth, columns = y.shape[:-3:-1] if transpose_y else y.shape[-2:]
    if left.shape[-1] != depth:
        raise UncoveredError(f"{x.shape} cannot be multiplied by {y.shape}")
    if y.ndim == 2 and isinstance(y, View):
        matrix = y.transpose((1, 0)) if transpose_y else y
        if thin.suits(plan, left, matrix):
            return produced((*left.shape[:-1], columns), functools.partial(thin.multiply, plan, left, matrix))
        if _is_packed_in_passing(left, matrix):
            width, raw = (
                best_width(columns, plan.target),
                matrix.transpose((1, 0)).reshape((1, columns, depth)),
            )
            unused = View.fresh((1, divided_up(columns, width), 1, depth, width))
            job = Product(left.reshape((1, *left.shape)), unused, 1, [(0, 0)], columns, raw=raw)
            return produced((*left.shape[:-1], columns), functools.partial(multiply, plan, job))
    if y.ndim == 2:
        panels = panels_of(plan, y, matrix_packing(y.shape, transpose_y, plan.target), left.size // depth)
        shape, left = (*left.shape[:-1], columns), left.reshape((1, *left.shape))
    else:
        assert not isinstance(y, Packed)
        require_floats(y)
        right = stored(plan, y).reshape((*y.shape[:-2], 1, *y.shape[-2:]))
        if transpose_y:
            right = right.transpose((*range(y.ndim - 1), y.ndim, y.ndim - 1))
        try:
            groups = np.broadcast_shapes(left.shape[:-2], y.shape[:-2])
        except ValueError as error:
            raise UncoveredError(str(error)) from None
        panels = packed_now(plan, right, best_width(columns, plan.target), left.shape[-2])
        panels = panels.broadcast_to((*groups, *panels.shape[-4:]))
        left = left.broadcast_to((*groups, *x.shape[-2:]))
        shape = (*left.shape[:-1], columns)
    return produced(
        shape, lambda sink: multiply(plan, Product(left, panels, panels.ndim - 4, [(0, 0)], columns), sink)
    )
