"""A CUDA stream that captures its work as a CUDA graph, and replays it with one launch."""

from collections.abc import Callable
from typing import Any

from cuda.core import Device
from numba import cuda

# Streams are never destroyed: ONNX Runtime uses a session's stream when the session is garbage-collected.
_streams: list[object] = []


class Stream:
    def __init__(self) -> None:
        self._device = Device()
        self._device.set_current()
        self._stream = self._device.create_stream()
        _streams.append(self._stream)
        self.handle = int(self._stream.handle)
        self.numba_stream = cuda.external_stream(self.handle)

    def capture_graph(self, enqueue: Callable[[], None]) -> Any:
        """The graph stores the addresses that `enqueue` uses, but does not keep their memory alive."""
        builder = self._stream.create_graph_builder().begin_building("relaxed")
        try:
            enqueue()
        finally:
            builder.end_building()
        return builder.complete()

    def replay_graph(self, graph: Any) -> None:
        """Launch `graph` and synchronize. Any thread may call this."""
        self._device.set_current()
        graph.launch(self._stream)
        self._stream.sync()
