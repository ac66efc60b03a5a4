"""The CPUs that kernels are compiled for."""

import functools
import os
import platform
import sys
from typing import NamedTuple

FLOATS_IN_LINE = 16


class Target(NamedTuple):
    """A CPU as LLVM names it, with `registers` vector registers of `lanes` floats each."""

    triple: str
    cpu: str
    features: str
    lanes: int
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


def is_supported() -> bool:
    """Whether the runtime can work here: it needs a 64-bit x86 or Arm CPU, and the POSIX C library."""
    return os.name == "posix" and platform.machine() in ("x86_64", "aarch64", "arm64")


def is_tested() -> bool:
    """Whether the test suite runs on this kind of machine."""
    return sys.platform == "linux" and platform.machine() == "x86_64"


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@functools.cache
def native(most_lanes: int = 16) -> Target:
    """This machine's CPU, less the instruction sets whose vectors are wider than `most_lanes`."""
    import llvmlite.binding as llvm

    triple, cpu, features = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    if not triple.startswith("x86_64"):
        return Target(triple, cpu, features.flatten(), lanes=4, registers=32)
    if features.get("avx512f") and most_lanes >= 16:
        return Target(triple, cpu, features.flatten(), lanes=16, registers=32)
    if features.get("avx2") and features.get("fma") and most_lanes >= 8:
        return Target(triple, cpu, features.flatten() + ",-avx512f", lanes=8, registers=16)
    return Target(triple, cpu, features.flatten() + ",-avx", lanes=4, registers=16)


def host() -> Target:
    """The target of the kernels that this process runs."""
    return native()
