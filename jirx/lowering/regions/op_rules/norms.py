"""Rules for the normalizations that take statistics from their input, and for their gradients."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jirx import ir
from jirx.core.data_formats import along, channel_axis
from jirx.core.operands import axis_of
from jirx.core.registry import argument, op
from jirx.core.signatures import Tensor as Array
from jirx.kernels.normalizations import normalize
from jirx.kernels.pending import Tensor, is_plain_map
from jirx.kernels.reductions import reduce_together
from jirx.kernels.views import UncoveredError, View
from jirx.lowering.regions.planner import Planner
from jirx.lowering.regions.pullbacks import gradient_rule
from jirx.lowering.regions.rules import rule

BATCH_NORMS = ("batch_norm", "sync_batch_norm")
# A smaller batch is still in the cache when it is read again.
_LEAST_FOR_ONE_PASS = 1 << 18


def _scaled_and_shifted(planner: Planner, x: Tensor, scale: Any, bias: Any, shape: Sequence[int]) -> Tensor:
    if scale is not None:
        x = planner.apply(lambda x, scale: x * scale, x, planner.reshape(scale, *shape))
    return x if bias is None else planner.apply(lambda x, bias: x + bias, x, planner.reshape(bias, *shape))


def _deviations(planner: Planner, x: View, mean: View) -> Tensor:
    return planner.apply(lambda x, mean: jnp.square(x - mean), x, mean)


def _inverse_spread(planner: Planner, variance: Tensor, epsilon: float) -> View:
    return planner.store(
        planner.apply(lambda v, epsilon: jax.lax.rsqrt(v + epsilon), variance, np.float32(epsilon))
    )


def _standardized(planner: Planner, x: Any, mean: Any, inverse: Any) -> Tensor:
    return planner.apply(lambda x, mean, inverse: (x - mean) * inverse, x, mean, inverse)


def _as_rows(planner: Planner, x: Any, begin_norm_axis: int) -> Tensor:
    first = axis_of(begin_norm_axis, x.ndim)
    return planner.reshape(x, *x.shape[:first], math.prod(x.shape[first:]))


@rule("layer_norm", is_heavy=True, admits=lambda op: op["x"].rank != 0)
def _layer_norm(
    planner: Planner, x: Any, scale: Any, bias: Any, epsilon: float, begin_norm_axis: int
) -> Tensor:
    rows = normalize(planner.plan, _as_rows(planner, x, begin_norm_axis), "standardize", epsilon)
    return planner.reshape(_scaled_and_shifted(planner, rows, scale, bias, rows.shape[-1:]), *x.shape)


@gradient_rule("layer_norm", {"x": "x scale", "scale": "x", "bias": ""})
def _layer_norm_gradient(
    planner: Planner,
    pulled: Tensor,
    wanted: set[str],
    x: Any,
    scale: Any,
    bias: Any,
    epsilon: float,
    begin_norm_axis: int,
) -> dict[str, Tensor]:
    dy = planner.store(_as_rows(planner, pulled, begin_norm_axis))
    *outer, last = range(dy.ndim)
    found = {"bias": planner.reduce(dy, outer)} if "bias" in wanted else {}
    if wanted == {"bias"}:
        return found
    rows = planner.store(_as_rows(planner, x, begin_norm_axis))
    mean = planner.store(planner.reduce(rows, [last], "mean"))
    inverse = _inverse_spread(
        planner, planner.reduce(_deviations(planner, rows, mean), [last], "mean"), epsilon
    )
    unit = _standardized(planner, rows, mean, inverse)
    if "scale" in wanted:
        found["scale"] = planner.reduce(planner.apply(lambda dy, unit: dy * unit, dy, unit), outer)
    if "x" in wanted:
        g = _scaled_and_shifted(planner, dy, scale, None, dy.shape[-1:])
        means = (
            planner.reduce(y, [last], "mean") for y in (g, planner.apply(lambda g, unit: g * unit, g, unit))
        )
        found["x"] = planner.apply(_without_drift, g, unit, *map(planner.store, means), inverse)
    return found


def _without_drift(g: Any, unit: Any, along_mean: Any, along_spread: Any, gain: Any) -> Any:
    """A normalized tensor moves neither its mean nor its spread."""
    return (g - along_mean - unit * along_spread) * gain


@rule("group_norm instance_norm", samples="x", is_heavy=True)
def _group_norm(
    planner: Planner,
    x: Any,
    scale: Any,
    bias: Any,
    epsilon: float,
    groups: int | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    axis, view = channel_axis(x, data_format), planner.store(x)
    batch, channels, count = x.shape[0], x.shape[axis], x.shape[axis] if groups is None else groups
    vector = _per_channel(x, axis)[1:]
    if count < 1:
        raise UncoveredError("there are no groups")

    def group_means(values: Tensor) -> View:
        # The sums over space come first and keep the channels whole, which is fast in either layout.
        means = planner.reduce(values, [i for i in range(1, x.ndim) if i != axis], "mean")
        apart = (batch, count, channels // count)
        grouped = planner.store(planner.reduce(planner.reshape(means, *apart), [2], "mean"))
        return planner.store(planner.reshape(grouped.broadcast_to(apart), batch, *vector))

    mean = group_means(view)
    inverse = _inverse_spread(planner, group_means(_deviations(planner, view, mean)), epsilon)
    return _scaled_and_shifted(planner, _standardized(planner, view, mean, inverse), scale, bias, vector)


@rule("p_norm", is_heavy=True, admits=lambda op: argument(op, "porder") == 2 and op["x"].rank != 0)
def _length(planner: Planner, x: Any, axis: int, keepdim: bool, asvector: bool, **_: float) -> Tensor:
    axes = list(range(x.ndim)) if asvector else [axis_of(axis, x.ndim)]
    y = planner.apply(lambda total: jnp.sqrt(total), planner.reduce(planner.apply(lambda x: x * x, x), axes))
    return y if keepdim else planner.reshape(y, *(size for i, size in enumerate(x.shape) if i not in axes))


def _per_channel(x: Any, axis: int) -> tuple[int, ...]:
    return tuple(size if i == axis else 1 for i, size in enumerate(x.shape))


def _uses_batch(op: ir.Op) -> bool:
    is_frozen = argument(op, "is_test") and not argument(op, "trainable_statistics")
    return not is_frozen and not argument(op, "use_global_stats")


def _moments(planner: Planner, x: View, axes: Sequence[int]) -> tuple[View, View]:
    """The mean and the variance of a batch, in one pass over most of it.

    Sums are taken around the mean of an eighth. That is within three deviations of the true mean, so
    making up for it cancels three bits at most.
    """
    if x.size < _LEAST_FOR_ONE_PASS or x.shape[0] == 1:
        mean = planner.store(planner.reduce(x, axes, "mean"))
        return mean, planner.store(planner.reduce(_deviations(planner, x, mean), axes, "mean"))
    rough = planner.reduce(x.cut(0, 0, math.ceil(x.shape[0] / 8)), axes, "mean")
    guess = planner.store(planner.apply(lambda mean: jnp.where(jnp.isfinite(mean), mean, 0), rough))
    terms = planner.apply(lambda x, guess: x - guess, x, guess), _deviations(planner, x, guess)
    miss, square = map(planner.store, reduce_together(planner.plan, terms, axes, "mean"))
    mean = planner.store(planner.apply(lambda guess, miss: guess + miss, guess, miss))
    variance = planner.apply(lambda square, miss: jnp.maximum(square - miss * miss, 0), square, miss)
    return mean, planner.store(variance)


@rule(" ".join(BATCH_NORMS), is_heavy=True, admits=_uses_batch, results=(0, 1, 2, 3, 4))
def _batch_norm(
    planner: Planner,
    x: Any,
    mean: Any,
    variance: Any,
    scale: Any,
    bias: Any,
    momentum: float,
    epsilon: float,
    data_format: str,
    **_: bool,
) -> list[Tensor]:
    axis, view = channel_axis(x, data_format), planner.store(x)
    others, channels = [i for i in range(x.ndim) if i != axis], x.shape[axis]
    if x.size == channels or {mean.shape, variance.shape} != {(channels,)}:
        raise UncoveredError(f"a batch of {x.shape} does not suit statistics of {mean.shape}")
    centre, spread = _moments(planner, view, others)
    inverse = _inverse_spread(planner, spread, epsilon)
    shares = np.float32(momentum), np.float32(1 - momentum)
    running = (
        planner.apply(
            lambda old, new, kept, taken: old * kept + new * taken,
            old,
            planner.reshape(new, channels),
            *shares,
        )
        for old, new in ((mean, centre), (variance, spread))
    )
    y = _renormalize(planner, view, centre, inverse, scale, bias, data_format)
    return [y, *running, planner.reshape(centre, channels), planner.reshape(inverse, channels)]


@op(internal=True)
def renormalize(
    x: Array,
    mean: Array,
    inverse: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    data_format: str = "NCHW",
) -> Array:
    """The first result of a batch norm, from its last two."""
    axis = channel_axis(x, data_format)
    y = (x - along(mean, axis, x.ndim)) * along(inverse, axis, x.ndim)
    y = y if scale is None else y * along(scale, axis, x.ndim)
    return y if bias is None else y + along(bias, axis, x.ndim)


def renormalizing(norm: ir.Op) -> ir.Op:
    """The op that gives the first result of a batch norm again, without a pass for the statistics."""
    arguments = {n: x for n, x in norm.arguments.items() if n in ("x", "scale", "bias", "data_format")}
    statistics = {"mean": norm.results[3], "inverse": norm.results[4]}
    return dataclasses.replace(norm, name="renormalize", arguments=arguments | statistics)


@rule("renormalize")
def _renormalize(
    planner: Planner, x: Any, mean: Any, inverse: Any, scale: Any, bias: Any, data_format: str
) -> Tensor:
    vector = _per_channel(x, channel_axis(x, data_format))
    y = _standardized(planner, x, planner.reshape(mean, *vector), planner.reshape(inverse, *vector))
    return _scaled_and_shifted(planner, y, scale, bias, vector)


@gradient_rule(
    " ".join(BATCH_NORMS), {"x": "x scale", "scale": "x", "bias": "x"}, hints=(3, 4), takes_chains=True
)
def _batch_norm_gradient(
    planner: Planner,
    pulled: Tensor,
    wanted: set[str],
    x: Any,
    scale: Any,
    data_format: str,
    hints: Sequence[View],
    **_: Any,
) -> dict[str, Tensor]:
    axis, x = channel_axis(x, data_format), planner.store(x)
    # An activation's gradient is computed again in each pass, if that reads nothing more than the pass does.
    read = (x, *pulled.operands) if is_plain_map(pulled) else ()
    large = {view.buffer for view in read if view.unrepeated().size == x.size}
    dy = pulled if 0 < len(large) <= 2 else planner.store(pulled)
    others, vector = [i for i in range(x.ndim) if i != axis], _per_channel(x, axis)
    mean, inverse = (planner.reshape(hint, *vector) for hint in hints)
    unit = _standardized(planner, x, mean, inverse)
    terms = dy, planner.apply(lambda dy, unit: dy * unit, dy, unit)
    sums = list(map(planner.store, reduce_together(planner.plan, terms, others, "sum")))
    found: dict[str, Tensor] = {"bias": sums[0], "scale": sums[1]}
    if "x" in wanted:
        count = np.float32(x.size // x.shape[axis])
        means = (
            planner.store(planner.apply(lambda total, count: total / count, total, count)) for total in sums
        )
        gain = planner.store(_scaled_and_shifted(planner, inverse, scale, None, vector))
        found["x"] = planner.apply(_without_drift, dy, unit, *means, gain)
    return found
