"""Turns variables that a file assigns many times into values that are defined once."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from jirx import ir
from jirx.errors import FormatError


class Variables(ir.Emitter):
    """An emitter that knows the current value of each variable: a legacy name or a PIR id."""

    def __init__(self) -> None:
        super().__init__()
        self.current: dict[Hashable, Any] = {}
        # The persistable name of each variable that has one.
        self.persistable: dict[Hashable, str] = {}
        self._header: list[ir.Op] = []
        self._parameters: dict[str, ir.Value] = {}

    def read(self, variable: Hashable) -> Any:
        if variable not in self.current:
            raise FormatError(f"an op reads {variable!r}, which nothing defines")
        return self.current[variable]

    def write(self, variable: Hashable, value: Any) -> None:
        self.current[variable] = value

    def parameter(self, name: str, type: ir.Type | None, trainable: bool) -> ir.Value:
        """Returns the stored value of a persistable, from a parameter op at the top of the program."""
        if name not in self._parameters:
            self._parameters[name] = value = ir.Value(type, name)
            self._header.append(ir.Op("parameter", {"name": name, "trainable": trainable}, (value,)))
        return self._parameters[name]

    def finish(self, outputs: Sequence[tuple[str, ir.Value]]) -> ir.Program:
        """Returns the program, with a set_parameter right after the last write of each persistable."""
        sets: dict[ir.Value, list[ir.Op]] = {}
        for variable, name in self.persistable.items():
            value = self.current.get(variable)
            if value is not None and value is not self._parameters.get(name):
                sets.setdefault(value, []).append(ir.Op("set_parameter", {"x": value, "name": name}))
        ops = []
        for op in self._header + self.ops:
            ops += [op, *(write for value in ir.values_in(op.results) for write in sets.get(value, ()))]
        names: set[str] = set()
        for column, (name, value) in enumerate(outputs):
            # A legacy program may fetch one variable twice.
            unique = f"{name}_{column}" if name in names else name
            names.add(unique)
            ops.append(ir.Op("fetch", {"x": value, "name": unique}))
        program = ir.Program(tuple(map(_without_empty_tail, ops)))
        ir.verify(program)
        return program


def _without_empty_tail(op: ir.Op) -> ir.Op:
    results = op.results
    while results and results[-1] is None:
        results = results[:-1]
    return op if len(results) == len(op.results) else dataclasses.replace(op, results=results)
