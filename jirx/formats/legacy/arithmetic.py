"""Legacy elementwise ops, which align their operands at an `axis`."""

from jirx import ir
from jirx.formats.legacy.node import Node, translates

_ELEMENTWISE = {
    "elementwise_add": "add",
    "elementwise_sub": "subtract",
    "elementwise_mul": "multiply",
}


@translates(*_ELEMENTWISE)
def _elementwise(node: Node) -> None:
    x, y, axis = node.get("X"), node.get("Y"), node.get("axis", -1)
    if axis != -1:
        rank = max(x.rank, y.rank)
        x, y = (_aligned(node, operand, axis, rank) for operand in (x, y))
    node.call(_ELEMENTWISE[node.type], x=x, y=y)


def _aligned(node: Node, operand: ir.Value, axis: int, rank: int) -> ir.Value:
    """Appends sizes of 1, so that NumPy's broadcasting starts the operand at `axis`."""
    assert operand.shape is not None
    missing = rank - axis - len(operand.shape)
    if len(operand.shape) == rank or missing <= 0:
        return operand
    type = ir.TensorType(operand.shape + (1,) * missing, operand.dtype)
    return node.emit("reshape", type, x=operand, shape=(0,) * len(operand.shape) + (1,) * missing)
