"""Milliseconds for one request on one core, without HTTP: ours, the floor, the baseline graph and the PyTorch peers."""

from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch

from benchmarks import baseline, peers
from dien_engine.engine import Engine
from dien_engine.registry import ModelRegistry
from dien_engine.version import CHECKPOINT
from dien_model.features.samples import make_synthetic_queries
from dien_model.training.checkpoint import Checkpoint
from harness.traffic import SHAPES, print_table, time_interleaved

SIZES = baseline.ITEMS, baseline.CATEGORIES


def measure_matmul_rate(size=768):
    """Return the multiply-adds per millisecond of a large MatMul in ONNX Runtime."""
    square = f"float[{size}, {size}]"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> g ({square} a) => ({square} c) {{ c = MatMul(a, b) }}'
    )
    matrix = np.random.default_rng(0).random((size, size), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(matrix, "b"))
    session = baseline.Graph(model.SerializeToString()).session
    return size**3 / time_interleaved([lambda: session.run(None, {"a": matrix})], 0.5)[0]


def count_multiply_adds(network, config, steps, ads):
    """Count DIEN's matrix multiply-adds, with the user encoded once."""
    hidden, item = config.hidden_size, network.gaps.embedding_dim
    head = sum(a * b for a, b in pairwise((network.head.joint.in_features, *config.head_sizes, 1)))
    each_ad = head + item * hidden + steps * hidden + min(config.top_steps or steps, steps) * 3 * hidden * hidden
    return steps * 3 * hidden * (item + 2 * hidden) + ads * each_ad


def measure_times_ms(engine, steps, ads, seconds):
    with TemporaryDirectory() as directory:
        graph = baseline.Graph(baseline.export(steps, Path(directory, "graph.onnx")))
    # Ids that are padding in neither field.
    tiled = graph.tile(range(1, 1 + 20 * steps, 20), range(2, 2 + 20 * ads, 20))
    history, candidates = map(torch.from_numpy, tiled.values())
    queries = make_synthetic_queries(engine.encoder, [steps], ads)
    calls = [lambda: engine.score(queries), lambda: graph.session.run(None, tiled)]
    for model, call in (peers.build_rechub(SIZES), peers.build_deepctr(SIZES, steps)):
        model.eval()
        calls.append(lambda call=call: call(history, history, candidates))
    with torch.inference_mode():
        return time_interleaved(calls, 3 * seconds)


def run_benchmark(models, seconds):
    torch.set_num_threads(1)
    engine, rate, rows = Engine(ModelRegistry(models).open_live(), "cpu"), measure_matmul_rate(), []
    checkpoint = Checkpoint.load(engine.version.path / CHECKPOINT)
    for steps, ads in SHAPES:
        engine_ms, *peer_times = measure_times_ms(engine, steps, ads, seconds)
        floor = count_multiply_adds(checkpoint.build_network(), checkpoint.config, steps, ads) / rate
        rows.append(
            [
                f"{steps} × {ads}",
                f"{engine_ms:.2f}",
                f"{floor:.2f}",
                *(f"{ms:.2f} ({ms / engine_ms:.1f}×)" for ms in peer_times),
            ]
        )
    floor = f"Floor, at {2 * rate / 1e6:.0f} GFLOP/s"
    print_table(["History × ads", "dien-ctr, ms", floor, "Baseline graph", "torch-rechub", "DeepCTR-Torch"], rows)
