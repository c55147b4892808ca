"""Many timeouts on one timer."""

import asyncio
from time import perf_counter

import pytest
import uvloop

from dien_service.scheduling.deadlines import Deadlines


async def sleep_in_scopes(deadlines, timeouts, seconds):
    """Sleep inside nested `timeouts`, outermost first. Return the depth of the one that expired, or 0."""
    if not timeouts:
        await asyncio.sleep(seconds)
        return 0
    try:
        with deadlines.timeout_at(deadline := perf_counter() + timeouts[0]):
            depth = await sleep_in_scopes(deadlines, timeouts[1:], seconds)
            return depth and depth + 1
    except TimeoutError:
        assert perf_counter() >= deadline - 0.001
        return 1


def test_timeout_cancels_only_its_own_scope_and_never_early():
    async def run_test():
        deadlines = Deadlines()
        cases = [([99], 0.05), ([0.03], 99), ([0.01], 99), ([-1], 99), ([99, 0.02], 99), ([0.02, 99], 99), ([99], 0)]
        assert await asyncio.gather(*(sleep_in_scopes(deadlines, *case) for case in cases)) == [0, 1, 1, 1, 2, 1, 0]
        with deadlines.timeout_at(perf_counter() + 0.05):
            pass
        await asyncio.sleep(0.1)  # a scope that has exited cancels nothing

    uvloop.run(run_test())


def test_external_cancellation_is_not_converted_to_timeout():
    async def run_test():
        task = asyncio.create_task(sleep_in_scopes(Deadlines(), [9], 9))
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    uvloop.run(run_test())
