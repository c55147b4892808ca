"""A simulated ad log with known conversion rates and exponentially distributed conversion delays."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from harness.synthetic_ad_log import DAY_MS, START_MS

SLOT_EFFECTS = {"home": -0.4, "search": 0.5}  # on the conversion logit


class ConversionLog(NamedTuple):
    tables: dict  # events, impressions and items, as logged by the last day
    pairs: pd.DataFrame  # at the end of the log
    true_cvr: np.ndarray  # of `pairs`


def simulate_conversions(row_count, mean_delay_hours, days=14, seed=0, user_count=2000, ad_count=40):
    """An ad's conversion rate is independent of its click rate."""
    rng, end, pair_count = np.random.default_rng(seed), START_MS + days * DAY_MS, 2000
    click_logit, conversion_logit = rng.normal(-1, 0.5, ad_count), rng.normal(-1.5, 0.8, ad_count)
    count = row_count + pair_count
    ad, slot = rng.integers(ad_count, size=count), rng.integers(len(SLOT_EFFECTS), size=count)
    time = np.append(np.sort(rng.integers(START_MS, end, row_count)), np.full(pair_count, end))
    rows = pd.DataFrame({"user_id": rng.integers(user_count, size=count), "item_id": ad, "timestamp": time})
    rows["slot"] = np.array([*SLOT_EFFECTS])[slot]
    cvr = 1 / (1 + np.exp(-conversion_logit[ad] - np.array([*SLOT_EFFECTS.values()])[slot]))
    clicked = rng.random(count) < 1 / (1 + np.exp(-click_logit[ad]))
    arrival = time + rng.exponential(mean_delay_hours * 3_600_000, count).astype(np.int64)
    converted = clicked & (rng.random(count) < cvr) & (arrival < end)
    conversion_time = pd.Series(arrival, dtype="Int64").where(converted)
    impressions = rows.assign(clicked=clicked, converted=converted, conversion_timestamp=conversion_time)[:row_count]
    tables = {
        "events": impressions.loc[impressions.clicked, ["user_id", "item_id", "timestamp"]],
        "impressions": impressions,
        "items": pd.DataFrame({"item_id": range(ad_count), "category": [f"c{n % 5}" for n in range(ad_count)]}),
    }
    return ConversionLog(tables, rows[row_count:], cvr[row_count:])
