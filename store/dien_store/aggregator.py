"""The task in each worker that counts the pending rows of its share of the partitions."""

import asyncio
import logging
from contextlib import suppress
from hashlib import blake2b
from secrets import token_hex
from time import monotonic

import numpy as np

from dien_model.counts.decay import EVENT
from dien_model.counts.incremental import build_rows, count_rows, find_known_rows, hash_strings, to_fingerprints
from dien_store import keys
from dien_store.connection import RedisStoreError
from dien_store.counts import Counts
from dien_store.impression_history import encode_impression, trim_impressions
from dien_store.sums import group_increments

HEARTBEAT_SECONDS, MEMBER_TIMEOUT_SECONDS = 1.0, 4
# Without a backlog, a pass is followed by a pause of several times its duration, so that batches stay large.
_PAUSE_FACTOR, _MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 10, 0.05, 0.5

# ARGV: this member, and the timeout. The removal comes first, as a full Redis then allows the ZADD.
_HEARTBEAT = """
local now = redis.call('TIME')[1]
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[2])
redis.call('ZADD', KEYS[1], now, ARGV[1])
return redis.call('ZRANGE', KEYS[1], '0', '-1')
"""

log = logging.getLogger(__name__)


def select_owner(members: list[str], partition_index: int) -> str:
    """Rendezvous hashing: a member that joins or leaves moves only its own partitions."""
    return max(members, key=lambda member: blake2b(f"{member}:{partition_index}".encode()).digest())


class Aggregator:
    """Ownership only avoids wasted work: two owners of one partition still count each row once."""

    def __init__(self, counts: Counts) -> None:
        self._counts, self._name, self.owned_indices = counts, token_hex(8), set[int]()

    @staticmethod
    def compile_kernels() -> None:
        """Compile at start-up, as the first batch would otherwise block the event loop."""
        rows = build_rows(EVENT, hash_N := hash_strings([""]), hash_N, hash_N, np.zeros(1, np.int64))
        find_known_rows(rows, to_fingerprints(rows))
        group_increments(count_rows(rows, lambda rows: rows[:0])[-1], {0: ""})
        trim_impressions(encode_impression(0, "item").encode())

    async def run(self) -> None:
        try:
            await asyncio.gather(self._send_heartbeats(), self._count_forever())
        finally:
            with suppress(RedisStoreError):
                await self._counts.connection.run(("ZREM", keys.AGGREGATORS, self._name))

    async def _send_heartbeats(self) -> None:
        command = "EVAL", _HEARTBEAT, 1, keys.AGGREGATORS, self._name, MEMBER_TIMEOUT_SECONDS
        while True:
            with suppress(RedisStoreError):
                [members] = await self._counts.connection.run(command)
                self.owned_indices = {n for n in range(keys.PARTITION_COUNT) if select_owner(members, n) == self._name}
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _count_forever(self) -> None:
        counts, backlog = self._counts, set[int]()
        while not counts.is_prepared:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            with suppress(RedisStoreError):
                await counts.prepare()
        while True:
            started, due = monotonic(), []
            for index, state in enumerate(counts.states):
                if index not in self.owned_indices:
                    counts.partitions[index].fingerprints.evict_cache(MEMBER_TIMEOUT_SECONDS)
                elif index in counts.pending_indices | backlog or not set(counts.fields) <= set(state.ready_fields):
                    due.append(index)
            has_backlog = await asyncio.gather(*map(self._count_batch, due))
            if not (backlog := {index for index, more in zip(due, has_backlog, strict=True) if more}):
                pause = _PAUSE_FACTOR * (monotonic() - started)
                await asyncio.sleep(min(max(pause, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS))

    async def _count_batch(self, index: int) -> bool:
        try:
            return await self._counts.count_batch(index)
        except Exception as error:
            if not isinstance(error, RedisStoreError):
                log.exception("Counting failed in partition %d.", index)
            return False
