"""Helpers for the tests that use a `Store` directly."""

import asyncio
from contextlib import ExitStack

import numpy as np
import pytest

from dien_model.counts.decay import FIRST, KINDS, sum_records
from dien_model.counts.incremental import ROW
from dien_store.connection import connect
from dien_store.store import Store
from harness.processes import RedisServer, start_redis_cluster
from harness.simulate import START

T0 = START * 1000


@pytest.fixture(scope="module", params=["standalone", "cluster"], name="url")
def start_each_topology(request):
    with ExitStack() as stack:
        is_cluster = request.param == "cluster"
        yield (stack.enter_context(start_redis_cluster())[0] if is_cluster else stack.enter_context(RedisServer())).url


def run_scenario(url, scenario):
    """Run `scenario(store, client)` against an emptied Redis."""

    async def run():
        async with asyncio.timeout(300), connect(url, timeout=30) as connection:
            await connection.client.flushall()
            return await scenario(Store(connection), connection.client)

    return asyncio.run(run())


async def count_pending(store):
    """Do the aggregators' work, and return the rows that were new."""
    new_rows = [np.zeros(0, ROW)]
    async with asyncio.timeout(120):
        for partition in store.counts.partitions:
            while True:
                outcome = await partition.count_pending(store.counts.fields)
                new_rows.append(outcome.new_rows)
                if not outcome.has_backlog:
                    break
    return np.concatenate(new_rows)


async def read_sums(store, cutoff, item_ids=(), field_names=()):
    """Return the sums [N, KINDS, half-lives] of all rows, of each field and of each item."""
    return sum_records(*await store.counts.read_records(item_ids, field_names), cutoff)[:, :KINDS, :FIRST]


def make_row(user_id, item_id, timestamp, **fields):
    return {"user_id": user_id, "item_id": item_id, "timestamp": timestamp} | fields
