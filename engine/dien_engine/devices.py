"""Device and backend selection. A backend must reproduce the export's scores before it serves."""

import logging
import re
from collections.abc import Callable

import numpy as np

from dien_core.cores import get_usable_cores
from dien_core.errors import Parameter, UserError
from dien_engine.backends import Backend, list_backends
from dien_engine.cost_model import BATCH_LIMITS, estimate_cost
from dien_engine.runtime import has_cuda
from dien_engine.version import FUSED_MODELS, TOLERANCE, Version
from dien_model.config import Config, Device
from dien_model.features.encoder import Inputs

Opener = Callable[[Version, str], Backend]

# Patterns in CUDA's error messages, with the cause and the fix.
_CUDA_ERRORS = {
    "out.of.memory|failed to allocate|alloc_failed": (
        "the model and one batch exceed the GPU's free memory. Free some, or train with a higher min_count or a "
        "lower embedding_size"
    ),
    "libcudnn|cudnn is (unavailable|not available)": "cuDNN 9 does not load. Install the `gpu` extra",
    "no.?kernel.?image|no.binary.for.gpu|arch_mismatch": (
        "ONNX Runtime has no code for this GPU. docs/gpu.md lists the supported ones"
    ),
}

log = logging.getLogger(__name__)


def open_verified_backend(version: Version, device: str) -> Backend:
    """Return the fastest backend that starts and passes verification, which also compiles and warms its kernels."""
    *preferred, fallback = list_backends(version, device)
    for create_backend in preferred:
        try:
            return _verify_backend(create_backend(), version, device)
        except Exception as error:
            log.warning("Model %s falls back to model.onnx on %s, which is slower: %s", version.name, device, error)
    try:
        return _verify_backend(fallback(), version, device)
    except Exception as error:
        if device == "cpu" or isinstance(error, UserError):
            raise
        raise _convert_cuda_error(error, version) from error


def _verify_backend(backend: Backend, version: Version, device: str) -> Backend:
    inputs, expected_UC = version.load_probe()
    # A GPU gets a batch of the maximum size, so that insufficient memory is detected at start-up.
    probe_cost = len(expected_UC) * estimate_cost(inputs.history.shape[1], inputs.ads.shape[1])
    copies = max(BATCH_LIMITS[device].batch // probe_cost, 1) if device == "cuda" else 1
    actual_UC = backend.predict(Inputs(*(codes.repeat(copies, axis=0) for codes in inputs)))
    if not (error := np.abs(actual_UC - expected_UC.repeat(copies, axis=0)).max()) <= TOLERANCE[device]:
        raise UserError(
            f"On {device}, the scores of {version.path} differ from those recorded at export by {error:.1e} "
            f"(tolerance {TOLERANCE[device]:.0e}). Export it again, or try another ",
            Parameter("device"),
            ".",
        )
    return backend


def _convert_cuda_error(error: Exception, version: Version) -> UserError:
    message = " ".join(str(error).split())
    causes = (cause for pattern, cause in _CUDA_ERRORS.items() if re.search(pattern, message, re.IGNORECASE))
    return UserError(
        f"CUDA backend initialization failed for {version.path}: {next(causes, message[:300].rstrip('.'))}. Use ",
        Parameter("device", "cpu"),
        " to run on the CPU.",
    )


def _estimate_gpu_speedup(config: Config) -> int:
    """Return the number of CPU cores that score as many ads as a GPU, from the H100 timings in docs/gpu.md."""
    if config.model not in FUSED_MODELS or not config.top_steps:
        return 29
    return 7 if sum(config.head_sizes) > 1000 else 3


def prefer_faster_device(device: Device, config: Config) -> Device:
    """Replace "auto" by "cpu" where the usable cores together are faster than a GPU."""
    if device == "auto" and has_cuda() and (core_count := get_usable_cores()) > _estimate_gpu_speedup(config):
        log.info("Device auto selects the CPU, as %d cores score this model faster than a GPU.", core_count)
        return "cpu"
    return device


def resolve_device(device: Device) -> str:
    return ("cuda" if has_cuda() else "cpu") if device == "auto" else device


def select_backend(version: Version, device: Device, opener: Opener) -> tuple[str, Backend]:
    """Only `device="auto"` falls back to the CPU, and logs a warning when it does."""
    resolved = resolve_device(device)
    try:
        return resolved, opener(version, resolved)
    except UserError as error:
        if (device, resolved) != ("auto", "cuda"):
            raise
        log.warning("Device auto falls back to the CPU: %s", error)
    return "cpu", open_verified_backend(version, "cpu")
