"""Verify and time the GPU path beside the CPU: the engine, model changes under load, HTTP and training.

`--device cpu --seconds 0.2` is a dry run on a machine with no GPU.
"""

import argparse
import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import baseline
from dien_engine.engine import Engine
from dien_engine.registry import ModelRegistry
from dien_engine.runtime import CUDA, ort
from dien_model.features.samples import make_synthetic_queries
from harness.faults import publish_second_version, run_in_background
from harness.processes import ServiceProcess, run_cli, wait_until
from harness.traffic import (
    KEY,
    LoadTestResult,
    build_http_request,
    generate_load,
    print_table,
    start_loaded_service,
    time_interleaved,
)
from harness.variants import measure_max_error, publish_variant

STEPS, ADS = 100, 500
BATCH_SIZES = (1, 16, 64)
CONNECTION_COUNTS = (24, 48, 96)
VARIANTS = {
    "top_steps = 0": {"top_steps": 0},
    "history of 1,000": {"max_history": 1000},
    "head of 1024-512-256": {"head_sizes": (1024, 512, 256)},
}


def measure_engine(version, device, seconds):
    """Return one table row: the latency of a request and the peak throughput, on `device` and on one CPU core."""
    row, steps = [], version.manifest.config.max_history
    for engine in (Engine(version, device), Engine(version, "cpu")):
        batches = [make_synthetic_queries(engine.encoder, [steps] * size, ADS) for size in BATCH_SIZES]
        calls = [lambda engine=engine, batch=batch: engine.score(batch) for batch in batches]
        times_ms = time_interleaved(calls, seconds)
        row += [f"{times_ms[0]:.2f}", f"{max(1000 * ADS * np.divide(BATCH_SIZES, times_ms)):,.0f}"]
    return [*row, f"{measure_max_error(version, device):.0e}"]


def measure_baseline(device, seconds):
    """Return the baseline graph's candidates per second at its best batch size."""
    provider = CUDA if device == "cuda" else "CPUExecutionProvider"
    with TemporaryDirectory() as directory:
        session = ort.InferenceSession(baseline.export(STEPS, Path(directory, "graph.onnx")), providers=[provider])
    assert session.get_providers()[0] == provider
    sizes = BATCH_SIZES if device == "cuda" else BATCH_SIZES[:1]
    feeds = [baseline.Graph.tile(range(STEPS), range(size * ADS)) for size in sizes]
    times_ms = time_interleaved([lambda feed=feed: session.run(None, feed) for feed in feeds], seconds)
    return max(1000 * ADS * np.divide(sizes, times_ms))


def benchmark_engine(models, device, seconds, **_):
    live = ModelRegistry(models).open_live()
    with TemporaryDirectory() as directory, ProcessPoolExecutor(len(VARIANTS), get_context("spawn")) as pool:
        exports = {name: pool.submit(publish_variant, live, Path(directory), **each) for name, each in VARIANTS.items()}
        versions = {"default": live} | {name: export.result() for name, export in exports.items()}
        rows = [[name, *measure_engine(version, device, seconds)] for name, version in versions.items()]
    print_table([f"{ADS} ads", f"{device} ms", "candidates/s", "CPU ms", "candidates/s", "Largest difference"], rows)
    print(f"Baseline graph on {device}: {measure_baseline(device, seconds):,.0f} candidates/s")


