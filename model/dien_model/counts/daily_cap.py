"""Limits on the rows that count for an ad, so that one user or a burst of guests' clicks moves its score little."""

import numpy as np

from dien_core.arrays import Codes, Floats, Ints, Mask
from dien_core.limits import DAY_MS
from dien_model.counts.decay import CLICK, CONVERSION, EVENT, IMPRESSION
from dien_model.data.timeline import Timeline
from dien_model.kernels.jit import jit_cached

DAILY_CAPS = {IMPRESSION: 20, CLICK: 3, EVENT: 3, CONVERSION: 3}  # rows per user, item and UTC day
_GUEST_BURST = DAILY_CAPS[CLICK]


@jit_cached
def compute_cap_mask(
    mask_N: Mask, user_N: Ints, time_N: Ints, item_N: Ints, id_of_item: Codes, first: int, cap: int
) -> Mask:
    """Return which rows of `mask_N` are within `cap`. Rows are sorted by user and time.

    Guests' rows, which end at index `first`, and rows with no item id have no cap.
    """
    within_N, day = mask_N.copy(), 0
    day_of_id, rows_of_id = np.full(len(id_of_item), -1), np.zeros(len(id_of_item), np.int64)
    for n in range(first, len(within_N)):
        if user_N[n] != user_N[n - 1] or time_N[n] // DAY_MS != time_N[n - 1] // DAY_MS:
            day = n
        ad = id_of_item[item_N[n]]
        if mask_N[n] and ad >= 0:
            rows_of_id[ad], day_of_id[ad] = 1 + rows_of_id[ad] * (day_of_id[ad] == day), day
            within_N[n] = rows_of_id[ad] <= cap
    return within_N


def apply_daily_cap(log: Timeline, kind: int, id_of_item: Codes, mask_N: Mask) -> Mask:
    return compute_cap_mask(mask_N, log.user, log.time, log.item, id_of_item, log.starts[0], DAILY_CAPS[kind])


@jit_cached
def compute_excess_clicks(item_N: Ints, minute_N: Ints, impressions_N: Floats, clicks_N: Floats) -> Floats:
    """Return the guests' clicks that do not count, at each minute's last row. Rows are sorted by item and minute.

    An item has a token bucket for each hour. A click takes a token, and an impression without a click adds one.
    At most `_GUEST_BURST` tokens carry over to the next minute.
    """
    excess_N, tokens = np.zeros(len(item_N)), float(_GUEST_BURST)
    impressions, clicks = 0.0, 0.0
    for n in range(len(item_N)):
        impressions, clicks = impressions + impressions_N[n], clicks + clicks_N[n]
        ends_hour = n + 1 == len(item_N) or item_N[n + 1] != item_N[n] or minute_N[n + 1] // 60 != minute_N[n] // 60
        if ends_hour or minute_N[n + 1] != minute_N[n]:
            tokens += max(impressions - clicks, 0) - clicks
            excess_N[n], impressions, clicks = max(-tokens, 0), 0.0, 0.0
            tokens = _GUEST_BURST if ends_hour else min(max(tokens, 0), _GUEST_BURST)
    return excess_N
