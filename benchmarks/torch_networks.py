"""The networks of the training benchmark as PyTorch modules, layer for layer as `paddle.vision` has them."""

import functools
from collections.abc import Callable

import torch
from torch import nn


def conv(
    inputs: int,
    outputs: int,
    size: int = 1,
    stride: int = 1,
    groups: int = 1,
    act: type[nn.Module] | None = nn.ReLU,
) -> nn.Module:
    layers = [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    ]
    return nn.Sequential(*layers, *([act(inplace=True)] if act else []))


def head(width: int, dropout: float = 0.0) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(width, 1000)]


class Joined(nn.Module):
    """Gives its input and its parts to a function."""

    def __init__(self, join: Callable[..., torch.Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.join, self.parts = join, nn.ModuleList(parts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.join(x, *self.parts)


def resnet50(groups: int = 1, first_width: int = 64) -> nn.Module:
    layers, inputs = [conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, count in enumerate((3, 4, 6, 3)):
        width, outputs = first_width << stage, 256 << stage
        for index in range(count):
            stride = 2 if stage and not index else 1
            body = conv(inputs, width), conv(width, width, 3, stride, groups), conv(width, outputs, act=None)
            skip = nn.Identity() if index else conv(inputs, outputs, 1, stride, act=None)
            layers.append(Joined(lambda x, f, g: f(x).add_(g(x)).relu_(), nn.Sequential(*body), skip))
            inputs = outputs
    return nn.Sequential(*layers, *head(inputs))


def mobilenet_v1() -> nn.Module:
    layers, inputs = [conv(3, 32, 3, 2)], 32
    for outputs in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        layers += [conv(inputs, inputs, 3, 2 if 64 < outputs != inputs else 1, inputs), conv(inputs, outputs)]
        inputs = outputs
    return nn.Sequential(*layers, *head(inputs))


def mobilenet_v2() -> nn.Module:
    layers, inputs = [conv(3, 32, 3, 2, act=nn.ReLU6)], 32
    for outputs, count, stride in (
        (16, 1, 1),
        (24, 2, 2),
        (32, 3, 2),
        (64, 4, 2),
        (96, 3, 1),
        (160, 3, 2),
        (320, 1, 1),
    ):
        for index in range(count):
            wide = inputs if outputs == 16 else 6 * inputs
            body = nn.Sequential(
                *([conv(inputs, wide, act=nn.ReLU6)] if wide > inputs else []),
                conv(wide, wide, 3, 1 if index else stride, wide, nn.ReLU6),
                conv(wide, outputs, act=None),
            )
            layers.append(Joined(lambda x, f: x + f(x), body) if index else body)
            inputs = outputs
    return nn.Sequential(*layers, conv(inputs, 1280, act=nn.ReLU6), *head(1280, 0.2))


def _shuffled(x: torch.Tensor, right: nn.Module, left: nn.Module | None = None) -> torch.Tensor:
    kept, changed = (left(x), x) if left else x.chunk(2, 1)
    return nn.functional.channel_shuffle(torch.cat([kept, right(changed)], 1), 2)


def shufflenet_v2() -> nn.Module:
    layers, inputs = [conv(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1)], 24
    for half, count in ((58, 4), (116, 8), (232, 4)):
        for index in range(count):
            spatial = conv(half, half, 3, 1 if index else 2, half, None)
            right = nn.Sequential(conv(half if index else inputs, half), spatial, conv(half, half))
            left = (
                [] if index else [nn.Sequential(conv(inputs, inputs, 3, 2, inputs, None), conv(inputs, half))]
            )
            layers.append(Joined(_shuffled, right, *left))
        inputs = 2 * half
    return nn.Sequential(*layers, conv(inputs, 1024), *head(1024))


def densenet121() -> nn.Module:
    def activated(inputs: int, outputs: int, size: int) -> list[nn.Module]:
        return [
            nn.BatchNorm2d(inputs),
            nn.ReLU(True),
            nn.Conv2d(inputs, outputs, size, 1, size // 2, bias=False),
        ]

    layers, width = [conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for count in (6, 12, 24, 16):
        for _ in range(count):
            body = nn.Sequential(*activated(width, 128, 1), *activated(128, 32, 3))
            layers.append(Joined(lambda x, f: torch.cat([x, f(x)], 1), body))
            width += 32
        if count != 16:
            layers += [*activated(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
    return nn.Sequential(*layers, nn.BatchNorm2d(width), nn.ReLU(True), *head(width))


def squeezenet() -> nn.Module:
    def biased(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2), nn.ReLU(True))

    layers, inputs = [biased(3, 64, 3, 2)], 64
    for index, narrow in enumerate((16, 16, 32, 32, 48, 48, 64, 64)):
        branches = (biased(narrow, 4 * narrow, size) for size in (1, 3))
        layers += [nn.MaxPool2d(3, 2)] * (index in (0, 2, 4))
        layers += [biased(inputs, narrow), Joined(lambda x, f, g: torch.cat([f(x), g(x)], 1), *branches)]
        inputs = 8 * narrow
    return nn.Sequential(
        *layers, nn.Dropout(0.5), biased(inputs, 1000), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )


def mobilenet_v3_large() -> nn.Module:
    def excited(width: int) -> nn.Module:
        narrow = (width // 4 + 7) // 8 * 8
        gate = nn.Conv2d(width, narrow, 1), nn.ReLU(True), nn.Conv2d(narrow, width, 1), nn.Hardsigmoid(True)
        return Joined(lambda x, f: x * f(x), nn.Sequential(nn.AdaptiveAvgPool2d(1), *gate))

    layers, inputs = [conv(3, 16, 3, 2, act=nn.Hardswish)], 16
    for outputs, size, stride, widths in (
        (16, 3, 1, [16]),
        (24, 3, 2, [64, 72]),
        (40, 5, 2, [72, 120, 120]),
        (80, 3, 2, [240, 200, 184, 184]),
        (112, 3, 1, [480, 672]),
        (160, 5, 2, [672, 960, 960]),
    ):
        act = nn.ReLU if outputs < 80 else nn.Hardswish
        for index, wide in enumerate(widths):
            body = nn.Sequential(
                *([conv(inputs, wide, act=act)] if wide > inputs else []),
                conv(wide, wide, size, 1 if index else stride, wide, act),
                *([excited(wide)] if outputs in (40, 112, 160) else []),
                conv(wide, outputs, act=None),
            )
            layers.append(Joined(lambda x, f: x + f(x), body) if inputs == outputs else body)
            inputs = outputs
    classifier = nn.Linear(960, 1280), nn.Hardswish(True), nn.Dropout(0.2), nn.Linear(1280, 1000)
    return nn.Sequential(*layers, conv(inputs, 960, act=nn.Hardswish), *head(960)[:2], *classifier)


def lstm_classifier() -> nn.Module:
    layers = nn.LSTM(128, 128, 2, batch_first=True, bidirectional=True)
    return nn.Sequential(Joined(lambda x, f: f(x)[0].mean(1), layers), nn.Linear(256, 10))


def encoder() -> nn.Module:
    layers = (nn.TransformerEncoderLayer(384, 6, 1536, 0.0, "gelu", batch_first=True) for _ in range(6))
    return nn.Sequential(*layers, Joined(lambda x: x.mean(1)), nn.Linear(384, 10))


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "resnext50": functools.partial(resnet50, 32, 128),
    **{f.__name__: f for f in (resnet50, mobilenet_v1, mobilenet_v2, shufflenet_v2, densenet121, encoder)},
    **{f.__name__: f for f in (squeezenet, mobilenet_v3_large, lstm_classifier)},
}
