"""Passes, each a function from Program to Program, and the lowering to a JAX function."""

from jirx.transforms.cleanup import cut, for_training
from jirx.transforms.lowering import to_jax
from jirx.transforms.pipeline import optimize
from jirx.transforms.rewriting import eliminate_dead_code, rewrite

__all__ = ["cut", "eliminate_dead_code", "for_training", "optimize", "rewrite", "to_jax"]
