"""Times `model(x)` beside Paddle Inference, ONNX Runtime and OpenVINO, NumPy in and NumPy out.

    python -m benchmarks.inference [MODEL ...] [--batch 1,8] [--engines ...] [--plot FILE]

A MODEL is the name of an architecture, or a model folder. A folder's input is the largest sample in its
`inputs*.npz`, or random numbers of a shape given as `FOLDER:3x640x640`. Every engine's outputs are first
compared with plain Paddle's.
"""

import argparse
import contextlib
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import ENGINES
from benchmarks.timing import fresh_process, isolated, median_seconds, model_folder, print_header, print_row

TUNED = ("resnet50", "mobilenet_v2", "mobilenet_v3_small", "shufflenet_v2", "swin", "encoder", "bilstm")
MORE = ("densenet121", "inception_v3", "mobilenet_v1", "resnext50", "squeezenet")
HELD_OUT = ("alexnet", "googlenet", "mobilenet_v3_large", "resnet18", "unet")
PEERS = ("paddle", "onednn", "onnxruntime", "openvino")
# Milliseconds by engine, or why there is no time.
Times = dict[str, float | str]
ROUNDS = 4
# In an engine's own process: the call that it times.
_calls: list[Callable[[], Any]] = []


def start(
    engine: str, folder: Path, scratch: Path, feeds: dict[str, np.ndarray]
) -> tuple[list[np.ndarray], float]:
    """Loads a model. Returns its outputs, and the seconds from import to them."""
    began = time.perf_counter()
    _calls.append(functools.partial(ENGINES[engine](folder, scratch), feeds))
    return _calls[0](), time.perf_counter() - began


def time_round() -> float:
    milliseconds = 1000 * median_seconds(_calls[0], budget=0.15, at_least=1)
    time.sleep(0.05)  # Idle worker threads spin for a while, and would slow the next engine.
    return milliseconds


def _input_name(folder: Path) -> str:
    import jirx

    return next(iter(jirx.load(folder).inputs))


def feeds_for(folder: Path, shape: str, batch: int) -> dict[str, np.ndarray]:
    if shape:
        sizes = (batch, *map(int, shape.split("x")))
        return {isolated(_input_name, folder): np.random.default_rng(0).standard_normal(sizes, np.float32)}
    samples = [{name: x[:1] for name, x in np.load(path).items()} for path in folder.glob("inputs*.npz")]
    largest = max(samples, key=lambda sample: sum(x.size for x in sample.values()))
    return {name: np.repeat(x, batch, axis=0) for name, x in largest.items()}


def agrees(outputs: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    """Whether each expected output is among the outputs. Converters may reorder them."""
    return all(
        any(
            y.shape == want.shape and np.allclose(y, want, 1e-3, 2e-3 * np.abs(want).max(initial=1e-3))
            for y in outputs
        )
        for want in expected
    )


def compare(
    folder: Path, scratch: Path, feeds: dict[str, np.ndarray], engines: list[str]
) -> tuple[Times, Times]:
    """Returns the steady and the first-result times. The first engine that runs is the reference."""
    steady: Times = dict.fromkeys(engines, "fails")
    first: Times = {}
    expected, running = None, {}
    with contextlib.ExitStack() as stack:
        for engine in engines:
            process = stack.enter_context(fresh_process())
            started = process.submit(start, engine, folder, scratch, feeds)
            if engine in PEERS and started.exception():
                continue
            outputs, first[engine] = started.result()
            expected = expected or outputs
            if agrees(outputs, expected):
                running[engine] = process
            else:
                steady[engine] = "differs"
        # The engines take turns and each keeps its best round, because a shared machine has slow spells.
        for index in range(ROUNDS):
            for engine, process in running.items():
                if index == 0:
                    steady[engine] = process.submit(time_round).result()
                # One round is enough for an engine that is both slow and far behind.
                elif steady[engine] < 3 * min(steady[other] for other in running) or steady[engine] < 200:
                    steady[engine] = min(steady[engine], process.submit(time_round).result())
    return steady, first


def speedups(times: Times) -> tuple[float, float]:
    """How many times faster jirx is than Paddle's tuned engine, and than the fastest peer."""
    ran = {engine: time for engine, time in times.items() if isinstance(time, float)}
    ours, peers = ran.get("jirx", np.nan), [ran[engine] for engine in PEERS if engine in ran]
    return ran.get("onednn", ran.get("paddle", np.nan)) / ours, min(peers, default=np.nan) / ours


def plot(rows: dict[str, tuple[float, float]], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 1 + 0.25 * len(rows)), layout="constrained")
    for column, label in enumerate(("Paddle with oneDNN", "the fastest peer")):
        axes.plot([row[column] for row in rows.values()], list(rows), "ox"[column], label=f"against {label}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="speed of jirx (above 1 is faster)")
    axes.set_xticks(ticks := [0.25, 0.5, 1, 2, 4, 8], map(str, ticks))
    axes.minorticks_off()
    axes.grid(axis="y", alpha=0.3)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=TUNED + MORE + HELD_OUT)
    parser.add_argument("--batch", default="1,8")
    parser.add_argument("--engines", default=",".join([*PEERS, "jirx"]), help=f"some of {','.join(ENGINES)}")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    engines, rows = args.engines.split(","), {}
    print_header(["model", "batch", *engines, "x tuned Paddle", "x fastest peer", "jirx first result, s"])
    for model in args.models:
        name, _, shape = model.partition(":")
        folder = model_folder(name)
        with tempfile.TemporaryDirectory() as scratch:
            for batch in map(int, args.batch.split(",")):
                steady, first = compare(folder, Path(scratch), feeds_for(folder, shape, batch), engines)
                rows[f"{folder.name}, batch {batch}"] = ratios = speedups(steady)
                print_row([folder.name, batch, *steady.values(), *ratios, first.get("jirx", "")])
    means = [statistics.geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    print_row(["geometric mean", "", *[""] * len(engines), *means, ""])
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
