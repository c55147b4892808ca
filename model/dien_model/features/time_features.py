"""Time features of a behaviour: its gap to the previous one, its age, and its position from the latest.

Each is bucketed by powers of two. A bucket that was rare in training maps to the nearest common one, so that a model
trained on an old log, or on daily timestamps, can score recent events.
"""

from functools import cached_property
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from dien_core.arrays import Codes, Ints

GAP, AGE, POSITION = range(3)

_BUCKETS = 36  # enough for 2**35 seconds
_FIRST_ROWS = 1 + _BUCKETS * np.arange(3, dtype=np.int32)
NO_GAP = 1 + 3 * _BUCKETS
CLOCK_ROWS = NO_GAP + 1
AGE_ROWS = range(_FIRST_ROWS[AGE], _FIRST_ROWS[POSITION])

_MIN_BUCKET_FREQUENCY = 0.001


def _compute_buckets(times_UT: Ints, lengths_U: Ints, now_U: Ints) -> Codes:
    spans_UT3 = np.zeros((*times_UT.shape, 3), np.int64)
    spans_UT3[:, 1:, GAP] = (times_UT[:, 1:] - times_UT[:, :-1]) // 1000
    spans_UT3[..., AGE] = (now_U[:, None] - times_UT) // 1000
    spans_UT3[..., POSITION] = lengths_U[:, None] - np.arange(1, times_UT.shape[1] + 1)
    return _get_bit_lengths(spans_UT3)


def _get_bit_lengths(spans_N: Ints) -> Codes:
    bit_lengths_N: Codes = np.frexp(np.maximum(spans_N, 0))[1]
    return bit_lengths_N


class TimeBucketizer(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    trained: tuple[list[int], list[int], list[int]]

    @classmethod
    def fit(cls, times_UT: Ints, lengths_U: Ints, now_U: Ints, time_gaps: bool) -> Self:
        buckets_UT3 = _compute_buckets(times_UT, lengths_U, now_U)
        valid_mask_UT = np.arange(times_UT.shape[1]) < lengths_U[:, None]

        def find_common(buckets: Codes) -> list[int]:
            return np.flatnonzero(np.bincount(buckets) > _MIN_BUCKET_FREQUENCY * len(buckets)).tolist() or [0]

        gaps = find_common(buckets_UT3[:, 1:, GAP][valid_mask_UT[:, 1:]]) if time_gaps else [0]
        ages = find_common(buckets_UT3[..., AGE][valid_mask_UT]) if time_gaps else [0]
        return cls(trained=(gaps, ages, find_common(buckets_UT3[..., POSITION][valid_mask_UT])))

    def merge(self, other: Self) -> Self:
        gaps, ages, positions = (sorted({*one, *two}) for one, two in zip(self.trained, other.trained, strict=True))
        return type(self)(trained=(gaps, ages, positions))

    def get_fallback_rows(self) -> Codes:
        """Return the trained row that replaces each row of a clock embedding table."""
        return np.append(self._rows, np.int32(NO_GAP))

    @cached_property
    def _rows(self) -> Codes:
        nearest = [min(seen, key=lambda b: abs(b - bucket)) for seen in self.trained for bucket in range(_BUCKETS)]
        return np.append(0, np.repeat(_FIRST_ROWS, _BUCKETS) + nearest).astype(np.int32)

    def covers(self, youngest_ms: int, oldest_ms: int) -> bool:
        """Return whether the ages from `youngest_ms` to `oldest_ms` are within the trained range."""
        ages = self.trained[AGE]
        return ages[0] <= max(youngest_ms // 1000, 0).bit_length() and (oldest_ms // 1000).bit_length() <= ages[-1]

    def encode_spans(self, feature: int, spans_N: Ints) -> Codes:
        """Return the table rows for `feature`, which is GAP or AGE in seconds, or POSITION."""
        return self._rows[_FIRST_ROWS[feature] :].take(_get_bit_lengths(spans_N))

    def encode(self, times_UT: Ints, lengths_U: Ints, now_U: Ints) -> Codes:
        """Return the table rows [U, T, 3], with 0 for padding. Times are in milliseconds."""
        rows_UT3 = self._rows.take(_compute_buckets(times_UT, lengths_U, now_U) + _FIRST_ROWS)
        rows_UT3[:, 0, GAP] = NO_GAP
        rows_UT3[np.arange(times_UT.shape[1]) >= lengths_U[:, None]] = 0
        return rows_UT3
