"""Paddle's process mesh, and its passage to a JAX mesh."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jirx.errors import InputError


class ProcessMesh:
    """A grid of devices with named axes. Paddle's process i is `jax.devices()[i]`, on whichever host.

    >>> mesh = ProcessMesh([[0, 1], [2, 3]], dim_names=["x", "y"])
    >>> mesh.shape, mesh.get_mesh_with_dim("y", 1)
    ([2, 2], ProcessMesh([1, 3], dim_names=['x']))
    """

    def __init__(
        self,
        mesh: Any = None,
        dim_names: Sequence[str] | None = None,
        shape: Sequence[int] | None = None,
        process_ids: Sequence[int] | None = None,
    ) -> None:
        if mesh is None and shape is not None and process_ids is not None:
            mesh = np.reshape(process_ids, shape)
        ids = np.array(mesh)
        if ids.dtype.kind not in "iu" or not ids.ndim or not ids.size:
            raise InputError(f"a mesh is a nested list of process ids, not {mesh!r}")
        if ids.min() < 0 or np.unique(ids).size != ids.size:
            raise InputError(f"process ids must be distinct and not negative, but got {ids.tolist()}")
        names = tuple(f"d{i}" for i in range(ids.ndim)) if dim_names is None else tuple(dim_names)
        if isinstance(dim_names, str) or not len(set(names)) == len(names) == ids.ndim:
            raise InputError(
                f"a mesh of shape {ids.shape} needs {ids.ndim} distinct names, not {dim_names!r}"
            )
        ids.setflags(write=False)
        self.mesh = ids
        self._names = names

    @property
    def shape(self) -> list[int]:
        return list(self.mesh.shape)

    @property
    def ndim(self) -> int:
        return self.mesh.ndim

    @property
    def process_ids(self) -> list[int]:
        return self.mesh.ravel().tolist()

    @property
    def dim_names(self) -> list[str]:
        return list(self._names)

    @property
    def jax_mesh(self) -> Mesh:
        """The same devices as a JAX mesh. Its axes are Auto, so that any op takes any layout."""
        devices = np.array(jax.devices())
        if self.mesh.max() >= devices.size:
            raise InputError(
                f"the mesh names process {self.mesh.max()}, but JAX has {devices.size} device(s). "
                "On a CPU, set JAX_NUM_CPU_DEVICES before JAX starts"
            )
        return Mesh(devices[self.mesh], self._names, axis_types=(AxisType.Auto,) * self.ndim)

    def get_dim_size(self, dim: str | int) -> int:
        """Returns the length of an axis, given by name or position."""
        return self.shape[self._position(dim) if isinstance(dim, str) else dim]

    def get_mesh_with_dim(self, dim_name: str, index: Any = None) -> "ProcessMesh":
        """Returns the mesh with this axis first, or the slice of that mesh at `index`."""
        ids = np.moveaxis(self.mesh, self._position(dim_name), 0)
        moved = ProcessMesh(ids, [dim_name, *(name for name in self._names if name != dim_name)])
        return moved if index is None else moved[index]

    def _position(self, name: str) -> int:
        check_axes([name], self._names)
        return self._names.index(name)

    def __getitem__(self, index: Any) -> "ProcessMesh":
        indices = index if isinstance(index, tuple) else (index,)
        kept = [n for i, n in enumerate(self._names) if i >= len(indices) or isinstance(indices[i], slice)]
        return ProcessMesh(np.atleast_1d(self.mesh[index]), kept or None)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ProcessMesh)
            and self._names == other._names
            and np.array_equal(self.mesh, other.mesh)
        )

    def __hash__(self) -> int:
        return hash((self._names, *self.process_ids))

    def __repr__(self) -> str:
        return f"ProcessMesh({self.mesh.tolist()}, dim_names={self.dim_names})"


AnyMesh = ProcessMesh | Mesh


def as_jax_mesh(mesh: AnyMesh, axis_type: AxisType | None = None) -> Mesh:
    """Returns a JAX mesh of the same devices, with every axis of `axis_type` if one is given."""
    if not isinstance(mesh, AnyMesh):
        raise TypeError(f"expected a ProcessMesh or a jax.sharding.Mesh, not {mesh!r}")
    mesh = mesh.jax_mesh if isinstance(mesh, ProcessMesh) else mesh
    if axis_type is None:
        return mesh
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(axis_type,) * len(mesh.axis_names))


def check_axes(axes: Sequence[str], names: Sequence[str]) -> None:
    """Raises unless `axes` are distinct, and among the `names` of a mesh."""
    for axis in axes:
        if axis not in names:
            raise InputError(f"unknown mesh axis {axis!r}: the mesh has the axes {list(names)}")
        if axes.count(axis) > 1:
            raise InputError(f"mesh axis {axis!r} is used twice")
