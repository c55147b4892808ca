"""Exponentially decayed sums of impressions, clicks, conversions and events.

A row counts from the second whole minute after it, and then loses half its weight in each half-life. Sums commute,
so the order in which rows are reported does not matter. Nothing here depends on a model.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from dien_core.arrays import Floats, Ints
from dien_model.kernels.jit import jit_cached

MINUTE_MS = 60_000
HALF_LIVES = np.array([15, 60, 6 * 60, 2 * 1440, 14 * 1440, 180 * 1440], np.float64)  # in minutes
_DECAY_FACTORS = np.exp2(-np.outer([1, 512, 512**2], np.arange(512)) / HALF_LIVES[:, None, None])
_DECAY_FACTORS[_DECAY_FACTORS < 1e-60] = 0  # subnormal products are slow
KINDS = 5
IMPRESSION, CLICK, EVENT, LOG_POSITION, CONVERSION = range(KINDS)  # stored in Redis, so the values are fixed
UNVERIFIED = KINDS  # in Redis only: rows that were left out, as they were too old to be told from repeats

# A key's sums are [KINDS, COLUMNS]: one for each half-life, then the minutes from its first and from its last row
# to the cutoff, which are 0 where it has none.
FIRST, LAST, COLUMNS = len(HALF_LIVES), len(HALF_LIVES) + 1, len(HALF_LIVES) + 2

# The rows of one kind and minute. A negative weight subtracts rows. Only compaction sets a single half-life.
RECORD = np.dtype([("minute", "<i4"), ("kind", "u1"), ("half_life", "u1"), ("weight", "<f8")])
EVERY_HALF_LIFE = 255

Records = NDArray[Any]


def get_cutoff_minute(time_ms: Any) -> Any:
    """Rows of earlier minutes count at `time_ms`. They are over 60 seconds old, so their clicks are mostly known."""
    return time_ms // MINUTE_MS - 1


def compute_log_position(position: Any) -> Any:
    """Positions may count from 0 or from 1. A missing one, -1, gives 0."""
    return np.log2(1 + np.maximum(position, 0))


@njit(inline="always")
def compute_decay(minutes: int, half_life: int) -> float:
    """Return 2 ** (-minutes / HALF_LIVES[half_life]), from a table for each base-512 digit of `minutes`."""
    factors, minutes = _DECAY_FACTORS[half_life], min(minutes, 2**27 - 1)
    return float(factors[0, minutes & 511] * factors[1, (minutes >> 9) & 511] * factors[2, (minutes >> 18) & 511])


@njit(inline="always")
def _add_record(sums_H: Floats, record: Any, age: int) -> None:
    for h in range(FIRST):
        if record["half_life"] == h or record["half_life"] == EVERY_HALF_LIFE:
            sums_H[h] += record["weight"] * compute_decay(age, h)


@jit_cached
def sum_records(records: Records, bounds: Ints, cutoff: int) -> Floats:
    """Return the sums [N, KINDS + 1, COLUMNS] of the keys whose records lie between consecutive `bounds`."""
    sums_NKH = np.zeros((len(bounds) - 1, KINDS + 1, COLUMNS))
    for n in range(len(sums_NKH)):
        for record in records[bounds[n] : bounds[n + 1]]:
            age, sums_H = cutoff - record["minute"], sums_NKH[n, record["kind"]]
            if age > 0:
                sums_H[FIRST] = max(sums_H[FIRST], age)
                sums_H[LAST] = min(sums_H[LAST], age) if sums_H[LAST] else age
                _add_record(sums_H, record, age)
    return sums_NKH


@njit(inline="always")
def _write_record(records: Records, n: int, minute: int, kind: int, half_life: int, weight: float) -> int:
    """Write at index `n`, or add to the previous record if it differs only in weight. Return the next index."""
    last = records[max(n - 1, 0)]
    if n and last["minute"] == minute and last["kind"] == kind and last["half_life"] == half_life:
        last["weight"] += weight
        return n
    record = records[n]
    record["minute"], record["kind"], record["half_life"], record["weight"] = minute, kind, half_life, weight
    return n + 1


@njit(inline="always")
def _fold_records(records: Records, before: int, output: Records, count: int) -> int:
    """Write one kind's `records`, sorted by minute. Those earlier than `before` become one per half-life."""
    kind, old_count = records[0]["kind"], 0
    while old_count < len(records) and records[old_count]["minute"] < before:
        old_count += 1
    if old_count <= FIRST + 1:
        old_count = 0
    else:
        last, sums_H = records[old_count - 1]["minute"], np.zeros(FIRST)
        for record in records[:old_count]:
            _add_record(sums_H, record, last - record["minute"])
        count = _write_record(output, count, records[0]["minute"], kind, EVERY_HALF_LIFE, 0.0)
        for h in range(FIRST):
            count = _write_record(output, count, last, kind, h, sums_H[h])
    for record in records[old_count:]:
        count = _write_record(output, count, record["minute"], kind, record["half_life"], record["weight"])
    return count


@jit_cached
def _compact_sorted(records: Records, bounds: Ints, before_K: Ints) -> tuple[Records, Ints]:
    output, output_bounds = np.empty(len(records), RECORD), np.zeros(len(bounds), np.int64)
    for key in range(len(before_K)):
        start, count = bounds[key], 0
        for end in range(start + 1, bounds[key + 1] + 1):
            if end == bounds[key + 1] or records[end]["kind"] != records[start]["kind"]:
                count = _fold_records(records[start:end], before_K[key], output[output_bounds[key] :], count)
                start = end
        output_bounds[key + 1] = output_bounds[key] + count
    return output[: output_bounds[-1]], output_bounds


def compact_records(records: Records, key_N: Ints, key_count: int, now: int, exact: int) -> tuple[Records, Ints]:
    """Return fewer records, grouped by key, and the bounds between the keys.

    A key's sums are unchanged at every cutoff from `exact` minutes before its last record, or before minute `now`.
    """
    minute_N, latest_K = records["minute"].astype(np.int64), np.zeros(key_count, np.int64)
    np.maximum.at(latest_K, key_N, minute_N)
    order_N = (((key_N * (KINDS + 1) + records["kind"]) << 28) + minute_N).argsort()
    bounds = np.append(0, np.bincount(key_N, minlength=key_count).cumsum())
    return _compact_sorted(records.take(order_N), bounds, np.minimum(latest_K, now) - exact)
