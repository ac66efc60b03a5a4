"""Paddle's rules for the layout of a result, given the layouts of the operands."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jirx.distributed.placement import AxisSizes, Splits, device_count

Shape = Sequence[Any]


def reshaped(splits: Splits, source: Shape, target: Shape, sizes: AxisSizes) -> Splits:
    """Returns the layout of a reshape's result.

    Within each group of dimensions that the reshape merges or splits, the mesh axes of the leading sharded
    dimensions move together to the first dimension of the result, as long as they divide it. The group's
    other axes become replicated.

    >>> reshaped((("x",), ("y",), ()), (4, 6, 8), (12, 2, 8), {"x": 2, "y": 2})
    (('x', 'y'), (), ())
    """
    result: list[tuple[str, ...]] = [()] * len(target)
    if not any(splits) or 0 in source:
        return tuple(result)
    for ins, outs in _groups(source, target):
        # One dimension on each side keeps its axes, whatever its size.
        limits = [source[ins[0]]] * (len(ins) > 1) + [target[outs[0]]] * (len(outs) > 1)
        for dim in ins:
            gathered = result[outs[0]] + splits[dim]
            if not splits[dim] or any(size % device_count(gathered, sizes) != 0 for size in limits):
                break
            result[outs[0]] = gathered
    return tuple(result)


def _groups(source: Shape, target: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the smallest runs of dimensions with equal products. A size 1 counts only opposite another."""
    i = j = 0
    while i < len(source) and j < len(target):
        if (source[i] == 1) != (target[j] == 1):
            i, j = (i + 1, j) if source[i] == 1 else (i, j + 1)
            continue
        ins, outs, have, want = [i], [j], source[i], target[j]
        while have != want:
            try:
                is_short = have < want
            except jax.errors.InconclusiveDimensionOperation:
                return  # Symbolic sizes that cannot be ordered leave the rest replicated.
            if is_short:
                i += 1
                have *= source[i]
                ins += [i] * (source[i] != 1)
            else:
                j += 1
                want *= target[j]
                outs.append(j)
        yield ins, outs
        i, j = i + 1, j + 1


def broadcast(operands: Sequence[Splits], rank: int) -> Splits | None:
    """Returns the layout of an elementwise result, or None if the operands' layouts conflict.

    >>> broadcast([(("x",), ()), (("y",),)], 2)
    (('x',), ('y',))
    """
    padded = [((),) * (rank - len(splits)) + splits for splits in operands]
    choices = [{axes for axes in column if axes} for column in zip(*padded, strict=True)]
    used = [axis for choice in choices for axes in choice for axis in axes]
    if any(len(choice) > 1 for choice in choices) or len(set(used)) < len(used):
        return None
    return tuple(next(iter(choice), ()) for choice in choices)
