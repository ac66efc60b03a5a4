"""What the tests of sharding share."""

import collections
import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jirx.distributed import Replicate, Shard

AXIS_TYPES = (("auto", AxisType.Auto), ("explicit", AxisType.Explicit))


def grid(axis_type=AxisType.Auto, **sizes):
    """Returns a JAX mesh of the first devices. The default is two by two, with the axes x and y."""
    sizes = sizes or {"x": 2, "y": 2}
    devices = np.array(jax.devices()[: np.prod(list(sizes.values()))]).reshape(list(sizes.values()))
    return Mesh(devices, tuple(sizes), axis_types=(axis_type,) * len(sizes))


def layout(text, axes="xy"):
    """Returns the placements for a text such as `yx,-`, which lists each dimension's axes, major first."""
    shards = {
        axis: Shard(dim, shard_order=order)
        for dim, entry in enumerate(text.split(","))
        for order, axis in enumerate(entry)
    }
    return [shards.get(axis, Replicate()) for axis in axes]


def collectives(function, *args):
    """Counts the collectives in the compiled function."""
    text = jax.jit(function).lower(*args).compile().as_text()
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    return collections.Counter(re.findall(rf" ({kinds})(?:-start)?\(", text))


def held(array):
    """Returns what each device holds, in the order of the devices."""
    return [shard.data.tolist() for shard in sorted(array.addressable_shards, key=lambda s: s.device.id)]
