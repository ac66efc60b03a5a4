"""A plan collects the kernel calls for one set of sizes, and then places their scratch memory."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jirx.kernels.machine import runtime
from jirx.kernels.machine.routines import OFFSET_BITS, Variant
from jirx.kernels.machine.targets import Target
from jirx.kernels.views import ITEM_SIZES, Buffer, Shape, UncoveredError, View, divided_up, rounded_up

_ALIGNMENT = 128
# The owner of what is not scratch memory.
_GIVEN = object()
# From this size on, the C library maps an allocation anew for every call.
_FRESH_BYTES, _SIZABLE_BYTES = 32 << 20, 1 << 16
# A task should be worth more than handing it over, which costs about as much as this many vector operations.
_SMALLEST_TASK = 6000
# With several tasks for each thread, one that is held up loses little.
_TASKS_PER_THREAD = 2


class Steps:
    """Steps that run one after the other: their places in the table, and the memory that they need."""

    def __init__(self) -> None:
        self.places: list[int] = []
        self.buffers: list[Buffer] = []
        self.local_size = 0

    @staticmethod
    def place(buffers: list[Buffer]) -> int:
        """Puts each buffer, in order of first use, in the lowest gap that holds it. Returns their extent."""
        live: list[tuple[int, int, int]] = []
        needed = 0
        for buffer in buffers:
            live = [entry for entry in live if entry[2] >= buffer.first_step]
            start, size = 0, rounded_up(buffer.size, _ALIGNMENT)
            for taken, end, _ in live:
                if taken - start >= size:
                    break
                start = end
            buffer.start = start
            bisect.insort(live, (start, start + size, buffer.last_step))
            needed = max(needed, start + size)
        if needed >> OFFSET_BITS:
            raise UncoveredError(f"the scratch memory would take {needed} bytes")
        return needed


class Plan:
    """The steps of one custom call.

    A step's arguments are numbers, views, variants, and lists of those, which the kernel gets as records.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.lanes, self.threads = target, target.lanes, runtime.seat_count()
        self.operands: list[View] = []
        self.results: list[View] = []
        # The estimated vector operations of each step, by the name of its kernel.
        self.work: list[tuple[str, int]] = []
        self._words = [0] * len(runtime.Header._fields)
        self.steps = Steps()
        self._addresses: dict[int, Buffer] = {}
        self._variants: dict[Variant, Buffer] = {}
        self._constants: dict[tuple[str, bytes], View] = {}
        self._own_bases: list[list[list[Buffer]]] = []

    def operand(self, shape: Shape, dtype: str) -> View:
        self.operands.append(view := View.fresh(shape, dtype))
        view.buffer.owner = _GIVEN
        return view

    def result(self, shape: Shape, dtype: str) -> View:
        self.results.append(view := View.fresh(shape, dtype))
        view.buffer.owner = _GIVEN
        return view

    def constant(self, array: Any) -> View:
        """Stores a small array in the table."""
        array = np.asarray(array)
        key = array.dtype.char, array.tobytes()
        if key not in self._constants:
            view = self._constants[key] = View.fresh((array.size,), array.dtype.name)
            view.buffer.base, view.buffer.start = runtime.TABLE_BASE, 8 * len(self._words)
            view.buffer.owner = _GIVEN
            self._words += np.frombuffer(key[1].ljust(rounded_up(array.nbytes, 8), b"\0"), np.int64).tolist()
        return self._constants[key].reshape(array.shape)

    def task_count(self, work: int, most: int) -> int:
        """Into how many tasks, up to `most`, to split `work` vector operations."""
        wanted = min(work // _SMALLEST_TASK, _TASKS_PER_THREAD * self.threads) if self.threads > 1 else 1
        return max(1, min(wanted - wanted % self.threads if wanted > self.threads else wanted, most))

    def split(self, count: int, work: int, multiple: int = 1) -> tuple[int, int]:
        """Returns the number of tasks for `count` items, and the items in each, which `multiple` divides."""
        span = rounded_up(divided_up(count, self.task_count(work, count)), multiple)
        return divided_up(count, span), span

    def run(self, kernel: Variant, tasks: int, work: int, local: int = 0, /, **arguments: Any) -> None:
        """Adds a step, in which each task needs `local` floats of memory to itself."""
        self.steps.places.append(
            self._record([kernel, tasks, *[arguments[n] for n in kernel.routine.parameters]])
        )
        self.steps.local_size = max(self.steps.local_size, rounded_up(4 * local, 4096))
        self.work.append((kernel.routine.body.__name__, work))

    def plan_for(self, view: View) -> "Plan":
        """The plan in which to work on a tensor that is the same for all samples, such as a weight."""
        return self

    def _record(self, items: Sequence[Any]) -> int:
        place, words = len(self._words), self._words
        words += items
        for index, item in enumerate(items, place):
            if type(item) is int:
                continue
            if type(item) is list:
                words[index] = runtime.TABLE_BASE << OFFSET_BITS | 8 * self._record(item)
            elif type(item) is View:
                if not item.is_inside_buffer():
                    raise UncoveredError(f"a view of shape {item.shape} leaves its buffer")
                words[index], self._addresses[index] = item.offset * ITEM_SIZES[item.dtype], item.buffer
                self.note_use(item.buffer)
            else:
                words[index], self._addresses[index] = 0, self._variants.setdefault(item, Buffer(0))
        return place

    def note_use(self, buffer: Buffer) -> None:
        """Keeps a buffer's memory until the step that is being added."""
        buffer.last_step = len(self.steps.places)
        if buffer.owner is None:
            buffer.owner, buffer.first_step = self, buffer.last_step
            self.steps.buffers.append(buffer)

    def give_own_bases(self, groups: list[list[Buffer]]) -> None:
        """Numbers groups of buffers after the shared bases. The step that uses them has the addresses."""
        self._own_bases.append(groups)

    def close(self) -> None:
        """Gives every buffer its place. No step may follow."""
        self._scratch_size = self.steps.place(self.steps.buffers)
        for buffer in self.steps.buffers:
            buffer.base = runtime.SCRATCH_BASE
        given = [view.buffer for view in (*self.operands, *self.results)] + list(self._variants.values())
        self._base_count = runtime.FIRST_OPERAND_BASE + len(given)
        if self._base_count + max(map(len, self._own_bases), default=0) > runtime.MOST_BASES:
            raise UncoveredError(f"one call cannot take {len(self.operands)} operands")
        for base, buffer in enumerate(given, runtime.FIRST_OPERAND_BASE):
            buffer.base = base
        for groups in self._own_bases:
            for base, group in enumerate(groups, self._base_count):
                for buffer in group:
                    buffer.base = base
        for place, buffer in self._addresses.items():
            assert buffer.base is not None
            self._words[place] += buffer.base << OFFSET_BITS | buffer.start
        # A closed plan lives as long as its executable, and should give the collector little to walk.
        for scraps in (self._addresses, self._constants, self._own_bases, self.steps.buffers):
            scraps.clear()

    @property
    def variants(self) -> list[Variant]:
        return list(self._variants)

    def _fresh_results(self) -> list[Buffer]:
        """The sizable results that likely lie in a new mapping. Gradients share one with their residuals."""
        read, written = (sum(view.buffer.size for view in views) for views in (self.operands, self.results))
        is_fresh = written >= _FRESH_BYTES / 8 and read + written >= _FRESH_BYTES
        return [view.buffer for view in self.results if is_fresh and view.buffer.size >= _SIZABLE_BYTES]

    def table(self) -> np.ndarray:
        """Compiles or loads the kernels of a closed plan, and returns what the runtime walks."""
        keys, end = list(map(runtime.runtime(self.target).key_of, self._variants)), len(self._words)
        fresh = self._fresh_results()
        lists = (
            keys,
            self.steps.places,
            [word for b in fresh for word in ((b.base or 0) << OFFSET_BITS, b.size)],
        )
        starts = list(itertools.accumulate(map(len, lists), initial=end))
        places = starts[0], len(keys), starts[1], len(self.steps.places), starts[2], len(fresh)
        header = runtime.Header(self._scratch_size, self.steps.local_size, self._base_count, *places)
        return np.array([*header, *self._words[len(header) :], *itertools.chain(*lists)], np.int64)
