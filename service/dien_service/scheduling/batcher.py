"""Batches concurrent requests, and runs each batch on an engine thread, or on the event loop where that is faster.

All scheduling happens on the event loop, so it needs no locks.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Thread
from time import perf_counter

from dien_core.arrays import Floats
from dien_engine.backends import DeviceError
from dien_engine.cost_model import BatchLimits, estimate_query_cost
from dien_model.features.encoder import Query
from dien_service.monitoring import metrics
from dien_service.protocol.errors import Problem, make_overload_error

Run = Callable[[Sequence[Query]], list[Floats]]

LINGER_SECONDS = 0.001  # the longest that a batch waits for requests that are still reading from Redis
YIELD_ITERATIONS = 3  # of the event loop between inline batches, in which responses are sent and requests are read
MAX_INLINE_SECONDS = 0.025  # the longest that a batch may block the event loop
HUNG_SECONDS = 10.0
MAX_CONSECUTIVE_FAILURES = 3

_BATCH_SIZES = metrics.get_buffer(metrics.BATCH_REQUESTS)

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Job:
    """`done` resolves to one result per chunk. Cancelling it drops the chunks that have not started."""

    run: Run
    top_steps: int
    chunks: list[Query]
    done: asyncio.Future[list[Floats]]
    results: list[Floats]
    next_cost: int = 0
    started: float = 0.0


@dataclass(slots=True, eq=False)
class _Batch:
    run: Run
    started: float
    jobs: list[Job] = field(default_factory=list)
    cost: int = 0

    def execute(self) -> tuple[list[Floats] | Exception, float]:
        """Return the results or the exception, and the end time."""
        try:
            return self.run([job.chunks[len(job.results)] for job in self.jobs]), perf_counter()
        except Exception as error:
            log.exception("The engine failed.")
            return error, perf_counter()


class Batcher:
    def __init__(self, limits: BatchLimits, thread_count: int, max_inline_cost: float, max_wait: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._limits, self._max_inline_cost, self._max_wait = limits, max_inline_cost, max_wait
        self._queue: deque[Job] = deque()
        self._queued_cost = 0  # of each job's next chunk, which is all that a new job waits for
        self._expected_count = 0  # requests that will be submitted once they have read from Redis
        self._is_scheduled = False
        self._linger_timer: asyncio.TimerHandle | None = None
        self._seconds_per_cost = 5e-8
        self._running: set[_Batch] = set()
        self._failure_count, self._device_failed = 0, False
        self._thread_queue: SimpleQueue[_Batch | None] = SimpleQueue()
        self._threads = [Thread(target=self._run_thread, name="engine", daemon=True) for _ in range(thread_count)]
        for thread in self._threads:
            thread.start()

    @property
    def queue_seconds(self) -> float:
        """The estimated queueing delay of a new job."""
        return self._queued_cost * self._seconds_per_cost / len(self._threads)

    @property
    def healthy(self) -> bool:
        """Safe to read from any thread."""
        hung = any(perf_counter() - batch.started > HUNG_SECONDS for batch in tuple(self._running))
        failed = self._device_failed or self._failure_count >= MAX_CONSECUTIVE_FAILURES
        return not (hung or failed) and all(thread.is_alive() for thread in self._threads)

    def has_capacity(self) -> bool:
        """Whether the queue, with the expected requests at its mean cost, is under a quarter of `max_wait`."""
        expected_per_queued = self._expected_count / max(len(self._queue), 1)
        return self.queue_seconds * (1 + expected_per_queued) < self._max_wait / 4

    def __enter__(self) -> None:
        """Inside `with batcher`, a request is expected, and a batch lingers for it."""
        self._expected_count += 1

    def __exit__(self, *_: object) -> None:
        self._expected_count -= 1
        if self._queue and not self._expected_count:
            self._schedule_dispatch()

    def submit(self, run: Run, query: Query, deadline: float, limits: BatchLimits | None = None) -> Job:
        """Raise a 503 if the queue is full or outlasts `deadline`. `limits` are the model's, as costs differ."""
        if (wait := self.queue_seconds) > self._max_wait or (wait and perf_counter() + wait > deadline):
            raise make_overload_error()
        limits = limits or self._limits
        job = Job(run, limits.top_steps, limits.split_query(query), self._loop.create_future(), [])
        self._enqueue_job(job)
        if not self._expected_count or self._queued_cost >= self._limits.batch:
            self._schedule_dispatch()
        elif not (self._linger_timer or self._is_scheduled):
            self._linger_timer = self._loop.call_later(LINGER_SECONDS, self._schedule_dispatch)
        return job

    def close(self) -> None:
        for _ in self._threads:
            self._thread_queue.put(None)

    def _enqueue_job(self, job: Job) -> None:
        job.next_cost = estimate_query_cost(job.chunks[len(job.results)], job.top_steps)
        self._queue.append(job)
        self._queued_cost += job.next_cost

    def _schedule_dispatch(self, skipped_iterations: int = 0) -> None:
        if self._linger_timer:
            self._linger_timer.cancel()
            self._linger_timer = None
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._dispatch_after, skipped_iterations)

    def _dispatch_after(self, iterations: int) -> None:
        if iterations:
            self._loop.call_soon(self._dispatch_after, iterations - 1)
        else:
            self._is_scheduled = False
            self._dispatch_batches()

    def _dispatch_batches(self) -> None:
        while self._queue and (idle_count := len(self._threads) - len(self._running)):
            batch = self._take_batch(min(self._limits.batch, self._queued_cost // idle_count))
            if not batch.jobs:
                continue
            self._running.add(batch)
            if batch.cost <= self._max_inline_cost and batch.cost * self._seconds_per_cost < MAX_INLINE_SECONDS:
                self._complete_batch(batch, *batch.execute())
                if self._queue:
                    self._schedule_dispatch(YIELD_ITERATIONS)
                return
            self._thread_queue.put(batch)

    def _take_batch(self, max_cost: int) -> _Batch:
        batch = _Batch(self._queue[0].run, perf_counter())
        while self._queue and (job := self._queue[0]).run == batch.run:
            if batch.jobs and batch.cost + job.next_cost > max_cost:
                break
            self._queue.popleft()
            self._queued_cost -= job.next_cost
            if not job.done.done():
                job.started = job.started or batch.started
                batch.jobs.append(job)
                batch.cost += job.next_cost
        return batch

    def _run_thread(self) -> None:
        while batch := self._thread_queue.get():
            outcome = batch.execute()
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._on_thread_result, batch, *outcome)

    def _on_thread_result(self, batch: _Batch, outcome: list[Floats] | Exception, ended: float) -> None:
        self._complete_batch(batch, outcome, ended)
        self._dispatch_batches()

    def _complete_batch(self, batch: _Batch, outcome: list[Floats] | Exception, ended: float) -> None:
        self._running.remove(batch)
        self._failure_count = self._failure_count + 1 if isinstance(outcome, Exception) else 0
        self._device_failed |= isinstance(outcome, DeviceError)
        # A moving average, in which small batches weigh less as they are mostly overhead.
        measured, weight = (ended - batch.started) / batch.cost, 0.1 * min(batch.cost / self._limits.batch, 1)
        self._seconds_per_cost += weight * (measured - self._seconds_per_cost)
        _BATCH_SIZES.append(len(batch.jobs))
        for index, job in enumerate(batch.jobs):
            if job.done.done():
                continue
            if isinstance(outcome, Exception):
                job.done.set_exception(Problem(500, "engine", "The model could not score this request."))
                continue
            job.results.append(outcome[index])
            if len(job.results) < len(job.chunks):
                self._enqueue_job(job)  # at the tail, so that small requests interleave with a large one's chunks
            else:
                job.done.set_result(job.results)
