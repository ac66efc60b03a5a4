"""Code for a whole range of input sizes, which gives each size the numbers of its own code.

The inputs are padded to the largest sizes of the range. Every tensor carries its true shape as expressions in
the true input sizes, and its padding is zeroed wherever an op could see it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from jirx import ir
from jirx.errors import NotStaticError
from jirx.ops import faults
from jirx.ops.convolution import geometry_of
from jirx.ops.sizes import leading_corner
from jirx.transforms.interpreter import SIZE_OPS, Context, Env, run_op, static_demand
from jirx.transforms.layout import AXES, ELEMENTWISE
from jirx.transforms.symbols import Sizes, host_value
from jirx.transforms.values import Padded, fitted, is_padded, storage

_CONVOLUTIONS = ("conv_channels_last", "prepared_conv")
_INTERPOLATIONS = ("nearest_interp", "bilinear_interp")
# The ops that may meet a size that varies. Others may treat some sizes apart, which a symbol would hide.
_KNOWN = frozenset(
    """arange argmax bmm channel_shuffle conv2d_transpose cumsum embedding equal expand flatten floor_divide
    full full_like full_with_tensor gather greater_equal greater_than group_norm instance_norm layer_norm
    less_equal less_than linear_v2 log_softmax matmul not_equal p_norm pad3d pixel_shuffle pool2d prelu
    reshape rnn squeeze stack tile transpose tril triu unsqueeze unstack where""".split()
).union(ELEMENTWISE, AXES, SIZE_OPS, _CONVOLUTIONS, _INTERPOLATIONS)
_MOST_SIZES = 256


@dataclasses.dataclass(frozen=True)
class Range:
    """The multiples of `step` from `low` to `high`."""

    low: int
    high: int
    step: int

    def __contains__(self, size: int) -> bool:
        return self.low <= size <= self.high and size % self.step == 0


class _HostSizes(Sizes):
    """Sizes that the host computes before each call, and hands over in one table."""

    def __init__(self, table: Any, ranges: Mapping[int, Range]) -> None:
        limits = [(r.high - r.low) // r.step for r in ranges.values()]
        # With these bounds JAX can tell that a slice of a table of positions is as long as the input.
        super().__init__((), known_limits=limits)
        self._table = table
        self.asked: dict[Any, int] = {}
        counts = dict(zip(ranges, map(self.new, limits), strict=True))
        self.names = [str(count + 1) for count in counts.values()]
        self.bound = dict.fromkeys(self.names, 0)
        self.of_inputs = {axis: r.low + r.step * counts[axis] for axis, r in ranges.items()}

    def bind(self, size: Any, value: Any) -> None:
        raise NotStaticError("a size depends on data")

    def value(self, size: Any) -> Any:
        if not is_symbolic_dim(size):
            return size
        if (index := self.asked.setdefault(size, len(self.asked))) >= _MOST_SIZES:
            raise NotStaticError("there are too many sizes")
        return lax.index_in_dim(self._table, index, keepdims=False)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Expressions:
    """What the host must compute from the symbols: the table, each size that varies, and output shapes."""

    symbols: tuple[str, ...]
    table: tuple[Any, ...]
    varying: frozenset[Any]
    outputs: tuple[tuple[Any, ...], ...]


class Bucket:
    """A program, traced for all inputs whose open axes have sizes in some ranges. Not every program can be.

    Args:
      program: What to run.
      weights: The arrays of its parameters.
      inputs: Arrays with the dtypes, and the other sizes, of those to come.
      ranges: For each axis that varies, its sizes. Inputs that leave that axis open have one size on it.
    """

    def __init__(
        self, program: ir.Program, weights: list[Any], inputs: Sequence[Any], ranges: Mapping[int, Range]
    ) -> None:
        self.ranges = ranges
        self._capacities = _input_shapes(program, inputs, {axis: r.high for axis, r in ranges.items()})
        types = [jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip(self._capacities, inputs, strict=True)]
        self._function = jax.jit(functools.partial(_trace, program, ranges))
        lowered = self._function.lower(weights, types, np.zeros(_MOST_SIZES, np.int32))
        self.flops: float = lowered.cost_analysis().get("flops", 0)  # type: ignore[union-attr]
        self._values = functools.lru_cache(1024)(functools.partial(_values, lowered.out_info[0], ranges))

    def run(self, weights: list[Any], inputs: Sequence[Any], sizes: tuple[int, ...]) -> list[Any] | None:
        """Returns the outputs, or None if these inputs need their own code. `sizes` are in the `ranges`."""
        if (values := self._values(sizes)) is None:
            return None
        padded = [np.zeros(shape, x.dtype) for shape, x in zip(self._capacities, inputs, strict=True)]
        for whole, x in zip(padded, inputs, strict=True):
            whole[tuple(map(slice, x.shape))] = x
        _, outputs, code = self._function(weights, padded, values[0])
        if code is not None and np.asarray(code):
            return None  # The fault may lie in the padding.
        return list(map(leading_corner, outputs, values[1]))


def _values(expressions: _Expressions, ranges: Mapping[int, Range], sizes: tuple[int, ...]) -> Any:
    """Returns the table of sizes and the shapes of the outputs, or None."""
    given = zip(expressions.symbols, sizes, ranges.values(), strict=True)
    value = functools.partial(host_value, bound={name: (n - r.low) // r.step + 1 for name, n, r in given})
    # Broadcasting and `squeeze` treat a size of 1 apart, and a smaller one is an error.
    if any(value(size) < 2 for size in expressions.varying):
        return None
    table = np.zeros(_MOST_SIZES, np.int32)
    table[: len(expressions.table)] = list(map(value, expressions.table))
    return table, [list(map(value, shape)) for shape in expressions.outputs]


def _input_shapes(program: ir.Program, inputs: Sequence[Any], sizes: Mapping[int, Any]) -> list[Any]:
    declared: Any = (value.shape for value in program.inputs.values())
    return [
        tuple(sizes.get(axis, n) if shape[axis] is None else n for axis, n in enumerate(x.shape))
        for x, shape in zip(inputs, declared, strict=True)
    ]


def _trace(program: ir.Program, ranges: Mapping[int, Range], weights: Any, inputs: Any, table: Any) -> Any:
    sizes = _HostSizes(table, ranges)
    inputs = map(sizes.tensor, inputs, _input_shapes(program, inputs, sizes.of_inputs))
    env = dict(
        zip((*program.parameters.values(), *program.inputs.values()), (*weights, *inputs), strict=True)
    )
    ops = [op for op in program.ops if op.name not in ir.BOUNDARY_OPS]
    context, unmasked = Context(None, static_demand(ops)), set[ir.Value]()
    with faults.collecting() as collector:
        for op in ops:
            if any(sizes.are_in(env[value]) for value in op.reads):
                _run_varying(op, env, context, sizes, unmasked)
            else:
                run_op(op, env, context)
    results = [env[value] for value in program.outputs.values()]
    arrays = [storage(sizes.unfrozen(x)) for x in results]
    padded = filter(is_padded, jax.tree.leaves(list(env.values()), is_padded))
    varying = frozenset(n for x in padded for n in x.shape if is_symbolic_dim(n))
    shapes = tuple(x.shape for x in results)
    return _Expressions(tuple(sizes.names), tuple(sizes.asked), varying, shapes), arrays, collector.code


def _run_varying(op: ir.Op, env: Env, context: Context, sizes: Sizes, unmasked: set[ir.Value]) -> None:
    """`unmasked` are the values whose padding may hold anything, since no op has needed zeros there yet."""
    if not _is_known(op):
        raise NotStaticError(f"{op.name} needs its own code for each size")
    shape, sees_padding = _plain_shape(op, env)
    for value in op.operands:
        if sees_padding and value in unmasked:
            env[value] = sizes.tensor(env[value].array, env[value].shape)
            unmasked.remove(value)
    if shape is None:
        run_op(op, env, dataclasses.replace(context, sizes=sizes))
        return
    arrays = {value: storage(env[value]) for value in op.operands}
    run_op(op, arrays, context)
    env[op.result] = Padded(fitted(arrays[op.result], sizes.capacities(shape)), shape)
    unmasked.add(op.result)


def _is_known(op: ir.Op) -> bool:
    if op.name in _INTERPOLATIONS:
        # Paddle rounds the product of a size and a fraction in its own way.
        scales = (op.arguments.get(name) or () for name in ("scale", "scale_tensor"))
        return all(isinstance(scale, tuple) and all(s in range(-1, 65) for s in scale) for scale in scales)
    return op.name in _KNOWN


def _plain_shape(op: ir.Op, env: Env) -> tuple[Any, bool]:
    """Returns the true shape of a result that the op can compute on the padded arrays as they are, or None.

    The second result is whether the op may see padding. These ops would run without this too, but as a masked
    form of each of their primitives, which takes five times as long to compile.
    """
    tensors = [env[value] for value in op.operands]
    padded = list(filter(is_padded, tensors))
    if not padded or any(x.dtype.kind != "f" for x in tensors):
        return None, op.name not in SIZE_OPS
    if op.name in ELEMENTWISE:
        with contextlib.suppress(ValueError):  # The op itself has the better message.
            return jnp.broadcast_shapes(*(x.shape for x in tensors)), False
    if op.name in _CONVOLUTIONS and len(padded) == 1 and is_padded(x := env[op["x"]]):
        filter_shape = op.arguments.get("filter_shape") or env[op["filter"]].shape
        settings = ("strides", "paddings", "padding_algorithm", "dilations", "groups")
        geometry = geometry_of(x, filter_shape, *(op[name] for name in settings))
        if not any(map(is_symbolic_dim, jax.tree.leaves(geometry))):
            shape = (x.shape[0], *geometry.output_sizes(x.shape[1:-1], filter_shape[2:]), filter_shape[0])
            return shape, any(map(any, geometry.gaps))
    return None, True
