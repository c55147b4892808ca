"""Simulated logs of served impressions, with heavy users and a canary assigned by user."""

import numpy as np
import pandas as pd

from dien_ctr.reports.served_log import ServedLog
from harness.simulate import START

HOUR_MS = 3_600_000


def simulate_canary(rng, row_count, click_lift=1.0, names=("live", "canary"), fraction=0.3, hours=(0, 6), ramp=False):
    """With `ramp`, the canary's fraction rises from 10% to 60% halfway, while the click rate doubles."""
    user_count = max(row_count // 12, 10)
    activity = rng.lognormal(0, 1, user_count)
    user = rng.choice(user_count, row_count, p=activity / activity.sum())
    time = np.sort(rng.integers(int(hours[0] * HOUR_MS), int(hours[1] * HOUR_MS), row_count))
    is_ramped = ramp & (time > np.mean(hours) * HOUR_MS)
    is_canary = rng.random(user_count)[user] < (np.where(is_ramped, 0.6, 0.1) if ramp else fraction)
    ctr = rng.beta(2, 18, row_count) * np.where(is_canary, click_lift, 1) * (1 + is_ramped)
    return pd.DataFrame(
        {
            "user_id": user,
            "item_id": rng.integers(200, size=row_count),
            "timestamp": START * 1000 + time,
            "slot": rng.choice(["home", "search", "footer"], row_count),
            "model_version": np.array(names)[is_canary.astype(int)],
            "ctr": ctr.clip(max=1),
            "clicked": rng.random(row_count) < ctr * rng.gamma(2, 0.5, user_count)[user],
        }
    )


def to_served_log(frame):
    """Skip the table reader, for simulations of many logs. The canary has index 1."""
    missing = np.full(len(frame), np.nan)
    return ServedLog(
        version=(frame.model_version == "canary").to_numpy(int),
        cluster=frame.user_id.to_numpy(),
        time=frame.timestamp.to_numpy(),
        weight=np.ones(len(frame)),
        clicked=frame.clicked.to_numpy(),
        position=np.full(len(frame), -1),
        ctr=frame.ctr.to_numpy(),
        converted=np.zeros(len(frame), bool),
        expected_conversions=missing,
        revenue=(frame.bid * frame.clicked).to_numpy() if "bid" in frame else missing,
    )
