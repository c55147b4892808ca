"""Background prefetching of live counts, with a fake clock and a fake Redis read."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from dien_core.ids import join_ids
from dien_model.counts.decay import COLUMNS, KINDS, MINUTE_MS, get_cutoff_minute
from dien_service.catalogue import count_cache
from dien_service.catalogue.count_cache import CountCache

IDS = [str(n) for n in range(3000)]
CODES = np.arange(1, 3001, dtype=np.int32)[:, None]


def encode_sums(sums_NGKH, _):
    return sums_NGKH[:, 0, 0, :3]


class FakeCountCache(CountCache):
    """An ad's slots are its code, the cutoff and the counts' `revision`. `read_ids` lists the ads that were read."""

    is_lagging = False

    def __init__(self, monkeypatch):
        self.now_ms, self.revision, self.read_ids = 100 * MINUTE_MS, 0, []
        monkeypatch.setattr(count_cache, "get_now_ms", lambda: self.now_ms)
        monkeypatch.setattr(
            count_cache,
            "CountFeatures",
            lambda _: SimpleNamespace(slots_G2=np.zeros((1, 2), int), ad_width=3, encode_ad_counts=encode_sums),
        )
        monkeypatch.setattr(count_cache, "_PREFETCH_PAUSE_SECONDS", 0)
        monkeypatch.setattr(count_cache, "_MAX_TTL_SECONDS", 0)
        super().__init__(SimpleNamespace(item_slots=1), self, 10_000)

    def _compile_kernels(self, ads_CS):
        pass

    def _list_sums(self, ads_NS):
        return [], 1 + np.arange(len(ads_NS))[:, None]

    async def read_records(self, ids, _):
        self.read_ids += ids
        return [0, *(int(each) + 1 for each in ids)], None

    def _sum_if_live(self, codes, bounds, cutoff):
        sums_NKH = np.zeros((len(codes), KINDS + 1, COLUMNS))
        sums_NKH[:, 0, :3] = [[code, cutoff, self.revision] for code in codes]
        return sums_NKH

    async def request_ads(self, ad_count):
        """Check the slots of the first `ad_count` ads, and return how many were read from Redis."""
        cutoff, self.read_ids = get_cutoff_minute(self.now_ms), []
        slots, _ = await self.fetch(join_ids(IDS[:ad_count]), CODES[:ad_count], cutoff)
        assert slots.tolist() == [[n + 1, cutoff, self.revision] for n in range(ad_count)]
        return len(self.read_ids)

    async def refresh_at(self, second, changed):
        self.now_ms, self.revision = 100 * MINUTE_MS + int(1000 * second), self.revision + changed
        self.refresh()
        if self._prefetch_task:
            await self._prefetch_task


@pytest.mark.parametrize(("ad_count", "expected_read_count"), [(3000, 0), (500, 500)])
def test_only_a_large_cache_is_reloaded_in_the_background(monkeypatch, ad_count, expected_read_count):
    async def run_steps(cache):
        assert await cache.request_ads(ad_count) == ad_count
        await cache.refresh_at(10, changed=False)
        assert await cache.request_ads(ad_count) == 0
        await cache.refresh_at(20, changed=True)
        assert await cache.request_ads(ad_count) == expected_read_count
        await cache.refresh_at(59.5, changed=False)
        await cache.refresh_at(60, changed=False)
        assert await cache.request_ads(ad_count) == expected_read_count

    asyncio.run(run_steps(FakeCountCache(monkeypatch)))


def test_ads_that_are_no_longer_requested_are_not_prefetched(monkeypatch):
    async def run_steps(cache):
        await cache.request_ads(3000)
        await cache.refresh_at(20, changed=True)
        await cache.request_ads(1200)
        await cache.refresh_at(59.5, changed=False)
        assert cache.read_ids == IDS[:1200]
        await cache.refresh_at(60, changed=False)
        assert await cache.request_ads(3000) == 1800

    asyncio.run(run_steps(FakeCountCache(monkeypatch)))
