"""The device backends. Each scores one padded batch."""

from collections.abc import Callable
from functools import partial
from math import ceil
from typing import Protocol

import numpy as np

from dien_core.arrays import Floats
from dien_core.limits import MAX_CUDA_HIDDEN_SIZE
from dien_engine.kernels import cpu_serving, cpu_weights
from dien_engine.runtime import OnnxSession, require_cuda
from dien_engine.version import ATTENTION, MODEL, Version
from dien_model.features.encoder import Inputs


class DeviceError(RuntimeError):
    """The device failed, and its context is unusable."""


class Backend(Protocol):
    description: str
    attends: bool

    def predict(self, inputs: Inputs) -> Floats:
        """Return CTRs [U, C], or (ctr, cvr) as [U, C, 2] with conversions. Values at padded positions are undefined."""

    def compute_attention(self, inputs: Inputs) -> Floats:
        """Return attention weights [U, C, T]. Requires `attends`."""


class OnnxBackend:
    """Any model, on any device."""

    description = "ONNX Runtime"

    def __init__(self, version: Version, device: str) -> None:
        self._session = OnnxSession(version.path / MODEL, device)
        self.attends = ATTENTION in self._session.outputs

    def predict(self, inputs: Inputs) -> Floats:
        return self._session.predict(inputs)

    def compute_attention(self, inputs: Inputs) -> Floats:
        return self._session.run(inputs._asdict(), [ATTENTION])[ATTENTION]


class ChunkedOnnxBackend(OnnxBackend):
    """Splits the ads axis into chunks of at most `get_max_ads(users, steps)`."""

    def __init__(self, version: Version, device: str, get_max_ads: Callable[[int, int], int]) -> None:
        super().__init__(version, device)
        self._get_max_ads = get_max_ads

    def predict(self, inputs: Inputs) -> Floats:
        max_ads = self._get_max_ads(*inputs.history.shape[:2])
        if inputs.ads.shape[1] <= max_ads:
            return self._session.predict(inputs)
        chunks = np.array_split(inputs.ads, ceil(inputs.ads.shape[1] / max_ads), axis=1)
        return np.hstack([self._session.predict(inputs._replace(ads=ads_UCS)) for ads_UCS in chunks])


def _get_max_ads_for_cache(users: int, steps: int) -> int:
    """Keep DIN's attention, which takes kilobytes per ad, within the CPU cache."""
    candidate_steps = 32_000
    ad_steps = 64  # an ad's weight matrix takes as much memory as this many steps
    return max(candidate_steps // (users * (steps + ad_steps)), 16)  # each chunk repeats the per-user computation


def _get_max_ads_for_cudnn(users: int, steps: int) -> int:
    """cuDNN's batch normalization, which the head uses, rejects more than 65,535 rows."""
    return 65_535 // users


class FusedCpuBackend:
    """DIEN and AGRU, in one kernel."""

    description = "the fused CPU kernel"
    attends = True

    def __init__(self, version: Version) -> None:
        self._weights = cpu_weights.pack_weights(version.load_weights(), version.load_schema(), version.manifest.config)

    def predict(self, inputs: Inputs) -> Floats:
        rates_UCN = self._run_kernel(inputs, explain=False)
        return rates_UCN if self._weights.output_count > 1 else rates_UCN[..., 0]

    def compute_attention(self, inputs: Inputs) -> Floats:
        return self._run_kernel(inputs, explain=True)

    def _run_kernel(self, inputs: Inputs, explain: bool) -> Floats:
        # Any other memory layout would recompile the kernel.
        return cpu_serving.run_model(self._weights, Inputs(*map(np.ascontiguousarray, inputs)), explain)


def _create_fused_cuda_backend(version: Version) -> Backend:
    from dien_engine.cuda.backend import FusedCudaBackend  # imports numba-cuda, which only the `gpu` extra installs

    return FusedCudaBackend(version, FusedCpuBackend(version).predict)


def list_backends(version: Version, device: str) -> list[Callable[[], Backend]]:
    """Return the constructors of the backends that support `version` on `device`, fastest first."""
    config = version.manifest.config
    if device == "cuda":
        require_cuda()
        fusable = version.fusable and config.hidden_size <= MAX_CUDA_HIDDEN_SIZE
        fused = [partial(_create_fused_cuda_backend, version)] if fusable else []
        return [*fused, partial(ChunkedOnnxBackend, version, device, _get_max_ads_for_cudnn)]
    if version.fusable:
        return [partial(FusedCpuBackend, version)]
    if config.model == "din":
        return [partial(ChunkedOnnxBackend, version, device, _get_max_ads_for_cache)]
    return [partial(OnnxBackend, version, device)]
