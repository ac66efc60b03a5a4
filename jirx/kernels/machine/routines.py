"""Functions in the kernel language. As with ops, the signature is the schema.

Positional parameters are known at run time, and are annotated `Int`, `Pointer`, `Words` or `Record`.
Keyword-only ones are Python values, and each choice of them is compiled as a variant of its own. Sizes are
never among those, so a few dozen variants serve every model at every size.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from jirx.kernels.machine.language import (
    ADDRESS,
    VOID,
    WORD,
    Int,
    Pointer,
    Value,
    builder,
    integer,
    smaller,
    writing,
)
from jirx.kernels.machine.targets import Target

# A table holds no addresses. It names one by the number of a base, above this many bits of byte offset.
OFFSET_BITS = 44


class Words(Pointer):
    """A pointer to 64-bit integers."""

    def __init__(self, llvm: ir.Value, dtype: str = "int64") -> None:
        super().__init__(llvm, dtype)


class Record:
    """Words of a table, each a number or the name of an address."""

    def __init__(self, words: Pointer, bases: Pointer) -> None:
        self.words, self.bases = words, bases

    def __getitem__(self, index: Int | int) -> Int:
        return self.words[index]

    def pointer(self, index: Int | int, dtype: str = "float32") -> Pointer:
        word = self.words[index]
        base = Pointer(builder().load((self.bases + word // (1 << OFFSET_BITS)).llvm, typ=ADDRESS), "bool")
        return (base + word % (1 << OFFSET_BITS)).of(dtype)

    def read(self, index: Int | int, kind: Any) -> Any:
        """Reads a word as the annotation `kind` asks."""
        if kind is Int:
            return self[index]
        if issubclass(kind, Record):
            return kind(self.pointer(index, "int64"), self.bases)
        return kind(self.pointer(index).llvm)


def share(part: Int, parts: Int, count: Int, unit: Int | int = 1) -> tuple[Int, Int]:
    """The start and end of one of `parts` even shares of `count` items. Starts are multiples of `unit`."""
    units = count.divided_up(unit)
    return part * units // parts * unit, smaller((part + 1) * units // parts * unit, count)


class Task(NamedTuple):
    """One of the `total` tasks of a step. It has `local` memory to itself."""

    number: Int
    total: Int
    local: Pointer

    def share(self, items: Int) -> tuple[Int, Int]:
        return share(self.number, self.total, items)


def call_address(address: Pointer, result: ir.Type, *arguments: Value | Record | int) -> ir.Value:
    """Calls the machine code at an address."""
    flat: list[ir.Value] = []
    for x in arguments:
        parts = (x.words, x.bases) if isinstance(x, Record) else (integer(x) if isinstance(x, int) else x,)
        flat += [part.llvm for part in parts]
    type = ir.FunctionType(result, [x.type for x in flat])
    # llvmlite reads the signature from a typed pointer, which only a detour through an integer gives.
    return builder().call(builder().inttoptr(builder().ptrtoint(address.llvm, WORD), type.as_pointer()), flat)


class Routine:
    """A function that kernels call by its address, so that its variants and theirs do not multiply."""

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = body
        self.name = f"{body.__module__}.{body.__name__}"
        positional = (p for p in inspect.signature(body).parameters.values() if p.kind != p.KEYWORD_ONLY)
        self.parameters = {parameter.name: parameter.annotation for parameter in positional}

    def variant(self, **choices: Any) -> "Variant":
        return Variant(self, tuple(choices.items()))

    def call(self, address: Pointer, **arguments: Any) -> None:
        """Writes a call of the variant at `address`."""
        call_address(address, VOID, *(arguments[name] for name in self.parameters))

    def write(self, module: ir.Module, symbol: str, target: Target, **choices: Any) -> None:
        function = ir.Function(module, ir.FunctionType(VOID, self._types()), symbol)
        # Otherwise LLVM splits vectors of 16 floats in two on some CPUs.
        set.add(function.attributes, f'"min-legal-vector-width"="{32 * target.lanes}"')
        with writing(function, target):
            self.body(*self._arguments(*function.args), **choices)
            builder().ret_void()

    def _types(self) -> list[ir.Type]:
        kinds = self.parameters.values()
        return [type for k in kinds for type in ([ADDRESS, ADDRESS] if issubclass(k, Record) else [k.TYPE])]

    def _arguments(self, *received: ir.Value) -> list[Any]:
        rest = iter(received)
        return [
            kind(Words(next(rest)), Words(next(rest))) if issubclass(kind, Record) else kind(next(rest))
            for kind in self.parameters.values()
        ]


class Kernel(Routine):
    """A function that the runtime calls for each `Task`. Its other arguments follow their count in a step."""

    def __init__(self, body: Callable[..., None]) -> None:
        super().__init__(body)
        del self.parameters["task"]

    def _types(self) -> list[ir.Type]:
        return [ADDRESS, ADDRESS, WORD, ADDRESS]

    def _arguments(self, *received: ir.Value) -> list[Any]:
        words, bases, number, local = received
        step = Record(Words(words), Words(bases))
        arguments = (step.read(index, kind) for index, kind in enumerate(self.parameters.values()))
        return [Task(Int(number), step[-1], Pointer(local)), *arguments]


class Variant(NamedTuple):
    """A routine or a kernel, with its keyword-only arguments chosen."""

    routine: Routine
    choices: tuple[tuple[str, Any], ...]

    def write(self, module: ir.Module, symbol: str, target: Target) -> None:
        self.routine.write(module, symbol, target, **dict(self.choices))

    def __str__(self) -> str:
        return f"{self.routine.name}{self.choices}"
