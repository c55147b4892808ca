"""The ads' live counts, which are constant for a minute, so that a warm request reads only the user from Redis."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from time import monotonic

import numpy as np

from dien_core.arrays import Codes, Floats, Ints
from dien_core.ids import JoinedIds, join_ids, split_ids
from dien_core.timestamps import get_now_ms
from dien_model.counts.decay import FIRST, KINDS, MINUTE_MS, UNVERIFIED, Records, get_cutoff_minute, sum_records
from dien_model.counts.features import CountFeatures
from dien_model.features.schema import Schema
from dien_service.catalogue.id_table import IdTable
from dien_service.history import RecentImpressions
from dien_store import keys
from dien_store.connection import RedisStoreError
from dien_store.counts import Counts
from dien_store.store import UserRecord
from dien_store.sums import format_field, parse_records

_MAX_CUTOFFS = 3
_REPLAY_MINUTES = 5
_BATCH_ADS = 1000  # in one read, so that other requests interleave. Larger caches are reloaded in the background
_PREFETCH_ADS, _PREFETCH_PAUSE_SECONDS, _MAX_PREFETCH_SECONDS = 250, 0.03, 12
# After a change, cached counts are kept until they are this old: per read, per ad, and at most.
_TTL_PER_READ, _TTL_PER_AD, _MAX_TTL_SECONDS = 0.05, 0.001, 30
_PREFETCHED, _REQUESTED = 1, 2
_MAX_UNVERIFIED_SHARE = 1e-5  # of the rows in any sum that an ad reads


@dataclass(slots=True)
class _Minute:
    cutoff: int
    table: IdTable  # _PREFETCHED or _REQUESTED, and then an ad's slots
    revision: int  # of the counts, before the first read
    ids: list[str] = field(default_factory=list)  # those loaded, with their `codes`
    codes: list[Codes] = field(default_factory=list)
    unverified_ids: set[str] = field(default_factory=set)
    is_prefetched: bool = False
    is_live: bool = True  # until a read says otherwise
    created: float = field(default_factory=monotonic)
    ttl_seconds: float = 0.0


class CountCache:
    def __init__(self, schema: Schema, counts: Counts, capacity: int) -> None:
        self.features, self._counts, self._capacity = CountFeatures(schema), counts, capacity
        self._minutes: dict[int, _Minute] = {}  # by cutoff, the most recently used last
        self._prefetch_task: asyncio.Task[None] | None = None
        self._compile_kernels(np.zeros((1, schema.item_slots), np.int32))

    async def fetch(self, ids: JoinedIds, ads_CS: Codes, cutoff: int) -> tuple[Codes | None, bool]:
        """Return each ad's slots, or None where the model must do without, and whether the slots may lack rows."""
        # A replay of a log outruns the aggregators, whose margin of a minute is by the wall clock.
        if abs(cutoff - get_now_ms() / MINUTE_MS) > _REPLAY_MINUTES:
            await self._counts.catch_up()
            if cutoff in self._minutes and self._minutes[cutoff].revision != self._counts.revision:
                del self._minutes[cutoff]
        minute = self._minutes.pop(cutoff, None) or self._create_minute(cutoff)
        self._minutes[cutoff] = minute
        rows_CK, missing_count = minute.table.get(ids, ads_CS, _REQUESTED)
        if missing_count:
            missing_M = np.flatnonzero(rows_CK[:, 0] == 0)
            await self._load_rows(minute, split_ids(ids), ads_CS, missing_M, _REQUESTED, rows_CK)
        if not minute.is_live:
            return None, False
        is_unverified = bool(minute.unverified_ids and minute.unverified_ids.intersection(split_ids(ids)))
        return rows_CK[:, 1:], is_unverified or self._counts.is_lagging

    @property
    def latest_cutoff(self) -> int | None:
        return next(reversed(self._minutes), None)

    def refresh(self) -> None:
        """Drop or reload expired counts, and prefetch the next minute's. Called several times a second."""
        now, is_prefetching = get_now_ms(), self._prefetch_task and not self._prefetch_task.done()
        for cutoff, minute in list(self._minutes.items()):
            is_old = monotonic() - minute.created > min(minute.ttl_seconds, _MAX_TTL_SECONDS)
            is_expired = is_old and minute.revision != self._counts.revision
            minutes_ahead = cutoff - get_cutoff_minute(now)
            if minutes_ahead == 0 and minute.is_live and len(minute.ids) > _BATCH_ADS:
                seconds = min(len(minute.ids) / _PREFETCH_ADS * _PREFETCH_PAUSE_SECONDS, _MAX_PREFETCH_SECONDS)
                target = get_cutoff_minute(now + int(1000 + 1500 * seconds))
                if not is_prefetching and (is_expired if target == cutoff else target not in self._minutes):
                    self._prefetch_task = asyncio.create_task(self._prefetch_minute(minute, target, seconds))
            elif is_expired and not (minutes_ahead == 1 and minute.is_prefetched):
                del self._minutes[cutoff]

    async def _prefetch_minute(self, source: _Minute, cutoff: int, seconds: float) -> None:
        """Load the ads that were requested from `source` for `cutoff`, in small reads spread over `seconds`."""
        ids, codes_NS = source.ids.copy(), np.concatenate(source.codes)
        minute = self._create_minute(cutoff, len(ids))
        minute.is_prefetched = True
        self._minutes.setdefault(cutoff, minute)  # a new minute uses what is ready, should it begin meanwhile
        with suppress(RedisStoreError):
            for start in range(0, len(ids), _PREFETCH_ADS):
                batch_ids, ads_CS = ids[start : start + _PREFETCH_ADS], codes_NS[start : start + _PREFETCH_ADS]
                rows_CK = source.table.get(join_ids(batch_ids), ads_CS)[0]
                requested_M = np.flatnonzero(rows_CK[:, 0] == _REQUESTED)
                await self._load_rows(minute, batch_ids, ads_CS, requested_M, _PREFETCHED, rows_CK)
                await asyncio.sleep(minute.created + seconds * start / len(ids) - monotonic())
            self._minutes[cutoff] = minute

    async def _load_rows(
        self, minute: _Minute, ids: list[str], ads_CS: Codes, index_M: Ints, mark: int, rows_CK: Codes
    ) -> None:
        """Read the ads at `index_M` into `minute` and `rows_CK`."""
        for start in range(0, len(index_M) if minute.is_live else 0, _BATCH_ADS):
            index_N = index_M[start : start + _BATCH_ADS]
            batch_ids, ads_NS = [ids[n] for n in index_N.tolist()], ads_CS[index_N]
            field_names, key_NG = self._list_sums(ads_NS)
            sums_NKH = self._sum_if_live(*await self._counts.read_records(batch_ids, field_names), minute.cutoff)
            if sums_NKH is None:
                minute.is_live = False
                return
            limit_NH = _MAX_UNVERIFIED_SHARE * (1 + sums_NKH[:, :KINDS, :FIRST].sum(1))
            is_unverified_N = (sums_NKH[:, UNVERIFIED, :FIRST] > limit_NH).any(1)
            minute.unverified_ids.update(compress(batch_ids, is_unverified_N[key_NG].any(1) | is_unverified_N[0]))
            slots_NK = self.features.encode_ad_counts(sums_NKH[key_NG, :KINDS], sums_NKH[0, :KINDS])
            rows_CK[index_N, 0], rows_CK[index_N, 1:] = mark, slots_NK
            minute.table.put(join_ids(batch_ids), rows_CK[index_N], ads_NS)
            minute.ttl_seconds += _TTL_PER_READ + _TTL_PER_AD * len(batch_ids)
            if len(minute.ids) < self._capacity:
                minute.ids += batch_ids
                minute.codes.append(ads_NS)

    def _compile_kernels(self, ads_CS: Codes) -> None:
        slots_CK = self._create_minute(0).table.get(join_ids([""]), ads_CS)[0][:, 1:]
        self._create_minute(0).table.put(join_ids([""]), np.ones((1, 1 + self.features.ad_width), np.int32), ads_CS)
        sums_1KH = sum_records(*parse_records([b""]), 0)[:, :KINDS]
        self.features.encode_ad_counts(sums_1KH[0 * self._list_sums(ads_CS)[1]], sums_1KH[0])
        recent = RecentImpressions.parse(UserRecord([], shown=keys.encode_event(0, "item\n").encode()), 0)
        self.features.append_counts(ads_CS, slots_CK, recent.with_codes(ads_CS[:0]), ads_CS[:0], recent.times_I, 0)

    def _create_minute(self, cutoff: int, expected_count: int = 0) -> _Minute:
        while len(self._minutes) >= _MAX_CUTOFFS:
            del self._minutes[next(iter(self._minutes))]
        # Numbers and vectors are not counted, so a request that changes them still finds the ad's counts.
        counted_slots = self.features.slots_G2[:, 0].tolist()
        table = IdTable(1 + self.features.ad_width, self._capacity, expected_count, counted_slots)
        return _Minute(cutoff, table, self._counts.revision)

    def _list_sums(self, ads_NS: Codes) -> tuple[list[str], Ints]:
        """Return the names of the ads' field sums, and the index in `read_records` of each ad's own and its fields'."""
        names, columns = list[str](), []
        for name, key_N in zip(self.features.field_names, self.features.get_field_keys(ads_NS).T, strict=True):
            distinct, inverse_N = np.unique(key_N, return_inverse=True)
            columns.append(1 + len(names) + inverse_N)
            names += [format_field(name, key) for key in distinct.tolist()]
        return names, np.column_stack([1 + len(names) + np.arange(len(ads_NS)), *columns])

    def _sum_if_live(self, records: Records, bounds: Ints, cutoff: int) -> Floats | None:
        if not (bounds[1] and self._counts.ready_fields.issuperset(self.features.field_names)):
            return None
        if cutoff < keys.get_horizon_minute(int(records["minute"][: bounds[1]].max()), keys.EXACT_MINUTES):
            return None
        sums_NKH = sum_records(records, bounds, cutoff)
        return sums_NKH if self.features.is_live(sums_NKH[0, :KINDS]) else None
