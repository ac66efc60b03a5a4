"""Loads a model in each engine as a function from NumPy arrays by name to a list of NumPy arrays."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Runner = Callable[[dict[str, np.ndarray]], list[np.ndarray]]
# XLA uses every core that the process may run on, so the others are given as many threads.
THREADS = len(os.sched_getaffinity(0))


def _files(folder: Path) -> tuple[Path, Path]:
    (weights,) = folder.glob("*.pdiparams")
    return next(p for p in map(weights.with_suffix, (".json", ".pdmodel")) if p.exists()), weights


def _as_list(outputs: Any) -> list[np.ndarray]:
    return [np.asarray(y) for y in (outputs if isinstance(outputs, tuple) else (outputs,))]


def jirx_call(folder: Path, scratch: Path) -> Runner:
    import jirx

    model = jirx.load(folder)
    return lambda feeds: _as_list(model(feeds))


def jirx_under_jit(folder: Path, scratch: Path) -> Runner:
    import jax

    import jirx

    compiled = jax.jit(jirx.load(folder).__call__)
    return lambda feeds: _as_list(compiled(feeds))


def jirx_apply(folder: Path, scratch: Path) -> Runner:
    import jax

    import jirx

    model = jirx.load(folder)
    compiled, params, state = jax.jit(lambda *args: model.apply(*args)[0]), model.params, model.state
    return lambda feeds: _as_list(compiled(params, state, feeds))


def jirx_nnx(folder: Path, scratch: Path) -> Runner:
    from flax import nnx

    import jirx

    module = jirx.nnx.Module(jirx.load(folder))
    module.eval()
    compiled = nnx.jit(lambda module, feeds: module(feeds))
    return lambda feeds: _as_list(compiled(module, feeds))


def paddle_inference(folder: Path, scratch: Path, onednn: bool = False) -> Runner:
    from paddle import inference

    config = inference.Config(*map(str, _files(folder)))
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(THREADS)
    config.enable_mkldnn() if onednn else config.disable_mkldnn()
    predictor = inference.create_predictor(config)

    def run(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        for name, x in feeds.items():
            predictor.get_input_handle(name).copy_from_cpu(x)
        predictor.run()
        return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]

    return run


def _to_onnx(folder: Path, scratch: Path) -> Path:
    program, weights = _files(folder)
    if not (path := scratch / "model.onnx").exists():
        command = [Path(sys.executable).with_name("paddle2onnx"), "--model_dir", folder, "--save_file", path]
        command += ["--model_filename", program.name, "--params_filename", weights.name]
        subprocess.run([*command, "--optimize_tool", "None"], check=True, capture_output=True)
    return path


def onnx_runtime(folder: Path, scratch: Path) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(_to_onnx(folder, scratch), options, ["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def openvino_runtime(folder: Path, scratch: Path) -> Runner:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It would report over the network.
    import openvino

    # OpenVINO reads legacy programs itself, and PIR only through ONNX.
    program, core, requests = _files(folder)[0], openvino.Core(), []
    model = core.read_model(program if program.suffix == ".pdmodel" else _to_onnx(folder, scratch))
    settings = {
        "INFERENCE_NUM_THREADS": THREADS,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
    }

    def run(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        if not requests:
            # Like jirx, it is compiled for the shapes that it gets.
            model.reshape({name: x.shape for name, x in feeds.items()})
            requests.append(core.compile_model(model, "CPU", settings).create_infer_request())
        return list(requests[0].infer(feeds).values())

    return run


ENGINES: dict[str, Callable[[Path, Path], Runner]] = {
    "paddle": paddle_inference,
    "onednn": lambda folder, scratch: paddle_inference(folder, scratch, onednn=True),
    "onnxruntime": onnx_runtime,
    "openvino": openvino_runtime,
    "jirx": jirx_call,
    "jit": jirx_under_jit,
    "apply": jirx_apply,
    "nnx": jirx_nnx,
}
