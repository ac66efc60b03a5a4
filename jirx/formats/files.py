"""Finds a model's files and reads them."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from jirx import ir
from jirx.errors import FormatError
from jirx.formats import legacy, pir
from jirx.formats.records import read_records

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Source:
    """A program file as it was read. `format` is "pir" or "legacy"."""

    path: Path
    format: str
    content: bytes


def find_program(path: PathLike) -> Source:
    """Reads the program file that a folder, a prefix or a file name stands for."""
    path = Path(path)
    if path.is_dir():
        found = [f for f in sorted(path.glob("*.json")) if b'"base_code"' in f.read_bytes()[:200]]
        found = found or [*path.glob("*.pdmodel"), *path.glob("__model__")]
    else:
        found = [f for f in (path, Path(f"{path}.json"), Path(f"{path}.pdmodel")) if f.is_file()][:1]
    if len(found) != 1:
        raise FormatError(f"{path}: expected one Paddle program, but found {len(found)}")
    return Source(found[0], "pir" if found[0].suffix == ".json" else "legacy", found[0].read_bytes())


def read_program(source: Source) -> ir.Program:
    return pir.read_pir(source.content) if source.format == "pir" else legacy.read_legacy(source.content)


def read_weights(source: Source, program: ir.Program, weights: PathLike | None) -> dict[str, np.ndarray]:
    """Reads the program's persistables, from `weights` or else from the files beside the program."""
    if source.format == "legacy":
        types = legacy.reader.stored_tensors(source.content)
    else:
        types = {name: value.type for name, value in program.parameters.items()}  # type: ignore[misc]
    if not program.parameters:
        return {}
    folder = source.path.parent
    for path in (
        (Path(weights),) if weights else (source.path.with_suffix(".pdiparams"), folder / "__params__")
    ):
        if path.exists():
            return read_records(path, types)
    return {name: read_records(folder / name, {name: type})[name] for name, type in types.items()}
