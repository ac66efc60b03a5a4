"""The one custom call: it walks a table of steps, each a kernel with its arguments.

A table is an array of words, given to XLA as an attribute. It starts with a `Header`. Tables hold no
addresses, so they are the same in every process. They name addresses by their *bases*, which are the table
itself, the scratch memory, the operands, the results, and the machine code of the variants that it lists.

A call without that attribute has a *request* as its operand: the address of a table, the number of its
operands and results, and their addresses. One executable of that kind runs any table.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from llvmlite import ir

from jirx.kernels.machine import compiler, targets
from jirx.kernels.machine.language import (
    ADDRESS,
    BYTE,
    INT32,
    VOID,
    WORD,
    Int,
    Pointer,
    Variable,
    builder,
    call,
    either,
    integer,
    loop,
    loop_while,
    select,
    stack,
    when,
    writing,
)
from jirx.kernels.machine.routines import Record, Variant, Words, call_address
from jirx.kernels.machine.threads import (
    BOARD_WORDS,
    MOST_SEATS,
    Board,
    atomic_read,
    atomic_write,
    exchanged,
    run_task,
)

TABLE_BASE, SCRATCH_BASE, FIRST_OPERAND_BASE = range(3)
MOST_BASES = 4096
# A request has room for so many operands and results.
MOST_REQUESTED = 62
# The most variants that a process can load is half of this.
_DIRECTORY_SLOTS = 1 << 16
# Scratch memory is kept for this many calls at a time, because fresh pages cost more than the work in them.
_ARENAS = 8
_LARGEST_KEPT = 1 << 30
_HUGE_PAGE, _MADV_HUGEPAGE = 2 << 20, 14

# Places in the structures of XLA's stable C interface, xla/ffi/api/c_api.h, counted in words.
_EXTENSION, _API, _CONTEXT, _OPERANDS, _RESULTS, _ATTRIBUTES = 1, 2, 3, 5, 10, 15
_LIST_SIZE, _LIST_ITEMS, _ATTRIBUTE_ITEMS, _BUFFER_DATA, _ARRAY_DATA, _METADATA = 2, 4, 5, 3, 2, 3
_CREATE_ERROR, _SCHEDULE = 6, 17
_API_VERSION, _NOT_FOUND, _RESOURCE_EXHAUSTED = (0, 3), 5, 8


class Header(NamedTuple):
    """The first words of a table. Sizes are in bytes, and places in words from the table's start."""

    scratch_size: int
    local_size: int
    base_count: int
    # Where the keys of the variants are, and how many.
    variants: int
    variant_count: int
    # Where the places of the steps are, and how many.
    steps: int
    step_count: int
    # Where the results are listed that are fresh from the system, each by its name and size, and how many.
    fresh: int
    fresh_count: int


def header_field(table: Pointer, name: str) -> Int:
    return table[Header._fields.index(name)]


def _global(module: ir.Module, name: str, content: ir.Constant) -> Words:
    variable = ir.GlobalVariable(module, content.type, name)
    variable.initializer, variable.align, variable.type = content, 128, ADDRESS
    return Words(variable)


def _zeros(module: ir.Module, name: str, words: int) -> Words:
    return _global(module, name, ir.ArrayType(WORD, words)(None))


class _Frame:
    """What XLA passes to a custom call."""

    def __init__(self, words: Pointer) -> None:
        self.words = words

    def _request(self, function: int, *arguments: Int | int) -> ir.Value:
        request = stack(2 + len(arguments), "int64")
        for place, word in enumerate((8 * (2 + len(arguments)), 0, *arguments)):
            request[place] = word
        return call_address(Words.at(Words.at(self.words[_API])[function]), ADDRESS, request)

    def fail(self, code: int, message: str) -> None:
        text = bytearray(f"{message}\0", "ascii")
        stored = _global(
            builder().module, f"{builder().function.name}_{code}", ir.ArrayType(BYTE, len(text))(text)
        )
        builder().ret(self._request(_CREATE_ERROR, stored.as_number(), code))

    def schedule(self, function: Pointer, argument: Int) -> None:
        # Where XLA has no pool, this fails and the seat stays taken. The caller then does all the work.
        self._request(_SCHEDULE, self.words[_CONTEXT], function.as_number(), argument)

    def answer_if_asked_for_metadata(self) -> None:
        with when(~self.words[_EXTENSION].equals(0)):
            version = (Words.at(Words.at(self.words[_EXTENSION])[_METADATA]) + 3).of("int32")
            version[0], version[1], version[2] = *_API_VERSION, 0
            builder().ret(ADDRESS(None))

    def _buffer(self, place: int, index: Int | int) -> Int:
        return Words.at(Words.at(self.words[place + _LIST_ITEMS])[index])[_BUFFER_DATA]

    def list_bases(self, bases: Pointer, count: Variable[Int]) -> None:
        """Enters the table, and from `count` on the operands and the results."""
        for is_request in either(self.words[_ATTRIBUTES + _LIST_SIZE].equals(0)):
            if is_request:
                request = Words.at(self._buffer(_OPERANDS, 0))
                bases[TABLE_BASE] = request[0]
                with loop(0, request[1]) as index:
                    bases[count.value] = request[index + 2]
                    count.value += 1
                continue
            attribute = Words.at(Words.at(self.words[_ATTRIBUTES + _ATTRIBUTE_ITEMS])[0])
            bases[TABLE_BASE] = attribute[_ARRAY_DATA]
            for place in (_OPERANDS, _RESULTS):
                with loop(0, self.words[place + _LIST_SIZE]) as index:
                    bases[count.value] = self._buffer(place, index)
                    count.value += 1


