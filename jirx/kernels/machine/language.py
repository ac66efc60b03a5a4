"""The language in which kernels are written: Python that, as it runs, appends instructions to a function.

Values are `Int`, `Flag`, `Pointer` and `Vector`, with Python's operators. Control flow is `loop`, `when` and
`either`, and what a loop changes lives in a `Variable`. An ordinary Python loop or `if` runs while the code
is written, and so unrolls or specializes it.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from llvmlite import ir

from jirx.kernels.machine.targets import Target

BIT, BYTE, INT32, WORD = map(ir.IntType, (1, 8, 32, 64))
FLOAT, ADDRESS, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()
# The dtypes that a vector can hold, with the type of a lane.
LANE_TYPES = {"float32": FLOAT, "int32": INT32, "int64": WORD, "bool": BIT}
_IN_MEMORY = LANE_TYPES | {"bool": BYTE}


class _Writer(NamedTuple):
    builder: ir.IRBuilder
    target: Target


_writer: contextvars.ContextVar[_Writer] = contextvars.ContextVar("writer")


def builder() -> ir.IRBuilder:
    return _writer.get().builder


def target() -> Target:
    return _writer.get().target


def lanes() -> int:
    return target().lanes


@contextlib.contextmanager
def writing(function: ir.Function, for_target: Target) -> Iterator[None]:
    """Sends instructions to the body of `function`. Its first block is kept for stack slots."""
    token = _writer.set(_Writer(ir.IRBuilder(function.append_basic_block()), for_target))
    try:
        _continue_in(function.append_basic_block())
        yield
    finally:
        _writer.reset(token)


def _continue_in(block: ir.Block) -> None:
    builder().branch(block)
    builder().position_at_end(block)


def call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Calls an LLVM intrinsic, or a function of the C library."""
    module, type = builder().module, ir.FunctionType(result, [x.type for x in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, type, name), arguments)


class Value:
    """Something that is known when the kernel runs."""

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm = llvm

    def like(self, other: Any) -> Self:
        """Returns `other`, which may be an LLVM value or a Python number, with the type of this value."""
        if isinstance(other, Value):
            return other  # type: ignore[return-value]
        return type(self)(other if isinstance(other, ir.Value) else ir.Constant(self.llvm.type, other))

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer Python: use `when` or `select`")


V = TypeVar("V", bound=Value)


class Flag(Value):
    """True or false."""

    def __and__(self, other: "Flag") -> "Flag":
        return Flag(builder().and_(self.llvm, other.llvm))

    def __or__(self, other: "Flag") -> "Flag":
        return Flag(builder().or_(self.llvm, other.llvm))

    def __invert__(self) -> "Flag":
        return Flag(builder().not_(self.llvm))


def _on_ints(instruction: str) -> Callable[["Int", "Int | int"], "Int"]:
    return lambda x, y: Int(getattr(builder(), instruction)(x.llvm, integer(y).llvm))


def _comparing_ints(relation: str) -> Callable[["Int", "Int | int"], Flag]:
    return lambda x, y: Flag(builder().icmp_signed(relation, x.llvm, integer(y).llvm))


class Int(Value):
    """A 64-bit integer. Only numbers that are not negative may be divided."""

    TYPE = WORD
    __add__ = __radd__ = _on_ints("add")
    __mul__ = __rmul__ = _on_ints("mul")
    __sub__ = _on_ints("sub")
    __floordiv__ = _on_ints("udiv")
    __mod__ = _on_ints("urem")
    __and__ = _on_ints("and_")
    __or__ = _on_ints("or_")
    __lshift__ = _on_ints("shl")
    __lt__ = _comparing_ints("<")
    __le__ = _comparing_ints("<=")
    __gt__ = _comparing_ints(">")
    __ge__ = _comparing_ints(">=")
    equals = _comparing_ints("==")

    def divided_up(self, divisor: "Int | int") -> "Int":
        return (self + divisor - 1) // divisor

    def bit_count(self) -> "Int":
        return Int(call("llvm.ctpop.i64", WORD, self.llvm))

    def lowest_bit(self) -> "Int":
        """The place of the lowest bit that is set. There must be one."""
        return Int(call("llvm.cttz.i64", WORD, self.llvm, BIT(1)))


