"""Gives back to the system the memory that XLA has freed after compiling.

On two cores XLA takes over 1 MB for each distinct loop of a program, and so hundreds for a training step.
glibc would keep all of it, and map the step's own scratch memory on top.
"""

import ctypes
import functools
import platform
from typing import Any

import jax

# A shorter compilation leaves little behind.
_SHORTEST_SECONDS = 0.5


@functools.cache
def trim_after_compiling() -> None:
    """From now on, trims the heap after each long compilation. That of a caller's `jit` counts too."""
    if platform.libc_ver()[0] == "glibc":
        jax.monitoring.register_event_duration_secs_listener(_trim)


def _trim(event: str, duration_secs: float, **details: Any) -> None:
    if event == "/jax/core/compile/backend_compile_duration" and duration_secs >= _SHORTEST_SECONDS:
        ctypes.CDLL(None).malloc_trim(0)
