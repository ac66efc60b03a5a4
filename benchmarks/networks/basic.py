"""The networks of the main set that `paddle.vision` lacks."""

import paddle
from paddle import nn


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


class LstmClassifier(BiLstm):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(256, 10)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.head(self.lstm(x)[0].mean(1))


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
