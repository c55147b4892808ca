"""Writes to users' own keys. A row from before its user's deletion is never stored."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import batched
from random import random
from typing import Any

from dien_core.limits import GUEST
from dien_core.timestamps import get_now_ms
from dien_model.features.text import BEFORE_NAME, BEFORE_VALUE
from dien_store import keys, scripts
from dien_store.connection import Binary, Command, Connection
from dien_store.impression_history import trim_impressions
from dien_store.keys import TIME_DIGITS, Deletion, UserKey, get_user_key

Deletions = dict[str, Deletion]

_SCRIPT_BYTES = 40_000  # of rows in one call, during which Redis serves no other client
_PIPELINE_BYTES = 200_000
_TRIM_BYTES = 2048  # by which a user's impressions grow between compactions, on average
_ROW = re.compile("[^\t\n]*[\t\n]")


def compile_unread_pattern(field_names: Iterable[str]) -> re.Pattern[str]:
    """Match each packed feature of an event that is not in `field_names`."""
    exceptions = "".join(f"(?!{re.escape(name)}{BEFORE_VALUE})" for name in field_names)
    return re.compile(f"{BEFORE_NAME}{exceptions}[^{BEFORE_NAME}]*")


def drop_deleted(rows: list[Any], deletions: Deletions) -> list[Any]:
    def is_deleted(row: Any) -> bool:
        return (user_id := row.get("user_id")) in deletions and deletions[user_id].covers(row["timestamp"])

    return [row for row in rows if not is_deleted(row)] if deletions else rows


def _merge_events(events: list[str], stored: list[str], fields: Collection[str] | None, replace: bool) -> list[str]:
    """Return the events to add, and those to remove after a `-`.

    Events that differ only outside `fields` are kept once, in the latest form that has other features.
    With `replace`, an event replaces the stored ones of its time and item.
    """
    if fields is None and not replace:
        return events
    unread = compile_unread_pattern(() if replace else fields or ())

    def strip_features(event: str) -> str:
        return event if BEFORE_NAME not in event or event[TIME_DIGITS] == BEFORE_NAME else unread.sub("", event)

    forms: dict[str, str] = {}
    for event in (*stored, *events):
        if (plain := strip_features(event)) != event or replace or plain not in forms:
            forms[plain] = event
    kept = {*forms.values(), *(events if replace else ())}
    return [*(f"-{event}" for event in stored if event not in kept), *kept.difference(stored)]


def _encode_events(earliest_event: str, lines: list[str]) -> str:
    """Newest first, as Redis searches a small sorted set from its start."""
    return "\n".join([earliest_event[:TIME_DIGITS], *sorted(lines, reverse=True)])


class UserWriter:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def add_events(
        self, by_user: Mapping[str, list[str]], cap: int, fields: Collection[str] | None, replace: bool
    ) -> Deletions:
        def encode(user_id: str, deletion: Deletion | None = None, stored: list[str] | None = None) -> str:
            events = by_user[user_id]
            lines = [each for each in events if not deletion.covers(int(each[:TIME_DIGITS]))] if deletion else events
            if stored or (len(lines) > 1 and BEFORE_NAME in "".join(lines)):
                lines = _merge_events(lines, stored or [], fields, replace)
            return _encode_events(min(events), lines)

        options = cap, keys.encode_event(keys.get_future_cutoff_ms())
        rows = {user_id: encode(user_id) for user_id in by_user}
        return (await self._write(scripts.ADD_EVENTS, ("events", "profile"), options, rows, encode))[0]

    async def append_rows(self, name: UserKey, by_user: Mapping[str, str], compact: bool = False) -> Deletions:
        """Append joined `encode_impression` rows. With `compact`, they are merged with any stored ones at once."""

        def revise(user_id: str, deletion: Deletion | None, _: object) -> str | None:
            rows = _ROW.findall(by_user[user_id])
            return "".join(row for row in rows if not (deletion and deletion.covers(int(row[:TIME_DIGITS])))) or None

        def is_due(length: int, added: int) -> bool:
            return length > _TRIM_BYTES and random() * _TRIM_BYTES < added

        deletions, lengths = await self._write(scripts.APPEND_ROWS, (name,), ("", ""), by_user, revise)
        due_keys = [
            get_user_key(user_id, name)
            for user_id, length in lengths.items()
            if (length > len(by_user[user_id].encode()) if compact else is_due(length, len(by_user[user_id])))
        ]
        for chunk in batched(due_keys, 100):
            values = await self._connection.run(*(Binary(("GET", key)) for key in chunk))
            trimmed = ((key, old, trim_impressions(old)) for key, old in zip(chunk, values, strict=True) if old)
            await self._connection.run(
                *(("EVAL", scripts.REPLACE_PREFIX, 1, key, old, new) for key, old, new in trimmed if new != old)
            )
        return deletions

    async def put_profiles(self, packed: Mapping[str, str], include_deleted: bool = True) -> None:
        """A profile has no time, so one from a table may be from before its user was deleted."""

        def revise(user_id: str, deletion: Deletion | None, _: object) -> str | None:
            return packed[user_id] if include_deleted or not deletion else None

        await self._write(scripts.PUT_PROFILES, ("profile", "events"), ("", ""), packed, revise)

    async def delete(self, user_id: str) -> None:
        names: list[UserKey] = ["deleted", "events", "shown", "clicked", "converted", "profile"]
        user_keys = [get_user_key(user_id, name) for name in names]
        await self._connection.run(("EVAL", scripts.DELETE_USER, len(user_keys), *user_keys, get_now_ms()))

    async def read_deletions(self, user_ids: Iterable[str]) -> Deletions:
        deletions: Deletions = {}
        for chunk in batched(user_ids, 2000):
            texts = await self._connection.run(*(("GET", get_user_key(user_id, "deleted")) for user_id in chunk))
            deletions |= {user_id: Deletion.parse(text) for user_id, text in zip(chunk, texts, strict=True) if text}
        return deletions

    async def _write(
        self,
        script: str,
        names: Sequence[UserKey],
        options: tuple[Any, Any],
        rows: Mapping[str, str],
        revise: Callable[[str, Deletion | None, list[str]], str | None],
    ) -> tuple[Deletions, dict[str, int]]:
        """Run `script` until it has accepted each user's rows. Return the deletions and each user's result."""
        deletions, results = Deletions(), dict[str, int]()
        pending = {user_id: ("", text) for user_id, text in rows.items() if user_id != GUEST}

        def build_command(user_ids: list[str]) -> Command:
            user_keys = [get_user_key(user_id, name) for user_id in user_ids for name in ("deleted", *names)]
            arguments = [text for user_id in user_ids for text in pending.pop(user_id)]
            return "EVAL", script, len(user_keys), *user_keys, *options, *arguments

        while pending:
            calls = list(self._group_users(pending))
            for pipeline in batched(calls, 256 if self._connection.is_sharded else _PIPELINE_BYTES // _SCRIPT_BYTES):
                replies = await self._connection.run(*map(build_command, pipeline))
                for user_ids, reply in zip(pipeline, replies, strict=True):
                    for user_id, result in zip(user_ids, reply, strict=True):
                        if isinstance(result, int):
                            results[user_id] = result
                            continue
                        deletion, *stored = result.split("\n")
                        if deletion:
                            deletions[user_id] = Deletion.parse(deletion)
                        if (text := revise(user_id, deletions.get(user_id), stored)) is not None:
                            pending[user_id] = result, text
        return deletions, results

    def _group_users(self, pending: Mapping[str, tuple[str, str]]) -> Iterator[list[str]]:
        """Yield the users of each script call. On a sharded server, a call may touch only one user's slot."""
        user_ids, size, max_size = [], 0, 0 if self._connection.is_sharded else _SCRIPT_BYTES
        for user_id, (state, rows) in pending.items():
            user_ids.append(user_id)
            if (size := size + len(state) + len(rows) + 100) > max_size:
                yield user_ids
                user_ids, size = [], 0
        if user_ids:
            yield user_ids
