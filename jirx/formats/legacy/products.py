"""Fluid's `matmul`, which also scales."""

from jirx.formats.legacy.node import Node, translates


@translates("matmul")
def _matmul(node: Node) -> None:
    x, y = node.get("X"), node.get("Y")
    flips = {"transpose_x": node.get("transpose_X", False), "transpose_y": node.get("transpose_Y", False)}
    if node.get("head_number", 1) != 1:
        node.reader.add("matmul with head_number", {})
    if x.rank == y.rank == 1:
        # The product of two vectors has shape [1].
        x = node.emit("unsqueeze", x=x, axis=(0,))
        flips["transpose_x"] = False
    product = node.emit("matmul", node.output_type(), x=x, y=y, **flips)
    node.call("scale", x=product, scale=node.get("alpha", 1.0))
