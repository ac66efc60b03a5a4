import re
from xml.etree import ElementTree

import numpy as np
from absl.testing import absltest

import jirx
from jirx import ops
from jirx.summary import summarize
from jirx.transforms.drawing import to_dot

HOSTILE = '<b onload="x">\x1b[2J\n"];evil[label="\\'


def _network(x):
    y = ops.conv2d(x, jirx.parameter("filter", (8, 2, 3, 3), init=1.0), paddings=(1, 1), groups=2)
    y = ops.conv2d_transpose(y, jirx.parameter("up", (8, 5, 2, 2), init=1.0, trainable=False), strides=(2, 2))
    return ops.matmul(jirx.parameter("w", (5, 7), init=1.0), ops.mean(y, axis=[2, 3]), True, True)


class SummaryTest(absltest.TestCase):
    def test_counts(self):
        model = jirx.build(_network, x=jirx.TensorType((None, 4, None, None)))
        summary = summarize(model.program, model.weights, {"x": (3, 4, 6, 6)})
        self.assertEqual(summary["params"], {"tensors": 2, "values": 144 + 35, "bytes": 4 * 179})
        self.assertEqual(summary["state"]["values"], 160)
        self.assertEqual(summary["ops"], {"conv2d": 1, "conv2d_transpose": 1, "mean": 1, "matmul": 1})
        self.assertEqual(summary["flops"]["count"], 2 * (3 * 36 * 144 + 3 * 36 * 160 + 3 * 35))
        self.assertIn("x: float32[?, 4, ?, ?]", model.summary())
        self.assertRegex(model.summary(), r"FLOPs +30.5 MFLOP .* \[1, 4, 224, 224\]")

    def test_flops_after_a_size_that_depends_on_data_are_a_lower_bound(self):
        def function(x):
            chosen = ops.masked_select(x @ np.ones((4, 4), "float32"), x > 0)
            return chosen @ chosen

        self.assertIn("at least 32 FLOP", jirx.build(function, x=jirx.TensorType((1, 4))).summary())

    def test_names_stay_text(self):
        model = jirx.build(lambda **xs: {HOSTILE: xs[HOSTILE] + 1}, **{HOSTILE: jirx.TensorType((2,))})
        self.assertNotIn("\x1b", model.summary())
        self.assertLen(model.summary().splitlines(), 6)
        page = ElementTree.fromstring(model._repr_html_())
        self.assertEqual([element.text for element in page.iter("b")], ["jirx.Model"])
        self.assertIn('<b onload="x">', "".join(page.itertext()))
        unquoted = re.sub(r'"(\\.|[^"\\\n])*"', "", to_dot(model.program))
        self.assertNotRegex(unquoted, 'evil|"')

    def test_graph_has_regions_and_weights(self):
        def function(x, n):
            weight = jirx.parameter("w", (2,), init=2.0)
            return ops.while_loop(lambda i, x: i < n, lambda i, x: (i + 1, x * weight), [n * 0, x])[1]

        dot = to_dot(jirx.build(function, x=jirx.TensorType((2,)), n=jirx.TensorType((), "int32")).program)
        self.assertRegex(dot, r'(?s)subgraph cluster_\w+ \{[^}]*label="multiply\\nw: float32\[2\]"')
        self.assertSameElements(
            re.findall(r"(n\d+) ->", dot) + re.findall(r"-> (n\d+)", dot),
            re.findall(r"(?m)^ *(n\d+) \[", dot),
        )


if __name__ == "__main__":
    absltest.main()
