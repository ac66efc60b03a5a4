"""The networks that the benchmarks export from Paddle, with random weights."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from paddle import nn
from paddle.vision import models

from benchmarks.networks import basic, classifiers, dense, sequences, volumes


class Open(int):
    """A size that the export leaves open, and that the example inputs have."""


class Network(NamedTuple):
    constructor: Callable[[], nn.Layer]
    shape: tuple[int, ...] = (3, 224, 224)  # Of one sample.
    vocabulary: int = 0  # If given, the input is token ids, padded with zeros.


NETWORKS = {
    "resnet50": Network(models.resnet50),
    "mobilenet_v2": Network(models.mobilenet_v2),
    "mobilenet_v3_small": Network(models.mobilenet_v3_small),
    "shufflenet_v2": Network(models.shufflenet_v2_x1_0),
    "swin": Network(basic.Swin),
    "encoder": Network(basic.Encoder, (128, 384)),
    "text_encoder": Network(basic.Encoder, (Open(128), 384)),
    "bilstm": Network(basic.BiLstm, (100, 128)),
    "lstm_classifier": Network(basic.LstmClassifier, (100, 128)),
    "densenet121": Network(models.densenet121),
    "inception_v3": Network(models.inception_v3, (3, 299, 299)),
    "mobilenet_v1": Network(models.mobilenet_v1),
    "resnext50": Network(models.resnext50_32x4d),
    "squeezenet": Network(models.squeezenet1_1),
    "alexnet": Network(models.alexnet),
    "googlenet": Network(models.googlenet),
    "mobilenet_v3_large": Network(models.mobilenet_v3_large),
    "resnet18": Network(models.resnet18),
    "unet": Network(basic.UNet, (3, 128, 128)),
    "convnext": Network(classifiers.ConvNeXt),
    "efficientnet": Network(classifiers.EfficientNet),
    "vit": Network(classifiers.VisionTransformer),
    "regnet": Network(classifiers.RegNet),
    "mobilevit": Network(classifiers.MobileViT, (3, 256, 256)),
    "ghostnet": Network(classifiers.GhostNet),
    "res2net": Network(classifiers.Res2Net),
    "mixer": Network(classifiers.Mixer),
    "yolo": Network(dense.Yolo, (3, 320, 320)),
    "segformer": Network(dense.SegFormer, (3, Open(256), Open(256))),
    "deeplab": Network(dense.DeepLab, (3, Open(256), Open(256))),
    "generator": Network(dense.Generator, (3, Open(128), Open(128))),
    "linknet": Network(dense.LinkNet, (3, Open(256), Open(256))),
    "ernie": Network(sequences.Ernie, (Open(128),), sequences.VOCABULARY),
    "conformer": Network(sequences.Conformer, (Open(300), 80)),
    "ecapa": Network(sequences.Ecapa, (80, Open(300))),
    "crnn": Network(sequences.Crnn, (3, 32, Open(320))),
    "vocoder": Network(sequences.Vocoder, (80, Open(64))),
    "gru_tagger": Network(sequences.GruTagger, (Open(64),), sequences.VOCABULARY),
    "vnet": Network(volumes.VNet, (1, 32, 48, 48)),
    "r2plus1d": Network(volumes.R2Plus1D, (3, 8, 112, 112)),
}


def examples(name: str, count: int) -> np.ndarray:
    """Returns a batch of random inputs."""
    rng, (_, shape, vocabulary) = np.random.default_rng(0), NETWORKS[name]
    if not vocabulary:
        return rng.standard_normal((count, *shape), np.float32)
    lengths = rng.integers(shape[0] // 2, shape[0] + 1, (count, 1))
    return rng.integers(1, vocabulary, (count, *shape)) * (np.arange(shape[0]) < lengths)


def create(name: str) -> nn.Layer:
    """Makes a network whose batch norms hold the statistics of random inputs, as after training."""
    paddle.seed(0)
    network = NETWORKS[name].constructor()
    norms = [layer for layer in network.sublayers() if hasattr(layer, "_variance")]
    momenta = [norm._momentum for norm in norms]
    for norm in norms:
        norm._momentum = 0.0
    with paddle.no_grad():
        network(paddle.to_tensor(examples(name, 2)))
    for norm, momentum in zip(norms, momenta, strict=True):
        norm._momentum = momentum
        norm._variance.set_value(norm._variance + 0.1)
    network.eval()
    return network


def export(name: str, folder: Path) -> None:
    """Saves a network with an open batch size, and eight samples as `inputs.npz`."""
    x = examples(name, 8)
    shape = [None, *(None if isinstance(size, Open) else size for size in NETWORKS[name].shape)]
    paddle.jit.save(create(name), str(folder / "model"), [paddle.static.InputSpec(shape, x.dtype.name, "x")])
    np.savez(folder / "inputs.npz", x=x)
