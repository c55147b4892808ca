"""The forward pass for one input shape as a CUDA graph, from pinned input buffers to pinned output buffers."""

from typing import Any

import numpy as np
from numba import cuda

from dien_core.arrays import Floats
from dien_engine.cuda.stream import Stream
from dien_engine.kernels.cuda_serving import launch_serving_kernel
from dien_engine.runtime import DeviceArray, OnnxSession
from dien_engine.version import ATTENTION, FIRST_GATES, GATES, INTEREST, STAGES, STATES, STEERING, Version
from dien_model.features.encoder import Inputs
from dien_model.kernels.cuda_augru import build_forward_kernel, launch_kernel


def _get_address(array: Any) -> int:
    return int(array.__cuda_array_interface__["data"][0])


def _to_numba(array: DeviceArray) -> Any:
    """Return a Numba view of the same device memory."""
    address, shape, dtype = array
    interface = {"data": (address, False), "shape": shape, "typestr": np.dtype(dtype).str, "version": 3}
    return cuda.from_cuda_array_interface(interface, sync=False)


class StagedModel:
    """The sessions and weights that all graphs share. They share ONNX Runtime's arena too, so one runs at a time."""

    def __init__(self, version: Version, device: str) -> None:
        self.stream = stream = Stream()
        self.first, self.between, self.after = (
            OnnxSession(version.path / name, device, stream.handle) for name in STAGES
        )
        weights = version.load_weights()
        self.gru_weight, self.augru_weight = (
            cuda.to_device(weights[f"interest.{name}.weight_H3H"].ravel(), stream.numba_stream)
            for name in ("extractor", "evolution")
        )
        self.hidden_size, self.top_steps = version.manifest.config.hidden_size, version.manifest.config.top_steps


class CudaGraph:
    """Accepts any inputs that fit within the shape of `example`."""

    def __init__(self, model: StagedModel, example: Inputs) -> None:
        self._model, self._stream = model, model.stream.numba_stream
        (self.users, self.ads, _), self.steps = example.ads.shape, example.history.shape[1]
        # All inputs are copied to the device at once. Each is 16-byte aligned, for vectorized loads.
        *offsets, size = np.cumsum([0, *(codes.size + -codes.size % 4 for codes in example)]).tolist()
        self._host_buffer, self._device_buffer = cuda.pinned_array(size, np.int32), cuda.device_array(size, np.int32)
        self._host_inputs, self._device_inputs = [], {}
        for name, codes, offset in zip(Inputs._fields, example, offsets, strict=True):
            self._host_inputs.append(self._host_buffer[offset : offset + codes.size].reshape(codes.shape))
            address = _get_address(self._device_buffer) + offset * codes.itemsize
            self._device_inputs[name] = DeviceArray(address, codes.shape, np.int32)
        self._ones_U1T = cuda.to_device(np.ones((self.users, 1, self.steps), np.float32), self._stream)
        self._states_U1T1H = cuda.device_array((self.users, 1, self.steps, 1, model.hidden_size), np.float32)
        self._interest_UCH = cuda.device_array((self.users, self.ads, model.hidden_size), np.float32)
        self._outputs = {name: cuda.pinned_array((self.users, self.ads), np.float32) for name in model.after.outputs}
        self._copy_inputs(example)
        self._enqueue_forward()  # a first run loads libraries and allocates, which cannot be captured
        self._stream.synchronize()
        self._graph = model.stream.capture_graph(self._enqueue_forward)

    def predict(self, inputs: Inputs) -> Floats:
        self._copy_inputs(inputs)
        self._model.stream.replay_graph(self._graph)
        rates: list[Floats] = [output_UC[: len(inputs.ads)] for output_UC in self._outputs.values()]
        return np.stack(rates, axis=-1) if len(rates) > 1 else rates[0].copy()

    def compute_attention(self, inputs: Inputs) -> Floats:
        self.predict(inputs)
        attention = self._attention._replace(shape=(len(inputs.ads), self.ads, self.steps))
        attention_UCT: Floats = _to_numba(attention).copy_to_host(stream=self._stream)
        self._stream.synchronize()
        return attention_UCT

    def _copy_inputs(self, inputs: Inputs) -> None:
        self._host_buffer.fill(0)
        for buffer, codes in zip(self._host_inputs, inputs, strict=True):
            buffer[: len(codes), : codes.shape[1]] = codes

    def _enqueue_forward(self) -> None:
        model, stream = self._model, self._stream
        values: dict[str, Any] = self._device_inputs | {
            STATES: DeviceArray(_get_address(self._states_U1T1H), (self.users, self.steps, model.hidden_size)),
            INTEREST: DeviceArray(_get_address(self._interest_UCH), self._interest_UCH.shape),
        }

        def get_output(name: str) -> Any:
            return _to_numba(DeviceArray.from_ort_value(values[name]))

        self._device_buffer.copy_to_device(self._host_buffer, stream)
        values |= model.first.enqueue(values)
        # With attention 1 at every step, the AUGRU is a plain GRU.
        gru_arguments = self._ones_U1T, model.gru_weight, get_output(FIRST_GATES), self._states_U1T1H
        launch_kernel(build_forward_kernel, stream, *gru_arguments)
        values |= model.between.enqueue(values)
        launch_serving_kernel(
            stream,
            model.top_steps,
            _to_numba(values["history"]),
            _to_numba(values["ads"]),
            get_output(GATES),
            get_output(STEERING if model.top_steps else ATTENTION),
            model.augru_weight,
            self._interest_UCH,
        )
        values |= model.after.enqueue(values)
        for name, output_UC in self._outputs.items():
            get_output(name).copy_to_host(output_UC, stream)
        self._attention = DeviceArray.from_ort_value(values[ATTENTION])