def _find(directory: Pointer, key: Int) -> Int:
    """The address that `Runtime.key_of` has entered under a key, or 0."""
    slot = Variable(key % _DIRECTORY_SLOTS)

    def found() -> Int:
        return atomic_read(directory + slot.value * 2)

    with loop_while(lambda: ~found().equals(key) & ~found().equals(0)):
        slot.value = (slot.value + 1) % _DIRECTORY_SLOTS
    return select(found().equals(key), directory[slot.value * 2 + 1], 0)


def _ask_for_huge_pages(address: Int, size: Int) -> None:
    """To touch fresh memory in pages of 4 KB can take longer than the work that is done in it."""
    if sys.platform == "linux":
        start, end = address // _HUGE_PAGE * _HUGE_PAGE, (address + size).divided_up(_HUGE_PAGE) * _HUGE_PAGE
        call("madvise", INT32, Words.at(start).llvm, (end - start).llvm, INT32(_MADV_HUGEPAGE))


class _Arena:
    """Scratch memory for one call: three words that say whether it is in use, where it is, and its size."""

    def __init__(self, kept: Pointer, size: Int) -> None:
        self._spare = stack(3, "int64")
        self._spare[1] = self._spare[2] = 0
        chosen = Variable(self._spare)
        with (
            loop(0, 3 * _ARENAS, 3) as place,
            when(chosen.value.as_number().equals(self._spare.as_number())),
            when(exchanged(kept + place, 0, 1)),
        ):
            chosen.value = kept + place
        self._words = chosen.value
        with when(self._words[2] < size):
            self._free()
            # Pages that are never touched cost nothing, and spare a somewhat larger call a fresh start.
            roomy = select(size * 2 <= _LARGEST_KEPT, size * 2, size)
            self._allocate(roomy.divided_up(_HUGE_PAGE) * _HUGE_PAGE)

    @property
    def memory(self) -> Int:
        return self._words[1]

    def _allocate(self, size: Int) -> None:
        failure = call("posix_memalign", INT32, (self._words + 1).llvm, WORD(_HUGE_PAGE), size.llvm)
        with when(Int(builder().sext(failure, WORD)).equals(0)):
            self._words[2] = size
            _ask_for_huge_pages(self.memory, size)

    def _free(self) -> None:
        call("free", VOID, Words.at(self.memory).llvm)
        self._words[1] = self._words[2] = 0

    def release(self) -> None:
        with when(self._words.as_number().equals(self._spare.as_number()) | (self._words[2] > _LARGEST_KEPT)):
            self._free()
        atomic_write(self._words, 0)


