"""Tests for Numba's CUDA simulator, which must be enabled before Numba is imported. test_cuda.py runs them.

The simulator gives each CUDA thread a Python thread, and valid_mask barriers. Host memory replaces device memory.
"""

import ctypes
import os
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import cuda
from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray
from numba.cuda.simulator.kernelapi import FakeCUDAShared

from dien_engine.backends import OnnxBackend
from dien_engine.cuda import backend as cuda_backend
from dien_engine.cuda import graph as cuda_graph
from dien_engine.kernels import cuda_serving
from dien_engine.registry import ModelRegistry
from dien_model.features.samples import make_synthetic_queries
from dien_model.kernels import cuda_augru
from dien_model.kernels.cuda_training import FusedAugru
from dien_model.network.recurrence import augru_step, unroll
from harness.variants import publish_variant
from tests.support.recurrence import check_training_kernel, make_recurrence_inputs

top_step_counts = st.sampled_from([0, 1, 3])


class FakeStream:
    """The simulator has no CUDA graphs, so a replay calls the captured function again."""

    handle, numba_stream = None, cuda.stream()

    def capture_graph(self, enqueue):
        return enqueue

    def replay_graph(self, enqueue):
        enqueue()


@pytest.fixture(autouse=True)
def patch_simulator(monkeypatch):
    """Add addresses and alignment to the simulator, and poison new memory to expose unwritten outputs."""

    def wrap_address(interface, sync):
        pointer = ctypes.cast(interface["data"][0], ctypes.POINTER(ctypes.c_int32))
        return FakeCUDAArray(np.ctypeslib.as_array(pointer, interface["shape"]).view(interface["typestr"]))

    def allocate_shared(block, shape, dtype, alignment):
        return vars(block).setdefault("memory", np.full(shape, np.nan, np.float32))

    monkeypatch.setattr(FakeCUDAShared, "array", allocate_shared)
    address = property(lambda array: array._ary.__array_interface__)
    monkeypatch.setattr(cuda, "from_cuda_array_interface", wrap_address, raising=False)
    monkeypatch.setattr(FakeCUDAArray, "__cuda_array_interface__", address, raising=False)
    monkeypatch.setattr(cuda, "device_array", lambda shape, dtype: FakeCUDAArray(np.full(shape, 10**9, dtype)))
    monkeypatch.setattr(cuda_graph, "Stream", FakeStream)
    monkeypatch.setattr(cuda, "as_cuda_array", lambda tensor, sync: FakeCUDAArray(tensor.numpy()), raising=False)
    monkeypatch.setattr(cuda, "gpus", {None: nullcontext()})
    monkeypatch.setattr(cuda_augru, "THREADS", 7)
    for name, sizes in {"USER_BUCKETS": (1, 2, 4), "STEP_BUCKETS": (2, 8), "AD_BUCKETS": (1, 3)}.items():
        monkeypatch.setattr(cuda_backend, name, sizes)


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(1, 7)), min_size=1, max_size=3),
    st.integers(1, 5),
    top_step_counts,
)
def test_serving_kernel_equals_reference_cell(sizes, hidden, top_steps):
    lengths, counts = zip(*sizes, strict=True)
    (gates, attention, weight), valid_steps = make_recurrence_inputs(lengths, max(counts), hidden)
    if top_steps:  # some ads have fewer, as after a tie
        attention *= (torch.rand_like(attention).argsort() < top_steps) & (torch.rand_like(attention) < 0.8)
    valid_mask = np.arange(max(counts)) < np.array(counts)[:, None]
    codes = (np.array(each, np.int32)[..., None] for each in (valid_steps.numpy(), valid_mask))
    actual = np.full((*valid_mask.shape, hidden), np.nan, np.float32)
    cuda_serving.launch_serving_kernel(
        0, top_steps, *codes, gates.numpy(), attention.numpy(), weight.numpy().ravel(), actual
    )
    expected = unroll(augru_step, gates.double(), attention.double(), weight.double())[-1].numpy()
    np.testing.assert_allclose(actual[valid_mask], expected[valid_mask], atol=1e-6)
    assert np.isfinite(actual).all()


@settings(max_examples=15)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=3), st.integers(1, 3), st.integers(1, 7), st.booleans())
def test_training_kernels_equal_reference_cell_and_gradients(lengths, candidates, hidden, all_states):
    check_training_kernel(FusedAugru.apply, lengths, candidates, hidden, all_states)


@pytest.fixture(scope="module")
def version(tmp_path_factory):
    live = ModelRegistry(Path(os.environ["MODELS"])).open_live()
    assert live.load_schema().counting and any(field.interpolated for field in live.load_schema().fields)
    return publish_variant(live, tmp_path_factory.mktemp("narrow"), conversions=True, hidden_size=2, top_steps=2)


def test_backend_splits_and_pads_batches_to_captured_shapes(version):
    encoder, reference = version.load_encoder(), OnnxBackend(version, "cpu")
    fused = cuda_backend.FusedCudaBackend(version, reference.predict, device="cpu")
    for shapes in ([(2, 1)], [(3, 3), (0, 2), (1, 1)], [(0, 1)], [(8, 7), (1, 4)], [(1, 2)] * 5):
        inputs = encoder.batch([make_synthetic_queries(encoder, [steps], ads)[0] for steps, ads in shapes])
        valid_mask = inputs.ads[..., 0] != 0
        np.testing.assert_allclose(fused.predict(inputs)[valid_mask], reference.predict(inputs)[valid_mask], atol=1e-6)
        np.testing.assert_allclose(
            fused.compute_attention(inputs)[valid_mask], reference.compute_attention(inputs)[valid_mask], atol=1e-6
        )


def test_graph_that_is_wrong_at_one_shape_fails_verification(version, monkeypatch):
    def replay_graph(_, enqueue):
        """One shape keeps the output of its warm-up run."""
        if (enqueue.__self__.steps, enqueue.__self__.ads) != (8, 3):
            enqueue()

    monkeypatch.setattr(FakeStream, "replay_graph", replay_graph)
    monkeypatch.setattr(cuda_backend, "USER_BUCKETS", (1,))
    with pytest.raises(ArithmeticError, match="steps=8, ads=3 differs from the CPU"):
        cuda_backend.FusedCudaBackend(version, OnnxBackend(version, "cpu").predict, device="cpu")
