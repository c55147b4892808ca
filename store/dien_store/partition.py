"""One partition of the items: its stream of pending rows, and the transaction that counts a batch.

A transaction commits only if the partition's state is the one that it read. So any process may run one at any time,
and a row is counted once whichever process dies.
"""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import batched
from secrets import token_hex
from typing import Any

import numpy as np
from pydantic import BaseModel

from dien_core.limits import DAY_MS
from dien_core.offload import run_in_thread_if
from dien_core.timestamps import get_now_ms
from dien_model.counts.decay import UNVERIFIED
from dien_model.counts.incremental import NO_ROWS, Rows, count_rows, hash_strings, join_rows, reweight_rows
from dien_store.catalogue import Catalogue
from dien_store.connection import Binary, Command, Connection
from dien_store.fingerprints import Fingerprints
from dien_store.sums import ITEM, Sums, group_increments

# These bound a transaction, during which Redis serves no other client.
_MAX_ITEMS, _MAX_ROWS, _MAX_ENTRIES = 3000, 30_000, 500
_MAX_INLINE_ROWS = 500  # counted on the event loop
_SWEEP_INTERVAL_MS = 3_600_000  # of the watermark

# KEYS: the state, then each command's key. ARGV: the expected state, then each command's length, name and arguments.
_COMMIT = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
local at = 2
for n = 2, #KEYS do
    redis.call(ARGV[at + 1], KEYS[n], unpack(ARGV, at + 2, at + ARGV[at]))
    at = at + ARGV[at] + 1
