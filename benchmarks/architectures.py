"""The networks that the benchmarks export from Paddle, with random weights."""

from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.vision import models


class Encoder(nn.Layer):
    """A BERT-style encoder: 6 layers of width 384."""

    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(384, 6, 1536, dropout=0.0, activation="gelu")
        self.layers = nn.TransformerEncoder(layer, 6)
        self.head = nn.Linear(384, 10)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.head(self.layers(x).mean(1))


class BiLstm(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(128, 128, num_layers=2, direction="bidirect")

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.lstm(x)[0]


class WindowBlock(nn.Layer):
    """Attention within 7 x 7 windows, which every second block shifts."""

    def __init__(self, width: int, side: int, shift: int) -> None:
        super().__init__()
        self.width, self.side, self.shift = width, side, shift
        self.attention = nn.TransformerEncoderLayer(
            width, width // 32, 4 * width, dropout=0.0, activation="gelu", normalize_before=True
        )

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        count, width = self.side // 7, self.width
        x = paddle.roll(x, [-self.shift] * 2, [1, 2]) if self.shift else x
        windows = x.reshape([-1, count, 7, count, 7, width]).transpose([0, 1, 3, 2, 4, 5])
        windows = self.attention(windows.reshape([-1, 49, width])).reshape([-1, count, count, 7, 7, width])
        x = windows.transpose([0, 1, 3, 2, 4, 5]).reshape([-1, self.side, self.side, width])
        return paddle.roll(x, [self.shift] * 2, [1, 2]) if self.shift else x


class PatchMerging(nn.Conv2D):
    """Projects square patches of a channels-last image. It convolves in NCHW, which every peer can run."""

    def __init__(self, inputs: int, outputs: int, patch: int) -> None:
        super().__init__(inputs, outputs, patch, patch)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return super().forward(x.transpose([0, 3, 1, 2])).transpose([0, 2, 3, 1])


class Swin(nn.Layer):
    """A Swin-style network: four stages of two blocks, from width 96."""

    def __init__(self) -> None:
        super().__init__()
        layers = []
        for stage in range(4):
            width, side, patch = 96 << stage, 56 >> stage, 2 if stage else 4
            layers.append(PatchMerging(width // 2 if stage else 3, width, patch))
            layers += [WindowBlock(width, side, 0), WindowBlock(width, side, 3)]
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(768, 1000)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.head(self.layers(x.transpose([0, 2, 3, 1])).mean([1, 2]))


class UNet(nn.Layer):
    """A segmentation network of three levels, from width 32."""

    def __init__(self) -> None:
        super().__init__()

        def block(inputs: int, width: int) -> nn.Layer:
            layers = [
                (nn.Conv2D(n, width, 3, padding=1), nn.BatchNorm2D(width), nn.ReLU()) for n in (inputs, width)
            ]
            return nn.Sequential(*layers[0], *layers[1])

        self.down = nn.LayerList([block(3, 32), block(32, 64), block(64, 128)])
        self.grow = nn.LayerList([nn.Conv2DTranspose(2 * width, width, 2, 2) for width in (64, 32)])
        self.up = nn.LayerList([block(2 * width, width) for width in (64, 32)])
        self.head = nn.Conv2D(32, 2, 1)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        fine = self.down[0](x)
        middle = self.down[1](nn.functional.max_pool2d(fine, 2))
        x = self.down[2](nn.functional.max_pool2d(middle, 2))
        x = self.up[0](paddle.concat([middle, self.grow[0](x)], 1))
        return self.head(self.up[1](paddle.concat([fine, self.grow[1](x)], 1)))


IMAGE = (3, 224, 224)
# Each has its constructor and the shape of one sample.
ARCHITECTURES = {
    "resnet50": (models.resnet50, IMAGE),
    "mobilenet_v2": (models.mobilenet_v2, IMAGE),
    "mobilenet_v3_small": (models.mobilenet_v3_small, IMAGE),
    "shufflenet_v2": (models.shufflenet_v2_x1_0, IMAGE),
    "swin": (Swin, IMAGE),
    "encoder": (Encoder, (128, 384)),
    "bilstm": (BiLstm, (100, 128)),
    "densenet121": (models.densenet121, IMAGE),
    "inception_v3": (models.inception_v3, (3, 299, 299)),
    "mobilenet_v1": (models.mobilenet_v1, IMAGE),
    "resnext50": (models.resnext50_32x4d, IMAGE),
    "squeezenet": (models.squeezenet1_1, IMAGE),
    "alexnet": (models.alexnet, IMAGE),
    "googlenet": (models.googlenet, IMAGE),
    "mobilenet_v3_large": (models.mobilenet_v3_large, IMAGE),
    "resnet18": (models.resnet18, IMAGE),
    "unet": (UNet, (3, 128, 128)),
}


def create(name: str) -> nn.Layer:
    """Makes a network whose batch norms hold the statistics of random images, as after training."""
    paddle.seed(0)
    constructor, shape = ARCHITECTURES[name]
    network = constructor()
    norms = [layer for layer in network.sublayers() if hasattr(layer, "_variance")]
    momenta = [norm._momentum for norm in norms]
    for norm in norms:
        norm._momentum = 0.0
    with paddle.no_grad():
        network(paddle.randn([2, *shape]))
    for norm, momentum in zip(norms, momenta, strict=True):
        norm._momentum = momentum
        norm._variance.set_value(norm._variance + 0.1)
    network.eval()
    return network


def export(name: str, folder: Path) -> None:
    """Saves a network with an open batch size, and one sample as `inputs.npz`."""
    shape = ARCHITECTURES[name][1]
    paddle.jit.save(create(name), str(folder / "model"), [paddle.static.InputSpec([None, *shape], name="x")])
    np.savez(folder / "inputs.npz", x=np.random.default_rng(0).standard_normal((1, *shape), np.float32))