def verify_model_changes(models, device, seconds, **_):
    """Compare each reply with a CPU service's, for requests of mixed sizes, while the live version alternates."""
    with TemporaryDirectory() as directory:
        registry = ModelRegistry(models := shutil.copytree(models, Path(directory, "models")))
        names = registry.open_live().name, publish_second_version(models)
        options = "--device", device, "--workers", 2
        with start_loaded_service(models, STEPS, ADS, *options, timestamp=time.time() + 60) as (redis, service, bodies):
            sizes = cycle([1, 13, 200, ADS])
            bodies = [body | {"candidates": body["candidates"][: next(sizes)]} for body in bodies[:200]]
            expected, replies = {}, []
            for name in names:
                with ServiceProcess(models / name, redis.url, "--device", "cpu") as cpu_service:
                    expected[name] = [get_ctrs(cpu_service.http.post("/v1/rank", json=body).json()) for body in bodies]

            def alternate_versions():
                for name in reversed(names):
                    registry.promote(name)
                    wait_until(lambda name=name: service.get_metric("dien_model_workers", version=name) == 2, 60)

            requests, results = list(map(build_http_request, bodies)), []
            with run_in_background(alternate_versions) as changes:
                while not changes.done():
                    results.append(
                        generate_load(service.port, requests, seconds, 1000, inspect=lambda *r: replies.append(r))
                    )
    rankings = [(index, json.loads(body)) for index, status, body in replies if status == 200]
    max_error = max(
        abs(ctr - expected[ranking["model_version"]][index][ad_id])
        for index, ranking in rankings
        for ad_id, ctr in get_ctrs(ranking).items()
    )
    version_count = len({ranking["model_version"] for _, ranking in rankings})
    print(f"{len(rankings):,} of {len(replies):,} requests served by {version_count} versions, within {max_error:.0e}")
    print(f"Largest p99 during the changes: {max(result.get_percentile_ms(99) for result in results)} ms")


def get_ctrs(ranking):
    return {score["ad_id"]: score["ctr"] for score in ranking["scores"]}


def measure_http(models, device, engine, seconds):
    """Return one table row of closed-loop load tests. The load generators use a quarter of the cores."""
    cores = len(os.sched_getaffinity(0))
    clients, workers = max(cores // 4, 1), max(cores - cores // 4 - 1, 2)
    options = "--device", device, "--workers", workers, "--engine", engine, "--admin-keys", KEY
    with (
        start_loaded_service(models, STEPS, ADS, *options) as (_, service, bodies),
        ProcessPoolExecutor(clients, get_context("spawn")) as pool,
    ):
        wait_until(lambda: service.get_metric("dien_model_workers", device=device) == workers, 120)
        requests = list(map(build_http_request, bodies))

        def run_load(connections):
            arguments = generate_load, service.port, requests, seconds
            runs = [pool.submit(*arguments, connections=connections // clients) for _ in range(clients)]
            columns = zip(*(vars(run.result()).values() for run in runs), strict=True)
            return LoadTestResult(*map(np.concatenate, columns))

        for _ in range(2):
            run_load(2 * workers)  # warms each worker's caches
        cells = [format_load_result(run_load(count)) for count in CONNECTION_COUNTS]
    return [f"--device {device} --engine {engine} --workers {workers}", *cells]


def format_load_result(result):
    failures, p99 = (
        len(result.status) - result.count_served(),
        result.get_percentile_ms(99) if result.count_served() else np.nan,
    )
    return f"{result.get_rate():,.0f}, {p99:.1f} ms" + (f", {failures} failed" if failures else "")


def benchmark_http(models, device, seconds, **_):
    modes = dict.fromkeys([(device, "shared"), ("cpu", "own"), (device, "own")])
    for mode in modes:
        headings = ["Requests/s, p99", *(f"{count} connections" for count in CONNECTION_COUNTS)]
        print_table(headings, [measure_http(models, *mode, seconds)])


def benchmark_training(logs, device, **_):
    for log, training_device in product(logs, dict.fromkeys([device, "cpu"])):
        with TemporaryDirectory() as directory:
            tables = [part for file in log.glob("*.parquet") for part in (f"--{file.stem}", file)]
            run_cli("train", *tables, "--epochs", 1, "--device", training_device, "--out", directory)
            [epoch] = ModelRegistry(directory).open_live().manifest.summary.epochs
        print(f"Training on {log.name} with {training_device}: {epoch.samples_per_second:,.0f} samples/s")


PARTS = {
    "engine": benchmark_engine,
    "changes": verify_model_changes,
    "http": benchmark_http,
    "training": benchmark_training,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--log", dest="logs", type=Path, nargs="+", default=[], help="directories of Parquet tables")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=3, help="the duration of each measurement")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], check=True)
    for part in arguments.only:
        PARTS[part](**vars(arguments))
