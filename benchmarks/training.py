"""Times a whole training step at batch 8: optax on the export, beside PyTorch and Paddle's eager training.

    python -m benchmarks.training [ARCHITECTURE ...] [--engines jirx,torch,paddle] [--published FOLDER]

`ppocrv4_rec` trains with CTC. It is an export, which only jirx can train.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.catalog import PUBLISHED, add_published_flag, example, model_folder
from benchmarks.engines import THREADS, memory_mb
from benchmarks.timing import command_line, isolated, median_seconds, print_header, print_row

BATCH, RATE, MOMENTUM = 8, 1e-3, 0.9
NETWORKS = """resnet50 mobilenet_v2 shufflenet_v2 encoder squeezenet mobilenet_v3_large mobilenet_v1 resnext50
    densenet121 lstm_classifier"""


def paddle_step(name: str, x: np.ndarray, labels: np.ndarray) -> Callable[[], float]:
    import paddle

    from benchmarks import networks

    paddle.base.core.set_num_threads(THREADS)
    network = networks.create(name)
    network.train()
    optimizer = paddle.optimizer.Momentum(RATE, MOMENTUM, network.parameters())

    def step() -> float:
        loss = paddle.nn.functional.cross_entropy(network(paddle.to_tensor(x)), paddle.to_tensor(labels))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return float(loss)

    return step


def torch_step(name: str, x: np.ndarray, labels: np.ndarray) -> Callable[[], float]:
    import torch

    from benchmarks.torch_networks import NETWORKS

    torch.set_num_threads(THREADS)
    network = NETWORKS[name]().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(network.parameters(), RATE, MOMENTUM, fused=True)
    layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format

    def step() -> float:
        logits = network(torch.from_numpy(x).contiguous(memory_format=layout))
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def jirx_step(name: str, x: np.ndarray, labels: np.ndarray) -> Callable[[], float]:
    import jax
    import optax

    import jirx

    model, optimizer = jirx.load(model_folder(name)), optax.sgd(RATE, MOMENTUM)
    if is_text := name.endswith("_rec"):
        model = model.transform(jirx.transforms.remove_final_softmax)
    carried = model.params, model.state, optimizer.init(model.params)

    def loss_of(params: Any, state: Any, x: Any, labels: Any) -> Any:
        logits, state = model.apply(params, state, x, key=jax.random.key(0), training=True)
        if is_text:
            texts = (labels[:, None] + np.arange(1, 11), np.zeros((BATCH, 10)))
            return optax.ctc_loss(logits, np.zeros(logits.shape[:2]), *texts).mean(), state
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state

    # Like Paddle's, the step updates its weights in place.
    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def update(params: Any, state: Any, moments: Any, x: Any, labels: Any) -> Any:
        (loss, state), gradients = jax.value_and_grad(loss_of, has_aux=True)(params, state, x, labels)
        changes, moments = optimizer.update(gradients, moments)
        return loss, (optax.apply_updates(params, changes), state, moments)

    def step() -> float:
        nonlocal carried
        loss, carried = update(*carried, x, labels)
        return float(loss)

    return step


def measure(make_step: Callable[..., Callable[[], float]], name: str) -> tuple[float, float, float]:
    """Returns the milliseconds of a step, the process's peak MB, and the seconds of the first step."""
    step = make_step(name, example(name, BATCH)[1]["x"], np.random.default_rng(0).integers(0, 10, BATCH))
    start = time.perf_counter()
    step()
    first = time.perf_counter() - start
    milliseconds = 1000 * median_seconds(step, budget=2)
    return milliseconds, memory_mb("VmHWM"), first


ENGINES = {"jirx": jirx_step, "torch": torch_step, "paddle": paddle_step}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("models", nargs="*", default=NETWORKS.split())
    parser.add_argument("--engines", default=",".join(ENGINES))
    add_published_flag(parser)
    args = parser.parse_args()
    engines = args.engines.split(",")
    columns = [f"{engine}, {unit}" for unit in ("ms", "MB", "first s") for engine in engines]
    print_header(["model", *columns, *(f"x {peer}" for peer in engines[1:])])
    speedups = []
    for name in args.models:
        folder, results = model_folder(name, args.published), {}
        # The engines take two turns and keep their better times, because a shared machine has slow spells.
        for engine in ["jirx"] * 2 if name in PUBLISHED else engines + [e for e in engines if e != "paddle"]:
            turn = isolated(measure, ENGINES[engine], str(folder) if engine == "jirx" else name)
            results[engine] = tuple(
                map(lambda f, *both: f(both), (min, max, min), results.get(engine, turn), turn)
            )
        times, peaks, firsts = zip(*(results.get(engine, [math.nan] * 3) for engine in engines), strict=True)
        ratios = [other / times[0] for other in times[1:]]
        speedups += [ratios] * (name not in PUBLISHED)
        print_row([name, *times, *peaks, *firsts, *ratios])
    print_row(
        ["geometric mean", *[""] * len(columns), *map(statistics.geometric_mean, zip(*speedups, strict=True))]
    )


if __name__ == "__main__":
    main()
