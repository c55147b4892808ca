"""The live counts that a service would have had, at any time of a log."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numba import njit

from dien_core.arrays import Codes, Floats, Ints, Mask
from dien_model.counts.daily_cap import apply_daily_cap, compute_excess_clicks
from dien_model.counts.decay import (
    CLICK,
    COLUMNS,
    CONVERSION,
    EVENT,
    FIRST,
    IMPRESSION,
    KINDS,
    LAST,
    LOG_POSITION,
    MINUTE_MS,
    compute_decay,
    compute_log_position,
    get_cutoff_minute,
)
from dien_model.counts.features import CountFeatures
from dien_model.counts.user import MAX_USER_IMPRESSIONS, UserImpressions, compute_user_values, mask_sampled
from dien_model.data.timeline import Impressions, Timeline
from dien_model.kernels.jit import jit_cached

_SLICE_ADS = 2000  # whose values are computed at once, within the CPU cache
_STRIDE = 8  # rows from one stored sum to the next, which trades memory for time


class DecayedCountIndex(NamedTuple):
    """The minutes of each key's rows, in order, with the decayed sums at every few."""

    starts: Ints
    minute_N: Ints
    weight_N: Floats | Mask  # empty where each row weighs 1
    sums_MH: Floats

    def get_sums(self, key_N: Codes, cutoff_N: Ints) -> Floats:
        """[N, COLUMNS]. A negative key has none."""
        return _look_up_sums(self, key_N, cutoff_N)


@njit(inline="always")
def _is_stored(offset: int) -> bool:
    """By a row's offset within its key, so that the rounding of a sum does not depend on other keys' rows."""
    return offset % _STRIDE == _STRIDE - 1


