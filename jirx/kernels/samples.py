"""Takes each part of a batch through many steps on one thread.

A part stays in that core's caches from layer to layer, and no thread waits for another in between.
"""

from typing import Any

from jirx.kernels.machine import runtime
from jirx.kernels.machine.language import Int, loop, stack
from jirx.kernels.machine.routines import Kernel, Record, Task, Words
from jirx.kernels.machine.threads import run_task
from jirx.kernels.pending import Tensor, is_plain_map, stored
from jirx.kernels.plans import Plan, Steps
from jirx.kernels.views import ITEM_SIZES, Buffer, View


@Kernel
def each_part(
    task: Task, steps: Record, step_count: Int, moving: Record, moving_count: Int, local_size: Int
) -> None:
    """Runs steps with bases of its own: first its scratch memory, and then its part of each moving tensor."""
    table, bases = Words.at(steps.bases[runtime.TABLE_BASE]), stack(runtime.MOST_BASES, "int64")
    shared = runtime.header_field(table, "base_count")
    with loop(0, shared) as index:
        bases[index] = steps.bases[index]
    bases[shared] = task.local.as_number() + local_size
    with loop(0, moving_count) as index:
        bases[shared + 1 + index] = (
            moving.pointer(2 * index).as_number() + task.number * moving[2 * index + 1]
        )
    with loop(0, step_count) as index:
        step = Record(table + steps[index], bases)
        with loop(0, step[1]) as number:
            run_task(step, number, task.local)


class PartPlan(Plan):
    """The steps for `size` samples, which `whole` repeats for each part of its batch.

    What is first written here is private to a part. `part_of` gives a part's share of a tensor of `whole`.
    """

    def __init__(self, whole: Plan, batch: int, size: int) -> None:
        vars(self).update(vars(whole))  # They fill one table.
        self.threads, self.steps, self.work = 1, Steps(), []
        self.whole, self.batch, self.size = whole, batch, size
        self._moving: list[tuple[Buffer, View]] = []
        self._shared: dict[Buffer, None] = {}

    def part_of(self, view: View) -> View:
        stride = view.strides[0] * ITEM_SIZES[view.dtype]
        if stride == 0:
            return view.cut(0, 0, self.size)
        # What the part that lies last has left of the buffer. In a reversed batch that is the first.
        buffer = Buffer(view.buffer.size - (self.batch - self.size) * max(stride, 0), owner=self)
        self._moving.append((buffer, view))
        return View(buffer, view.offset, (self.size, *view.shape[1:]), view.strides, view.dtype)

    def share_of(self, x: Tensor) -> Tensor:
        """A chain of views is computed part by part, so that its result never leaves the caches."""
        if not is_plain_map(x):
            return self.part_of(stored(self.whole, x))
        order = (0, *(axis for axis in x.layout.order if axis))
        layout = View.fresh((self.size, *x.shape[1:]), x.dtype, order)
        return x._replace(layout=layout, operands=tuple(map(self.part_of, x.operands)))

    def plan_for(self, view: View) -> Plan:
        return self if view.buffer.owner in (self, None) else self.whole

    def note_use(self, buffer: Buffer) -> None:
        if buffer.owner in (self, None):
            super().note_use(buffer)
        else:
            self._shared[buffer] = None

    def finish(self) -> None:
        """Adds the one step of `whole` that runs all these."""
        moving = [buffer for buffer, _ in self._moving]
        private = [buffer for buffer in self.steps.buffers if buffer not in moving]
        scratch_size, words = self.steps.place(private), list[Any]()
        for _, view in self._moving:
            words += (
                View(view.buffer, 0, (), (), view.dtype),
                self.size * view.strides[0] * ITEM_SIZES[view.dtype],
            )
        self.whole.give_own_bases([private, *([buffer] for buffer in moving)])
        for buffer in self._shared:
            self.whole.note_use(buffer)
        parts = self.batch // self.size
        self.whole.run(
            each_part.variant(),
            parts,
            parts * sum(work for _, work in self.work),
            (self.steps.local_size + scratch_size) // 4,
            steps=self.steps.places,
            step_count=len(self.steps.places),
            moving=words,
            moving_count=len(moving),
            local_size=self.steps.local_size,
        )
