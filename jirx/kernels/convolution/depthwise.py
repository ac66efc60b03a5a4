"""The convolution in which each channel has a filter of its own, or each narrow group of channels."""

import collections
import itertools
import math
from collections.abc import Iterator

from jirx.kernels.convolution.sliding import Sliding
from jirx.kernels.machine.functions import of_member
from jirx.kernels.machine.language import (
    Int,
    Pointer,
    Variable,
    Vector,
    constant,
    first_lanes,
    integer,
    lanes,
    larger,
    loop,
    select,
    smaller,
    when,
)
from jirx.kernels.machine.routines import Kernel, Task, Words
from jirx.kernels.machine.targets import FLOATS_IN_LINE
from jirx.kernels.plans import Plan
from jirx.kernels.sinks import Sink, SinkRecord
from jirx.kernels.views import Shape, View, divided_up, rounded_up

# The code is unrolled along the last axis, for at most so many taps.
_LONGEST_WINDOW = 63
# So many results go to the sink at a time.
_BATCH_FLOATS = 4096


def suits(shape: Shape, groups: int) -> bool:
    return shape[:2] == (groups, 1) and groups > 1 and shape[-1] <= _LONGEST_WINDOW


def suits_groups(shape: Shape, groups: int, lanes: int) -> bool:
    """Whether a vector holds several whole groups. A product would leave most of its lanes empty."""
    outputs, depth, *_, window = shape
    return (
        outputs == groups * depth >= lanes > depth
        and lanes % depth == 0
        and window * depth <= _LONGEST_WINDOW
    )


def suits_wide_groups(groups: int, outputs: int, window: Shape, lanes: int) -> bool:
    """Whether groups have a few whole vectors of `outputs` each. A product would have short, narrow tiles."""
    # Pixels that lie a multiple of 2 KB apart evict each other from the cache. Then only the narrowest gain.
    most = 1 if groups * outputs % 512 == 0 else 3
    return groups > 1 and outputs % lanes == 0 and outputs <= most * lanes and 1 < window[-1] <= 7


def _uses(window: int, stride: int, dilation: int, span: int) -> dict[int, list[tuple[int, int]]]:
    """For each input pixel of a span, in order: which results it adds to, through which taps."""
    uses = collections.defaultdict(list)
    for result, tap in itertools.product(range(span), range(window)):
        uses[result * stride + tap * dilation].append((result, tap))
    return dict(sorted(uses.items()))


