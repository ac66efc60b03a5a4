"""Settings for every test, whether pytest, Bazel or the file itself runs it."""

import os

# Compiling takes most of the suite's time, and LLVM's optimizations most of that.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("GLOG_minloglevel", "2")
