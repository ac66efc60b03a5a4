"""Trains the model that ships in `jirx/demo`, and exports it with Paddle.

Run `python tools/make_demo.py` from the repository's root. It needs paddlepaddle and scikit-learn.
"""

from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from sklearn.datasets import load_digits

FOLDER = Path(__file__).parent.parent / "jirx" / "demo"
HELD_OUT, EPOCHS, BATCH = 360, 20, 64


def conv_norm(inputs, outputs, size, stride=1, groups=1, relu=True):
    conv = nn.Conv2D(inputs, outputs, size, stride, size // 2, groups=groups, bias_attr=False)
    return nn.Sequential(conv, nn.BatchNorm2D(outputs), *([nn.ReLU()] if relu else []))


def shuffle(x, groups=2):
    """The channel shuffle as exported ShuffleNets spell it."""
    _, channels, height, width = x.shape
    x = x.reshape([-1, groups, channels // groups, height, width])
    return x.transpose([0, 2, 1, 3, 4]).reshape([-1, channels, height, width])


class Unit(nn.Layer):
    """A ShuffleNetV2 unit. With a stride of 2 it halves the image and doubles the channels."""

    def __init__(self, channels, stride):
        super().__init__()
        width = channels if stride == 2 else channels // 2

        def depthwise():
            return conv_norm(width, width, 3, stride, groups=width, relu=False)

        self.main = nn.Sequential(conv_norm(width, width, 1), depthwise(), conv_norm(width, width, 1))
        self.shortcut = nn.Sequential(depthwise(), conv_norm(width, width, 1)) if stride == 2 else None

    def forward(self, x):
        if self.shortcut is None:
            kept, changed = paddle.split(x, 2, axis=1)
        else:
            kept, changed = self.shortcut(x), x
        return shuffle(paddle.concat([kept, self.main(changed)], axis=1))


def train(network, images, labels, rng):
    steps = EPOCHS * (len(images) // BATCH)
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.01, steps)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=network.parameters())
    for _ in range(steps):
        batch = rng.choice(len(images), BATCH, replace=False)
        logits = network(paddle.to_tensor(images[batch]))
        nn.functional.cross_entropy(logits, paddle.to_tensor(labels[batch])).backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()


def main():
    paddle.seed(0)
    rng = np.random.default_rng(0)
    digits = load_digits()
    order = rng.permutation(len(digits.target))
    images, labels = (digits.images[order, None] / 16).astype("float32"), digits.target[order]
    network = nn.Sequential(
        conv_norm(1, 32, 3),
        Unit(32, stride=1),
        Unit(32, stride=2),
        Unit(64, stride=1),
        nn.AdaptiveAvgPool2D(1),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(64, 10),
    )
    train(network, images[HELD_OUT:], labels[HELD_OUT:], rng)

    classifier = nn.Sequential(network, nn.Softmax())
    classifier.eval()
    prefix = str(FOLDER / "digits" / "inference")
    paddle.jit.save(classifier, prefix, [paddle.static.InputSpec([None, 1, 8, 8], name="x")])
    images, labels = images[:HELD_OUT], labels[:HELD_OUT]
    recorded = paddle.jit.load(prefix)(paddle.to_tensor(images)).numpy()
    np.savez_compressed(FOLDER / "samples.npz", images=images, labels=labels, paddle_output=recorded)
    print(f"Held-out accuracy: {np.mean(recorded.argmax(1) == labels):.1%}")


if __name__ == "__main__":
    main()