@Kernel
def depthwise(
    task: Task,
    x: Pointer,
    image_stride: Int,
    weights: Pointer,
    tap_stride: Int,
    weight_pitch: Int,
    groups: Words,
    planes: Words,
    lines: Words,
    rows: Int,
    width: Int,
    pixel_stride: Int,
    before: Int,
    out_width: Int,
    channels: Int,
    pitch: Int,
    batch_pixels: Int,
    sink: SinkRecord,
    *,
    window: int,
    stride: int,
    dilation: int,
    span: int,
    depth: int | None,
    is_narrow: bool,
) -> None:
    """Sums `span` neighbouring pixels at a time, so that an input is loaded once for all windows that see it.

    `planes` and `lines` are the two axes before the last. Each has the output size, the window, the stride,
    the dilation, the padding before, the input size, and the strides of `x` and the weights.

    A vector holds groups of `depth` channels. If that is None, a group fills whole vectors, and `groups` has
    its outputs, its inputs, and the strides of the weights from group to group and from vector to vector.
    """
    values = task.local
    zeros, mask = values + batch_pixels * pitch, first_lanes(channels) if is_narrow else None
    with loop(0, pitch, lanes()) as place:
        (zeros + place).store(constant(0))
    uses = _uses(window, stride, dilation, span)
    # An entry for each input row that the windows meet: its start, its weights, and the pixels of a span.
    met, entry_size = (zeros + pitch).of("int64"), 2 + len(uses)

    def locate_pixels(left: Int) -> None:
        """The places are less `left` pixels, and so hold for every span that meets no padding."""
        nowhere = zeros + left * pixel_stride * -1
        with loop(0, end.value, entry_size) as entry:
            for index, pixel in enumerate(uses):
                place = x + met[entry] + pixel_stride * pixel
                is_there = (left + pixel >= 0) & (left + pixel < width)
                met[entry + (2 + index)] = select(is_there, place, nowhere).as_number()

    def sums_of(left: Int, channel: Int) -> list[Vector]:
        sums, shift = [Variable(constant(0)) for _ in range(span)], left * pixel_stride + channel

        def add(first_tap: Pointer, pixels: Iterator[Vector]) -> None:
            own = [first_tap]
            while len(own) < window:
                own.append(own[-1] + tap_stride)
            taps = [place.load(mask) for place in own]
            for vector, pairs in zip(pixels, uses.values(), strict=True):
                for result, tap in pairs:
                    sums[result].value = vector.intrinsic("fmuladd", taps[tap], sums[result].value)

        filters = weights + channel
        if depth is None:
            group, panel = channel // groups[0], channel % groups[0] // lanes()
            filters = weights + group * groups[2] + panel * groups[3]
            shift = left * pixel_stride + group * groups[1]
        with loop(0, end.value, entry_size) as entry:
            places, first = met + entry + 2, filters + met[entry + 1]
            if depth is None:
                starts = [Pointer.at(places[index]) for index in range(len(uses))]
                with loop(0, groups[1]) as k:
                    add(first + weight_pitch * k, ((start + (shift + k)).broadcast() for start in starts))
            else:
                for member in range(depth):
                    pixels = ((Pointer.at(places[index]) + shift).load(mask) for index in range(len(uses)))
                    add(first + weight_pitch * member, (of_member(pixel, member, depth) for pixel in pixels))
        return [total.value for total in sums]

    with loop(*task.share(rows)) as row:
        line, plane, image = row % lines[0], row // lines[0] % planes[0], row // (lines[0] * planes[0])
        end, inside_before = Variable(integer(0)), Variable(integer(0))
        with loop(0, planes[1]) as i, loop(0, lines[1]) as j:
            z, y = plane * planes[2] + i * planes[3] - planes[4], line * lines[2] + j * lines[3] - lines[4]
            with when((z >= 0) & (z < planes[5]) & (y >= 0) & (y < lines[5])):
                met[end.value] = image * image_stride + z * planes[6] + y * lines[6]
                met[end.value + 1] = i * planes[7] + j * lines[7]
                end.value += entry_size
        # The input rows that the next row of results will be the first to meet.
        lowest = met[larger(end.value - entry_size, 0)]
        coming = [x + lowest + lines[6] * (1 + index) for index in range(stride)]

        with loop(0, out_width, batch_pixels) as batch:
            pixels = smaller(out_width - batch, batch_pixels)
            with loop(0, pixels, span) as first:
                left = (batch + first) * stride - before
                inside = select((left >= 0) & (left + max(uses) < width), integer(1), 0)
                with when(inside * inside_before.value < 1):
                    locate_pixels(left)
                inside_before.value = inside
                with loop(0, channels, lanes()) as start:
                    # The last vector overlaps the one before it, which spares a mask.
                    channel = start if is_narrow else smaller(start, channels - lanes())
                    for line_start in coming:
                        fetched = line_start + left * pixel_stride + start * (span * stride)
                        for offset in range(0, span * stride * lanes(), FLOATS_IN_LINE):
                            (fetched + offset).prefetch()
                    out = values + first * pitch + channel
                    for total in sums_of(left, channel):
                        out.store(total)
                        out += pitch
            sink.put(values, pitch, row * out_width + batch, pixels, 0, channels)


def convolve(plan: Plan, x: View, panels: View, sliding: Sliding, sink: Sink) -> None:
    """The panels are `[1, 1, *window, depth, channels]`, or for wide groups each is one vector wide."""
    strides, dilations, before = sliding
    window, tap_strides = panels.shape[2:-2], panels.strides[2:-2]
    *outer, out_width, channels = sink.out.shape
    pitch = rounded_up(max(channels, x.shape[-1]), plan.lanes)  # Also that of the zeros beyond the edges.
    axes = zip(
        sink.out.shape[1:-1],
        window,
        strides,
        dilations,
        before,
        x.shape[1:-1],
        x.strides[1:-1],
        tap_strides,
        strict=True,
    )
    *_, planes, lines, _ = [[1, 1, 0, 0, 0, 1, 0, 0]] * 2 + list(map(list, axes))
    span = 7 if out_width in (7, 14, 28) else 8 if out_width > 4 else 4
    batch_pixels = max(_BATCH_FLOATS // pitch // span, 1) * span
    rows = math.prod(outer)
    work = rows * out_width * divided_up(channels, plan.lanes) * (math.prod(window) * panels.shape[-2] + 12)
    tasks = plan.task_count(work, rows)
    choices = {"window": window[-1], "stride": strides[-1], "dilation": dilations[-1], "span": span}
    plan.run(
        depthwise.variant(
            **choices,
            depth=panels.shape[-2] if panels.shape[0] == 1 else None,
            is_narrow=channels < plan.lanes,
        ),
        tasks,
        work,
        (batch_pixels + 1) * pitch + 2 * math.prod(window[:-1]) * (2 + span * window[-1]),
        x=x,
        image_stride=x.strides[0],
        weights=panels,
        tap_stride=tap_strides[-1],
        weight_pitch=panels.strides[-2],
        groups=[channels // panels.shape[0], panels.shape[-2], *panels.strides[:2]],
        planes=planes,
        lines=lines,
        rows=rows,
        width=x.shape[-2],
        pixel_stride=x.strides[-2],
        before=before[-1],
        out_width=out_width,
        channels=channels,
        pitch=pitch,
        batch_pixels=batch_pixels,
        sink=sink.record(),
    )
