"""Whole networks, exported by Paddle with an open batch size and run at two sizes."""

import paddle
from absl.testing import absltest, parameterized
from paddle.vision import models

import jirx
from tests.reference import PaddleTestCase, export_layer, flatten, randomize_statistics


class ArchitecturesTest(PaddleTestCase):
    def compare(self, network, *shapes):
        randomize_statistics(network, self.rng)
        network.eval()
        model = jirx.load(export_layer(network, [(None, *shape) for shape in shapes], self.folder()))
        inputs = [self.normal(3, *shape) for shape in shapes]
        with paddle.no_grad():
            expected = [y.numpy() for y in flatten(network(*map(paddle.to_tensor, inputs)))]
        for batch in (1, 3):
            for actual, wanted in zip(flatten(model(*(x[:batch] for x in inputs))), expected, strict=True):
                self.assert_close(actual, wanted[:batch], 1e-4)

    def setUp(self):
        super().setUp()
        paddle.seed(0)

    @parameterized.named_parameters(
        (name, name, side, options)
        for name, side, options in (
            ("alexnet", 224, {"num_classes": 0}),
            ("densenet121", 32, {}),
            ("googlenet", 224, {}),
            ("inception_v3", 75, {}),
            ("mobilenet_v1", 32, {"scale": 0.25}),
            ("mobilenet_v2", 32, {"scale": 0.5}),
            ("mobilenet_v3_small", 32, {}),
            ("resnet18", 32, {}),
            ("resnext50_32x4d", 32, {}),
            ("shufflenet_v2_swish", 32, {}),
            ("squeezenet1_0", 64, {}),
            ("vgg11", 32, {"num_classes": 0, "batch_norm": True}),
        )
    )
    def test_vision(self, name, side, options):
        self.compare(getattr(models, name)(**options), (3, side, side))

    def test_lenet(self):
        self.compare(models.LeNet(), (1, 28, 28))

    def test_transformer(self):
        self.compare(paddle.nn.Transformer(32, 4, 2, 2, 64), (5, 32), (3, 32))


if __name__ == "__main__":
    absltest.main()
