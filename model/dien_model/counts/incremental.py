"""Counts from batches that arrive in any order, with repeats: a batch and the rows known before give the change.

A row's 64-bit key has two parts. The high bits identify its group: the kind, user, item and day that share a cap.
The low bits identify the row in its group.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dien_core.arrays import HASH_FACTOR, Floats, Hashes, Ints, hash_columns
from dien_core.limits import DAY_MS
from dien_model.counts import decay
from dien_model.counts.daily_cap import DAILY_CAPS, compute_cap_mask, compute_excess_clicks
from dien_model.counts.decay import CLICK, KINDS, MINUTE_MS
from dien_model.kernels.jit import jit_cached

Rows = NDArray[Any]

# One impression, click, conversion or event. `position` is the logged one plus 1, or 0 if missing. A row that
# `has_outcome` was sent for its click or conversion. The last three fields serve only the metrics.
ROW = np.dtype([
    ("key", "<u8"), ("time", "<i8"), ("item", "<u8"), ("weight", "<f4"), ("position", "<u2"), ("kind", "u1"),
    ("is_guest", "?"), ("has_outcome", "?"), ("prediction", "<f4"), ("revenue", "<f4"), ("version", "<u4"),
])  # fmt: skip
NO_ROWS = np.zeros(0, ROW)
# What is remembered of a row. `time` is the millisecond of its day.
FINGERPRINT = np.dtype([("key", "<u8"), ("time", "<u4"), ("weight", "<f4"), ("position", "<u2")])
GUEST_TALLY = KINDS  # the kind of a row whose weight is an item's guest impressions, or guest clicks, of one minute

_ROW_BITS = np.uint64(27)  # enough for the milliseconds of a day


@jit_cached
def _hash_lines(text: NDArray[np.uint8], count: int) -> Hashes:
    hashes, n, state = np.zeros(count, np.uint64), 0, np.uint64(0)
    for byte in text:
        if byte == 10:
            n, state = n + 1, np.uint64(0)
        else:
            state = (state ^ np.uint64(byte)) * HASH_FACTOR
            hashes[n] = state = state ^ (state >> np.uint64(32))
    return hashes


def hash_strings(texts: Sequence[str]) -> Hashes:
    """Return `hash_columns` of each text's bytes, which is 0 for an empty one. No text may hold a line break."""
    return _hash_lines(np.frombuffer("\n".join(texts).encode(), np.uint8), len(texts))


def join_rows(*parts: Rows | bytes) -> Rows:
    """`np.concatenate` copies field by field, which is ten times slower."""
    return np.frombuffer(bytearray().join(parts), ROW)


