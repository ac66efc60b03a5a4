"""What the benchmarks share: a process for each measurement, a timer, and a table."""

import concurrent.futures
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

EXPORTS = Path(__file__).parent / "models"


def fresh_process() -> concurrent.futures.Executor:
    """Starts a process, so that no engine's threads or memory affect another."""
    return concurrent.futures.ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), initializer=_silence
    )


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function in a fresh process."""
    with fresh_process() as process:
        return process.submit(function, *args).result()


def _silence() -> None:
    """Engines log from C++. Errors still arrive as exceptions."""
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def median_seconds(call: Callable[[], Any], budget: float = 1.0, at_least: int = 3) -> float:
    """Warms a call up, and then times it for about `budget` seconds."""
    times: list[float] = []
    call()
    while len(times) < at_least or sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def model_folder(name: str) -> Path:
    """Returns a folder as it is, or else exports the architecture of that name."""
    if Path(name).is_dir():
        return Path(name)
    if not (EXPORTS / name / "inputs.npz").exists():
        isolated(_export, name)
    return EXPORTS / name


def _export(name: str) -> None:
    from benchmarks import architectures

    architectures.export(name, EXPORTS / name)


def print_row(cells: Iterable[Any]) -> None:
    """Prints a row of a Markdown table, with three significant digits for numbers."""
    texts = (f"{float(f'{cell:.3g}'):g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(cells: Sequence[str]) -> None:
    print()
    print_row(cells)
    print("|" + "---|" * len(cells))
