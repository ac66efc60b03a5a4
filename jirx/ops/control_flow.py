"""Loops and branches, with Paddle's calling conventions."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax


def while_loop(cond: Callable[..., Any], body: Callable[..., Any], loop_vars: Sequence[Any]) -> list[Any]:
    """Runs `body(*loop_vars)` for as long as `cond(*loop_vars)` holds."""
    return lax.while_loop(lambda xs: cond(*xs).reshape(()), lambda xs: list(body(*xs)), list(loop_vars))


def cond(pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    """Returns `true_fn()` if `pred` holds, and otherwise `false_fn()`."""
    return lax.cond(pred.reshape(()), true_fn, false_fn)