def integer(x: Int | int) -> Int:
    return x if isinstance(x, Int) else Int(WORD(x))


def select(condition: "Flag | Vector", chosen: V, otherwise: V | float) -> V:
    return chosen.like(builder().select(condition.llvm, chosen.llvm, chosen.like(otherwise).llvm))


def smaller(x: Int, y: Int | int) -> Int:
    return select(x < y, x, y)


def larger(x: Int, y: Int | int) -> Int:
    return select(x > y, x, y)


def _on_vectors(for_floats: str, for_ints: str) -> Callable[["Vector", "Vector | float"], "Vector"]:
    def operator(x: "Vector", y: "Vector | float") -> "Vector":
        if x.dtype == "float32":
            # A product may fuse with a sum. Nothing else is assumed, so NaN and infinity keep their meaning.
            return Vector(getattr(builder(), for_floats)(x.llvm, x.like(y).llvm, flags=["contract"]))
        return Vector(getattr(builder(), for_ints)(x.llvm, x.like(y).llvm))

    return operator


def _comparing_vectors(relation: str) -> Callable[["Vector", "Vector | float"], "Vector"]:
    def operator(x: "Vector", y: "Vector | float") -> "Vector":
        compare = {"float32": builder().fcmp_ordered, "bool": builder().icmp_unsigned}
        return Vector(compare.get(x.dtype, builder().icmp_signed)(relation, x.llvm, x.like(y).llvm))

    return operator


