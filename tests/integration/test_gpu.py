"""Tests that need an NVIDIA GPU: `pytest -m gpu`."""

import numpy as np
import pytest
import torch

from dien_engine.engine import Engine
from dien_engine.registry import ModelRegistry
from dien_engine.runtime import has_cuda
from dien_model.features.samples import make_synthetic_queries
from dien_model.network import recurrence
from dien_model.network.interests import INTERESTS
from dien_model.network.recurrence import fused_augru
from harness.processes import ServiceProcess, run_cli, wait_until
from harness.simulate import read_csv
from harness.variants import measure_max_error, publish_variant
from tests.support.recurrence import check_training_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_cuda(), reason="needs an NVIDIA GPU and the `gpu` extra")]
needs_cuda_torch = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of torch")


@pytest.fixture(scope="module")
def version(shop):
    return ModelRegistry(shop / "models").open_live()


@pytest.mark.parametrize(
    "settings",
    [
        *({"model": kind} for kind in INTERESTS),
        {"conversions": True},
        {"max_history": 1000, "hidden_size": 70, "fields": 5},
    ],
    ids=str,
)
def test_model_scores_match_cpu(version, settings, tmp_path):
    version = publish_variant(version, tmp_path, **settings)
    assert measure_max_error(version) < 1e-4
    gpu, cpu = Engine(version, "cuda"), Engine(version, "cpu")
    assert ("fused" in gpu.backend.description) == version.fusable
    # Short histories maximize the candidates per batch.
    for lengths, candidates in ([1] * 400, 450), ([version.manifest.config.max_history, 3], 1300):
        queries = make_synthetic_queries(gpu.encoder, lengths, candidates)
        np.testing.assert_allclose(gpu.score(queries), cpu.score(queries), atol=1e-4)
    if cpu.backend.attends:
        np.testing.assert_allclose(
            np.hstack(gpu.compute_attention(queries)), np.hstack(cpu.compute_attention(queries)), atol=1e-4
        )


@pytest.mark.parametrize("workers", [1, 2])
def test_service_scores_match_cpu_across_version_changes(version, models, redis_server, workers):
    other = publish_variant(version, models)
    ads = ["basic tent", "no such thing"]
    expected = {}
    for each in (version, other):
        with ServiceProcess(each.path, redis_server.url, "--device", "cpu") as served:
            expected[each.name] = served.get_ctrs("u", ads, what_if=ads, timestamp=1_800_000_000)

    def get_serving_version():
        reply = served.rank("u", ads, what_if=ads, timestamp=1_800_000_000)
        actual = {score["ad_id"]: score["ctr"] for score in reply["scores"]}
        assert actual == pytest.approx(expected[reply["model_version"]], abs=1e-4)
        return reply["model_version"]

    with ServiceProcess(models, redis_server.url, "--device", "cuda", "--workers", workers) as served:
        assert served.http.get("/v1/model").json()["device"] == "cuda"
        for each in (other, version) * 2:
            ModelRegistry(models).promote(each.name)
            wait_until(lambda name=each.name: get_serving_version() == name)
        assert served.get_metric("dien_model_loads_total", outcome="rejected") == 0


@needs_cuda_torch
@pytest.mark.parametrize(("hidden", "all_states"), [(36, True), (36, False), (5, True), (130, False)])
def test_training_kernels_equal_reference_cell_and_gradients(hidden, all_states):
    def run_on_gpu(*arguments):
        return fused_augru(*(tensor.cuda() for tensor in arguments[:3]), arguments[3]).cpu()

    assert recurrence.verify_kernels(hidden, torch.device("cuda", 0))
    check_training_kernel(run_on_gpu, [40, 0, 1, 17], 5, hidden, all_states)


@needs_cuda_torch
def test_model_trained_on_cuda_scores_equally_on_both_devices(ads, tmp_path):
    run_cli("train", *ads.get_training_options(), "--epochs", 1, "--device", "cuda", "--out", tmp_path / "models")
    scores = []
    for device in ("cuda", "cpu"):
        pairs = ["--pairs", ads.directory / "later.csv", "--out", tmp_path / "scores.csv"]
        run_cli("score", "--model", tmp_path / "models", *ads.get_table_options(), *pairs, "--device", device)
        scores.append([float(row["ctr"]) for row in read_csv(tmp_path / "scores.csv")])
    np.testing.assert_allclose(*scores, atol=1e-4)
