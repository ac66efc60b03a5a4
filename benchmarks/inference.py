"""Times `model(x)` beside Paddle Inference, ONNX Runtime and OpenVINO, NumPy in and NumPy out.

    python -m benchmarks.inference [MODEL ...] [--batch 1,8] [--engines ...] [--plot FILE]

A MODEL is the name of an architecture, or a model folder. A folder's input is the largest sample in its
`inputs*.npz`, or random numbers of a shape given as `FOLDER:3x640x640`. Every engine's outputs are first
compared with plain Paddle's.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.engines import ENGINES
from benchmarks.timing import isolated, median_seconds, model_folder, print_header, print_row

TUNED = ("resnet50", "mobilenet_v2", "mobilenet_v3_small", "shufflenet_v2", "swin", "encoder", "bilstm")
HELD_OUT = ("densenet121", "inception_v3", "mobilenet_v1", "resnext50", "squeezenet")
PEERS = ("paddle", "onednn", "onnxruntime", "openvino")
# Milliseconds by engine, or why there is no time.
Times = dict[str, float | str]


def measure(
    engine: str, folder: Path, scratch: Path, feeds: dict[str, np.ndarray]
) -> tuple[list[np.ndarray], float, float]:
    """Returns the outputs, the seconds from import to the first of them, and the median seconds of a call."""
    start = time.perf_counter()
    run = ENGINES[engine](folder, scratch)
    outputs, first = run(feeds), time.perf_counter() - start
    return outputs, first, median_seconds(lambda: run(feeds), at_least=1 if engine == "paddle" else 3)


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
    steady: Times = {}
    first: Times = {}
    expected = None
    for engine in engines:
        try:
            outputs, first[engine], seconds = isolated(measure, engine, folder, scratch, feeds)
        except Exception:
            if engine not in PEERS:
                raise
            steady[engine] = "fails"
            continue
        expected = expected or outputs
        steady[engine] = 1000 * seconds if agrees(outputs, expected) else "differs"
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
    parser.add_argument("models", nargs="*", default=TUNED + HELD_OUT)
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
