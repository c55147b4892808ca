"""Items' features, and a stream of the ids that changed."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from dien_store import keys, scripts
from dien_store.coalescer import Coalescer
from dien_store.connection import Connection

_BATCH_ITEMS, _BATCH_BYTES = 1000, 100_000  # in one script call
_MAX_CHANGES = 30


def _split_items(packed: Mapping[str, str]) -> Iterator[dict[str, str]]:
    batch, size = {}, 0
    for item_id, text in packed.items():
        batch[item_id] = text
        if (size := size + len(text) + _BATCH_BYTES // _BATCH_ITEMS) >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


class Catalogue:
    def __init__(self, connection: Connection, reads: Coalescer) -> None:
        self._connection, self._reads = connection, reads

    async def put(self, packed: Mapping[str, str]) -> None:
        for batch in _split_items(packed):
            await self._change("\n".join(batch), "HSET", *chain.from_iterable(batch.items()))

    async def delete(self, item_id: str) -> None:
        await self._change(item_id, "HDEL", item_id)

    async def _change(self, *arguments: str) -> None:
        await self._connection.run(("EVAL", scripts.CHANGE_ITEMS, 2, keys.ITEMS, keys.ITEM_CHANGES, *arguments))

    async def read(self, ids: Sequence[str], in_background: bool = False) -> list[str | None]:
        """Return the packed features, or None, of as many of the first `ids` as one short command reads."""
        command = "EVAL", scripts.READ_ITEMS, 1, keys.ITEMS, *ids[:_BATCH_ITEMS]
        packed: list[str | None] = (await (self._connection.run if in_background else self._reads.submit)(command))[0]
        return packed

    async def read_changes(self, cursor: str | None) -> tuple[str | None, list[str] | None]:
        """Return the latest cursor, and the ids that changed after `cursor`: None if those are no longer known."""
        stream, run = keys.ITEM_CHANGES, self._connection.run
        if cursor:
            length, changes = await run(("XLEN", stream), ("XRANGE", stream, f"({cursor}", "+", "COUNT", _MAX_CHANGES))
            if length and not changes:
                return cursor, []
            if 0 < len(changes) < _MAX_CHANGES and (await run(("XRANGE", stream, cursor, cursor)))[0]:
                return changes[-1][0], list(chain.from_iterable(change["ids"].split("\n") for _, change in changes))
        [newest] = await run(("XREVRANGE", stream, "+", "-", "COUNT", 1))
        return (newest[0][0], None) if newest else (None, None if cursor else [])