class Vector(Value):
    """One number for each lane of a register. A comparison gives a vector of bools, which is a mask."""

    __add__ = __radd__ = _on_vectors("fadd", "add")
    __mul__ = __rmul__ = _on_vectors("fmul", "mul")
    __sub__ = _on_vectors("fsub", "sub")
    __truediv__ = _on_vectors("fdiv", "")
    __and__ = _on_vectors("", "and_")
    __or__ = _on_vectors("", "or_")
    __xor__ = _on_vectors("", "xor")
    __lshift__ = _on_vectors("", "shl")
    __rshift__ = _on_vectors("", "ashr")
    __lt__ = _comparing_vectors("<")
    __le__ = _comparing_vectors("<=")
    __gt__ = _comparing_vectors(">")
    __ge__ = _comparing_vectors(">=")
    equals = _comparing_vectors("==")

    @property
    def dtype(self) -> str:
        return next(name for name, type in LANE_TYPES.items() if type == self.llvm.type.element)

    def like(self, other: Any) -> "Vector":
        return constant(other, self.dtype) if isinstance(other, int | float) else super().like(other)

    def __rsub__(self, other: float) -> "Vector":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Vector":
        return self.like(other) / self

    def __neg__(self) -> "Vector":
        return Vector(builder().fneg(self.llvm)) if self.dtype == "float32" else 0 - self

    def __invert__(self) -> "Vector":
        return self ^ -1

    def is_nan(self) -> "Vector":
        return Vector(builder().fcmp_unordered("uno", self.llvm, self.llvm))

    def intrinsic(self, name: str, *others: "Vector") -> "Vector":
        """Applies an LLVM intrinsic on floats, such as `sqrt` or `floor`."""
        return Vector(
            call(f"llvm.{name}.v{lanes()}f32", self.llvm.type, self.llvm, *(x.llvm for x in others))
        )

    def bits_as(self, dtype: str) -> "Vector":
        return Vector(builder().bitcast(self.llvm, _vector_of(LANE_TYPES[dtype])))

    def astype(self, dtype: str) -> "Vector":
        """Converts as XLA does: floats are truncated and saturate, and NaN becomes 0."""
        type = _vector_of(LANE_TYPES[dtype])
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return ~self.equals(0)
        if self.dtype == "bool":
            return select(self, constant(1, dtype), 0)
        if self.dtype == "float32":
            return Vector(call(f"llvm.fptosi.sat.{_suffix(type)}.v{lanes()}f32", type, self.llvm))
        instruction = {"float32": builder().sitofp, "int64": builder().sext, "int32": builder().trunc}[dtype]
        return Vector(instruction(self.llvm, type))

    def shuffled(self, other: "Vector", picks: Sequence[int]) -> "Vector":
        """Picks lanes by number. Those of `other` follow this vector's."""
        return Vector(builder().shuffle_vector(self.llvm, other.llvm, _vector_of(INT32)(list(picks))))

    def across(self, combine: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        """Combines all lanes, in a fixed order, and leaves the result in each."""
        x, distance = self, lanes() // 2
        while distance:
            x = combine(x, x.shuffled(x, [lane ^ distance for lane in range(lanes())]))
            distance //= 2
        return x

    def as_bits(self) -> Int:
        """A mask as a number, with a bit for each lane."""
        return Int(builder().zext(builder().bitcast(self.llvm, ir.IntType(lanes())), WORD))

    def any(self) -> Flag:
        return Flag(call(f"llvm.vector.reduce.or.v{lanes()}i1", BIT, self.llvm))


def _vector_of(lane: ir.Type) -> ir.VectorType:
    return ir.VectorType(lane, lanes())


def _suffix(type: ir.VectorType) -> str:
    return f"v{type.count}{'f32' if type.element == FLOAT else type.element}"


def constant(number: float, dtype: str = "float32") -> Vector:
    number = float(np.float32(number)) if dtype == "float32" else int(number)
    return Vector(_vector_of(LANE_TYPES[dtype])([number] * lanes()))


def _spread(scalar: ir.Value) -> ir.Value:
    first = builder().insert_element(_vector_of(scalar.type)(None), scalar, INT32(0))
    return builder().shuffle_vector(first, first, _vector_of(INT32)(None))


def first_lanes(count: Int) -> Vector:
    """The mask of the lanes below `count`, which must fit 32 bits."""
    return Vector(_vector_of(INT32)(list(range(lanes())))) < Vector(
        _spread(builder().trunc(count.llvm, INT32))
    )


class Pointer(Value):
    """The address of an element. Adding to it counts in elements, and indexing reads or writes one."""

    TYPE = ADDRESS

    def __init__(self, llvm: ir.Value, dtype: str = "float32") -> None:
        super().__init__(llvm)
        self.dtype = dtype

    def like(self, other: Any) -> "Pointer":
        return other if isinstance(other, Pointer) else Pointer(other, self.dtype)

    @classmethod
    def at(cls, address: Int) -> Self:
        return cls(builder().inttoptr(address.llvm, ADDRESS))

    def as_number(self) -> Int:
        return Int(builder().ptrtoint(self.llvm, WORD))

    def of(self, dtype: str) -> "Pointer":
        return Pointer(self.llvm, dtype)

    def __add__(self, count: Int | int) -> "Pointer":
        return self.like(builder().gep(self.llvm, [integer(count).llvm], source_etype=_IN_MEMORY[self.dtype]))

    def __getitem__(self, index: Int | int) -> Int:
        number = builder().load((self + index).llvm, typ=_IN_MEMORY[self.dtype])
        return Int(builder().sext(number, WORD))

    def __setitem__(self, index: Int | int, number: Int | int) -> None:
        builder().store(builder().trunc(integer(number).llvm, _IN_MEMORY[self.dtype]), (self + index).llvm)

    def _loaded(self, llvm: ir.Value) -> Vector:
        return Vector(builder().icmp_unsigned("!=", llvm, llvm.type(None)) if self.dtype == "bool" else llvm)

    def broadcast(self) -> Vector:
        """Reads one element into every lane."""
        return self._loaded(_spread(builder().load(self.llvm, typ=_IN_MEMORY[self.dtype], align=1)))

    def load(self, mask: Vector | None = None) -> Vector:
        """Reads a vector. The memory of a lane outside `mask` is not touched, and the lane is 0."""
        type = _vector_of(_IN_MEMORY[self.dtype])
        if mask is None:
            return self._loaded(builder().load(self.llvm, typ=type, align=1))
        name = f"llvm.masked.load.{_suffix(type)}.p0"
        return self._loaded(call(name, type, self.llvm, INT32(1), mask.llvm, type(None)))

    def gather(self, stride: Int, mask: Vector | None = None) -> Vector:
        """Reads elements that lie `stride` apart."""
        type = _vector_of(_IN_MEMORY[self.dtype])
        addresses = _vector_of(ADDRESS)(None)
        for lane in range(lanes()):
            addresses = builder().insert_element(addresses, (self + stride * lane).llvm, INT32(lane))
        name, mask = f"llvm.masked.gather.{_suffix(type)}.v{lanes()}p0", _or_all(mask)
        return self._loaded(call(name, type, addresses, INT32(1), mask.llvm, type(None)))

    def store(self, x: Vector, mask: Vector | None = None) -> None:
        stored = builder().zext(x.llvm, _vector_of(BYTE)) if self.dtype == "bool" else x.llvm
        if mask is None:
            builder().store(stored, self.llvm, align=1)
        else:
            call(f"llvm.masked.store.{_suffix(stored.type)}.p0", VOID, stored, self.llvm, INT32(1), mask.llvm)

    def store_first_lane(self, x: Vector) -> None:
        builder().store(builder().extract_element(x.llvm, INT32(0)), self.llvm)

    def prefetch(self) -> None:
        """Asks for a line to be brought to the second-level cache. Any address is harmless."""
        call("llvm.prefetch.p0", VOID, self.llvm, INT32(0), INT32(2), INT32(1))


def _or_all(mask: Vector | None) -> Vector:
    return constant(1, "bool") if mask is None else mask


def _stack_slot(type: ir.Type, count: int | None = None) -> ir.Value:
    with builder().goto_entry_block():
        slot = builder().alloca(type, count)
    slot.type = ADDRESS
    return slot


def stack(count: int, dtype: str = "float32") -> Pointer:
    """Room for `count` elements, for as long as the function runs."""
    slot = _stack_slot(_IN_MEMORY[dtype], count)
    slot.align = 64  # So that no vector lies across two lines of the cache.
    return Pointer(slot, dtype)


class Variable(Generic[V]):
    """A value that changes. LLVM keeps it in a register."""

    def __init__(self, first: V) -> None:
        self._first, self._slot = first, _stack_slot(first.llvm.type)
        self.value = first

    @property
    def value(self) -> V:
        return self._first.like(builder().load(self._slot, typ=self._first.llvm.type))

    @value.setter
    def value(self, new: V) -> None:
        builder().store(new.llvm, self._slot)


@contextlib.contextmanager
def when(condition: Flag) -> Iterator[None]:
    with builder().if_then(condition.llvm):
        yield


def either(condition: Flag) -> Iterator[bool]:
    """Yields True and then False, to have the code of each case written by the body of a Python loop."""
    with builder().if_else(condition.llvm) as branches:
        for case, branch in zip((True, False), branches, strict=True):
            with branch:
                yield case


@contextlib.contextmanager
def loop_while(condition: Callable[[], Flag]) -> Iterator[None]:
    head, body, end = (builder().append_basic_block() for _ in range(3))
    _continue_in(head)
    builder().cbranch(condition().llvm, body, end)
    builder().position_at_end(body)
    yield
    builder().branch(head)
    builder().position_at_end(end)


@contextlib.contextmanager
def loop(start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
    """Runs its body for each number of `range(start, stop, step)`."""
    counter = Variable(integer(start))
    with loop_while(lambda: counter.value < stop):
        yield counter.value
        counter.value += step


def vectors_of(count: Int) -> Iterator[tuple[Int, Vector | None]]:
    """Covers `count` elements: yields the place of each whole vector, then that of the rest with its mask."""
    whole = count // lanes() * lanes()
    with loop(0, whole, lanes()) as place:
        yield place, None
    with when(whole < count):
        yield whole, first_lanes(count - whole)
