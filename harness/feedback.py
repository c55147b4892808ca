"""Synthetic impressions for the feedback path, and audits of what Redis has counted."""

import asyncio
import time

import numpy as np
import orjson
import pandas as pd

from dien_ctr.loading import run_with_store
from dien_model.counts.decay import FIRST, HALF_LIVES, KINDS, MINUTE_MS, sum_records
from dien_store import keys
from harness.traffic import build_http_request

SLATE_SIZE = 10


def simulate_slates(row_count, end_ms, span_ms, user_count=100_000, ad_count=3000, seed=0):
    """Return distinct impressions in time order. Ads are Zipf-distributed, and 2% are clicked."""
    rng, slate_count = np.random.default_rng(seed), row_count // SLATE_SIZE
    time_N = end_ms - span_ms + np.sort(rng.choice(span_ms, slate_count, replace=False))
    first_ad_N = (ad_count ** rng.random(slate_count)).astype(int)
    position_N = np.tile(np.arange(SLATE_SIZE), slate_count)
    return pd.DataFrame(
        {
            "user_id": rng.integers(user_count, size=slate_count).repeat(SLATE_SIZE),
            "item_id": (first_ad_N.repeat(SLATE_SIZE) + position_N * (ad_count // SLATE_SIZE + 1)) % ad_count,
            "timestamp": time_N.repeat(SLATE_SIZE),
            "clicked": rng.random(row_count) < 0.02,
            "position": position_N + 1,
        }
    )


def build_requests(log, batch_size=500):
    rows = log.astype({"user_id": str, "item_id": str}).assign(ctr=0.02, model_version="v1").to_dict("records")
    batches = (rows[first : first + batch_size] for first in range(0, len(rows), batch_size))
    return [build_http_request({"impressions": batch}, "/v1/impressions") for batch in batches]


def post_requests(port, requests, connection_count=8):
    """Send each request until it gets a 200. Return the number of retries."""
    remaining, retries = iter(requests), []

    async def send_all():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for request in remaining:
            while True:
                writer.write(request)
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
                if head.startswith(b"http/1.1 200"):
                    break
                assert head.startswith(b"http/1.1 503"), orjson.loads(body)
                retries.append(request)
                await asyncio.sleep(0.05)
        writer.close()

    async def run():
        async with asyncio.timeout(900):
            await asyncio.gather(*(send_all() for _ in range(connection_count)))

    asyncio.run(run())
    return len(retries)


def wait_until_counted(redis_url, timeout_s=300):
    async def poll(store):
        deadline = time.monotonic() + timeout_s
        await store.counts.poll()
        while store.counts.pending_indices:
            assert time.monotonic() < deadline, "rows are still pending"
            await asyncio.sleep(0.05)
            await store.counts.poll()

    run_with_store(redis_url, poll)


def read_counts(redis_url, item_ids, time_ms):
    """Return each item's sums [N, KINDS] under the longest half-life, with the decay undone for rows of `time_ms`."""
    wait_until_counted(redis_url)
    records = run_with_store(redis_url, lambda store: store.counts.read_records(item_ids))
    sums_NK = sum_records(*records, time_ms // MINUTE_MS + keys.UNCOMPACTED_MINUTES)[1:, :KINDS, FIRST - 1]
    return sums_NK * 2 ** (keys.UNCOMPACTED_MINUTES / HALF_LIVES[-1])
