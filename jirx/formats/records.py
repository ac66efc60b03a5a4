"""Tensor records, of which `.pdiparams` and one-file-per-parameter folders are made."""

import math
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from jirx import ir
from jirx.errors import FormatError
from jirx.formats import proto

# JAX uses a host array without copying it if it starts on this boundary.
_ALIGNMENT = 64


def read_records(path: Path, types: Mapping[str, ir.TensorType]) -> dict[str, np.ndarray]:
    """Reads a file that has one record for each name, in the order of the names' code points."""
    arrays = {}
    with path.open("rb") as file:
        for name in sorted(types):
            try:
                arrays[name] = _read_record(file, types[name])
            except (FormatError, DecodeError) as error:
                raise FormatError(f"{path}: cannot read {name!r}: {error}") from None
        if file.read(1):
            raise FormatError(
                f"{path} has more records than the program's {len(types)}: is it another model's?"
            )
    return arrays


def _read_record(file: BinaryIO, type: ir.TensorType) -> np.ndarray:
    def check_room(size: int) -> int:
        if not 0 <= size <= os.fstat(file.fileno()).st_size - file.tell():
            raise FormatError("the file ends too soon")
        return size

    def unpack(layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, file.read(check_room(struct.calcsize(layout))))

    version, lod_levels = unpack("<IQ")
    if version != 0:
        raise FormatError("this is not a tensor record")
    for _ in range(lod_levels):
        file.seek(check_room(unpack("<Q")[0]), os.SEEK_CUR)
    desc = proto.TensorDesc.FromString(file.read(check_room(unpack("<Ii")[1])))
    shape, dtype = tuple(desc.dims), proto.decode_dtype(desc.dtype)
    if dtype != type.dtype or not type.admits(shape):
        raise FormatError(f"the record is {dtype}{list(shape)}, but the program needs {type.describe()}")
    buffer = _aligned_bytes(check_room(math.prod(shape) * dtype.itemsize))
    file.readinto(buffer)  # type: ignore[attr-defined]
    array = buffer.view(dtype).reshape(shape)
    array.flags.writeable = False
    return array


def _aligned_bytes(size: int) -> np.ndarray[Any, Any]:
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size]
