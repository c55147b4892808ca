"""The live counts of all partitions: appending rows, loading them in bulk, and reading the sums."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import batched, chain, pairwise
from typing import Any

import numpy as np

from dien_core.arrays import Ints
from dien_model.counts.decay import EVENT, Records
from dien_model.counts.incremental import Rows, hash_strings, join_rows
from dien_store import keys, metrics
from dien_store.catalogue import Catalogue
from dien_store.coalescer import Coalescer
from dien_store.connection import Binary, Command, Connection, RedisStoreError
from dien_store.feedback import Feedback
from dien_store.load_state import LoadState
from dien_store.migration import ReleasedCounts
from dien_store.partition import Batch, Partition, State
from dien_store.sums import ITEM, TOTAL, parse_records, strip_header

MAX_LAG_SECONDS = 2.0  # beyond which a ranking is degraded
MAX_PENDING_SECONDS, MAX_PENDING_ENTRIES = 30.0, 100  # writes are rejected while a stream is past both
_CATCH_UP_SECONDS = 0.5

# KEYS: the state, the pending rows and the journal's state. Returns the state, the stream's length, and the ages in
# milliseconds of the oldest pending and uncollected entries.
_READ_STATUS = """
local now, oldest = redis.call('TIME'), redis.call('XRANGE', KEYS[2], '-', '+', 'COUNT', '1')[1]
local function get_age(id) return id and now[1] * 1000 + now[2] / 1000 - string.match(id, '%d+') or 0 end
local pending, uncollected = get_age(oldest and oldest[1]), get_age(redis.call('HGET', KEYS[3], 'since'))
return {redis.call('GET', KEYS[1]) or '', redis.call('XLEN', KEYS[2]), math.floor(pending), math.floor(uncollected)}
"""


def group_ids(item_ids: Iterable[str]) -> list[list[str]]:
    """Return each partition's distinct `item_ids`."""
    groups, distinct = [list[str]() for _ in range(keys.PARTITION_COUNT)], list(set(item_ids))
    for item_id, index in zip(distinct, (hash_strings(distinct) % keys.PARTITION_COUNT).tolist(), strict=True):
        groups[index].append(item_id)
    return groups


def split_rows(rows: Rows) -> list[bytes]:
    """Return each partition's `rows`."""
    index_N = (rows["item"] % keys.PARTITION_COUNT).astype(np.uint8)
    ends = np.bincount(index_N, minlength=keys.PARTITION_COUNT).cumsum() * rows.itemsize
    data = rows.take(index_N.argsort(kind="stable")).view(np.uint8).tobytes()
    return [data[start:end] for start, end in pairwise([0, *ends.tolist()])]


