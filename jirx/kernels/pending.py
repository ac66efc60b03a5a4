"""Results whose kernel is not planned yet, because what follows may fuse with it or say where it goes."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np

from jirx.core.operands import axis_of
from jirx.kernels import elementwise
from jirx.kernels.chains import Chain, composed, copying
from jirx.kernels.plans import Plan
from jirx.kernels.sinks import Sink
from jirx.kernels.views import Shape, UncoveredError, View, inverse, remembered

# Past this, a chain would spill registers, and hardly be met a second time.
_MOST_STEPS = 96


class Pending(NamedTuple):
    """A tensor that one reader may fuse with, or have written where it likes. It can be used once.

    Attributes:
      layout: The tensor in a buffer of its own, laid out as suits the kernel.
      produce: Plans the kernel, given its sink. None if the chain is all there is.
      chain: What is applied to the kernel's values, if any, and to the operands.
      operands: In the kernel's own shape.
      path: The transposes and reshapes that lead from this tensor back to the kernel's own shape.
    """

    layout: View
    produce: Callable[[Sink], None] | None
    chain: Chain
    operands: tuple[View, ...] = ()
    path: tuple[tuple[Callable[[View, Shape], View | None], Shape], ...] = ()

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return self.layout.ndim

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def dtype(self) -> str:
        return self.layout.dtype

    def traced_back(self, view: View) -> View | None:
        """Returns a view of this tensor's shape in the kernel's own, or None if that would take a copy."""
        for change, argument in self.path:
            if (changed := change(view, argument)) is None:
                return None
            view = changed
        return view


Tensor = View | Pending


def produced(shape: Shape, produce: Callable[[Sink], None]) -> Pending:
    """The floats that a kernel will compute."""
    return Pending(View.fresh(shape), produce, copying("float32"))


def layout_of(x: Tensor) -> View:
    return x if isinstance(x, View) else x.layout


def is_plain_map(x: Tensor) -> TypeGuard[Pending]:
    """Whether `x` is only a chain of views in its own shape, which any other chain can take in."""
    return isinstance(x, Pending) and x.produce is None and not x.path


def write(plan: Plan, x: Tensor, out: View) -> None:
    """Has `x` computed or copied into `out`."""
    if x.shape != out.shape or x.dtype != out.dtype:
        raise UncoveredError(f"{x.dtype}{list(x.shape)} does not fit {out.dtype}{list(out.shape)}")
    if isinstance(x, View):
        return elementwise.copy(plan, x, out)
    if (direct := x.traced_back(out)) is None:
        return elementwise.copy(plan, stored(plan, x), out)
    if x.produce is None:
        return elementwise.apply(plan, x.chain, x.operands, direct)
    if direct.column_stride == 1:
        return x.produce(Sink(x.chain, direct, x.operands))
    x.produce(Sink(x.chain, dense := View.fresh(direct.shape, direct.dtype), x.operands))
    return elementwise.copy(plan, dense, direct)


def stored(plan: Plan, x: Tensor) -> View:
    if isinstance(x, View):
        return x
    write(plan, x, x.layout)
    return x.layout


def dense(plan: Plan, x: Tensor) -> View:
    """Returns `x` in row-major order, without gaps."""
    if isinstance(x, View) and (flat := x.reshaped((x.size,))) is not None and flat.column_stride == 1:
        return flat.reshape(x.shape)
    write(plan, x, out := View.fresh(x.shape, x.dtype))
    return out


def side_by_side(plan: Plan, x: Tensor) -> View:
    """Returns floats in a layout where a vector can be loaded along the last axis."""
    require_floats(x)
    return stored(plan, x) if layout_of(x).column_stride == 1 else dense(plan, x)


def require_floats(*tensors: Tensor) -> None:
    if others := {x.dtype for x in tensors} - {"float32"}:
        raise UncoveredError(f"an operand is {others.pop()}")


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) == list(order):
        return x
    if isinstance(x, View):
        return x.transpose(order)
    return x._replace(
        layout=x.layout.transpose(order), path=((View.transpose, inverse(tuple(order))), *x.path)
    )


def reshaped(plan: Plan, x: Tensor, shape: Shape) -> Tensor:
    if math.prod(shape) != x.size:
        raise UncoveredError(f"{x.shape} cannot be reshaped to {shape}")
    if shape == x.shape:
        return x
    if isinstance(x, View):
        if (view := x.reshaped(shape)) is not None:
            return view
        x = Pending(View.fresh(x.shape, x.dtype), None, copying(x.dtype), (x,))
    layout = x.layout.reshaped(shape)
    if layout is None:
        layout = View.fresh(x.shape, x.dtype)
        if x.traced_back(layout) is None:
            return reshaped(plan, stored(plan, x), shape)
    return x._replace(layout=layout.reshape(shape), path=((View.reshaped, x.shape), *x.path))


def mapped(plan: Plan, chain: Chain, inputs: Sequence[Tensor]) -> Pending:
    """Applies a chain to tensors that broadcast. It fuses with the last of them that is pending."""
    if [x.dtype for x in inputs] != chain.inputs:
        raise UncoveredError(f"a chain of {chain.inputs} cannot take {[x.dtype for x in inputs]}")
    shape = _common_shape(*[x.shape for x in inputs])
    inputs, order = list(inputs), _order_of(inputs, shape)
    for position in reversed(range(len(inputs))):
        x = inputs[position]
        if (
            is_plain_map(x)
            and x.shape == shape
            and len(chain.code.steps) + len(x.chain.code.steps) <= _MOST_STEPS
        ):
            inputs[position : position + 1] = x.operands
            chain = composed(chain, position, x.chain)
    candidates = [i for i, x in enumerate(inputs) if isinstance(x, Pending) and x.shape == shape]
    chosen = max(candidates, key=lambda i: (inputs[i].produce is not None, i), default=None)  # type: ignore[union-attr]
    views = [stored(plan, x).broadcast_to(shape) for i, x in enumerate(inputs) if i != chosen]
    if chosen is not None:
        if fused := _fused(chain, chosen, inputs[chosen], views):  # type: ignore[arg-type]
            return fused
        views.insert(chosen, stored(plan, inputs[chosen]))
    return Pending(View.fresh(shape, chain.code.dtype, order), None, chain, tuple(views))


def _order_of(inputs: Sequence[Tensor], shape: Shape) -> Shape | None:
    """A result keeps the order in memory of its first input that is not broadcast."""
    layouts = map(layout_of, inputs)
    return next((view.order for view in layouts if view.unrepeated().shape == shape), None)


def _fused(chain: Chain, position: int, x: Pending, others: list[View]) -> Pending | None:
    if len(chain.code.steps) + len(x.chain.code.steps) > _MOST_STEPS or chain.code.dtype != x.dtype:
        return None
    if x.produce is None and x.chain.is_copy and x.path:
        return None  # A transposition is quicker alone.
    operands = [back for back in map(x.traced_back, others) if back is not None]
    if len(operands) < len(others) or (
        x.produce and any(view.column_stride not in (0, 1) for view in operands)
    ):
        return None
    chain = composed(chain, position, x.chain, inner_first=True)
    return x._replace(chain=chain, operands=(*x.operands, *operands))


@remembered
def _common_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    return tuple(map(max, zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True)))


def padded(
    plan: Plan, x: Tensor, edges: Sequence[tuple[int, int]], value: float = 0.0, order: Shape | None = None
) -> Tensor:
    """Adds elements before and after each axis. A negative amount crops."""
    if any(amount < 0 for pair in edges for amount in pair):
        x = stored(plan, x)[tuple(slice(max(-low, 0), min(high, 0) or None) for low, high in edges)]
        edges = [(max(low, 0), max(high, 0)) for low, high in edges]
    if not any(map(any, edges)):
        return x
    shape = tuple(low + size + high for size, (low, high) in zip(x.shape, edges, strict=True))
    inside = out = View.fresh(shape, x.dtype, order)
    filler = plan.constant(np.asarray(value, x.dtype))
    for axis, (low, high) in enumerate(edges):
        end = low + x.shape[axis]
        for border in [inside.cut(axis, 0, low)] * (low > 0) + [inside.cut(axis, end, None)] * (high > 0):
            elementwise.copy(plan, filler, border)
        inside = inside.cut(axis, low, end)
    if x.size:
        write(plan, x, inside)
    return out


def joined(plan: Plan, parts: Sequence[Tensor], axis: int) -> View:
    """Each part that is still pending is computed in its place."""
    first = parts[0]
    if any(part.ndim != first.ndim for part in parts) or not first.ndim:
        raise UncoveredError("the ranks of the parts differ")
    axis = axis_of(axis, first.ndim)
    ends = list(itertools.accumulate(part.shape[axis] for part in parts))
    largest = layout_of(max(parts, key=lambda part: part.size))
    # The parts keep their order in memory, unless that says nothing of where the joined axis belongs.
    order = largest.order if largest.unrepeated().shape == largest.shape and largest.shape[axis] > 1 else None
    out = View.fresh((*first.shape[:axis], ends[-1], *first.shape[axis + 1 :]), first.dtype, order)
    for part, end in zip(parts, ends, strict=True):
        write(plan, part, out.cut(axis, end - part.shape[axis], end))
    return out


def stacked(plan: Plan, parts: Sequence[Tensor], axis: int) -> Tensor:
    whole = joined(plan, [reshaped(plan, part, (1, *part.shape)) for part in parts], 0)
    order = list(range(1, whole.ndim))
    order.insert(axis_of(axis, whole.ndim), 0)
    return whole.transpose(order)
