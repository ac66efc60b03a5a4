"""Takes each part of a batch through many steps on one thread.

A part stays in that core's caches from layer to layer, and no thread waits for another in between.
"""

from jirx.kernels.machine import runtime
from jirx.kernels.machine.language import Int, loop, stack
from jirx.kernels.machine.routines import Kernel, Record, Task, Words
from jirx.kernels.machine.threads import run_task
from jirx.kernels.pending import Tensor, is_plain_map, layout_of, stored, write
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
        self._moving: list[tuple[Buffer, View, int]] = []
        self._shared: dict[Buffer, None] = {}

    def part_of(self, view: View) -> View:
        """The rows of a part, where the first axis is the batch or has some other number for each part."""
        rows, stride = view.shape[0] * self.size // self.batch, view.strides[0] * ITEM_SIZES[view.dtype]
        if stride == 0:
            return view.cut(0, 0, rows)
        # What the part that lies last has left of the buffer. In a reversed batch that is the first.
        buffer = Buffer(view.buffer.size - (view.shape[0] - rows) * max(stride, 0), owner=self)
        self._moving.append((buffer, View(view.buffer, 0, (), (), view.dtype), rows * stride))
        return View(buffer, view.offset, (rows, *view.shape[1:]), view.strides, view.dtype)

    def share_of(self, x: Tensor) -> Tensor:
        """A chain of views is computed part by part, so that its result never leaves the caches."""
        if not is_plain_map(x):
            return self.part_of(stored(self.whole, x))
        order = (0, *(axis for axis in x.layout.order if axis))
        layout = View.fresh((self.size, *x.shape[1:]), x.dtype, order)
        return x._replace(layout=layout, operands=tuple(map(self.part_of, x.operands)))

    def stacked(self, x: Tensor) -> View:
        """Returns a tensor of `whole` that has each part's `x` along a new first axis."""
        order = (0, *(axis + 1 for axis in layout_of(x).order))
        out = View.fresh((self.batch // self.size, *x.shape), x.dtype, order)
        write(self, x, self.part_of(out).reshape(x.shape))
        return out

    def plan_for(self, view: View) -> Plan:
        return self if view.buffer.owner in (self, None) else self.whole

    def note_use(self, buffer: Buffer) -> None:
        if buffer.owner in (self, None):
            super().note_use(buffer)
        else:
            self._shared[buffer] = None

    def finish(self) -> None:
        """Adds the one step of `whole` that runs all these."""
        moving = [buffer for buffer, _, _ in self._moving]
        private = [buffer for buffer in self.steps.buffers if buffer not in moving]
        scratch_size = self.steps.place(private)
        words = [word for _, start, step in self._moving for word in (start, step)]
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
