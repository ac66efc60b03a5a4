"""Runs the layers that treat each sample alone on a few samples at a time.

XLA's CPU runtime allocates its scratch memory for each call. Past 32 MB the C library maps fresh pages every
time, which can cost as much as the arithmetic, and the tensors fall out of the cache besides.
"""

from typing import Any

import jax
from jax import lax

from jirx import ir
from jirx.errors import InputError
from jirx.ir.copying import copied
from jirx.ops import faults
from jirx.ops.registry import OPS, argument
from jirx.ops.static import to_jax_array
from jirx.transforms.interpreter import REGION_RUNNERS, Context, Env, run_block
from jirx.transforms.layout import AXES, ELEMENTWISE

# The bytes of the largest tensor of a chunk. Two or three such are alive at once.
_LARGEST_TENSOR = 10 << 20
# Ops for which the first axis of `x` is a batch.
_BATCHED = frozenset(
    """bicubic_interp bilinear_interp channel_shuffle conv2d_transpose conv_channels_last group_norm
    nearest_interp pad3d pixel_shuffle pointwise_conv pool2d pool3d prelu""".split()
)


def chunk_batches(program: ir.Program) -> ir.Program:
    """Gathers into a `per_sample` op all that follows from one input and provably keeps samples apart."""
    for x in program.inputs.values():
        if x.shape and len(x.shape) > 2 and x.shape[0] != 1:
            program = _gathered(program, x)
    return program


def _gathered(program: ir.Program, x: ir.Value) -> ir.Program:
    fixed, samples = set(program.parameters.values()), {x}
    before, inside, after = [], [], []
    for op in program.ops:
        is_constant = op.name in OPS and OPS[op.name].folds and fixed.issuperset(op.reads)
        if is_constant or op.name in ("data", "parameter"):
            fixed.update(ir.values_in(op.results) if is_constant else ())
            before.append(op)
        elif _keeps_samples_apart(op, samples, fixed):
            samples.update(ir.values_in(op.results[0]))
            inside.append(op)
        else:
            after.append(op)
    made = {value for op in inside for value in ir.values_in(op.results)}
    wanted = tuple(value for value in ir.Block(ops=tuple(after)).captures if value in made)
    if not wanted or not samples.issuperset(wanted):
        return program
    renamed = {x: ir.Value(x.type)}
    block = ir.Block(
        (renamed[x],), tuple(copied(op, renamed) for op in inside), tuple(renamed[y] for y in wanted)
    )
    return ir.Program((*before, ir.Op("per_sample", {"x": x}, wanted, (block,)), *after))


def _keeps_samples_apart(op: ir.Op, samples: set[ir.Value], fixed: set[ir.Value]) -> bool:
    """Whether the first axis of the result, like those of `samples`, holds each sample's rows in turn."""
    varying = [value for value in op.operands if value not in fixed]
    if op.name not in OPS or not varying or not samples.issuperset(varying):
        return False
    if any(OPS[op.name].parameters[name].is_setting for name in op.arguments.keys() - op.attributes.keys()):
        return False  # A size that is not a constant may have to be read on the host.
    rank = varying[0].rank
    if not rank or any(value.rank != rank for value in varying):
        return False
    weights = [value.shape for value in op.operands if value in fixed]
    if op.name in ELEMENTWISE:
        return all(s is not None and (len(s) < rank or (len(s) == rank and s[0] == 1)) for s in weights)
    if op.name in AXES:
        axes = op.attributes.get(AXES[op.name], ())
        axes = axes if isinstance(axes, tuple) else (axes,)
        return bool(axes) and not weights and all(axis % rank for axis in axes)
    if op.name == "matmul" and not weights:
        return rank > 2
    if varying != [op.arguments.get("x")]:
        return False
    match op.name:
        case "matmul":
            return rank > 1 + argument(op, "transpose_x") and weights[0] is not None and len(weights[0]) == 2
        case "reshape":
            # The rows of one sample fill whole rows of the result, or the trial with one sample fails.
            return op.attributes.get("shape", ())[:1] in ((0,), (-1,))
        case "transpose":
            return argument(op, "perm")[0] == 0
        case "layer_norm":
            return argument(op, "begin_norm_axis") % rank > 0
    return op.name in _BATCHED


def _run_per_sample(op: ir.Op, env: Env, context: Context) -> list[Any]:
    x, (block,) = to_jax_array(env[op["x"]]), op.regions
    size = _chunk_size(x, block, env, context)
    if size == x.shape[0]:
        return run_block(block, [x], env, context)

    def run(chunk: jax.Array) -> Any:
        with faults.collecting() as collector:
            return run_block(block, [chunk], env, context), collector.code

    results, codes = lax.map(run, x.reshape(-1, size, *x.shape[1:]))
    if codes is not None and (collector := faults.collector()):
        collector.add(codes.max())
    return [lax.collapse(y, 0, 2) for y in results]


def _chunk_size(x: jax.Array, block: ir.Block, env: Env, context: Context) -> int:
    """Returns the most samples that divide the batch and keep every tensor small."""
    is_spread = not jax.typeof(x).sharding.mesh.empty
    if is_spread or not isinstance(x.size, int) or len(x) < 2 or x.nbytes < _LARGEST_TENSOR // 32:
        return x.shape[0]

    def every_value(sample: jax.Array) -> list[Any]:
        values = tuple(value for op in block.ops for value in ir.values_in(op.results[0]))
        with faults.collecting():
            return run_block(ir.Block(block.args, block.ops, values), [sample], env, context)

    try:
        shapes = jax.eval_shape(every_value, jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype))
    except InputError:
        return len(x)
    most = _LARGEST_TENSOR // max(1, *(y.size * y.dtype.itemsize for y in shapes))
    return max(size for size in range(1, max(min(most, len(x)), 1) + 1) if len(x) % size == 0)


REGION_RUNNERS["per_sample"] = _run_per_sample
