"""Image classifiers, in the idioms of PaddleClas."""

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from benchmarks.networks.blocks import (
    Residual,
    SqueezeExcite,
    conv_norm,
    inverted_residual,
    mlp,
    parameter,
    pooled_head,
    transformer,
)


class ChannelsFirstNorm(nn.Layer):
    """A layer norm over the channels of an image, spelled out."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = parameter(width, deviation=1), parameter(width)

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(1, keepdim=True)
        x = (x - mean) / paddle.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)
        return self.weight[:, None, None] * x + self.bias[:, None, None]


class ConvNeXtBlock(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2D(width, width, 7, padding=3, groups=width)
        self.mlp, self.gamma = mlp(width, 4 * width), parameter(width)

    def forward(self, x: Tensor) -> Tensor:
        return x + (self.gamma * self.mlp(self.depthwise(x).transpose([0, 2, 3, 1]))).transpose([0, 3, 1, 2])


class ConvNeXt(nn.Layer):
    """ConvNeXt-pico: four stages from width 64."""

    def __init__(self) -> None:
        super().__init__()
        layers = [nn.Conv2D(3, 64, 4, 4), ChannelsFirstNorm(64)]
        for width, depth in ((64, 2), (128, 2), (256, 6), (512, 2)):
            if width > 64:
                layers += [ChannelsFirstNorm(width // 2), nn.Conv2D(width // 2, width, 2, 2)]
            layers += [ConvNeXtBlock(width) for _ in range(depth)]
        self.layers, self.head = (
            nn.Sequential(*layers),
            nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 1000)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x).mean([-2, -1]))


class EfficientNet(nn.Sequential):
    """EfficientNet-B0."""

    def __init__(self) -> None:
        stem = nn.Conv2D(3, 32, 3, 2, padding="SAME", bias_attr=False)
        layers, inputs = [stem, nn.BatchNorm2D(32), nn.Swish()], 32
        widths, depths = (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1)
        kernels, strides = (3, 3, 5, 3, 5, 5, 3), (1, 2, 2, 2, 1, 2, 1)
        for width, depth, kernel, first in zip(widths, depths, kernels, strides, strict=True):
            for stride in [first] + [1] * (depth - 1):
                layers.append(
                    inverted_residual(inputs, width, kernel, stride, 6 if width > 16 else 1, excite=True)
                )
                inputs = width
        super().__init__(*layers, conv_norm(320, 1280, act=nn.Swish), pooled_head(1280))


class VisionTransformer(nn.Layer):
    """ViT-tiny: 12 layers of width 192 over patches of 16 x 16."""

    def __init__(self) -> None:
        super().__init__()
        self.patches, self.token, self.positions = (
            nn.Conv2D(3, 192, 16, 16),
            parameter(1, 1, 192),
            parameter(1, 197, 192),
        )
        self.layers, self.head = transformer(12, 192, 3, 768), nn.Linear(192, 1000)

    def forward(self, x: Tensor) -> Tensor:
        token = self.token.expand([paddle.shape(x)[0], -1, -1])
        x = paddle.concat([token, self.patches(x).flatten(2).transpose([0, 2, 1])], 1)
        return self.head(self.layers(x + self.positions)[:, 0])


class RegNetBlock(nn.Layer):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            conv_norm(inputs, width),
            conv_norm(width, width, 3, stride, groups=width // 16),
            SqueezeExcite(width, inputs // 4),
            conv_norm(width, width, act=nn.Identity),
        )
        self.shortcut = conv_norm(inputs, width, 1, stride, act=nn.Identity) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.shortcut(x) + self.branch(x))


class RegNet(nn.Sequential):
    """RegNetY-800MF, whose groups have 16 channels."""

    def __init__(self) -> None:
        layers = [conv_norm(3, 32, 3, 2)]
        for inputs, width, depth in ((32, 64, 1), (64, 128, 3), (128, 320, 8), (320, 768, 2)):
            layers += [
                RegNetBlock(inputs, width, 2),
                *(RegNetBlock(width, width, 1) for _ in range(depth - 1)),
            ]
        super().__init__(*layers, pooled_head(768))


class MobileViTBlock(nn.Layer):
    """Attention among the pixels that have the same place in their 2 x 2 patches."""

    def __init__(self, channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.local = nn.Sequential(
            conv_norm(channels, channels, 3, act=nn.Silu), nn.Conv2D(channels, width, 1)
        )
        self.layers = transformer(depth, width, 4, 2 * width, nn.Silu)
        self.project = conv_norm(width, channels, act=nn.Silu)
        self.fuse = conv_norm(2 * channels, channels, 3, act=nn.Silu)

    def forward(self, x: Tensor) -> Tensor:
        y = self.local(x)
        width, side = y.shape[1], y.shape[2] // 2
        y = y.reshape([-1, 2, side, 2]).transpose([0, 2, 1, 3]).reshape([-1, width, side * side, 4])
        y = self.layers(y.transpose([0, 3, 2, 1]).reshape([-1, side * side, width]))
        y = y.reshape([-1, 4, side * side, width]).transpose([0, 3, 2, 1]).reshape([-1, side, 2, 2])
        y = y.transpose([0, 2, 1, 3]).reshape([-1, width, 2 * side, 2 * side])
        return self.fuse(paddle.concat([x, self.project(y)], 1))


class MobileViT(nn.Sequential):
    """MobileViT-XS."""

    def __init__(self) -> None:
        layers = [conv_norm(3, 16, 3, 2, act=nn.Silu)]
        for inputs, outputs, stride in ((16, 32, 1), (32, 48, 2), (48, 48, 1), (48, 48, 1)):
            layers.append(inverted_residual(inputs, outputs, stride=stride, act=nn.Silu))
        for inputs, outputs, width, depth in ((48, 64, 96, 2), (64, 80, 120, 4), (80, 96, 144, 3)):
            layers += [
                inverted_residual(inputs, outputs, stride=2, act=nn.Silu),
                MobileViTBlock(outputs, width, depth),
            ]
        super().__init__(*layers, conv_norm(96, 384, act=nn.Silu), pooled_head(384))


class Ghost(nn.Layer):
    """Half of the outputs are a depthwise convolution of the other half."""

    def __init__(self, inputs: int, outputs: int, act=nn.ReLU) -> None:
        super().__init__()
        half = outputs // 2
        self.primary, self.cheap = (
            conv_norm(inputs, half, act=act),
            conv_norm(half, half, 3, 1, half, act=act),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.primary(x)
        return paddle.concat([x, self.cheap(x)], 1)


class GhostNet(nn.Sequential):
    def __init__(self) -> None:
        layers, inputs = [conv_norm(3, 16, 3, 2)], 16
        for outputs, kernel, count in ((24, 3, 2), (40, 5, 2), (80, 3, 5), (160, 5, 4)):
            for index in range(count):
                wide = 3 * outputs
                shrink = [] if index else [conv_norm(wide, wide, kernel, 2, wide, act=nn.Identity)]
                excite = [SqueezeExcite(wide, wide // 4)] if kernel == 5 else []
                body = Ghost(inputs, wide), *shrink, *excite, Ghost(wide, outputs, nn.Identity)
                layers.append((Residual if index else nn.Sequential)(*body))
                inputs = outputs
        super().__init__(*layers, conv_norm(inputs, 960), pooled_head(960))


class Scales(nn.Layer):
    """Res2Net's convolution: each quarter of the channels also sees the result for the one before."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convs = nn.LayerList(conv_norm(width, width, 3) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        parts = paddle.split(x, 4, 1)
        results = [self.convs[0](parts[0])]
        for index in (1, 2):
            results.append(self.convs[index](parts[index] + results[-1]))
        return paddle.concat([*results, parts[3]], 1)


