"""Events and targets as sorted arrays, and the definition of a history."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from dien_core.arrays import SLICE, Floats, Ints, Mask
from dien_core.limits import DAY_MS

_MAX_SLATE_WIDTH = 32


@dataclass(frozen=True)
class Targets:
    """The (user, time, item) rows to train on or score, sorted by user, time and context."""

    user: Ints
    time: Ints
    item: Ints
    end: Ints  # the index of the user's first event that is not strictly earlier
    context: Ints
    clicked: Mask | None = None  # None unless the targets are impressions
    position: Ints | None = None  # -1 where missing
    row: Ints | None = None  # the rowid in the pairs or impressions table
    weight: Floats | None = None  # the number of impressions that the row stands for
    converted: Mask | None = None
    click_time: Ints | None = None  # -1 where missing
    conversion_time: Ints | None = None  # -1 where missing

    @cached_property
    def last_time(self) -> int:
        """The time at which the log ends, ignoring a few outliers long after all other rows."""
        max_outliers = max(len(self.time) // 1000, 1)
        latest = np.sort(np.partition(self.time, first := max(len(self.time) - 10 * max_outliers - 1, 0))[first:])
        tail = latest[-max_outliers - 1 :]
        is_gap = np.diff(tail) > np.maximum(DAY_MS, tail[:-1] - latest[0])
        return int(tail[is_gap.argmax() if is_gap.any() else -1])

    def select_rows(self, mask_N: Mask) -> "Targets":
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: column[mask_N] for name, column in columns.items() if column is not None})

    def find_slate_starts(self, target_N: Ints | slice) -> Mask:
        """Return a mask of the targets whose user, time or context differs from the previous target's."""
        user_N, time_N, context_N = self.user[target_N], self.time[target_N], self.context[target_N]
        is_start_N = np.ones(len(user_N), bool)
        is_start_N[1:] = (np.diff(user_N) != 0) | (np.diff(time_N) != 0) | (np.diff(context_N) != 0)
        return is_start_N

    def group_into_slates(self, target_N: Ints) -> Ints:
        """Return indices into `target_N`, one row per slate that shares a history, padded by repeating the last."""
        is_start_N, index_N = self.find_slate_starts(target_N), np.arange(len(target_N))
        width = min(round(len(target_N) / np.count_nonzero(is_start_N)), _MAX_SLATE_WIDTH)
        first_U = np.flatnonzero((index_N - np.maximum.accumulate(index_N * is_start_N)) % width == 0)
        index_UC, end_U1 = first_U[:, None] + np.arange(width), np.append(first_U[1:], len(target_N))[:, None]
        padded_UC: Ints = np.minimum(index_UC, end_U1 - 1)
        return padded_UC


@dataclass(frozen=True)
class Timeline:
    """Every distinct event, sorted by user, time and item. A user's events start at index `starts[user]`."""

    starts: Ints
    user: Ints
    time: Ints
    item: Ints

    def seek(self, user_N: Ints, time_N: Ints) -> Ints:
        """Return the index of each user's first event at or after `time_N`, by a vectorised binary search."""
        index_N = np.empty(len(user_N), np.int32)
        for first in range(0, len(user_N), SLICE):
            chunk = slice(first, first + SLICE)
            users, times = user_N[chunk], time_N[chunk]
            new = np.append(True, (users[1:] != users[:-1]) | (times[1:] != times[:-1]))  # a repeat needs no search
            low, high, times = self.starts[users[new]], self.starts[users[new] + 1], times[new]
            while (searching := low < high).any():
                middle = (low + high) // 2
                earlier = searching & (self.time.take(middle, mode="clip") < times)
                low, high = np.where(earlier, middle + 1, low), np.where(earlier, high, middle)
            index_N[chunk] = low[new.cumsum() - 1]
        return index_N

    def get_history_start(self, user_N: Ints, time_N: Ints, max_age_ms: int | None) -> Ints:
        """Return the index of each user's oldest event within `max_age_ms` of `time_N`."""
        return self.starts[user_N] if max_age_ms is None else self.seek(user_N, time_N - max_age_ms)

    def get_row_range(self, user_U: Ints, before_U: Ints, max_rows: int) -> tuple[Ints, Ints]:
        """Return the index range of each user's latest `max_rows` rows strictly before `before_U`."""
        end_U = self.seek(user_U, before_U)
        return np.maximum(end_U - max_rows, self.starts[user_U]), end_U

    def get_windows(self, start_U: Ints, end_U: Ints, max_history: int) -> tuple[Ints, Ints]:
        """Return the indices [U, T] of the latest events in [start, end), oldest first, and the unpadded lengths."""
        length_U = np.minimum(end_U - start_U, max_history)
        index_UT = (end_U - length_U)[:, None] + np.arange(length_U.max(initial=1))
        return np.minimum(index_UT, len(self.time) - 1), length_U


@dataclass(frozen=True)
class Impressions(Timeline):
    """Every distinct impression. It is clicked if any of its rows is."""

    clicked: Mask
    position: Ints  # -1 where missing
    weight: Floats | None = None  # the number of impressions that the row stands for
    converted: Mask | None = None
    click_time: Ints | None = None  # -1 where missing
    conversion_time: Ints | None = None  # -1 where missing
