"""The rows that the service has accepted, until `dien collect` takes them. An entry is one request's batch.

A collector claims the oldest entries, writes them, and then releases them. Until then every collector gets the same
claim, so one that is killed loses nothing and doubles nothing.
"""

import zlib
from itertools import chain
from random import choice
from typing import Any, Literal, NamedTuple

import orjson

from dien_store import keys
from dien_store.connection import Binary, Command, Connection
from dien_store.partition import increment_stream_id
from dien_store.user_writes import UserWriter, drop_deleted

Kind = Literal["events", "impressions"]

MAX_BYTES = 256 << 20  # compressed, divided equally among the partitions
IDLE_SECONDS = 30 * 86_400  # without a collector, after which a partition's entries expire
CLAIM_BYTES = 2 << 20
_PAGE_ENTRIES = 50

# KEYS: the stream and its state. ARGV: the entry, its row count and the limit. Returns the number of rows lost.
_APPEND = f"""
local lost = 0
if redis.call('EXISTS', KEYS[1]) == 0 then
    lost = tonumber(redis.call('HGET', KEYS[2], 'rows') or 0)
    redis.call('HSET', KEYS[2], 'bytes', '0', 'rows', '0')
end
if tonumber(redis.call('HGET', KEYS[2], 'bytes') or 0) < tonumber(ARGV[3]) then
    local id = redis.call('XADD', KEYS[1], '*', 'rows', ARGV[1], 'count', ARGV[2])
    redis.call('HINCRBY', KEYS[2], 'rows', ARGV[2])
    if redis.call('HINCRBY', KEYS[2], 'bytes', #ARGV[1]) == #ARGV[1] then
        redis.call('HSET', KEYS[2], 'since', id)
        redis.call('EXPIRE', KEYS[1], '{IDLE_SECONDS}')
    end
else lost = tonumber(ARGV[2]) end
if lost > 0 then redis.call('HINCRBY', KEYS[2], 'lost', lost) end
return lost
"""
# KEYS as above. ARGV: the id after the claim's last, and the claim's bytes and rows, negated.
_RELEASE = f"""
if redis.call('XTRIM', KEYS[1], 'MINID', ARGV[1]) == 0 then return end
local oldest = redis.call('XRANGE', KEYS[1], '-', '+', 'COUNT', '1')[1]
if not oldest then return redis.call('HDEL', KEYS[2], 'bytes', 'rows', 'since') end
redis.call('HINCRBY', KEYS[2], 'bytes', ARGV[2])
redis.call('HINCRBY', KEYS[2], 'rows', ARGV[3])
redis.call('HSET', KEYS[2], 'since', oldest[1])
redis.call('EXPIRE', KEYS[1], '{IDLE_SECONDS}')
"""
# ARGV: the expected claim and the next, either of which may be empty. DEL comes first, for a full Redis.
_SWAP_CLAIM = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return end
redis.call('DEL', KEYS[1])
if ARGV[2] ~= '' then redis.call('SET', KEYS[1], ARGV[2]) end
"""
_TAKE_LOST = "local lost = redis.call('HGET', KEYS[1], 'lost') redis.call('HDEL', KEYS[1], 'lost') return lost"


class Claim(NamedTuple):
    name: str
    is_last: bool  # whether it took all that the journal held
    rows: dict[Kind, list[dict[str, Any]]]
    text: str  # as stored: the name, and each stream's last id, bytes and rows


def encode_entry(kind: Kind, columns: dict[str, list[Any]]) -> bytes:
    return zlib.compress(orjson.dumps([kind, columns]), 1)


def _decode_entry(payload: bytes) -> tuple[Kind, list[dict[str, Any]]]:
    kind, batch = orjson.loads(zlib.decompress(payload))
    if isinstance(batch, list):  # release 52c5c35 wrote rows
        return kind, batch
    rows = (zip(batch, values, strict=True) for values in zip(*batch.values(), strict=True))
    return kind, [{name: value for name, value in row if value is not None} for row in rows]


class Journal:
    def __init__(self, connection: Connection, users: UserWriter) -> None:
        self._connection, self._users = connection, users
        self._streams = [f"{prefix}:journal" for prefix in keys.get_partition_prefixes()]

    def build_append(self, entry: bytes, row_count: int) -> Command:
        stream = choice(self._streams)
        return "EVAL", _APPEND, 2, stream, f"{stream}:state", entry, row_count, MAX_BYTES // len(self._streams)

    async def claim(self, name: str) -> Claim | None:
        """Return the unreleased claim, or a new one called `name`. Deleted users' rows are left out."""
        own_text, is_last = "", False
        while not (text := (await self._connection.run(("GET", keys.COLLECT_CLAIM)))[0]):
            extents, budget = {}, CLAIM_BYTES
            for stream in (f"{keys.CATALOGUE}:journal", *self._streams):  # the first is that of release 52c5c35
                if budget > 0 and (entries := await self._read_entries(stream, "+", budget)):
                    size = sum(len(entry[b"rows"]) for _, entry in entries)
                    row_count = sum(int(entry.get(b"count", 0)) for _, entry in entries)
                    extents[stream], budget = (entries[-1][0].decode(), size, row_count), budget - size
            if not extents:
                return None
            own_text, is_last = orjson.dumps([name, extents]).decode(), budget > 0
            await self._connection.run(("EVAL", _SWAP_CLAIM, 1, keys.COLLECT_CLAIM, "", own_text))

        name, extents = orjson.loads(text)
        rows: dict[Kind, list[dict[str, Any]]] = {"events": [], "impressions": []}
        for stream, (last_id, size, _) in extents.items():
            payloads = [entry[b"rows"] for _, entry in await self._read_entries(stream, last_id, size)]
            if sum(map(len, payloads)) < size:  # its release has begun, so its files are written
                return Claim(name, False, {}, text)
            for kind, batch in map(_decode_entry, payloads):
                rows[kind] += batch
        deletions = await self._users.read_deletions({row.get("user_id") or "" for row in chain(*rows.values())})
        rows = {kind: drop_deleted(batch, deletions) for kind, batch in rows.items()}
        return Claim(name, is_last and text == own_text, rows, text)

    async def release(self, claim: Claim) -> None:
        await self._connection.run(
            *(
                ("EVAL", _RELEASE, 2, stream, f"{stream}:state", increment_stream_id(last_id), -size, -row_count)
                for stream, (last_id, size, row_count) in orjson.loads(claim.text)[1].items()
            )
        )
        await self._connection.run(("EVAL", _SWAP_CLAIM, 1, keys.COLLECT_CLAIM, claim.text, ""))

    async def take_lost_count(self) -> int:
        """Return the number of rows that were dropped or have expired since the last call."""
        replies = await self._connection.run(*(("EVAL", _TAKE_LOST, 1, f"{stream}:state") for stream in self._streams))
        return sum(int(lost or 0) for lost in replies)

    async def _read_entries(self, stream: str, last_id: str, max_bytes: int) -> list[tuple[bytes, dict[bytes, bytes]]]:
        entries, start = [], "-"
        while max_bytes > 0:
            [page] = await self._connection.run(Binary(("XRANGE", stream, start, last_id, "COUNT", _PAGE_ENTRIES)))
            entries += page
            if len(page) < _PAGE_ENTRIES:
                break
            start, max_bytes = f"({page[-1][0].decode()}", max_bytes - sum(len(entry[b"rows"]) for _, entry in page)
        return entries
