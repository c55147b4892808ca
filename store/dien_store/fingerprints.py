"""The rows that one partition has counted, for deduplication and the daily cap.

Redis has an append-only list of fingerprints for each bucket: a kind and a UTC day. This process caches the buckets
that it uses. An expired bucket keeps only the time span and a checksum of its rows.
"""

from dataclasses import dataclass, field
from secrets import randbits
from struct import Struct
from time import monotonic
from typing import NamedTuple

import numpy as np

from dien_core.arrays import Ints, hash_columns
from dien_core.limits import DAY_MS, END_OF_TIME
from dien_core.offload import run_in_thread_if
from dien_model.counts.decay import MINUTE_MS
from dien_model.counts.incremental import FINGERPRINT, GUEST_TALLY, Rows, find_known_rows, join_rows, to_fingerprints
from dien_store.connection import Binary, Command, Connection

# By kind: how long a bucket is kept after its day's end or its last write. A click or conversion may be reported late.
_RETENTION_DAYS = 1, 7, 1, 0, 90, 1
_KIND_COUNT = len(_RETENTION_DAYS)
_CHUNK_ROWS, _PAGE_CHUNKS, _MAX_EXPIRATIONS = 1000, 200, 2000  # the last two are per command
_MAX_RUN_ROWS, _IDLE_SECONDS = 2_000_000, 600


class _Bucket(NamedTuple):
    first: int = DAY_MS  # the span of all its rows, in milliseconds of the day
    last: int = -1
    checksum: int = 0
    expired_first: int = DAY_MS  # the same three, as they were when its list expired
    expired_last: int = -1
    expired_checksum: int = 0
    expiry_ms: int = 0
    epoch: int = 0  # changes when the list starts again
    chunk_count: int = 0


_FORMAT = Struct("<iiQiiQqQI")


@dataclass
class _CachedList:
    epoch: int
    chunk_count: int = 0
    runs: list[Rows] = field(default_factory=list)  # each sorted by key, of decreasing size
    last_used: float = 0.0

    def extend(self, chunks: list[bytes]) -> None:
        run, runs = np.frombuffer(b"".join(chunks), FINGERPRINT), self.runs.copy()
        while runs and len(runs[-1]) <= min(2 * len(run), _MAX_RUN_ROWS):
            run = np.frombuffer(runs.pop().tobytes() + run.tobytes(), FINGERPRINT)
        order_N = run["key"].argsort(kind="stable")
        is_latest_N = np.append(np.diff(run["key"][order_N]) != 0, True)  # of the versions of one row
        self.runs, self.chunk_count = [*runs, run.take(order_N[is_latest_N])], self.chunk_count + len(chunks)


def _get_bucket_ids(rows: Rows) -> Ints:
    bucket_N: Ints = rows["time"] // DAY_MS * _KIND_COUNT + rows["kind"]
    return bucket_N


def _find_distinct(bucket_N: Ints) -> list[int]:
    first = bucket_N.min(initial=END_OF_TIME)
    return list((first + np.flatnonzero(np.bincount(bucket_N - first))).tolist())


def _split_by_bucket(rows: Rows) -> dict[int, Rows]:
    order_N = (bucket_N := _get_bucket_ids(rows)).argsort(kind="stable")
    start_B = np.flatnonzero(np.diff(bucket_N := bucket_N[order_N], prepend=-1))
    return dict(zip(bucket_N[start_B].tolist(), np.split(rows.take(order_N), start_B)[1:], strict=True))


def _compute_checksum(rows: Rows) -> int:
    return int(np.bitwise_xor.reduce(hash_columns(rows["key"], rows["kind"])))


