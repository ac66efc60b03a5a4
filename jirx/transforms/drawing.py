"""Draws a program as a Graphviz graph."""

import itertools
from collections.abc import Iterator, Sequence

from jirx import ir
from jirx.ir.names import printable

_COLOURS = {
    "data": "#cfe8cf",
    "fetch": "#f8d9b4",
    "set_parameter": "#f8d9b4",
    "while": "#e3d7f2",
    "if": "#e3d7f2",
}
_CONSTANTS = ("full", "full_int_array")


def to_dot(program: ir.Program) -> str:
    """Returns the program in the DOT language, for `dot -Tsvg` or `graphviz.Source`.

    Each op is a box that lists its weights, each edge shows its type, and each region is a frame.
    Constants are left out.
    """
    lines = ['node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=11];']
    lines += ['edge [fontname="Helvetica", fontsize=9];', *_Drawing(program).lines(program.ops)]
    return "digraph program {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


class _Drawing:
    def __init__(self, program: ir.Program) -> None:
        self._weights = {value: name for name, value in program.parameters.items()}
        self._nodes: dict[ir.Value, str] = {}
        self._numbers = itertools.count()

    def lines(self, ops: Sequence[ir.Op]) -> Iterator[str]:
        for op in ops:
            if op.name == "parameter" or (op.name in _CONSTANTS and not op.operands):
                continue
            node = f"n{next(self._numbers)}"
            label = [f"{op.name} {op['name']}" if op.name in ir.BOUNDARY_OPS else op.name]
            label += [f"{self._weights[v]}: {_described(v)}" for v in op.operands if v in self._weights]
            yield (
                f"{node} [label={_quoted(*label)}, tooltip={_quoted(op.location or op.name)}, "
                f'fillcolor="{_COLOURS.get(op.name, "#e4ecf7")}"];'
            )
            yield from self._edges(op.operands, node)
            for index, block in enumerate(op.regions):
                self._nodes.update(dict.fromkeys(block.args, node))
                yield f"subgraph cluster_{node}_{index} {{"
                yield f"  label={_quoted(('then', 'else')[index] if op.name == 'if' else 'body')};"
                yield from (f"  {line}" for line in self.lines(block.ops))
                yield "}"
                yield from self._edges(block.yields, node, ", style=dashed")
            self._nodes.update(dict.fromkeys(ir.values_in(op.results), node))

    def _edges(self, values: Sequence[ir.Value], node: str, style: str = "") -> Iterator[str]:
        for value in filter(self._nodes.__contains__, values):
            yield f"{self._nodes[value]} -> {node} [label={_quoted(_described(value))}{style}];"


def _described(value: ir.Value) -> str:
    return value.type.describe() if isinstance(value.type, ir.TensorType) else str(value.type or "")


def _quoted(*lines: str) -> str:
    """Graphviz expands backslashes and HTML entities in a label, so both are escaped."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'
