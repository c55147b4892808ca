"""One process that runs the models for all workers, so that a GPU has one context and a batch spans workers.

Workers connect through a Unix socket in a directory that only their user can access.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener, wait
from pathlib import Path
from threading import Lock, Thread
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from dien_core.arrays import Codes, Floats
from dien_core.errors import UserError
from dien_engine.backends import Backend, DeviceError
from dien_engine.cost_model import BatchLimits
from dien_engine.devices import open_verified_backend
from dien_engine.version import Version
from dien_model.features.encoder import Inputs

_POLL_SECONDS = 0.05  # the maximum delay before a new connection is polled


class EngineClient:
    """A worker's connection. The server keeps a version loaded while any worker is connected for it."""

    def __init__(self, address: str, version: Version, device: str) -> None:
        self._connection, self._lock = Client(address), Lock()
        description, self.attends = self._send_request(version, device)
        self.description = f"{description}, in the engine process"
        self.predict(version.load_probe()[0])  # so that the first request does not pay the poll interval

    def predict(self, inputs: Inputs) -> Floats:
        ctr_UC: Floats = self._send_request("predict", inputs)
        return ctr_UC

    def compute_attention(self, inputs: Inputs) -> Floats:
        attention_UCT: Floats = self._send_request("compute_attention", inputs)
        return attention_UCT

    def _send_request(self, *request: object) -> Any:
        try:
            with self._lock:
                self._connection.send(request)
                response = self._connection.recv()
        except (EOFError, OSError) as error:
            raise DeviceError("the engine process has exited") from error
        if isinstance(response, Exception):
            raise response
        return response


class EngineServer:
    """A backend error while serving terminates the process, and with it the service."""

    def __init__(self, listener: Listener, limits: BatchLimits) -> None:
        self._listener, self._limits = listener, limits
        self._workers: dict[Connection, Backend] = {}
        self._loaded: WeakValueDictionary[Path, Backend] = WeakValueDictionary()

    def serve(self) -> None:
        Thread(target=self._accept_connections, name="loader", daemon=True).start()
        while True:
            self._handle_requests(wait(list(self._workers), _POLL_SECONDS))

    def _accept_connections(self) -> None:
        """Runs in a thread, so that the old version keeps serving while a new one loads."""
        while True:
            with suppress(EOFError, OSError):
                self._register_worker(self._listener.accept())

    def _register_worker(self, worker: Connection) -> None:
        version, device = worker.recv()
        try:
            backend = self._loaded.get(version.path) or open_verified_backend(version, device)
        except Exception as error:
            worker.send(UserError(str(error)))
            return
        worker.send((backend.description, backend.attends))
        self._workers[worker] = self._loaded[version.path] = backend

    def _handle_requests(self, ready: list[Any]) -> None:
        pending: dict[tuple[Backend, str], list[tuple[Connection, Inputs]]] = defaultdict(list)
        for worker in ready:
            try:
                method, inputs = worker.recv()
                pending[self._workers[worker], method].append((worker, inputs))
            except (EOFError, OSError):
                del self._workers[worker]
        for (backend, method), requests in pending.items():
            shapes = [(inputs.ads.shape[1], inputs.history.shape[1], len(inputs.ads)) for _, inputs in requests]
            for group in self._limits.group_by_shape(shapes):
                batch = Inputs(*map(_concatenate_padded, zip(*(requests[n][1] for n in group), strict=True)))
                results = getattr(backend, method)(batch)
                for n in group:
                    candidates, steps, users = shapes[n]
                    result, results = results[:users, :candidates], results[users:]
                    with suppress(OSError):  # the next read detects the closed connection
                        requests[n][0].send(result[..., :steps] if method == "compute_attention" else result)


def _concatenate_padded(arrays: Sequence[Codes]) -> Codes:
    """Concatenate along axis 0, with zero padding on axis 1."""
    shape = sum(map(len, arrays)), max(array.shape[1] for array in arrays), *arrays[0].shape[2:]
    stacked, start = np.zeros(shape, np.int32), 0
    for array in arrays:
        stacked[start : start + len(array), : array.shape[1]] = array
        start += len(array)
    return stacked
