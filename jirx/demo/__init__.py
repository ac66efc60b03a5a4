"""A small trained model that ships with jirx: a ShuffleNetV2-style classifier of handwritten digits.

It takes `x`, float32[batch, 1, 8, 8] between 0 and 1, and gives the probabilities of the ten digits.
`tools/make_demo.py` trained it and exported it with Paddle 3.3.1.

The images and labels are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin
and C. Kaynak, from the UCI Machine Learning Repository, with the pixels divided by 16.

>>> import jirx.demo
>>> model, samples = jirx.load(jirx.demo.FOLDER), jirx.demo.samples()
>>> model(samples.images[:5]).argmax(1).tolist() == samples.labels[:5].tolist()
True
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

FOLDER = Path(__file__).parent / "digits"


class Samples(NamedTuple):
    """Images that the model was not trained on, their digits, and what Paddle's run of the model gave."""

    images: np.ndarray
    labels: np.ndarray
    paddle_output: np.ndarray


def samples() -> Samples:
    """Returns the 360 held-out samples."""
    with np.load(Path(__file__).parent / "samples.npz") as arrays:
        return Samples(**arrays)