@jit_cached
def _group_by_key(key_of_item: Codes, item_N: Ints, time_N: Ints, weight_N: Floats | Mask) -> DecayedCountIndex:
    starts = np.zeros(key_of_item.max() + 3, np.int64)
    for item in item_N:
        starts[key_of_item[item] + 2] += 1
    starts = starts.cumsum()
    minute_N, ordered_N = np.empty(len(item_N), np.int32), weight_N.copy()
    for n, item in enumerate(item_N):
        target = starts[key_of_item[item] + 1]
        starts[key_of_item[item] + 1] += 1
        minute_N[target] = time_N[n] // MINUTE_MS
        if len(weight_N):
            ordered_N[target] = weight_N[n]
    return DecayedCountIndex(starts, minute_N, ordered_N, np.zeros((len(item_N) // _STRIDE + 1, FIRST), np.float32))


@jit_cached
def _accumulate_sums(index: DecayedCountIndex) -> None:
    for key in range(len(index.starts) - 1):
        sums_H = np.zeros(FIRST)
        for n in range(index.starts[key], index.starts[key + 1]):
            gap = index.minute_N[n] - index.minute_N[n - 1] if n > index.starts[key] else 0
            for h in range(FIRST):
                sums_H[h] = sums_H[h] * (compute_decay(gap, h) if gap else 1) + (
                    index.weight_N[n] if len(index.weight_N) else 1
                )
            if _is_stored(n - index.starts[key]):
                index.sums_MH[n // _STRIDE] = sums_H


def build_count_index(key_of_item: Codes, item_N: Ints, time_N: Ints, weight_N: Floats | Mask) -> DecayedCountIndex:
    weight_N = weight_N[:0] if (weight_N == 1).all() else weight_N
    index = _group_by_key(key_of_item, item_N, time_N, weight_N)
    for key in np.flatnonzero(np.diff(index.starts) > 1).tolist():  # NumPy's sort is far quicker than Numba's
        rows = slice(index.starts[key], index.starts[key + 1])
        if len(weight_N):
            index.weight_N[rows] = index.weight_N[rows][index.minute_N[rows].argsort()]
        index.minute_N[rows].sort()
    _accumulate_sums(index)
    return index


@jit_cached
def _look_up_sums(index: DecayedCountIndex, key_N: Codes, cutoff_N: Ints) -> Floats:
    sums_NH = np.zeros((len(key_N), COLUMNS))
    for n, key in enumerate(key_N):
        if key < 0:
            continue
        first, cutoff = index.starts[key], cutoff_N[n]
        end = first + np.searchsorted(index.minute_N[first : index.starts[key + 1]], cutoff)
        if end > first:
            sums_NH[n, FIRST], sums_NH[n, LAST] = cutoff - index.minute_N[first], cutoff - index.minute_N[end - 1]
        for row in range(end - 1, first - 1, -1):
            stored, weight = _is_stored(row - first), index.weight_N[row] if len(index.weight_N) else 1
            for h in range(FIRST):
                sums_NH[n, h] += (index.sums_MH[row // _STRIDE, h] if stored else weight) * compute_decay(
                    cutoff - index.minute_N[row], h
                )
            if stored:
                break
    return sums_NH


@jit_cached
def _compute_values_per_user(
    ads_UCS: Codes,
    items_NS: Codes,
    log: UserImpressions,
    event_item_N: Ints,
    event_time_N: Ints,
    spans_U6: Ints,
    cutoff_U: Ints,
    slots_G2: Ints,
    rates: tuple[float, float],
    values_UCK: Floats,
) -> None:
    """`log` has all users' rows, with indices into `items_NS` in place of codes."""
    for u, span in enumerate(spans_U6):
        shown, converted = slice(span[0], span[1]), slice(span[2], span[3])
        user = UserImpressions(
            items_NS[log.items_IS[shown]], log.times_I[shown], log.clicked_I[shown],
            items_NS[log.converted_items_VS[converted]], log.conversion_times_V[converted],
        )  # fmt: skip
        events = slice(max(span[4], span[5] - MAX_USER_IMPRESSIONS), span[5])
        history_TS = items_NS[event_item_N[events]]
        compute_user_values(
            ads_UCS[u], user, history_TS, event_time_N[events], cutoff_U[u], slots_G2, rates, values_UCK[u]
        )


def _mask_distinct(log: Timeline, id_N: Codes) -> Mask:
    """Mark the last of the consecutive rows with one user, time and item id, whatever their other columns."""
    row_id_N = id_N[log.item]
    repeat_N = (row_id_N[1:] == row_id_N[:-1]) & (log.time[1:] == log.time[:-1]) & (log.user[1:] == log.user[:-1])
    return np.append(~(repeat_N & (row_id_N[1:] >= 0)), True)[: len(row_id_N)]


def _select_rows(log: Impressions, row_N: Ints, time_N: Ints) -> Impressions:
    user_N, weight_N = log.user[row_N], None if log.weight is None else log.weight[row_N]
    starts = user_N.searchsorted(np.arange(len(log.starts)).clip(min=log.user[: log.starts[0]].max(initial=-1) + 1))
    columns = time_N[row_N], log.item[row_N], log.clicked[row_N], log.position[row_N], weight_N
    return Impressions(starts.astype(np.int32), user_N, *columns)


def _select_distinct(log: Impressions, id_N: Codes) -> Impressions:
    """A user's list in Redis has one row per time and item, whatever the impression ids."""
    distinct_N = _mask_distinct(log, id_N)
    return log if distinct_N[log.starts[0] :].all() else _select_rows(log, np.flatnonzero(distinct_N), log.time)


def _select_conversions(log: Impressions) -> Impressions:
    """A conversion is dated by its own time where that is known, so that no earlier target sees it."""
    row_N = np.zeros(0, np.int64) if log.converted is None else np.flatnonzero(log.converted)
    time_N = log.time if log.conversion_time is None else np.maximum(log.time, log.conversion_time)
    return _select_rows(log, row_N[np.lexsort((log.item[row_N], time_N[row_N], log.user[row_N]))], time_N)


def _compute_capped_weights(log: Impressions, kind: int, id_N: Codes, mask_N: Mask | None = None) -> Floats | Mask:
    counted_N = apply_daily_cap(log, kind, id_N, np.ones_like(log.clicked) if mask_N is None else mask_N)
    return counted_N if log.weight is None else counted_N * log.weight


def _select_counted_clicks(log: Impressions, id_N: Codes) -> tuple[Ints, Ints, Floats]:
    """Return the item, time and weight of each click, and negative rows for the guests' excess clicks."""
    weight_N = _compute_capped_weights(log, CLICK, id_N, log.clicked).astype(np.float32)
    row_G = np.lexsort((log.time[: log.starts[0]], log.item[: log.starts[0]]))
    impressions_G = np.ones(len(row_G)) if log.weight is None else log.weight[row_G].astype(np.float64)
    item_G, minute_G = log.item[row_G].astype(np.int64), log.time[row_G] // MINUTE_MS
    weight_N[row_G] -= compute_excess_clicks(item_G, minute_G, impressions_G, impressions_G * log.clicked[row_G])
    selected_N = log.clicked | (weight_N != 0)
    return log.item[selected_N], log.time[selected_N], weight_N[selected_N]


@dataclass(frozen=True)
class LogCounts:
    features: CountFeatures
    timeline: Timeline
    impressions: Impressions
    conversions: Impressions
    items_NS: Codes
    keys_NG: Codes  # under which each item is looked up as an ad: by id, then by each field. Negative for none
    indices: list[dict[int, DecayedCountIndex]]  # by kind: for each column of the keys, and then for all rows together
    weighted_until: int  # the time of the last row with a weight over 1

    @classmethod
    def build(
        cls,
        features: CountFeatures,
        timeline: Timeline,
        impressions: Impressions,
        id_N: Codes,
        items_NS: Codes,
        listed_NS: Codes,
    ) -> Self:
        """A row counts for the fields that the items table gives its item, which are those of `listed_NS`."""
        queried, listed = [id_N], [id_N]
        for ad_N, listed_N in zip(
            features.get_field_keys(items_NS).T, features.get_field_keys(listed_NS).T, strict=True
        ):
            keys, dense_N = np.unique(np.concatenate([ad_N, listed_N]), return_inverse=True)
            dense_N = dense_N.astype(np.int32)
            queried.append(np.where(keys[dense_N] == 0, -1, dense_N)[: len(ad_N)])
            listed.append(np.append(dense_N[len(ad_N) :], np.int32(len(keys))))  # so that every key has a start
        rows: dict[int, tuple[Ints, Ints, Floats | Mask]] = {}
        counted_N = apply_daily_cap(timeline, EVENT, id_N, _mask_distinct(timeline, id_N))
        rows[EVENT], conversions = (timeline.item, timeline.time, counted_N), _select_conversions(impressions)
        if features.counting.impressions:
            weight_N = _compute_capped_weights(impressions, IMPRESSION, id_N)
            rows[IMPRESSION] = impressions.item, impressions.time, weight_N
            rows[CLICK] = _select_counted_clicks(impressions, id_N)
        if features.counting.positions:
            depth_N = (compute_log_position(impressions.position) * weight_N).astype(np.float32)
            rows[LOG_POSITION] = impressions.item, impressions.time, depth_N
        if features.counting.conversions:
            weight_N = _compute_capped_weights(conversions, CONVERSION, id_N)
            rows[CONVERSION] = conversions.item, conversions.time, weight_N
        indices = [
            {kind: build_count_index(key_N, *columns) for kind, columns in rows.items()}
            for key_N in (*listed, 0 * id_N)
        ]
        user_rows = _select_distinct(impressions, id_N), _select_distinct(conversions, id_N)
        weighted_until = 0 if impressions.weight is None else impressions.time[impressions.weight > 1].max(initial=0)
        keys_NG = np.column_stack(queried).astype(np.int32)
        return cls(features, timeline, *user_rows, items_NS, keys_NG, indices, int(weighted_until))

    @cached_property
    def _sample(self) -> tuple[Impressions, Ints] | None:
        """For a model of a weighted log: the sampled impressions, and how many of them precede each row."""
        log, rate = self.impressions, self.features.counting.sampling_rate
        if rate == 1:
            return None
        mask_N = mask_sampled(self.items_NS[log.item, 0], log.time, log.clicked, rate, self.weighted_until)
        return _select_rows(log, np.flatnonzero(mask_N), log.time), np.append(0, mask_N.cumsum())

    def compute_totals(self, now_U: Ints) -> Floats:
        """The sums of all rows, [U, KINDS, COLUMNS]."""
        return self._gather_sums(np.zeros((len(now_U), 1), np.int32), get_cutoff_minute(now_U), self.indices[-1:])[:, 0]

    def compute_values(
        self, user_U: Ints, now_U: Ints, first_event_U: Ints, end_event_U: Ints, item_UC: Ints, quantize: bool
    ) -> tuple[Floats | Codes, Mask]:
        """Return the values [U, C, K], before scaling or else as slots, and whether each target has live counts."""
        features = self.features
        cutoff_U, total_UKH, candidates = get_cutoff_minute(now_U), self.compute_totals(now_U), item_UC.shape[1]
        # An ad has the same values for all the users of a minute.
        both_UC = cutoff_U[:, None] * len(self.keys_NG) + item_UC
        _, first_N, inverse_UC = np.unique(both_UC, return_index=True, return_inverse=True)
        parts = []
        for pair_M in np.array_split(first_N, 1 + len(first_N) // _SLICE_ADS):
            user_M, keys_MG = pair_M // candidates, self.keys_NG[item_UC.ravel()[pair_M]]
            sums_MGKH = self._gather_sums(keys_MG, cutoff_U[user_M], self.indices[:-1])
            values_MK = features.compute_ad_values(sums_MGKH, total_UKH[user_M])
            parts.append(features.quantize_values(values_MK, slice(features.ad_width)) if quantize else values_MK)
        ads_NK = np.concatenate(parts).take(inverse_UC.ravel(), axis=0)

        shown, converted = self.impressions, self.conversions
        spans = [log.get_row_range(user_U, cutoff_U * MINUTE_MS, MAX_USER_IMPRESSIONS) for log in (shown, converted)]
        if self._sample:
            shown, spans[0] = self._sample[0], (self._sample[1][spans[0][0]], self._sample[1][spans[0][1]])
        users_UCK = np.empty((*item_UC.shape, features.user_width), np.float32)
        _compute_values_per_user(
            self.items_NS[item_UC], self.items_NS,
            UserImpressions(shown.item, shown.time, shown.clicked, converted.item, converted.time),
            self.timeline.item, self.timeline.time,
            np.column_stack([*spans[0], *spans[1], first_event_U, end_event_U]).astype(np.int64), cutoff_U,
            features.slots_G2, features.rates, users_UCK,
        )  # fmt: skip
        users_NK = users_UCK.reshape(item_UC.size, -1)
        user_part_NK = features.quantize_values(users_NK, slice(features.ad_width, None)) if quantize else users_NK
        return np.hstack([ads_NK, user_part_NK]).reshape(*item_UC.shape, -1), features.is_live(total_UKH)

    @staticmethod
    def _gather_sums(keys_NG: Codes, cutoff_N: Ints, indices: list[dict[int, DecayedCountIndex]]) -> Floats:
        sums_NGKH = np.zeros((*keys_NG.shape, KINDS, COLUMNS))
        for g, by_kind in enumerate(indices):
            for kind, index in by_kind.items():
                sums_NGKH[:, g, kind] = index.get_sums(keys_NG[:, g].copy(), cutoff_N)
        return sums_NGKH
