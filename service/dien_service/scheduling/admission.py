"""Admission control. A ranking that the worker has no capacity for is held unprocessed, and shed after `max_wait`.

A held request occupies its connection, so overload slows clients down instead of costing a rejection per retry.
The newest held request is admitted first, so that those served are still within their timeouts.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Protocol

MAX_PER_ITERATION = 16  # admitted in one iteration of the event loop, which bounds the latency of probes
_POLL_SECONDS = 0.001


class PendingRequest(Protocol):
    def start(self) -> None: ...

    def reject(self) -> None: ...


class Admission:
    def __init__(self, has_capacity: Callable[[], bool], max_wait: float) -> None:
        self._loop, self._has_capacity, self._max_wait = asyncio.get_running_loop(), has_capacity, max_wait
        self._held: deque[tuple[float, PendingRequest]] = deque()  # with their expiry times, oldest first
        self._is_scheduled = False

    def submit(self, request: PendingRequest) -> None:
        """The request starts once every readable socket has been read, together with the others."""
        self._held.append((perf_counter() + self._max_wait, request))
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._admit_requests)

    def _admit_requests(self) -> None:
        admitted_count, held, now = 0, self._held, perf_counter()
        while held and admitted_count < MAX_PER_ITERATION and self._has_capacity():
            admitted_count += 1
            held.pop()[1].start()
        while held and held[0][0] <= now:
            held.popleft()[1].reject()
        if not held:
            self._is_scheduled = False
        elif admitted_count:
            self._loop.call_soon(self._admit_requests)
        else:
            self._loop.call_later(_POLL_SECONDS, self._admit_requests)