def write_handler(module: ir.Module, symbol: str, target: targets.Target, seats: int) -> None:
    """Writes the custom call, and the function that its helpers run."""
    board = Board(_zeros(module, f"{symbol}_board", BOARD_WORDS), seats)
    arenas = _zeros(module, f"{symbol}_arenas", 3 * _ARENAS)
    directory = _zeros(module, f"{symbol}_directory", 2 * _DIRECTORY_SLOTS)
    helper = ir.Function(module, ir.FunctionType(VOID, [ADDRESS]), f"{symbol}_helper")
    with writing(helper, target):
        board.help(Pointer(helper.args[0]).as_number())
        builder().ret_void()

    handler = ir.Function(module, ir.FunctionType(ADDRESS, [ADDRESS]), symbol)
    with writing(handler, target):
        frame = _Frame(Words(handler.args[0]))
        frame.answer_if_asked_for_metadata()
        bases, count = stack(MOST_BASES, "int64"), Variable(integer(FIRST_OPERAND_BASE))
        frame.list_bases(bases, count)
        table = Words.at(bases[TABLE_BASE])
        with loop(0, header_field(table, "variant_count")) as index:
            address = _find(directory, table[header_field(table, "variants") + index])
            with when(address.equals(0)):
                frame.fail(_NOT_FOUND, "this executable calls jirx kernels that another process compiled")
            bases[count.value + index] = address

        local_size = header_field(table, "local_size")
        arena = _Arena(arenas, local_size * seats + header_field(table, "scratch_size") + 1)
        with when(arena.memory.equals(0)):
            arena.release()
            frame.fail(_RESOURCE_EXHAUSTED, "there is no memory for the scratch space of jirx's kernels")
        locals = Words.at(arena.memory)
        bases[SCRATCH_BASE] = arena.memory + local_size * seats

        fresh = Record(table + header_field(table, "fresh"), bases)
        with loop(0, header_field(table, "fresh_count")) as index:
            _ask_for_huge_pages(fresh.pointer(2 * index).as_number(), fresh[2 * index + 1])

        with (
            board.visit(bases, locals, local_size) as is_held,
            loop(0, header_field(table, "step_count")) as index,
        ):
            step = Record(table + table[header_field(table, "steps") + index], bases)
            for is_shared in either(is_held & board.is_worth_sharing(step)):
                if is_shared:
                    board.share(step, lambda seat: frame.schedule(Pointer(helper), seat))
                else:
                    with loop(0, step[1]) as number:
                        run_task(step, number, locals)
        arena.release()
        builder().ret(ADDRESS(None))


def seat_count() -> int:
    return min(targets.core_count(), MOST_SEATS)


class Runtime:
    """The custom call of one target, registered with XLA as `name`, and the variants that it can find."""

    def __init__(self, target: targets.Target) -> None:
        self._target, self._keys = target, dict[Variant, int]()
        self._addresses: dict[int, int] = {}
        symbol = compiler.symbol_of(f"runtime for {seat_count()}", target)
        address_of = compiler.load(functools.partial(write_handler, seats=seat_count()), symbol, target)
        directory = (ctypes.c_int64 * (2 * _DIRECTORY_SLOTS)).from_address(address_of(f"{symbol}_directory"))
        self._directory = np.ctypeslib.as_array(directory).reshape(-1, 2)
        self.name = f"jirx_region_{target.lanes}"
        jax.ffi.register_ffi_target(self.name, jax.ffi.pycapsule(ctypes.c_void_p(address_of(symbol))), "cpu")
        self._requesting = jax.jit(jax.ffi.ffi_call(self.name, jax.ShapeDtypeStruct((), np.int32)))
        self._in_use: dict[int, Any] = {}

    def run(self, table: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        """Walks a table for its operands and results, which must be in row-major order without gaps."""
        request = np.zeros(2 + MOST_REQUESTED, np.int64)
        request[: 2 + len(arrays)] = table.ctypes.data, len(arrays), *[x.ctypes.data for x in arrays]
        # After Ctrl-C the kernels may still be running, so the memory of such a call is never freed.
        self._in_use[id(request)] = request, table, arrays
        try:
            self._requesting(request.view(np.int32)).block_until_ready()
        except jax.errors.JaxRuntimeError:
            del self._in_use[id(request)]
            raise
        del self._in_use[id(request)]

    def key_of(self, variant: Variant) -> int:
        """Loads a variant, and returns the word by which a table lists it."""
        with _lock:
            if variant not in self._keys:
                self._keys[variant] = self._enter(variant)
            return self._keys[variant]

    def address_of(self, key: int) -> int:
        return self._addresses[key]

    def _enter(self, variant: Variant) -> int:
        if 2 * len(self._keys) >= _DIRECTORY_SLOTS:
            raise MemoryError("a process cannot load more variants of jirx's kernels")
        symbol = compiler.symbol_of(str(variant), self._target)
        key = int(symbol[-15:], 16) + 1
        self._addresses[key] = compiler.load(variant.write, symbol, self._target)(symbol)
        slot = key % _DIRECTORY_SLOTS
        while self._directory[slot, 0] not in (0, key):
            slot = (slot + 1) % _DIRECTORY_SLOTS
        self._directory[slot, 1] = self._addresses[key]
        self._directory[slot, 0] = key
        return key


_lock = threading.RLock()
_runtimes: dict[targets.Target, Runtime] = {}


def runtime(target: targets.Target) -> Runtime:
    with _lock:
        if target not in _runtimes:
            _runtimes[target] = Runtime(target)
        return _runtimes[target]
