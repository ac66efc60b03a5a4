"""Measures what a new image size costs, for a model with an open height or width.

    python -m benchmarks.sizes FOLDER [--count 50]

The sizes are multiples of 32. jirx runs twice, and its first run fills the compilation cache for the second.
"""

import argparse
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.engines import ENGINES
from benchmarks.timing import isolated, print_header, print_row


def draw_shapes(folder: Path, count: int) -> tuple[str, list[tuple[int, ...]]]:
    import jirx

    ((name, type),) = jirx.load(folder).inputs.items()
    rng, shapes = np.random.default_rng(0), set()
    choices = 20 + count if type.shape[1:].count(None) == 1 else 20 + count // 20
    while len(shapes) < count:
        shapes.add((1, *(size or 32 * int(rng.integers(3, choices)) for size in type.shape[1:])))
    return name, list(shapes)


def measure(engine: str, folder: Path, name: str, shapes: list[tuple[int, ...]], cache: str) -> list[float]:
    """Returns the seconds of the median call, the slowest and all, and the peak MB halfway and at the end."""
    os.environ.update(JAX_COMPILATION_CACHE_DIR=cache, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    run, times, peaks = ENGINES[engine](folder, Path(cache)), [], []
    for shape in shapes:
        start = time.perf_counter()
        run({name: np.zeros(shape, np.float32)})
        times.append(time.perf_counter() - start)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return [statistics.median(times), max(times), sum(times), peaks[len(peaks) // 2], peaks[-1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=50)
    args = parser.parse_args()
    name, shapes = isolated(draw_shapes, args.folder, args.count)
    print_header(["engine", "median, s", "slowest, s", f"all {args.count}, s", "peak MB halfway", "peak MB"])
    with tempfile.TemporaryDirectory() as cache:
        for label, engine in (("Paddle with oneDNN", "onednn"), ("jirx", "jirx"), ("jirx, cached", "jirx")):
            print_row([label, *isolated(measure, engine, args.folder, name, shapes, cache)])


if __name__ == "__main__":
    main()