class Counts:
    def __init__(self, connection: Connection, reads: Coalescer, catalogue: Catalogue, contents: LoadState) -> None:
        self.connection, self._reads, self._contents = connection, reads, contents
        self.partitions = [Partition(connection, catalogue, prefix) for prefix in keys.get_partition_prefixes()]
        self._released = ReleasedCounts(connection)
        self.on_counted: Callable[[Rows], object] = len  # called with the rows that were new
        self.states = [State()] * keys.PARTITION_COUNT  # as of the last `poll`
        self.pending_indices, self._appended_indices = set[int](), set[int]()
        self.revision = 0  # rises whenever this process learns that sums may have changed
        self.ready_fields, self.is_lagging, self.is_prepared = set[str](), False, False
        self._is_full = False
        self._catch_up_task: asyncio.Future[list[BaseException | None]] | None = None

    @property
    def fields(self) -> Collection[str]:
        """The fields that served models read the counts of."""
        return self._contents.counted_fields

    def require_capacity(self) -> None:
        if self._is_full:
            raise RedisStoreError(f"Counting is over {MAX_PENDING_SECONDS:.0f} seconds behind. Retry with backoff.")

    async def build_rows(self, feedback: Feedback) -> Rows:
        return join_rows(*[await self._released.drop_counted(feedback, *each) for each in feedback.build_rows()])

    async def append(self, rows: Rows, item_ids: Iterable[str], *other_commands: Command) -> list[Any]:
        """Append `rows` to their partitions' streams. Without rows, announce that the items' features have changed."""
        groups = enumerate(zip(self.partitions, split_rows(rows), group_ids(item_ids), strict=True))
        commands = {index: partition.build_append(part, ids) for index, (partition, part, ids) in groups if ids}
        replies = await self.connection.run(*other_commands, *commands.values())
        self._appended_indices.update(commands)
        self.pending_indices.update(commands)
        return replies

    async def count_batch(self, index: int) -> bool:
        """Count one batch of a partition's stream. Return whether it has a backlog."""
        outcome = await self.partitions[index].count_pending(self.fields)
        event_count = int(np.count_nonzero(outcome.unverified_rows["kind"] == EVENT))
        metrics.UNCOUNTED_ROWS.labels("events").inc(event_count)
        metrics.UNCOUNTED_ROWS.labels("impressions").inc(len(outcome.unverified_rows) - event_count)
        if len(outcome.new_rows):
            self.on_counted(outcome.new_rows)
        return outcome.has_backlog

    async def catch_up(self) -> None:
        """Count the rows known to be pending without waiting for the aggregators, or set `is_lagging`."""

        async def drain(index: int) -> None:
            while await self.count_batch(index):
                pass
            self.revision += 1

        task = self._catch_up_task
        if (not task or task.done()) and self.pending_indices and self.is_prepared:
            task = self._catch_up_task = asyncio.gather(*map(drain, self.pending_indices), return_exceptions=True)
            self.pending_indices, self._appended_indices = set(), set()
        if task and not task.done():
            await asyncio.wait([task], timeout=_CATCH_UP_SECONDS)
            self.is_lagging |= not task.done() or any(task.result())

    async def reassign_items(self, item_ids: Iterable[str]) -> None:
        """Move the items' sums to the fields that the catalogue now gives them."""
        for partition, ids in zip(self.partitions, group_ids(item_ids), strict=True):
            for chunk in batched(ids, 1000):
                await partition.commit(self.fields, Batch(changed_ids=chunk))

    async def poll(self) -> None:
        """Read each partition's state and lag."""
        self._appended_indices = set()
        key_groups = ((each.state_key, each.pending_key, f"{each.prefix}:journal:state") for each in self.partitions)
        replies = await self.connection.run(*(("EVAL", _READ_STATUS, 3, *group) for group in key_groups))
        texts, length_P, lag_P, uncollected_P = map(np.array, zip(*replies, strict=True))
        previous, self.states = self.states, list(map(State.parse, texts.tolist()))
        self.revision += self.states != previous
        self.pending_indices = {*np.flatnonzero(length_P).tolist(), *self._appended_indices}
        self.ready_fields = set.intersection(*(set(state.ready_fields) for state in self.states))
        metrics.COUNT_LAG.set(lag_P.max() / 1000)
        metrics.COLLECT_LAG.set(uncollected_P.max() / 1000)
        self.is_lagging = bool(((length_P > 0) & (lag_P >= 1000 * MAX_LAG_SECONDS)).any())
        self._is_full = bool(((length_P > MAX_PENDING_ENTRIES) & (lag_P >= 1000 * MAX_PENDING_SECONDS)).any())

    async def prepare(self) -> None:
        """Import the sums that release 52c5c35 left, and assign every item to the counted fields."""
        async for records in self._released.read_pending_sums():
            for partition, ids in zip(self.partitions, group_ids(records), strict=True):
                await partition.commit((), Batch(records={item_id: records[item_id] for item_id in ids}))
        await self.poll()
        for partition, state in zip(self.partitions, self.states, strict=True):
            has_backlog = not set(self.fields) <= set(state.ready_fields)
            while has_backlog:
                has_backlog = (await partition.commit(self.fields, Batch())).has_backlog
        await self.poll()
        self.is_prepared = True

    async def read_records(self, item_ids: Sequence[str], field_names: Sequence[str] = ()) -> tuple[Records, Ints]:
        """Return the records of all rows, of each field sum and of each item, with the bounds between them."""
        shared, groups = [TOTAL, *field_names], group_ids(item_ids)
        replies = await self._reads.submit(
            *(
                Binary(("HMGET", partition.sums.key, *shared, *(ITEM + item_id for item_id in ids)))
                for partition, ids in zip(self.partitions, groups, strict=True)
            )
        )
        values = [list(map(strip_header, reply)) for reply in replies]
        by_item = dict(zip(chain(*groups), chain(*(each[len(shared) :] for each in values)), strict=True))
        merged = [b"".join(parts) for _, *parts in zip(shared, *values, strict=False)]
        return parse_records([*merged, *map(by_item.__getitem__, item_ids)])