class Fingerprints:
    def __init__(self, connection: Connection, prefix: str) -> None:
        self._connection, self._index_key, self._list_prefix = connection, f"{prefix}:buckets", f"{prefix}:seen:"
        self._cache: dict[int, _CachedList] = {}
        self._buckets: dict[int, _Bucket] = {}  # those of the last `read_buckets`

    def evict_cache(self, idle_seconds: float) -> None:
        oldest = monotonic() - idle_seconds
        self._cache = {bucket_id: cached for bucket_id, cached in self._cache.items() if cached.last_used > oldest}

    async def read_buckets(self, rows: Rows) -> None:
        """Read the descriptors of the buckets of `rows` and of their tallies, and bring the cache up to date."""
        self.evict_cache(_IDLE_SECONDS)
        tally_G = rows["time"][rows["is_guest"]] // DAY_MS * _KIND_COUNT + GUEST_TALLY
        bucket_ids = _find_distinct(np.append(_get_bucket_ids(rows), tally_G))
        [values] = await self._connection.run(Binary(("HMGET", self._index_key, *bucket_ids))) if bucket_ids else [[]]
        buckets = (_Bucket(*_FORMAT.unpack(value)) if value else _Bucket() for value in values)
        self._buckets = dict(zip(bucket_ids, buckets, strict=True))
        for bucket_id, bucket in self._buckets.items():
            cached = self._cache.get(bucket_id)
            if not (cached and cached.epoch == bucket.epoch and cached.chunk_count <= bucket.chunk_count):
                cached = self._cache[bucket_id] = _CachedList(bucket.epoch)
            cached.last_used = monotonic()
            for first in range(cached.chunk_count, bucket.chunk_count, _PAGE_CHUNKS):
                page = f"{self._list_prefix}{bucket_id}", first, min(first + _PAGE_CHUNKS, bucket.chunk_count) - 1
                [chunks] = await self._connection.run(Binary(("LRANGE", *page)))
                if chunks:  # or the list has just expired, and the commit will fail
                    await run_in_thread_if(len(chunks) > 10 or len(cached.runs) > 3, cached.extend, chunks)

    def split_expired(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return the rows outside any expired span, and those inside one whose checksum does not show a repeat."""
        if all(bucket.expired_last < 0 for bucket in self._buckets.values()):
            return rows, rows[:0]
        current, unverified = [], []
        for bucket_id, part in _split_by_bucket(rows).items():
            bucket, time_N = self._buckets[bucket_id], part["time"] % DAY_MS
            expired_N = (bucket.expired_first <= time_N) & (time_N <= bucket.expired_last)
            if tallies := self._buckets.get(bucket_id - bucket_id % _KIND_COUNT + GUEST_TALLY):
                # Without the tallies of its impressions, a guest's late click would be taken for part of a burst.
                minute_N = time_N - time_N % MINUTE_MS
                part["is_guest"] &= (minute_N < tallies.expired_first) | (tallies.expired_last < minute_N)
            current.append(part.compress(~expired_N))
            expired = part.take(np.flatnonzero(expired_N)[np.unique(part["key"][expired_N], return_index=True)[1]])
            if _compute_checksum(expired) != bucket.expired_checksum:
                unverified.append(expired.compress(~expired["has_outcome"]))
        return join_rows(*current), join_rows(*unverified)

    def find_known(self, rows: Rows) -> Rows:
        parts = _split_by_bucket(rows).items()
        return join_rows(*(find_known_rows(part, run) for n, part in parts for run in self._cache[n].runs))

    def build_writes(self, rows: Rows, new_rows: Rows, clock_ms: int) -> list[Command]:
        """Return the commands that store `rows`. `new_rows` are those among them that had no fingerprint."""
        checksums = {bucket_id: _compute_checksum(part) for bucket_id, part in _split_by_bucket(new_rows).items()}
        commands, descriptors = list[Command](), list[int | bytes]()
        for bucket_id, part in _split_by_bucket(rows).items():
            bucket, fingerprints = self._buckets[bucket_id], to_fingerprints(part)
            chunks = [fingerprints[n : n + _CHUNK_ROWS].tobytes() for n in range(0, len(part), _CHUNK_ROWS)]
            day, kind = divmod(bucket_id, _KIND_COUNT)
            bucket = bucket._replace(
                first=fingerprints["time"].min(initial=bucket.first),
                last=max(bucket.last, int(fingerprints["time"].max())),
                checksum=bucket.checksum ^ checksums.get(bucket_id, 0),
                expiry_ms=max(bucket.expiry_ms, max((day + 1) * DAY_MS, clock_ms) + _RETENTION_DAYS[kind] * DAY_MS),
                epoch=bucket.epoch if bucket.chunk_count else randbits(64),
                chunk_count=bucket.chunk_count + len(chunks),
            )
            commands.append(("RPUSH", f"{self._list_prefix}{bucket_id}", *chunks))
            descriptors += bucket_id, _FORMAT.pack(*bucket)
        return [*commands, ("HSET", self._index_key, *descriptors)] if commands else []

    async def expire(self, watermark_ms: int) -> tuple[list[Command], bool]:
        """Return the commands that remove the lists due at `watermark_ms`, and whether more are due."""
        [index] = await self._connection.run(Binary(("HGETALL", self._index_key)))
        buckets = ((int(name), _Bucket(*_FORMAT.unpack(value))) for name, value in index.items())
        due = [(n, bucket) for n, bucket in buckets if bucket.chunk_count and bucket.expiry_ms <= watermark_ms]
        commands = list[Command]()
        for n, bucket in due[:_MAX_EXPIRATIONS]:
            expired = _FORMAT.pack(*_Bucket(*bucket[:3], *bucket[:3]))
            commands += ("UNLINK", f"{self._list_prefix}{n}"), ("HSET", self._index_key, n, expired)
        return commands, len(due) > _MAX_EXPIRATIONS
