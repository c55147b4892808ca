"""A simulated log in which an earlier ranker placed some ads first, independently of their CTR."""

import numpy as np
import pandas as pd

from harness.simulate import START


def simulate_position_log(slates, ads=60, slate_size=6, seed=0):
    """Return events, impressions, and each ad's true CTR in the first position. Position n has 1/n of that CTR."""
    rng = np.random.default_rng(seed)
    true_ctr, ranker_score = 1 / (1 + np.exp(-rng.normal(-1.2, 0.6, ads))), rng.normal(0, 1, ads)
    candidates = rng.random((slates, ads)).argsort()[:, :slate_size]
    ad = np.take_along_axis(
        candidates, (rng.normal(0, 0.5, candidates.shape) - ranker_score[candidates]).argsort(), axis=1
    ).ravel()
    position = np.tile(np.arange(1, slate_size + 1), slates)
    user, time = rng.integers(slates // 4, size=slates), START * 1000 + rng.integers(7 * 86_400_000, size=slates)
    columns = {
        "user_id": user.repeat(slate_size),
        "item_id": ad,
        "timestamp": time.repeat(slate_size),
        "position": position,
    }
    impressions = pd.DataFrame(columns | {"clicked": rng.random(len(ad)) < true_ctr[ad] / position})
    events = pd.DataFrame({"user_id": user, "item_id": rng.integers(ads, size=slates), "timestamp": time - 5000})
    return events, impressions, true_ctr
