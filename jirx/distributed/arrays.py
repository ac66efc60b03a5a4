"""Puts arrays on a mesh, and reads back where they lie."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jirx.distributed.mesh import AnyMesh, as_jax_mesh
from jirx.distributed.placement import Layout, Placement, to_placements, to_spec
from jirx.errors import InputError


def shard_tensor(
    data: Any,
    mesh: AnyMesh,
    placements: Layout,
    dtype: Any = None,
    place: None = None,
    stop_gradient: bool | None = None,
) -> jax.Array:
    """Spreads a tensor over a mesh. Host data goes straight to its shards, and each process passes all of it.

    Args:
      data: An array, a number or a nested list.
      mesh: A ProcessMesh or a JAX mesh.
      placements: One placement for each mesh axis, or a PartitionSpec.
      dtype: A dtype to convert to. As everywhere in JAX, 64 bits need x64.
      place: Must be None, since the mesh names the devices.
      stop_gradient: If true, no gradient flows back to `data`.

    >>> from jirx.distributed import ProcessMesh, Shard
    >>> mesh = ProcessMesh([[0, 1], [2, 3]], dim_names=["x", "y"])
    >>> x = shard_tensor([0, 1, 2, 3], mesh, [Shard(0, shard_order=1), Shard(0, shard_order=0)])
    >>> [shard.data.item() for shard in x.addressable_shards]
    [0, 2, 1, 3]
    """
    if place is not None:
        raise InputError(f"the mesh names the devices, so place must be None, not {place!r}")
    x = data if isinstance(data, jax.Array) else np.asarray(data)
    x = reshard(x if dtype is None else x.astype(dtype), mesh, placements)
    return jax.lax.stop_gradient(x) if stop_gradient else x


def reshard(dist_tensor: Any, mesh: AnyMesh, placements: Layout) -> jax.Array:
    """Returns the same tensor in another layout, summing it where it was Partial. It works under `jit`.

    JAX holds partial sums only on Explicit axes, so a Partial result lies on the Explicit form of the mesh.
    """
    x = dist_tensor if isinstance(dist_tensor, jax.Array) else np.asarray(dist_tensor)
    spec = to_spec(placements, as_jax_mesh(mesh).shape, x.shape, f"a tensor of shape {x.shape}")
    sharding = NamedSharding(as_jax_mesh(mesh, AxisType.Explicit if spec.unreduced else None), spec)
    x = summed(x)
    if not spec.unreduced:
        return put(x, sharding)
    if isinstance(x, jax.core.Tracer):
        raise InputError("JAX cannot make a traced value Partial: do that outside jit, grad and vmap")
    whole = put(x, sharding.update(spec=PartitionSpec(*spec.partitions)))
    return jax.sharding.reshard(whole, sharding)


def unshard_dtensor(dist_tensor: jax.Array) -> jax.Array:
    """Returns the tensor whole on every device of its mesh, so that each process can read it."""
    return put(summed(dist_tensor), _sharding_of(dist_tensor).update(spec=PartitionSpec()))


def summed(x: Any) -> Any:
    """Adds up the parts of a Partial array, and returns anything else as it is."""
    if not isinstance(x, jax.Array) or not (spec := jax.typeof(x).sharding.spec).unreduced:
        return x
    return jax.sharding.reshard(x, _sharding_of(x).update(spec=PartitionSpec(*spec.partitions)))


def placements(array: jax.Array) -> list[Placement]:
    """Returns what each axis of an array's mesh does to it."""
    sharding = _sharding_of(array)
    if isinstance(array, jax.core.Tracer) and sharding.mesh.auto_axes:
        raise InputError("on Auto mesh axes, the layout of a traced value is not known until XLA chooses it")
    return to_placements(sharding.spec, sharding.mesh.axis_names)


def put(x: Any, sharding: NamedSharding) -> jax.Array:
    """Moves a host array, a JAX array or a tracer to `sharding`, with no whole copy on one device.

    An array gives an array even inside a trace, so the result may be cached.
    """
    if isinstance(x, jax.core.Tracer):
        impose = jax.sharding.reshard if sharding.mesh.explicit_axes else jax.lax.with_sharding_constraint
        return impose(x, sharding)
    if isinstance(x, jax.Array):
        with jax.core.eval_context():
            return jax.device_put(x, sharding)
    carried = x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)
    if x.dtype.kind in "iu" and carried.dtype != x.dtype and not np.array_equal(carried, x):
        raise InputError(f"the tensor holds numbers that do not fit {carried.dtype}: use jax.enable_x64")
    # Unlike device_put, this does not send the whole array between processes to compare it. The copy keeps a
    # CPU device from sharing memory with an array that the caller may change.
    with jax.core.eval_context():
        return jax.make_array_from_callback(x.shape, sharding, lambda index: np.array(carried[index]))


def _sharding_of(x: Any) -> NamedSharding:
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        raise InputError("the array is not on a mesh: shard_tensor puts it on one")
    return sharding
