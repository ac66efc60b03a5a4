"""The models that the benchmarks run, their inputs, and what Paddle gives for them."""

import argparse
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.engines import EXPORTS, derived_folder, paddle_inference
from benchmarks.timing import isolated

Feeds = dict[str, np.ndarray]
# Models with trained weights. Each is a folder of that name, with a real sample in `inputs.npz`.
PUBLISHED = ("ppocrv4_det", "ppocrv4_rec", "picodet", "slanet_v2", "pir_slanet")
# These decode in a `while` loop. Their ratios are large, and so are kept out of the means.
LOOPS = ("slanet_v2", "pir_slanet")
SETS = {
    "main": """resnet50 mobilenet_v2 mobilenet_v3_small shufflenet_v2 swin encoder bilstm densenet121
        inception_v3 mobilenet_v1 resnext50 squeezenet alexnet googlenet mobilenet_v3_large resnet18 unet
        ppocrv4_det ppocrv4_rec picodet slanet_v2 pir_slanet""",
    "wide": """convnext efficientnet vit yolo segformer deeplab generator ernie conformer ecapa crnn vnet
        regnet vocoder r2plus1d""",
    "unseen": "mobilevit ghostnet res2net mixer linknet gru_tagger",
}


def add_published_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--published", type=Path, help=f"the folder that holds {', '.join(PUBLISHED)}")


def expand(names: Iterable[str]) -> list[str]:
    """Replaces the name of a set by its members."""
    return [member for name in names for member in (SETS[name].split() if name in SETS else [name])]


def model_folder(name: str, published: Path | None = None) -> Path:
    """Finds a published model, takes a folder as it is, or else exports the network of that name once."""
    if name in PUBLISHED and published:
        return published / name
    if Path(name).is_dir():
        return Path(name)
    if name in PUBLISHED:
        raise SystemExit(f"{name} is a published model: give the folder that holds it as --published")
    if not (EXPORTS / name / "inputs.npz").exists():
        isolated(_export, name)
    return EXPORTS / name


def _export(name: str) -> None:
    from benchmarks import networks

    networks.export(name, EXPORTS / name)


def example(name: str, batch: int = 1, published: Path | None = None) -> tuple[Path, Feeds]:
    """Returns a model's folder, and the samples in its `inputs.npz`, cut or repeated to a batch."""
    folder = model_folder(name, published)
    with np.load(folder / "inputs.npz") as samples:
        return folder, {key: np.resize(x, (batch, *x.shape[1:])) for key, x in samples.items()}


def resized(feeds: Feeds, shape: tuple[int, ...]) -> Feeds:
    """Crops or tiles a model's one input to a shape, so that a page still shows text."""
    ((name, x),) = feeds.items()
    x = x[tuple(map(slice, shape))]
    return {name: np.pad(x, [(0, want - size) for want, size in zip(shape, x.shape, strict=True)], "wrap")}


def expected_outputs(folder: Path, feeds: Feeds) -> list[np.ndarray]:
    """Returns plain Paddle's outputs. It is slow, so they are kept."""
    checksum = zlib.crc32(b"".join(x.tobytes() for x in feeds.values()))
    if not (path := derived_folder(folder) / f"expected-{checksum:08x}.npz").exists():
        np.savez(path, *isolated(_run_paddle, folder, feeds))
    with np.load(path) as outputs:
        return list(outputs.values())


def _run_paddle(folder: Path, feeds: Feeds) -> list[np.ndarray]:
    return paddle_inference(folder)(feeds)


def agrees(outputs: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    """Whether each expected output is among the outputs. Converters may reorder them."""
    return all(
        any(
            y.shape == want.shape and np.allclose(y, want, 1e-3, 2e-3 * np.abs(want).max(initial=1e-3))
            for y in outputs
        )
        for want in expected
    )
