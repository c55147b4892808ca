"""The batcher, with a fake engine that blocks until the test releases it."""

import asyncio
import threading
from math import inf
from time import perf_counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dien_engine.backends import DeviceError
from dien_engine.cost_model import BATCH_LIMITS, estimate_cost
from dien_model.features.encoder import Query
from dien_service.protocol.errors import Problem
from dien_service.scheduling import batcher as batcher_module
from dien_service.scheduling.batcher import Batcher


def make_query(name, ad_count=10):
    return Query(None, [0] * 100, name, [], list(range(ad_count)))


class BlockingEngine:
    def __init__(self):
        self.batches, self.released = [], threading.Event()

    def score(self, queries):
        self.batches.append([query.now for query in queries])
        self.released.wait(60)
        return [query.ads_CS for query in queries]

    async def wait_until_busy(self):
        while not self.batches:  # `run_scenario` has the timeout
            await asyncio.sleep(0.001)


def run_scenario(scenario, max_wait=1000, max_inline_cost=0):
    async def run_with_batcher():
        batcher, engine = Batcher(BATCH_LIMITS["cpu"], 1, max_inline_cost, max_wait), BlockingEngine()
        try:
            async with asyncio.timeout(60):
                await scenario(batcher, engine, lambda *query: batcher.submit(engine.score, make_query(*query), inf))
        finally:
            engine.released.set()
            batcher.close()

    asyncio.run(run_with_batcher())


def test_jobs_queued_behind_a_busy_engine_form_one_batch_without_cancelled_jobs():
    async def run_steps(_, engine, submit):
        first = submit("a")
        await engine.wait_until_busy()
        queued = [submit(name) for name in "bcd"]
        queued[1].done.cancel()
        engine.released.set()
        await asyncio.gather(first.done, queued[0].done, queued[2].done)
        assert engine.batches == [["a"], ["b", "d"]]

    run_scenario(run_steps)


def test_batch_lingers_until_expected_requests_are_submitted_or_cancelled(monkeypatch):
    async def run_steps(batcher, engine, submit):
        engine.released.set()
        with batcher:
            first = submit("a")
            await asyncio.sleep(0.02)
        await asyncio.gather(first.done, submit("b").done)
        with batcher:
            last = submit("c")
        await last.done
        assert engine.batches == [["a", "b"], ["c"]]

    monkeypatch.setattr(batcher_module, "LINGER_SECONDS", 1000)
    run_scenario(run_steps)


def test_linger_times_out_when_an_expected_request_stalls():
    async def run_steps(batcher, engine, submit):
        engine.released.set()
        with batcher:
            assert await submit("a", 2).done == [[0, 1]]

    run_scenario(run_steps)


def test_small_request_interleaves_with_the_chunks_of_a_large_one():
    async def run_steps(_, engine, submit):
        large = submit("large", 10_000)
        await engine.wait_until_busy()
        small = submit("small")
        engine.released.set()
        parts, _ = await asyncio.gather(large.done, small.done)
        assert [ad for part in parts for ad in part] == list(range(10_000))
        assert "small" in engine.batches[1] and len(engine.batches) == 10

    run_scenario(run_steps)


def test_query_is_split_by_its_own_models_limits():
    async def run_steps(batcher, engine, _):
        engine.released.set()
        limits = BATCH_LIMITS["cpu"], BATCH_LIMITS["cpu"]._replace(top_steps=8)
        dense, sparse = [await batcher.submit(engine.score, make_query("a", 3000), inf, each).done for each in limits]
        assert len(dense) > len(sparse) == 1 and batcher.queue_seconds == 0

    run_scenario(run_steps)


def test_only_a_cheap_batch_runs_on_the_event_loop():
    async def run_steps(batcher, *_):
        def get_thread_names(queries):
            return [threading.current_thread().name for _ in queries]

        for ad_count, expected in ((10, "MainThread"), (500, "engine")):
            assert await batcher.submit(get_thread_names, make_query("a", ad_count), inf).done == [expected]

    run_scenario(run_steps, max_inline_cost=6000)


def test_submit_rejects_a_full_queue_and_an_unreachable_deadline():
    async def run_steps(batcher, engine, submit):
        jobs = [submit("a", 500)]
        await engine.wait_until_busy()
        jobs.append(submit("b", 500))
        with pytest.raises(Problem, match="overloaded"):
            batcher.submit(engine.score, make_query("expired"), perf_counter())
        with pytest.raises(Problem, match="overloaded"):
            for _ in range(100):
                jobs.append(submit("c", 500))
        engine.released.set()
        await asyncio.gather(*(job.done for job in jobs))
        assert 2 < len(jobs) < 20 and batcher.queue_seconds == 0

    run_scenario(run_steps, max_wait=0.02)


def test_has_capacity_counts_expected_requests_at_the_mean_queued_cost():
    async def run_steps(batcher, engine, submit):
        submit("a", 500)
        await engine.wait_until_busy()
        submit("b", 500)
        expected_count = 0
        while batcher.has_capacity():
            batcher.__enter__()
            expected_count += 1
        assert expected_count == int(0.25 / batcher.queue_seconds)

    run_scenario(run_steps, max_wait=1)


def test_hung_engine_is_unhealthy(monkeypatch):
    async def run_steps(batcher, engine, submit):
        job = submit("a")
        await engine.wait_until_busy()
        assert batcher.healthy
        monkeypatch.setattr(batcher_module, "HUNG_SECONDS", 0)
        assert not batcher.healthy
        engine.released.set()
        await job.done
        assert batcher.healthy

    run_scenario(run_steps)


def test_consecutive_failures_make_the_engine_unhealthy():
    async def run_steps(batcher, *_):
        for _ in range(batcher_module.MAX_CONSECUTIVE_FAILURES):
            assert batcher.healthy
            with pytest.raises(Problem, match="could not score"):
                await batcher.submit(lambda _: 1 / 0, make_query("a"), inf).done
        assert not batcher.healthy

    run_scenario(run_steps)


def test_device_error_makes_the_engine_permanently_unhealthy():
    def raise_device_error(_):
        raise DeviceError

    async def run_steps(batcher, engine, submit):
        with pytest.raises(Problem, match="could not score"):
            await batcher.submit(raise_device_error, make_query("a"), inf).done
        engine.released.set()
        await submit("b").done
        assert not batcher.healthy

    run_scenario(run_steps)


SHAPES = st.tuples(st.integers(1, 3000), st.integers(0, 1000), st.integers(1, 5))


@given(st.lists(SHAPES, max_size=30), st.sampled_from([*BATCH_LIMITS.values()]))
def test_group_by_shape_partitions_shapes_within_the_batch_limit(shapes, limits):
    groups = list(limits.group_by_shape(shapes))
    assert sorted(n for group in groups for n in group) == list(range(len(shapes)))
    for group in groups:
        candidates, steps, users = zip(*(shapes[n] for n in group), strict=True)
        assert len(group) == 1 or sum(users) * estimate_cost(max(steps), max(candidates)) <= limits.batch