end
return 1
"""


class State(BaseModel):
    revision: str = ""
    fields: list[str] = []  # the counted fields
    ready_fields: list[str] = []  # those for which every item has been assigned
    watermark_ms: int = 0  # the latest row's time, never in the future
    swept_ms: int = 0  # the watermark at the last expiry of fingerprints
    scanned_day: int = 0  # when the last scan of the sums ended. A scan removes idle sums, and reassigns the items
    scan_cursor: int = 0

    @classmethod
    def parse(cls, text: str | None) -> "State":
        return cls.model_validate_json(text or "{}")


@dataclass
class Batch:
    rows: Rows = field(default_factory=NO_ROWS.copy)
    id_of_hash: Mapping[int, str] = field(default_factory=dict)  # has the items of `rows`
    changed_ids: Collection[str] = ()  # items whose features have changed
    records: Mapping[str, bytes] = field(default_factory=dict)  # the first sums of items that have none
    commands: Collection[Command] = ()  # first in the transaction, as a full Redis allows writes after a removal
    clock_ms: int = 0  # from which fingerprints are kept, if later than the watermark


@dataclass
class Outcome:
    new_rows: Rows = field(default_factory=NO_ROWS.copy)
    unverified_rows: Rows = field(default_factory=NO_ROWS.copy)
    has_backlog: bool = False


def index_by_hash(item_ids: Collection[str]) -> dict[int, str]:
    return dict(zip(hash_strings(list(item_ids)).tolist(), item_ids, strict=True))


class Partition:
    def __init__(self, connection: Connection, catalogue: Catalogue, prefix: str) -> None:
        self._connection, self._lock, self._entry_limit = connection, asyncio.Lock(), 16
        self.prefix, self.state_key, self.pending_key = prefix, f"{prefix}:state", f"{prefix}:pending"
        self.sums, self.fingerprints = Sums(connection, catalogue, prefix), Fingerprints(connection, prefix)

    def build_append(self, rows: bytes, item_ids: list[str]) -> Command:
        """An entry without rows says that the items' features have changed."""
        return "XADD", self.pending_key, "*", "rows", rows, "items", "\n".join(item_ids)

    async def count_pending(self, fields: Collection[str]) -> Outcome:
        """Count one batch of the stream, and go on assigning items to `fields` that are new."""
        async with self._lock:
            page = Binary(("XRANGE", self.pending_key, "-", "+", "COUNT", self._entry_limit))
            text, entries = await self._connection.run(("GET", self.state_key), page)
            if not (entries or set(fields).difference(State.parse(text).ready_fields)):
                return Outcome()
            item_ids, changed_ids, chunks = set[str](), set[str](), []
            for _, entry in entries:
                (item_ids if entry[b"rows"] else changed_ids).update(entry[b"items"].decode().split("\n"))
                chunks.append(entry[b"rows"])
                if len(item_ids) + len(changed_ids) >= _MAX_ITEMS:
                    break
            rows, has_backlog = join_rows(*chunks), len(chunks) < len(entries) or len(entries) == self._entry_limit
            self._entry_limit = max(min(len(chunks) * _MAX_ROWS // 2 // max(len(rows), 1), _MAX_ENTRIES), 2)
            next_id = increment_stream_id(entries[len(chunks) - 1][0].decode() if chunks else "0-0")
            trim = "XTRIM", self.pending_key, "MINID", next_id
            outcome = await self._commit(text, fields, Batch(rows, index_by_hash(item_ids), changed_ids, {}, [trim]))
            if outcome:
                outcome.has_backlog |= has_backlog
            return outcome or Outcome(has_backlog=True)

    async def commit(self, fields: Collection[str], batch: Batch) -> Outcome:
        async with self._lock:
            while not (outcome := await self._commit(await self._read_state(), fields, batch)):
                pass
            return outcome

    async def load(self, fields: Collection[str], rows: Rows, id_of_hash: Mapping[int, str]) -> int:
        """Count all of a table's `rows` in this partition. Return how many were too old to be told from repeats."""
        async with self._lock:  # a day's checksum needs all its rows at once
            await self.fingerprints.read_buckets(rows)
            rows, unverified_count = join_rows(*self.fingerprints.split_expired(rows)), 0
        order_N = rows["time"].argsort()
        for first in range(0, len(rows), _MAX_ROWS):
            period = rows.take(order_N[first : first + _MAX_ROWS])
            share_N = np.unique(period["item"], return_inverse=True)[1] // _MAX_ITEMS
            for share in range(share_N.max() + 1):
                # These fingerprints are kept by the wall clock, so that files may come in any order.
                batch = Batch(period.compress(share_N == share), id_of_hash, clock_ms=get_now_ms())
                unverified_count += len((await self.commit(fields, batch)).unverified_rows)
        self.fingerprints.evict_cache(0)
        return unverified_count

    async def clear_unverified(self) -> None:
        cursor, is_done = 0, False
        while not is_done:
            state = State.parse(text := await self._read_state())
            next_cursor, _, items = await self.sums.scan(cursor)
            if await self._send(text, state, await self.sums.add(self.sums.cancel_unverified(items), (), state.fields)):
                cursor, is_done = next_cursor, not next_cursor

    async def _read_state(self) -> str | None:
        text: str | None = (await self._connection.run(("GET", self.state_key)))[0]
        return text

    async def _commit(self, text: str | None, fields: Collection[str], batch: Batch) -> Outcome | None:
        """Return None if another process has committed since the state was `text`."""
        state, outcome, rows, now = State.parse(text), Outcome(), batch.rows, get_now_ms()
        state.watermark_ms = int(rows["time"].max(initial=state.watermark_ms, where=rows["time"] <= now))
        if state.watermark_ms >= state.swept_ms + _SWEEP_INTERVAL_MS:
            # By the watermark of the previous sweep, so that one jump in time expires nothing. It commits by itself.
            removals, has_more = await self.fingerprints.expire(state.swept_ms)
            state.swept_ms = state.swept_ms if has_more else state.watermark_ms
            await self._send(text, state, removals)
            return None

        commands, changed_ids = list(batch.commands), batch.changed_ids
        if not set(fields) <= set(state.fields):
            state.fields, state.scan_cursor, state.scanned_day = sorted({*fields, *state.fields}), 0, 0
        if state.scanned_day < now // DAY_MS:
            state.scan_cursor, removals, items = await self.sums.scan(state.scan_cursor)
            commands, changed_ids, outcome.has_backlog = commands + removals, {*changed_ids, *items}, True
            if not state.scan_cursor:
                state.ready_fields, state.scanned_day, outcome.has_backlog = state.fields, now // DAY_MS, False

        def count_batch() -> dict[str, bytes]:
            current, unverified = self.fingerprints.split_expired(rows)
            outcome.new_rows, changed, increments = count_rows(current, self.fingerprints.find_known)
            clock_ms, outcome.unverified_rows = max(batch.clock_ms, state.watermark_ms), unverified
            commands.extend(self.fingerprints.build_writes(changed, outcome.new_rows, clock_ms))
            markers = reweight_rows(unverified, UNVERIFIED, unverified["weight"])
            return group_increments(join_rows(increments, markers), batch.id_of_hash)

        existing = await self.sums.read([ITEM + item_id for item_id in batch.records])
        added = {item_id: records for item_id, records in batch.records.items() if ITEM + item_id not in existing}
        if len(rows):
            await self.fingerprints.read_buckets(rows)
            added = await run_in_thread_if(len(rows) > _MAX_INLINE_ROWS, count_batch)
        commands += await self.sums.add(added, changed_ids, state.fields)
        return outcome if await self._send(text, state, commands) else None

    async def _send(self, text: str | None, state: State, commands: list[Command]) -> bool:
        command_keys, arguments, state.revision = [], list[Any](), token_hex(8)
        for name, key, *values in (*commands, ("SET", self.state_key, state.model_dump_json())):
            for chunk in batched(values, 4000) if values else [()]:  # Lua's stack holds 8,000 values
                command_keys.append(key)
                arguments += len(chunk) + 1, name, *chunk
        command = "EVAL", _COMMIT, len(command_keys) + 1, self.state_key, *command_keys, text or "", *arguments
        return bool((await self._connection.run(command))[0])


def increment_stream_id(entry_id: str) -> str:
    milliseconds, sequence = entry_id.split("-")
    return f"{milliseconds}-{int(sequence) + 1}"
