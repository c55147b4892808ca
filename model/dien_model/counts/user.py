"""One user's counts, overall and with each ad, from the user's own latest rows."""

from typing import NamedTuple

import numpy as np
from numba import njit

from dien_core.arrays import Codes, Floats, Ints, Mask, hash_columns
from dien_model.counts.decay import CLICK, EVENT, HALF_LIVES, IMPRESSION, MINUTE_MS, compute_decay
from dien_model.features.count_stats import CountFeatureStats
from dien_model.kernels.jit import jit_cached

MAX_USER_IMPRESSIONS = 250  # the latest impressions before the cutoff that count, and as many events and conversions

_HALF_LIVES = (0, 2, 4)  # indices into `decay.HALF_LIVES`
_LIVES = len(_HALF_LIVES)
_PRIOR = 4.0  # the number of impressions at the log's click rate that smooth a user's rate
_USER_VALUES = 3 * _LIVES
_MAX_AGE = HALF_LIVES[_HALF_LIVES[-1]]

# A (user, code) pair's values: the recency of its first and last impression, its impressions, its events, and its
# CTR lift. An item id has them all, a field lacks the recencies, and conversions have only the last two.
_RECENCY_VALUES, _FIELD_VALUES, _CONVERSION_VALUES = 2, 2 * _LIVES + 1, 2


class UserImpressions(NamedTuple):
    """A user's impressions and conversions, oldest first. A row has its item's codes from the catalogue."""

    items_IS: Codes
    times_I: Ints
    clicked_I: Mask
    converted_items_VS: Codes
    conversion_times_V: Ints


def get_user_widths(group_count: int, stats: CountFeatureStats) -> dict[str, int]:
    """Return the number of values in each section of the output of `compute_user_values`."""
    return {
        "user events": _LIVES,
        "user impressions": stats.impressions * (_USER_VALUES - _LIVES),
        "pair recency": stats.impressions * stats.pair_recency * _RECENCY_VALUES,
        "pairs": stats.impressions * group_count * _FIELD_VALUES,
        "user conversions": stats.conversions * (_USER_VALUES + group_count * _CONVERSION_VALUES),
    }


def mask_sampled(code_N: Codes, time_N: Ints, clicked_N: Mask, sampling_rate: float, weighted_until: int) -> Mask:
    """Sample non-clicks as the training log did, by a hash. Rows up to `weighted_until` are sampled already."""
    hash_N = hash_columns(time_N, code_N)
    mask_N: Mask = clicked_N | (time_N <= weighted_until) | (hash_N < sampling_rate * 2.0**64)
    return mask_N


@njit(inline="always")
def _find_bucket(codes_B: Codes, code: int) -> int:
    bucket = (code * 0x9E3779B1 >> 16) & (len(codes_B) - 1)
    while codes_B[bucket] and codes_B[bucket] != code:
        bucket = (bucket + 1) & (len(codes_B) - 1)
    return bucket


@njit()
def _write_pair_values(
    ad_C: Codes, code_R: Codes, missing: int, age_R: Ints, weights_R3H: Floats, user_rate: float, values_CK: Floats
) -> None:
    """Write, for each ad, the last K pair values of the rows that have its code. Impressions are oldest first."""
    size = 2 << int(np.log2(2 * len(code_R) + 1))  # of a hash table that is at most half full
    codes_B, index_B, count = np.zeros(size, np.int32), np.zeros(size, np.int32), 0
    sums_N3H = np.zeros((len(code_R) + 1, 3, _LIVES))  # the first stays zero, for an ad that matches no row
    ages_N2 = np.full((len(code_R) + 1, 2), -1)
    for r, code in enumerate(code_R):
        if code != missing:
            bucket = _find_bucket(codes_B, code)
            if not codes_B[bucket]:
                count += 1
                codes_B[bucket], index_B[bucket] = code, count
            n = index_B[bucket]
            for kind in range(3):
                for h in range(_LIVES):
                    sums_N3H[n, kind, h] += weights_R3H[r, kind, h]
            if weights_R3H[r, IMPRESSION, -1]:
                ages_N2[n, 0], ages_N2[n, 1] = max(ages_N2[n, 0], age_R[r]), age_R[r]
    first_ad_N, width = np.full(count + 1, -1), values_CK.shape[1]
    for c, code in enumerate(ad_C):
        n = index_B[_find_bucket(codes_B, code)]
        if first_ad_N[n] >= 0:
            for k in range(width):
                values_CK[c, k] = values_CK[first_ad_N[n], k]
            continue
        first_ad_N[n], impressions, clicks = c, sums_N3H[n, IMPRESSION, -1], sums_N3H[n, CLICK, -1]
        for k in range(width - 1):
            index = k + _FIELD_VALUES - width
            if index < 0:
                values_CK[c, k] = np.log1p(_MAX_AGE / ages_N2[n, k]) if ages_N2[n, k] > 0 else 0
            else:
                total = sums_N3H[n, IMPRESSION if index < _LIVES else EVENT, index % _LIVES]
                values_CK[c, k] = np.log1p(total) if total else 0
        values_CK[c, width - 1] = (clicks - impressions * user_rate) / (impressions + _PRIOR)