def build_rows(kind: int, user_N: Hashes, item_N: Hashes, identity_N: Hashes, time_N: Ints) -> Rows:
    """`identity_N` tells a user's rows with one item apart. Where the user or item is 0, a row is its own group."""
    rows = np.zeros(len(time_N), ROW)
    rows["time"], rows["item"], rows["weight"], rows["kind"], rows["is_guest"] = time_N, item_N, 1, kind, user_N == 0
    uncapped_N = identity_N * ((user_N == 0) | (item_N == 0))
    group_N = hash_columns(time_N // DAY_MS * KINDS + kind, uncapped_N, user_N, item_N)
    rows["key"] = group_N >> _ROW_BITS << _ROW_BITS | identity_N % (1 << _ROW_BITS)
    return rows


def _build_tallies(rows: Rows) -> Rows:
    """A tally's group is an item's hour, and its key's low bits are the minute and kind."""
    tallies = rows.compress(rows["is_guest"] & (rows["kind"] <= CLICK))
    minute_N = tallies["time"] // MINUTE_MS
    slot_N = (minute_N % 60 * 2 + tallies["kind"]).astype(np.uint64)
    tallies["key"] = hash_columns(minute_N // 60, tallies["item"]) << _ROW_BITS | slot_N
    tallies["time"], tallies["kind"], tallies["position"] = minute_N * MINUTE_MS, GUEST_TALLY, 0
    return tallies


@jit_cached
def _merge_ordered(rows: Rows, order_N: Ints, adds_tallies: bool) -> Rows:
    merged, count = np.empty(len(rows), ROW), 0
    for n in order_N:
        row, last = rows[n], merged[max(count - 1, 0)]
        if not count or row["key"] != last["key"]:
            merged[count], count = row, count + 1
            continue
        is_added = adds_tallies and row["kind"] == GUEST_TALLY
        last["weight"] = last["weight"] + row["weight"] if is_added else max(last["weight"], row["weight"])
        last["time"], last["position"] = min(last["time"], row["time"]), max(last["position"], row["position"])
        last["prediction"] = max(last["prediction"], row["prediction"])
        last["revenue"], last["version"] = max(last["revenue"], row["revenue"]), max(last["version"], row["version"])
    return merged[:count]


def _merge_rows(*parts: Rows, adds_tallies: bool = False) -> Rows:
    """Return one row per key, sorted by key, with the earliest time and the largest other values."""
    return _merge_ordered(rows := join_rows(*parts), rows["key"].argsort(), adds_tallies)


@jit_cached
def find_known_rows(rows: Rows, fingerprints: Rows) -> Rows:
    """Return the remembered rows of the groups of `rows`. Both arguments are of one kind and day, sorted by key."""
    key_F, pairs, f = fingerprints["key"], [(0, 0)][:0], 0
    for n in range(len(rows)):
        group = rows[n]["key"] >> _ROW_BITS
        f += np.searchsorted(key_F[f:], group << _ROW_BITS)
        while f < len(key_F) and key_F[f] >> _ROW_BITS == group:
            pairs.append((n, f))
            f += 1
    known = np.empty(len(pairs), ROW)
    for k, (n, f) in enumerate(pairs):
        known[k] = rows[n]
        row, stored = known[k], fingerprints[f]
        row["key"], row["weight"], row["position"] = stored["key"], stored["weight"], stored["position"]
        row["time"] = row["time"] // DAY_MS * DAY_MS + stored["time"]
    return known


def to_fingerprints(rows: Rows) -> Rows:
    fingerprints = np.empty(len(rows), FINGERPRINT)
    fingerprints["key"], fingerprints["time"] = rows["key"], rows["time"] % DAY_MS
    fingerprints["weight"], fingerprints["position"] = rows["weight"], rows["position"]
    return fingerprints


def reweight_rows(rows: Rows, kind: int, weight_N: Floats) -> Rows:
    """Return `rows` as `weight_N` of `kind`, without those of weight 0."""
    result = rows.compress(weight_N != 0)
    result["kind"], result["weight"] = kind, weight_N[weight_N != 0]
    return result


def _compute_increments(rows: Rows, sign: int) -> Rows:
    """Return what the distinct, sorted `rows` add to the sums, times `sign`."""
    tallies, rows = rows.compress(rows["kind"] == GUEST_TALLY), rows.compress(rows["kind"] != GUEST_TALLY)
    group_T, weight_T = (tallies["key"] >> _ROW_BITS).astype(np.int64), tallies["weight"].astype(np.float64)
    clicks_T = weight_T * (tallies["key"] % 2 == CLICK)
    excess_T = compute_excess_clicks(group_T, tallies["time"] // MINUTE_MS, weight_T - clicks_T, clicks_T)

    rank_N = rows["key"] >> _ROW_BITS << _ROW_BITS | (rows["time"] % DAY_MS).astype(np.uint64)
    rows = rows.take(rank_N.argsort(kind="stable"))
    columns = (rows["key"] >> _ROW_BITS).astype(np.int64), rows["time"].copy(), np.zeros(len(rows), np.int32)
    masks = (compute_cap_mask(rows["kind"] == k, *columns, np.zeros(1, np.int32), 0, n) for k, n in DAILY_CAPS.items())
    rows["weight"] *= sign * sum(masks)  # a row past the cap still sets the time of its item's first and last row
    depth_N = rows["weight"] * decay.compute_log_position(rows["position"] - 1.0)
    parts = reweight_rows(rows, decay.LOG_POSITION, depth_N), reweight_rows(tallies, CLICK, -sign * excess_T)
    return join_rows(rows, *parts)


def count_rows(batch: Rows, find_known: Callable[[Rows], Rows]) -> tuple[Rows, Rows, Rows]:
    """Return the rows that are new, those to remember, and the increments of the sums, as rows.

    `find_known` gives every remembered row of the groups of its sorted argument.
    """
    known = find_known(batch := _merge_rows(batch))
    new_rows = batch.compress(~np.isin(batch["key"], known["key"]))
    tallies = _merge_rows(_build_tallies(new_rows), adds_tallies=True)
    before = _merge_rows(known, find_known(tallies))
    after = _merge_rows(before, batch, tallies, adds_tallies=True)
    is_changed_N, index_K = np.ones(len(after), bool), after["key"].searchsorted(before["key"])
    is_changed_N[index_K] = to_fingerprints(after.take(index_K)) != to_fingerprints(before)
    if not is_changed_N.any():
        return NO_ROWS, NO_ROWS, NO_ROWS
    increments = join_rows(_compute_increments(after, 1), _compute_increments(before, -1))
    return new_rows, after.compress(is_changed_N), increments
