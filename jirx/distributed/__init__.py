"""Meshes and placements in Paddle's vocabulary, on ordinary JAX arrays."""

from jirx.distributed.arrays import placements, reshard, shard_tensor, unshard_dtensor
from jirx.distributed.mesh import ProcessMesh
from jirx.distributed.placement import Partial, Placement, ReduceType, Replicate, Shard

__all__ = [
    "Partial",
    "Placement",
    "ProcessMesh",
    "ReduceType",
    "Replicate",
    "Shard",
    "placements",
    "reshard",
    "shard_tensor",
    "unshard_dtensor",
]
