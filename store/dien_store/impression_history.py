"""A user's impressions, clicks or conversions, in order of arrival and with repeats.

A row is a time, an item id and a terminator. A row with no id gives the time before which rows were trimmed.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from dien_core.arrays import Ints, Mask
from dien_core.ids import JoinedIds
from dien_core.limits import END_OF_TIME
from dien_model.counts.decay import MINUTE_MS
from dien_model.counts.user import MAX_USER_IMPRESSIONS
from dien_store import keys
from dien_store.keys import TIME_DIGITS

# Both sort below any character of an id.
CLICKED_END, SHOWN_END = "\t", "\n"
MAX_ROWS = 1000  # however recent they are, and as many from the future

_CLICKED, _SHOWN, _ZERO = map(ord, (CLICKED_END, SHOWN_END, "0"))


def encode_impression(time_ms: int, item_id: str, clicked: bool = False) -> str:
    return f"{time_ms:013}{item_id}{CLICKED_END if clicked else SHOWN_END}"


def encode_by_user(
    user_ids: Iterable[str], times: Iterable[int], item_ids: Iterable[str], clicks: Iterable[object]
) -> dict[str, str]:
    """Return each user's `encode_impression` rows, joined. A slate's rows share their time."""
    by_user, previous, prefix = defaultdict[str, list[str]](list), None, ""
    for user_id, time_ms, item_id, clicked in zip(user_ids, times, item_ids, clicks, strict=True):
        if time_ms != previous:
            previous, prefix = time_ms, keys.encode_event(time_ms)
        by_user[user_id] += prefix, item_id, CLICKED_END if clicked else SHOWN_END
    return {user_id: "".join(parts) for user_id, parts in by_user.items()}


@njit(inline="always")
def _compare_ids(text: bytes, left: int, right: int) -> int:
    """Compare the ids at offsets `left` and `right`. The result is negative, 0 or positive."""
    while text[left] == text[right] and text[left] > _SHOWN:
        left, right = left + 1, right + 1
    return np.int64(max(text[left], _SHOWN)) - np.int64(max(text[right], _SHOWN))  # type: ignore[return-value]


@njit(cache=True)
def _sort_rows(text: bytes, before: int) -> tuple[Ints, Ints, Mask, int]:
    """Return the distinct rows' id offsets, times and clicks, and the time before which rows were trimmed."""
    capacity, count, at, trimmed_before = len(text) // TIME_DIGITS, 0, 0, 0
    starts_N, times_N = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    clicked_N = np.empty(capacity, np.bool_)
    while at < len(text):
        time, start = 0, at + TIME_DIGITS
        for digit in range(at, start):
            time = time * 10 + text[np.uintp(digit)] - _ZERO
        end = start
        while text[np.uintp(end)] > _SHOWN:
            end += 1
        at, n = end + 1, count
        if end == start:
            trimmed_before = max(trimmed_before, time)
        elif time < before:  # an insertion sort, as rows arrive nearly in order
            while n and (times_N[n - 1] - time or _compare_ids(text, starts_N[n - 1], start)) > 0:
                n -= 1
            if n and times_N[n - 1] == time and not _compare_ids(text, starts_N[n - 1], start):
                clicked_N[n - 1] |= text[end] == _CLICKED
                continue
            for m in range(count, n, -1):
                starts_N[m], times_N[m], clicked_N[m] = starts_N[m - 1], times_N[m - 1], clicked_N[m - 1]
            starts_N[n], times_N[n], clicked_N[n], count = start, time, text[end] == _CLICKED, count + 1
    return starts_N[:count], times_N[:count], clicked_N[:count], trimmed_before


@njit(cache=True)
def _join_rows(text: bytes, starts_N: Ints, clicked_N: Mask) -> NDArray[Any]:
    """Copy from each offset to the row's end. Rows past the end of `clicked_N` are not clicked."""
    output, size = np.empty(len(text), np.uint8), 0
    for n, at in enumerate(starts_N):
        while text[np.uintp(at)] > _SHOWN:
            output[np.uintp(size)], size, at = text[np.uintp(at)], size + 1, at + 1
        output[size], size = _CLICKED if n < len(clicked_N) and clicked_N[n] else _SHOWN, size + 1
    return output[:size]


@njit(cache=True)
def _select_latest(text: bytes, before: int, limit: int) -> tuple[NDArray[Any], Ints, Mask, bool]:
    starts_N, times_N, clicked_N, trimmed_before = _sort_rows(text, before)
    first = max(len(times_N) - limit, 0)
    is_complete = not trimmed_before or (len(times_N) >= limit and times_N[first] >= trimmed_before)
    return _join_rows(text, starts_N[first:], clicked_N[:0]), times_N[first:], clicked_N[first:], is_complete


def parse_recent_impressions(
    text: bytes, before: int = END_OF_TIME, limit: int = END_OF_TIME
) -> tuple[JoinedIds, Ints, Mask, bool]:
    """Return the latest distinct rows' ids, times and clicks, and whether trimming has removed none of them."""
    ids, times_I, clicked_I, is_complete = _select_latest(text, before, limit)
    return ids.tobytes(), times_I, clicked_I, is_complete


def trim_impressions(text: bytes) -> bytes:
    """Keep the distinct rows that a ranking may still need."""
    starts_I, times_I, clicked_I, trimmed_before = _sort_rows(text, END_OF_TIME)
    horizon_ms = keys.get_horizon_minute(times_I[-1] // MINUTE_MS if len(times_I) else 0) * MINUTE_MS
    old_count, past_count = times_I.searchsorted([horizon_ms, keys.get_future_cutoff_ms()]).tolist()
    if (excess := max(old_count - MAX_USER_IMPRESSIONS, past_count - MAX_ROWS)) > 0:
        trimmed_before = max(trimmed_before, times_I[excess])
    kept = slice(max(int(times_I.searchsorted(trimmed_before)), past_count - MAX_ROWS), past_count + MAX_ROWS)
    marker = encode_impression(trimmed_before, "").encode() if trimmed_before else b""
    return marker + _join_rows(text, starts_I[kept] - TIME_DIGITS, clicked_I[kept]).tobytes()
