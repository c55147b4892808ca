"""Admission control, over real iterations of the event loop and a fake clock."""

import asyncio
from types import SimpleNamespace

import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from dien_service.scheduling import admission as admission_module
from dien_service.scheduling.admission import MAX_PER_ITERATION, Admission


class Worker:
    """Records the requests that an `Admission` with max_wait=1 starts and rejects."""

    def __init__(self):
        self.now, self.has_capacity, self.started, self.rejected = 0, True, [], []

    def submit(self, names):
        for name in names:
            start, reject = lambda name=name: self.started.append(name), lambda name=name: self.rejected.append(name)
            self.admission.submit(SimpleNamespace(start=start, reject=reject))

    async def wait_for_outcomes(self, count):
        async with asyncio.timeout(60):
            while len(self.started) + len(self.rejected) < count:
                await asyncio.sleep(0)


def run_scenario(scenario):
    async def run_test(worker):
        worker.admission = Admission(lambda: worker.has_capacity, max_wait=1)
        await scenario(worker)

    with pytest.MonkeyPatch.context() as patch:
        worker = Worker()
        patch.setattr(admission_module, "perf_counter", lambda: worker.now)
        uvloop.run(run_test(worker))


@given(st.lists(st.integers(0, 3 * MAX_PER_ITERATION), max_size=10))
def test_bursts_are_all_admitted_with_a_bounded_count_per_iteration(burst_sizes):
    async def run_steps(worker):
        for burst, size in enumerate(burst_sizes):
            previous_count = len(worker.started)
            worker.submit((burst, n) for n in range(size))
            await asyncio.sleep(0)
            assert len(worker.started) - previous_count <= MAX_PER_ITERATION
        await worker.wait_for_outcomes(sum(burst_sizes))
        assert len(set(worker.started)) == sum(burst_sizes) and not worker.rejected

    run_scenario(run_steps)


def test_request_starts_in_the_next_iteration_when_there_is_capacity():
    async def run_steps(worker):
        worker.submit("a")
        await asyncio.sleep(0)
        assert worker.started == ["a"]

    run_scenario(run_steps)


def test_held_requests_are_rejected_after_max_wait_or_admitted_newest_first():
    async def run_steps(worker):
        worker.has_capacity = False
        worker.submit("ab")
        worker.now = 0.5
        worker.submit("cd")
        worker.now = 1
        await worker.wait_for_outcomes(2)
        assert (worker.started, worker.rejected) == ([], ["a", "b"])
        worker.has_capacity = True
        await worker.wait_for_outcomes(4)
        assert worker.started == ["d", "c"]

    run_scenario(run_steps)
