"""What the command prints: results on standard output, and progress and errors on standard error."""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from jirx.ir.names import printable

# The exit codes for a model that is unsupported or differs from Paddle, and for a bad file, input or flag.
FAILED, MISTAKE = 1, 2

# Tells the user what is being done now.
Step = Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class Report:
    """A command's result, as data for `--json` and as lines for people."""

    data: dict[str, Any]
    lines: Sequence[str]
    code: int = 0


def show(report: Report, as_json: bool) -> None:
    print(json.dumps(_finite(report.data), indent=2) if as_json else "\n".join(map(printable, report.lines)))
    sys.stdout.flush()


def show_error(error: Exception, as_json: bool) -> None:
    message = ". ".join([str(error) or "there is not enough memory", *getattr(error, "__notes__", ())])
    print(f"jirx: {printable(message)}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": type(error).__name__, "message": message}, indent=2))


def columns(rows: Sequence[tuple[str, str]]) -> list[str]:
    width = max((len(heading) for heading, _ in rows), default=0)
    return [f"{heading:{width}}  {line}" for heading, line in rows]


@contextlib.contextmanager
def progress() -> Iterator[Step]:
    """Shows the current step and the time so far, if standard error is a terminal."""
    parts = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(
        *parts, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task("Loading")
        yield lambda step: bar.update(task, description=printable(step))


def _finite(data: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(data, dict):
        return {key: _finite(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(item) for item in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
