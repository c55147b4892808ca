"""One partition's decayed sums: of each item, of each value of a counted field, and of all rows.

A field's sums are those of the items that the catalogue gives its value now, as in `dien score`. A value in Redis is
the day of its last write, the names of an item's field sums, one a line, and then a zero byte and the records.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, pairwise

import numpy as np

from dien_core.arrays import Ints
from dien_core.limits import DAY_MS
from dien_core.offload import run_in_thread_if
from dien_core.timestamps import get_now_ms
from dien_model.counts.decay import EVERY_HALF_LIFE, MINUTE_MS, RECORD, UNVERIFIED, Records, compact_records
from dien_model.counts.incremental import Rows
from dien_model.features.fields import compute_count_key
from dien_model.features.text import unpack_features
from dien_store import keys
from dien_store.catalogue import Catalogue
from dien_store.connection import Binary, Command, Connection

TOTAL, ITEM = "all", "item:"  # the names in the hash of sums, besides those of `format_field`


def format_field(name: str, count_key: int) -> str:
    return f"field:{name}:{count_key}"


def strip_header(value: bytes | None) -> bytes:
    return value.partition(b"\0")[2] if value else b""


def parse_records(values: Sequence[bytes]) -> tuple[Records, Ints]:
    """Return the records of all `values`, and the bounds between the values."""
    return np.frombuffer(b"".join(values), RECORD), np.cumsum([0, *map(len, values)]) // RECORD.itemsize


def _compact(records: Records, key_N: Ints, key_count: int) -> list[bytes]:
    records, bounds = compact_records(records, key_N, key_count, get_now_ms() // MINUTE_MS, keys.UNCOMPACTED_MINUTES)
    data = records.tobytes()
    return [data[start:end] for start, end in pairwise((bounds * RECORD.itemsize).tolist())]


def _compact_values(values: list[bytes]) -> list[bytes]:
    records, bounds = parse_records(values)
    return _compact(records, np.repeat(np.arange(len(values)), np.diff(bounds)), len(values))


def _negate(value: bytes, kind: int | None = None) -> bytes:
    """Return the records that cancel those of `value`, or those of one `kind`."""
    records = np.frombuffer(value, RECORD)
    records = records.copy() if kind is None else records.compress(records["kind"] == kind)
    records["weight"] *= -1
    return records.tobytes()


def group_increments(rows: Rows, id_of_hash: Mapping[int, str]) -> dict[str, bytes]:
    """Return the records that `rows` add to each item."""
    records, (hash_I, item_N) = np.empty(len(rows), RECORD), np.unique(rows["item"], return_inverse=True)
    records["minute"], records["half_life"] = rows["time"] // MINUTE_MS, EVERY_HALF_LIFE
    records["kind"], records["weight"] = rows["kind"], rows["weight"]
    return dict(zip(map(id_of_hash.__getitem__, hash_I.tolist()), _compact(records, item_N, len(hash_I)), strict=True))


class Sums:
    def __init__(self, connection: Connection, catalogue: Catalogue, prefix: str) -> None:
        self._connection, self._catalogue, self.key = connection, catalogue, f"{prefix}:sums"

    async def read(self, names: Collection[str]) -> dict[str, bytes]:
        """Return the values that exist."""
        [values] = await self._connection.run(Binary(("HMGET", self.key, *names))) if names else [[]]
        return {name: value for name, value in zip(names, values, strict=True) if value}

    async def add(self, added: Mapping[str, bytes], changed_ids: Iterable[str], fields: Sequence[str]) -> list[Command]:
        """Return the commands that add records to items, and reassign `changed_ids` to their fields."""
        stored = await self.read([ITEM + item_id for item_id in {*added, *changed_ids}])
        stale_ids = [each for each in added if ITEM + each not in stored]
        assigned = await self._read_fields(stale_ids + [each for each in changed_ids if ITEM + each in stored], fields)
        parts, headers = defaultdict[str, list[bytes]](list), dict[str, list[str]]()
        for item_id in added.keys() | assigned.keys():
            header, _, records = stored.get(name := ITEM + item_id, b"").partition(b"\0")
            before = header.decode().split("\n")[1:]
            after = assigned.get(item_id, before)
            if item_id in added or after != before:
                headers[name] = after
                for target in (name, TOTAL, *after):
                    parts[target].append(added.get(item_id, b""))
                for target in {*before} ^ {*after}:
                    parts[target].append(records if target in after else _negate(records))
        stored |= await self.read(parts.keys() - headers.keys())
        values = [b"".join([strip_header(stored.get(name)), *records]) for name, records in parts.items()]
        values, today = await run_in_thread_if(len(values) > 300, _compact_values, values), str(get_now_ms() // DAY_MS)
        encoded = (
            (name, "\n".join([today, *headers.get(name, ())]).encode() + b"\0" + records)
            for name, records in zip(parts, values, strict=True)
        )
        return [("HSET", self.key, *chain.from_iterable(encoded))] if parts else []

    async def scan(self, cursor: int) -> tuple[int, list[Command], dict[str, bytes]]:
        """Read one page. Return the next cursor, the commands that remove idle sums, and the other items' records."""
        [(cursor, page)] = await self._connection.run(Binary(("HSCAN", self.key, cursor, "COUNT", 1000)))
        first_day, commands, items = (get_now_ms() - 1000 * keys.IDLE_SECONDS) // DAY_MS, list[Command](), {}
        for name, value in page.items():
            if int(value.partition(b"\0")[0].split()[0]) < first_day:
                commands.append(("HDEL", self.key, name))
            elif name.startswith(ITEM.encode()):
                items[name.decode().removeprefix(ITEM)] = strip_header(value)
        return cursor, commands, items

    @staticmethod
    def cancel_unverified(items: Mapping[str, bytes]) -> dict[str, bytes]:
        return {item_id: records for item_id, value in items.items() if (records := _negate(value, UNVERIFIED))}

    async def _read_fields(self, item_ids: list[str], fields: Sequence[str]) -> dict[str, list[str]]:
        """Return, for each item, the names of the field sums that it adds to."""
        names: list[list[str]] = [] if fields else [[]] * len(item_ids)
        while len(names) < len(item_ids):
            for packed in await self._catalogue.read(item_ids[len(names) :], in_background=True):
                features = unpack_features(packed or "")
                count_keys = ((name, compute_count_key(features.get(name, ""))) for name in fields)
                names.append([format_field(name, key) for name, key in count_keys if key])
        return dict(zip(item_ids, names, strict=True))
