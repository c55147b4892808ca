"""ONNX Runtime sessions that fail instead of falling back to another device."""

from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from dien_core.arrays import Floats
from dien_core.errors import Parameter, UserError
from dien_engine.version import CTR, CVR
from dien_model.features.encoder import Inputs

try:
    import onnxruntime as ort
except ImportError as error:
    raise UserError(f"ONNX Runtime does not load ({error}). Install the `cpu` extra or the `gpu` extra.") from error

CUDA = "CUDAExecutionProvider"


def has_cuda() -> bool:
    return CUDA in ort.get_available_providers()


@cache  # scanning the installed packages is slow, and a version opens several sessions
def require_cuda() -> None:
    if len(set(packages_distributions().get("onnxruntime", ()))) > 1:
        raise UserError(
            "Both onnxruntime and onnxruntime-gpu are installed, and they overwrite each other. "
            "Uninstall both, then install only the `gpu` extra."
        )
    if not has_cuda():
        raise UserError(
            "This ONNX Runtime has no CUDA provider. Install the `gpu` extra in place of `cpu`, or use ",
            Parameter("device", "cpu"),
            ".",
        )
    ort.preload_dlls()  # otherwise the provider does not find the libraries that pip installed


class DeviceArray(NamedTuple):
    """A non-owning reference to an array in device memory."""

    address: int
    shape: tuple[int, ...]
    dtype: type = np.float32

    @classmethod
    def from_ort_value(cls, value: ort.OrtValue) -> Self:
        return cls(value.data_ptr(), tuple(value.shape()))


class OnnxSession:
    """One ONNX file. Each call uses one thread, because callers run batches in parallel."""

    def __init__(self, path: Path, device: str = "cpu", stream: int | None = None) -> None:
        """`stream` is the handle of a CUDA stream for `enqueue`."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # it would keep a plan for every shape ever seen
        providers: list[Any] = ["CPUExecutionProvider"]
        if device == "cuda":
            require_cuda()
            providers.insert(0, (CUDA, {"use_tf32": 0} | ({"user_compute_stream": str(stream)} if stream else {})))
        self._session = ort.InferenceSession(path, options, providers, enable_fallback=False)
        # Without its libraries or a card, ONNX Runtime only warns, and runs on the CPU.
        if device == "cuda" and CUDA not in self._session.get_providers():
            raise UserError(
                "ONNX Runtime could not start its CUDA provider. It needs an NVIDIA GPU, a driver from 580 on, "
                "and the `gpu` extra's CUDA 13. Install what is missing, or use ",
                Parameter("device", "cpu"),
                ".",
            )
        self._device = device
        self.inputs = [value.name for value in self._session.get_inputs()]
        self.outputs = [value.name for value in self._session.get_outputs()]

    def run(self, values: dict[str, Any], outputs: list[str] | None = None) -> dict[str, Floats]:
        outputs = outputs or self.outputs
        results = self._session.run(outputs, {name: values[name] for name in self.inputs})
        return dict(zip(outputs, results, strict=True))

    def enqueue(self, values: dict[str, DeviceArray | ort.OrtValue]) -> dict[str, ort.OrtValue]:
        """Run asynchronously on the stream. The outputs stay on the device."""
        binding = self._session.io_binding()
        for name in self.inputs:
            if isinstance(value := values[name], DeviceArray):
                binding.bind_input(name, self._device, 0, value.dtype, value.shape, value.address)
            else:
                binding.bind_ortvalue_input(name, value)
        for output in self._session.get_outputs():
            # An output of static size is a shape tensor, which operators read on the host.
            is_shape = all(isinstance(size, int) for size in output.shape)
            binding.bind_output(output.name, "cpu" if is_shape else self._device)
        options = ort.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._session.run_with_iobinding(binding, options)
        return dict(zip(self.outputs, binding.get_outputs(), strict=True))

    def predict(self, inputs: Inputs) -> Floats:
        if CVR in self.outputs:
            return np.stack([*self.run(inputs._asdict(), [CTR, CVR]).values()], axis=-1)
        return self.run(inputs._asdict(), [CTR])[CTR]
