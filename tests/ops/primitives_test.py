import paddle
from absl.testing import absltest

from tests.reference import PaddleTestCase


class PrimitivesTest(PaddleTestCase):
    def test_against_paddle(self):
        self.check("roll", lambda x: paddle.roll(x, [1, -2], [0, 1]), self.normal(3, 5))
        self.check("reshape", lambda x: x.reshape([0, -1]), self.normal(3, 5, 2))
        self.check("reshape", lambda x, s: x.reshape(s), self.normal(3, 4), [2, 6])
        self.check(
            "channel_shuffle", lambda x: paddle.nn.functional.channel_shuffle(x, 2), self.normal(1, 6, 2, 2)
        )


if __name__ == "__main__":
    absltest.main()