class Res2Net(nn.Sequential):
    def __init__(self) -> None:
        layers, inputs = [conv_norm(3, 32, 3, 2)], 32
        for width, outputs in ((26, 128), (52, 256), (104, 512)):
            layers += [nn.AvgPool2D(2, ceil_mode=True), conv_norm(inputs, outputs)]
            for _ in range(2):
                last = conv_norm(4 * width, outputs, act=nn.Identity)
                layers += [Residual(conv_norm(outputs, 4 * width), Scales(width), last), nn.ReLU()]
            inputs = outputs
        super().__init__(*layers, pooled_head(inputs))


class Swap(nn.Layer):
    def forward(self, x: Tensor) -> Tensor:
        return x.transpose([0, 2, 1])


class Mixer(nn.Sequential):
    """MLP-Mixer: linear layers take turns along the patches and along the channels."""

    def __init__(self) -> None:
        layers = [nn.Conv2D(3, 256, 16, 16), nn.Flatten(2), Swap()]
        for _ in range(6):
            across = Swap(), nn.Linear(196, 128), nn.GELU(), nn.Linear(128, 196), Swap()
            layers += [Residual(nn.LayerNorm(256), *across), Residual(mlp(256, 1024))]
        super().__init__(*layers, Swap(), nn.AdaptiveAvgPool1D(1), nn.Flatten(), nn.Linear(256, 1000))
