"""From files to a Model."""

from collections.abc import Sequence

from jirx.errors import UnsupportedOpError
from jirx.formats import files
from jirx.model import Model, weights_of
from jirx.ops.registry import unsupported
from jirx.transforms.cleanup import cut


def load(
    path: files.PathLike, *, weights: files.PathLike | None = None, outputs: Sequence[str] | None = None
) -> Model:
    """Loads a Paddle model.

    Args:
      path: A folder, a prefix, or a `.json`, `.pdmodel` or `__model__` file.
      weights: A weight file to use in place of the one beside the program.
      outputs: Names of values at which to cut the program. `print(model.program)` shows them.
    """
    source = files.find_program(path)
    whole = files.read_program(source)
    program = whole if outputs is None else cut(whole, [outputs] if isinstance(outputs, str) else outputs)
    if missing := unsupported(program):
        raise UnsupportedOpError(missing)
    arrays = files.read_weights(source, whole, weights)
    return Model(program, arrays, source) if outputs is None else Model(program, weights_of(program, arrays))


def check(path: files.PathLike) -> dict[str, int]:
    """Counts the ops and attributes of a program that jirx does not support. It needs no weights."""
    return unsupported(files.read_program(files.find_program(path)))
