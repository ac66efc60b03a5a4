"""What goes into a program and what comes out, as a Python caller sees them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jirx import ir
from jirx.errors import InputError
from jirx.ops.static import WIDE_DTYPES, canonical, is_direct_call, narrowed


def bind_inputs(program: ir.Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Returns the inputs in the program's order and dtypes. They come by position, by name or in one dict."""
    wanted = program.inputs
    if len(args) == 1 and isinstance(args[0], dict):
        args, kwargs = (), {**args[0], **kwargs}
    if kwargs or len(args) != len(wanted):
        names = list(wanted)
        if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
            given = f"{len(args)} by position and {list(kwargs)} by name"
            raise InputError(f"the model takes the inputs {names}, but got {given}")
        args = [*args, *(kwargs[name] for name in names[len(args) :])]
    return [_checked(name, value.type, x) for (name, value), x in zip(wanted.items(), args, strict=True)]


def _checked(name: str, type: Any, x: Any) -> Any:
    if not isinstance(x, np.ndarray | jax.Array):
        try:
            x = (
                jnp.asarray(x)
                if any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(x))
                else np.asarray(x)
            )
        except ValueError as error:
            raise InputError(f"input {name!r} is not an array: {error}") from None
    if not type.admits(x.shape):
        raise InputError(f"input {name!r} must be {type.describe()}, but has shape {x.shape}")
    return as_dtype(x, type.dtype, f"input {name!r}")


def as_dtype(x: Any, dtype: np.dtype[Any], what: str) -> Any:
    """Converts an array to the dtype that a program declares. Only floats may be rounded on the way."""
    if x.dtype != dtype:
        is_float = jnp.issubdtype(dtype, jnp.inexact) and jnp.issubdtype(x.dtype, jnp.floating)
        if (
            not is_float
            and not np.can_cast(x.dtype, dtype, "same_kind")
            and x.dtype.kind + dtype.kind != "iu"
        ):
            raise InputError(f"{what} must be {dtype}, not {x.dtype}")
        if isinstance(x, jax.core.Tracer):
            if dtype.kind in "iu" and not np.can_cast(x.dtype, dtype):
                raise InputError(f"{what} must be {dtype}, and a traced {x.dtype} may not fit that")
            return x.astype(canonical(dtype))
        given, x = x, np.asarray(x).astype(dtype)
        if dtype.kind in "iu" and not np.array_equal(x, given):
            raise InputError(f"{what} holds numbers that do not fit {dtype}")
    return narrowed(x, what) if dtype in WIDE_DTYPES and not is_direct_call() else x


def pack_outputs(program: ir.Program, outputs: Sequence[Any]) -> Any:
    """Returns the only output, or a tuple of them."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
