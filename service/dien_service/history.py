"""A user's rows as one model sees them at one time: the same that `dien score` takes from the tables."""

from bisect import bisect_left
from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np
from numba import njit, types
from numpy.typing import NDArray

from dien_core.arrays import Codes, Ints, Mask
from dien_core.ids import ID_END, JoinedIds, join_ids, split_ids
from dien_model.counts.decay import MINUTE_MS
from dien_model.counts.user import MAX_USER_IMPRESSIONS, UserImpressions
from dien_model.features.schema import Schema
from dien_model.features.text import BEFORE_NAME, BEFORE_VALUE
from dien_store import keys
from dien_store.impression_history import parse_recent_impressions
from dien_store.keys import TIME_DIGITS
from dien_store.store import Store, UserRecord
from dien_store.user_writes import compile_unread_pattern

_NO_ROWS: tuple[JoinedIds, Ints, Mask, bool] = b"", np.zeros(0, np.int64), np.zeros(0, bool), True
_ID_END, _BEFORE_NAME, _ZERO = ord(ID_END), ord(BEFORE_NAME), ord("0")


@njit((types.Bytes(types.uint8, 1, "C", readonly=True), types.int64[::1], types.uint8[::1]), cache=True)
def _split_events(text: bytes, times_T: Ints, ids: NDArray[np.uint8]) -> int:
    offset, size = 0, 0
    for t in range(len(times_T)):
        time, is_id = 0, True
        for digit in range(offset, offset + TIME_DIGITS):
            time = 10 * time + text[np.uintp(digit)] - _ZERO
        times_T[t], offset = time, offset + TIME_DIGITS
        while text[np.uintp(offset)] != _ID_END:
            if text[np.uintp(offset)] == _BEFORE_NAME:
                is_id = False
            ids[np.uintp(size)] = text[np.uintp(offset)]
            size, offset = size + is_id, offset + 1
        ids[size], size, offset = _ID_END, size + 1, offset + 1
    return size


def parse_events(events: list[str]) -> tuple[JoinedIds, Ints, list[str] | None]:
    """Return the events' item ids and times, and their packed features if any has some."""
    text, times_T = join_ids(events), np.empty(len(events), np.int64)
    size = _split_events(text, times_T, ids := np.empty(len(text), np.uint8))
    if _BEFORE_NAME not in text:
        return ids[:size].tobytes(), times_T, None
    return ids[:size].tobytes(), times_T, ["".join(event.partition(BEFORE_NAME)[1:]) for event in events]


class History(NamedTuple):
    user: UserRecord
    events: list[str]
    now: int
    is_truncated: bool  # Redis may have dropped older events that the model would read


class RecentImpressions(NamedTuple):
    """A user's latest impressions and conversions before a cutoff."""

    item_ids: JoinedIds  # of the impressions, then of the conversions
    times_I: Ints
    clicked_I: Mask
    conversion_times_V: Ints
    is_complete: bool

    @classmethod
    def parse(cls, user: UserRecord, cutoff: int) -> Self:
        limits = cutoff * MINUTE_MS, MAX_USER_IMPRESSIONS
        ids, times_I, clicked_I, complete = parse_recent_impressions(user.shown, *limits) if user.shown else _NO_ROWS
        converted = parse_recent_impressions(user.converted, *limits) if user.converted else _NO_ROWS
        return cls(ids + converted[0], times_I, clicked_I, converted[1], complete and converted[3])

    def with_codes(self, items_NS: Codes) -> UserImpressions:
        count = len(self.times_I)
        return UserImpressions(
            items_NS[:count], self.times_I, self.clicked_I, items_NS[count:], self.conversion_times_V
        )


class Histories:
    def __init__(self, store: Store, schema: Schema, event_fields: Collection[str]) -> None:
        self._store, self._schema, counting = store, schema, schema.counting
        needs: dict[keys.UserKey, object] = {
            "profile": schema.get_fields("profile"),
            "shown": counting and counting.impressions,
            "clicked": schema.clicks_are_events,
            "converted": counting and counting.conversions,
        }
        self._key_names = [name for name, is_needed in needs.items() if is_needed]
        self._unread = compile_unread_pattern(event_fields)
        self._labels = [f"{BEFORE_NAME}{name}{BEFORE_VALUE}" for name in event_fields]

    @property
    def weighted_until(self) -> int:
        return self._store.contents.weighted_until

    async def read(self, user_id: str, now: int, has_timestamp: bool, max_length: int) -> History:
        """Without a request's timestamp, `now` moves past an event from a clock that is slightly ahead."""
        user = await self._store.get_user(user_id, 0 if has_timestamp else max_length, self._key_names)
        events = self._strip_unread_fields(user.events)
        if not has_timestamp and events and (len(events) < len(user.events) or events[-1] >= keys.encode_event(now)):
            user = await self._store.get_user(user_id, 0, self._key_names)
            events = self._strip_unread_fields(user.events)
            if end := bisect_left(events, keys.encode_event(now + keys.SKEW_MS)):
                now = max(now, keys.parse_timestamps([events[end - 1]])[0] + 1)
        has_all_clicks = True
        if user.clicked:
            ids, times_I, _, has_all_clicks = parse_recent_impressions(user.clicked, now, max_length)
            events = sorted({*events, *map(keys.encode_event, times_I.tolist(), split_ids(ids))})
        events, aged_out = keys.select_history(events, now, max_length, self._schema.max_age_ms)
        cap = self._store.contents.kept
        is_short = len(user.events) >= cap and len(events) < self._schema.max_history and not aged_out
        is_truncated = is_short and user.events[cap - 1] < keys.encode_event(keys.get_future_cutoff_ms())
        return History(user, events, now, is_truncated or not has_all_clicks)

    def _strip_unread_fields(self, events: list[str]) -> list[str]:
        """Keep the fields that training took from events, and each resulting event once. One with no item keeps all."""
        text = "".join(events)
        if BEFORE_NAME not in text or text.count(BEFORE_NAME) == sum(map(text.count, self._labels)):
            return events
        return sorted(
            {each if each[keys.TIME_DIGITS] == BEFORE_NAME else self._unread.sub("", each) for each in events}
        )