@njit()
def _write_user_values(
    ads_CS: Codes, items_RS: Codes, age_R: Ints, kinds_R3: Mask, slots_G2: Ints, rate: float, values_CK: Floats
) -> None:
    """`kinds_R3` marks the sums that each row adds to. A `rate` of 0 writes the events' sums alone."""
    weights_R3H, user_3H = np.zeros((len(age_R), 3, _LIVES)), np.zeros((3, _LIVES))
    for h, half_life in enumerate(_HALF_LIVES):
        for r, age in enumerate(age_R):
            weight = compute_decay(max(age, 0), half_life)
            for kind in range(3):
                weights_R3H[r, kind, h] = weight * kinds_R3[r, kind]
                user_3H[kind, h] += weights_R3H[r, kind, h]
        values_CK[:, h] = np.log1p(user_3H[EVENT, h])
    if not rate:
        return
    for h in range(_LIVES):
        user_rate = min((user_3H[CLICK, h] + _PRIOR * rate) / (user_3H[IMPRESSION, h] + _PRIOR), 0.9999)
        values_CK[:, _LIVES + h] = np.log1p(user_3H[IMPRESSION, h])
        values_CK[:, 2 * _LIVES + h] = np.log(user_rate / (1 - user_rate))
    start, field_width = _USER_VALUES, min((values_CK.shape[1] - _USER_VALUES) // len(slots_G2), _FIELD_VALUES)
    for g, (slot, missing) in enumerate(slots_G2):
        end = values_CK.shape[1] - (len(slots_G2) - 1 - g) * field_width  # the item id takes the remaining columns
        pairs_CK, start = values_CK[:, start:end], end
        _write_pair_values(ads_CS[:, slot], items_RS[:, slot], missing, age_R, weights_R3H, user_rate, pairs_CK)


@jit_cached
def compute_user_values(
    ads_CS: Codes,
    user: UserImpressions,
    history_TS: Codes,
    times_T: Ints,
    cutoff: int,
    slots_G2: Ints,
    rates: tuple[float, float],
    values_CK: Floats,
) -> None:
    """`slots_G2` has each counted slot and its missing code. `rates` are the log's click and conversion rates."""
    click_width = values_CK.shape[1] - (_USER_VALUES + len(slots_G2) * _CONVERSION_VALUES if rates[1] else 0)
    for stage in range(2 if rates[1] else 1):
        # The second stage reads conversions as its events and clicks, and clicks as its impressions.
        events_ES = user.converted_items_VS if stage else history_TS[-MAX_USER_IMPRESSIONS:]
        time_R = np.concatenate((user.conversion_times_V if stage else times_T[-MAX_USER_IMPRESSIONS:], user.times_I))
        items_RS, kinds_R3 = np.empty((len(time_R), ads_CS.shape[1]), np.int32), np.zeros((len(time_R), 3), np.bool_)
        for r in range(len(time_R)):
            i = r - len(events_ES)
            for slot in slots_G2[:, 0]:
                items_RS[r, slot] = events_ES[r, slot] if i < 0 else user.items_IS[i, slot]
            if i < 0:
                kinds_R3[r, EVENT] = True
                kinds_R3[r, CLICK] = stage and len(user.times_I) > 0 and time_R[r] >= user.times_I[0]
            else:
                kinds_R3[r, IMPRESSION] = user.clicked_I[i] or not stage
                kinds_R3[r, CLICK] = user.clicked_I[i] and not stage
        output_CK = values_CK[:, click_width:] if stage else values_CK[:, :click_width]
        _write_user_values(ads_CS, items_RS, cutoff - time_R // MINUTE_MS, kinds_R3, slots_G2, rates[stage], output_CK)
