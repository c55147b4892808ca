"""The counts of release 52c5c35, which lay in the catalogue's slot. `serve` and `load` import them once."""

from collections.abc import AsyncIterator
from hashlib import blake2b
from itertools import batched

import numpy as np
import orjson

from dien_core.arrays import Ints
from dien_model.counts.decay import CLICK, EVENT, IMPRESSION, MINUTE_MS, RECORD
from dien_model.counts.incremental import Rows
from dien_store import keys
from dien_store.connection import Binary, Connection
from dien_store.feedback import Feedback

_COUNTS, _SEEN = f"{keys.CATALOGUE}:counts:", f"{keys.CATALOGUE}:seen:"
_ITEM_COUNTS, _OTHER_NAMES = f"{_COUNTS}item:", ("item-fields", "daily", "daily:before", "seen:0", "seen:1", "seen:2")
_IMPORTED_SPANS = f"{keys.CATALOGUE}:imported"  # by kind, the first and last time that the release had counted
_GRACE_SECONDS = 7 * 86_400  # for which the old keys stay: for workers of the release, and to recognise repeats
_SCAN = "return redis.call('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', '2000')"  # its key selects a cluster's node


class ReleasedCounts:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._spans = connection, list[list[int]]()

    async def read_pending_sums(self) -> AsyncIterator[dict[str, bytes]]:
        """Yield items' records, and then mark all as imported."""
        run = self._connection.run
        spans, total = await run(("GET", _IMPORTED_SPANS), Binary(("GET", f"{_COUNTS}all")))
        if spans or not total:
            self._spans = orjson.loads(spans or "[]")
            return
        records, self._spans = np.frombuffer(total, RECORD), []
        for kind in (IMPRESSION, CLICK, EVENT):
            times = (MINUTE_MS * records["minute"][records["kind"] == kind].astype(np.int64)).tolist()
            self._spans.append([min(times), max(times) + MINUTE_MS] if times else [0, 0])
        found, cursor = set[str](), ""
        while cursor != "0":
            [(cursor, page)] = await run(("EVAL", _SCAN, 1, keys.ITEMS, cursor or 0, f"{_COUNTS}*"))
            found.update(page)
        for chunk in batched((key for key in found if key.startswith(_ITEM_COUNTS)), 2000):
            [values] = await run(Binary(("MGET", *chunk)))
            yield {key.removeprefix(_ITEM_COUNTS): value for key, value in zip(chunk, values, strict=True) if value}
        for chunk in batched([*found, *(f"{keys.CATALOGUE}:{name}" for name in _OTHER_NAMES)], 1000):
            await run(*(("EXPIRE", key, _GRACE_SECONDS) for key in chunk))
        await run(("SET", _IMPORTED_SPANS, orjson.dumps(self._spans), "NX"))

    async def drop_counted(self, feedback: Feedback, kind: int, index_N: Ints, rows: Rows) -> Rows:
        """Return those of the `rows`, which lie at `index_N` in `feedback`, that the imported sums do not include."""
        (first, end), time_N = self._spans[kind] if kind < len(self._spans) else (0, 0), rows["time"]
        if not (end and (counted_N := (first <= time_N) & (time_N < end)).any()):
            return rows
        has_seen, floor = await self._connection.run(
            ("EXISTS", f"{_SEEN}{kind}"), ("HGET", f"{_COUNTS}state", f"floor:{kind}")
        )
        for chunk in batched(np.flatnonzero(counted_N & (time_N >= int(floor or 0)) & bool(has_seen)).tolist(), 5000):
            users, items, features = feedback.user_ids, feedback.item_ids, feedback.identities or ()
            texts = (f"{users[n]}\n{items[n] or features[n]}" for n in index_N[list(chunk)].tolist())
            pairs = b"".join(blake2b(text.encode(), digest_size=8).digest() for text in texts)
            fingerprints = (np.frombuffer(pairs, "<u8") + time_N[list(chunk)].astype("<u8")).view("V8").tolist()
            [scores] = await self._connection.run(("ZMSCORE", f"{_SEEN}{kind}", *fingerprints))
            counted_N[list(chunk)] = [score is not None for score in scores]
        return rows.compress(~counted_N)
