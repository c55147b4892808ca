"""The entry point to all that Redis holds: users, the catalogue, counts, the journal and the load state."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dien_core.limits import GUEST
from dien_model.counts.incremental import NO_ROWS
from dien_store import metrics
from dien_store.catalogue import Catalogue
from dien_store.coalescer import Coalescer
from dien_store.connection import Binary, Connection
from dien_store.counts import Counts
from dien_store.feedback import Feedback
from dien_store.journal import Journal
from dien_store.keys import LOADED, UserKey, get_user_key
from dien_store.load_state import IS_LOADED, LoadState
from dien_store.user_writes import Deletions, UserWriter

_IS_LOADED = "HEXISTS", LOADED, IS_LOADED
_OTHER_KEYS: tuple[UserKey, ...] = "profile", "shown", "clicked", "converted"


class UserRecord(NamedTuple):
    events: list[str]  # oldest first
    profile: str = ""  # packed
    shown: bytes = b""  # for `parse_recent_impressions`, as are the next two
    clicked: bytes = b""
    converted: bytes = b""


class Store:
    def __init__(self, connection: Connection) -> None:
        self._reads = Coalescer(connection.read)
        self.users, self.catalogue = UserWriter(connection), Catalogue(connection, self._reads)
        self.contents, self.journal = LoadState(connection), Journal(connection, self.users)
        self.counts = Counts(connection, self._reads, self.catalogue, self.contents)

    async def add_events(self, by_user: Mapping[str, list[str]], replace: bool = False) -> Deletions:
        """Add `encode_event` rows. With `replace`, each replaces the stored ones of its time and item."""
        await self.contents.read()
        return await self.users.add_events(by_user, self.contents.cap, self.contents.event_fields, replace)

    async def append_feedback(self, feedback: Feedback, journal_entry: bytes) -> None:
        """Append a batch for the aggregators and for `collect`, in one round trip."""
        if row_count := len(feedback.time_N):
            command = self.journal.build_append(journal_entry, row_count)
            replies = await self.counts.append(await self.counts.build_rows(feedback), feedback.item_ids, command)
            metrics.JOURNAL_DROPS.inc(replies[0])

    async def get_user(self, user_id: str, latest: int = 0, names: Sequence[UserKey] = _OTHER_KEYS) -> UserRecord:
        """Read the `latest` events, or all for 0, and the other keys in `names`."""
        if self.contents.lost:
            raise self.contents.mark_lost()
        if user_id == GUEST:
            return UserRecord([])
        commands = [Binary(("GET", get_user_key(user_id, name))) for name in names]
        events, *values = await self._reads.submit(("ZRANGE", get_user_key(user_id, "events"), -latest, -1), *commands)
        if not events and self.contents.loaded and not (await self._reads.submit(_IS_LOADED))[0]:
            raise self.contents.mark_lost()
        found: dict[str, Any] = {name: value for name, value in zip(names, values, strict=True) if value}
        return UserRecord(events, found.pop("profile", b"").decode(), **found)

    async def put_items(self, packed: Mapping[str, str]) -> None:
        self.counts.require_capacity()
        await self.catalogue.put(packed)
        await self.counts.append(NO_ROWS, packed)

    async def delete_item(self, item_id: str) -> None:
        await self.catalogue.delete(item_id)
        await self.counts.append(NO_ROWS, [item_id])
