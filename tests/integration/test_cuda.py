"""The CUDA path without a GPU: the simulator, compilation, verification and fallbacks."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dien_core.errors import UserError
from dien_engine import backends, devices
from dien_engine.backends import DeviceError, FusedCpuBackend
from dien_engine.cost_model import BATCH_LIMITS, estimate_cost
from dien_engine.engine import Engine
from dien_engine.registry import ModelRegistry
from dien_engine.runtime import OnnxSession
from dien_engine.version import MODEL
from dien_model.config import Config
from dien_model.features.samples import make_synthetic_queries
from dien_model.network import recurrence
from dien_model.network.recurrence import fused_augru
from harness.variants import publish_variant


@pytest.fixture(scope="module")
def version(shop):
    return ModelRegistry(shop / "models").open_live()


def test_kernels_and_backend_pass_in_cuda_simulator(ads):
    env = os.environ | {"NUMBA_ENABLE_CUDASIM": "1", "MODELS": str(ads.directory / "models")}
    command = [sys.executable, "-m", "pytest", "-q", "tests/integration/simulated_cuda.py"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "4 passed" in result.stdout, result.stdout


def test_kernels_compile_for_sm90_without_float64_or_local_memory(monkeypatch):
    from numba import cuda, float32, int32, types

    from dien_engine.kernels.cuda_serving import build_serving_kernel
    from dien_model.kernels.cuda_augru import build_backward_kernel, build_forward_kernel

    def make_array_types(*axes):
        return [types.Array(float32, count, "C") for count in axes]

    device = SimpleNamespace(compute_capability=(9, 0))  # device functions are compiled for the current one
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)
    codes = int32[:, :, ::1]
    serving = [codes, codes, *make_array_types(4, 3, 1, 3)]
    signatures = serving, serving, make_array_types(3, 1, 4, 5), make_array_types(3, 1, 4, 5, 5)
    for kernel, signature in zip(
        [build_serving_kernel(36, 0), build_serving_kernel(36, 8), build_forward_kernel(36), build_backward_kernel(36)],
        signatures,
        strict=True,
    ):
        ptx, _ = cuda.compile_ptx(kernel.py_func, tuple(signature), cc=(9, 0), fastmath=True, device=False)
        assert ptx.count("fma.") >= 3 * 36 and ".local" not in ptx and ".f64" not in ptx


def test_training_skips_kernels_that_differ_from_reference_cell(monkeypatch, caplog):
    check, cpu = recurrence.verify_kernels.__wrapped__, torch.device("cpu")
    assert check(36, cpu) and not caplog.text
    monkeypatch.setattr(recurrence, "fused_augru", lambda gates, *rest: fused_augru(gates + 0.01, *rest))
    assert not check(36, cpu) and "without its CUDA kernels" in caplog.text


def test_onnx_backend_stays_within_cudnn_row_limit(version, tmp_path, monkeypatch):
    rows = []

    class CpuSession(OnnxSession):
        def __init__(self, path, device):
            super().__init__(path)

        def predict(self, inputs):
            rows.append(inputs.ads[..., 0].size)
            return super().predict(inputs)

    version = publish_variant(version, tmp_path, model="sum")
    inputs = version.load_encoder().batch(make_synthetic_queries(version.load_encoder(), [0, 1] * 4, 10_000))
    monkeypatch.setattr(backends, "OnnxSession", CpuSession)
    monkeypatch.setattr(backends, "require_cuda", lambda: None)
    actual = backends.list_backends(version, "cuda")[0]().predict(inputs)
    assert rows == [40_000, 40_000]
    np.testing.assert_allclose(actual, OnnxSession(version.path / MODEL).predict(inputs), atol=1e-6)


class FakeCudaBackend(FusedCpuBackend):
    """Raises `error_message`, or adds `score_offset`, as the test sets them."""

    error_message, score_offset = None, 0

    def predict(self, inputs):
        self.last_cost = len(inputs.ads) * estimate_cost(inputs.history.shape[1], inputs.ads.shape[1])
        if self.error_message:
            raise RuntimeError(self.error_message)
        return super().predict(inputs) + self.score_offset


@pytest.fixture
def fake_backends(version, monkeypatch):
    """Replace the fused CUDA backend and its model.onnx fallback."""
    fused, fallback = FakeCudaBackend(version), FakeCudaBackend(version)
    monkeypatch.setattr(devices, "has_cuda", lambda: True)
    monkeypatch.setattr(backends, "require_cuda", lambda: None)
    monkeypatch.setattr(backends, "_create_fused_cuda_backend", lambda _: fused)
    monkeypatch.setattr(backends, "ChunkedOnnxBackend", lambda *_: fallback)
    return fused, fallback


@pytest.mark.parametrize(
    ("error_message", "score_offset", "expected"),
    [
        ("BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer", 0, "free memory"),
        ("CUDA failure 2: out of memory ; GPU=0", 0, "free memory"),
        ("dlopen failed for libcudnn.so: cannot open shared object file", 0, "cuDNN 9 does not load"),
        ("CUDA error cudaErrorNoKernelImageForDevice:no kernel image is available", 0, "no code for this GPU"),
        ("libnvvm.so: cannot open\nshared object file", 0, "initialization failed .*libnvvm.so: cannot open shared"),
        (None, 2e-4, "differ from those recorded at export"),
    ],
)
def test_failing_gpu_is_rejected_unless_device_is_auto(
    version, fake_backends, caplog, error_message, score_offset, expected
):
    for backend in fake_backends:
        backend.error_message, backend.score_offset = error_message, score_offset
    with pytest.raises(UserError, match=expected):
        Engine(version, "cuda")
    assert Engine(version, "auto").device == "cpu" and "falls back to the CPU" in caplog.text


@pytest.mark.parametrize(
    ("device", "core_count", "settings", "expected"),
    [
        ("auto", 2, {}, "auto"),
        ("auto", 16, {}, "cpu"),
        ("cuda", 16, {}, "cuda"),
        ("auto", 16, {"top_steps": 0}, "auto"),
        ("auto", 16, {"model": "din"}, "auto"),
        ("auto", 6, {"head_sizes": (1024, 512, 256)}, "auto"),
    ],
)
def test_auto_selects_the_cpu_where_its_cores_are_faster(monkeypatch, device, core_count, settings, expected):
    monkeypatch.setattr(devices, "has_cuda", lambda: True)
    monkeypatch.setattr(devices, "get_usable_cores", lambda: core_count)
    assert devices.prefer_faster_device(device, Config(**settings)) == expected


@pytest.mark.parametrize(("error_message", "score_offset"), [("NVVM_ERROR_COMPILATION", 0), (None, 2e-4)])
def test_failing_fused_kernels_fall_back_to_model_onnx(version, fake_backends, caplog, error_message, score_offset):
    fused, fallback = fake_backends
    fused.error_message, fused.score_offset = error_message, score_offset
    engine = Engine(version, "cuda")
    assert (engine.device, engine.backend) == ("cuda", fallback)
    assert "falls back to model.onnx on cuda" in caplog.text and (error_message or "differ") in caplog.text


def test_gpu_is_verified_on_full_batch_and_later_failure_raises_device_error(version, fake_backends):
    engine, fused = Engine(version, "cuda"), fake_backends[0]
    assert engine.backend is fused and 0.9 < fused.last_cost / BATCH_LIMITS["cuda"].batch <= 1
    fused.error_message = "an illegal memory access was encountered"
    with pytest.raises(DeviceError, match="illegal"):
        engine.score(make_synthetic_queries(engine.encoder, [1], 1))
