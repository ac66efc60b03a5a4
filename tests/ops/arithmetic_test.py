import paddle
from absl.testing import absltest, parameterized

from tests.reference import PaddleTestCase


class ArithmeticTest(PaddleTestCase):
    @parameterized.parameters("add", "subtract", "multiply")
    def test_broadcasts(self, name):
        self.check(name, getattr(paddle, name), self.normal(2, 1, 3), self.normal(4, 3))

    def test_scale_truncates_its_numbers_for_integers(self):
        self.check("scale", lambda x: paddle.scale(x, 2.5, 0.7), self.integers(-9, 9, 5))

    def test_legacy_axis_aligns_the_smaller_operand(self):
        inputs = {"X": self.normal(2, 3, 2), "Y": self.normal(3)}
        self.check_legacy("elementwise_add", inputs, {"Out": ((2, 3, 2), "float32")}, {"axis": 1})


if __name__ == "__main__":
    absltest.main()
