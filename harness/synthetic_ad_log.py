"""An ad log with weekly seasonality, CTR drift and ad churn."""

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from harness.simulate import CATEGORIES, SLOTS

DAY_MS = 86_400_000
START_MS = 19_670 * DAY_MS
WEEK = np.array([0, -0.05, 0, 0.05, 0.1, 0.3, 0.25])  # of the logit


def compute_oracle_auc(rates, scores):
    """Return the expected AUC of `scores` under the true `rates`."""
    labels = np.repeat([1, 0], len(rates))
    return roc_auc_score(labels, np.tile(scores, 2), sample_weight=np.append(rates, 1 - rates))


class SyntheticAdLog:
    """Each click is also an event, a few seconds later."""

    def __init__(self, days, daily, users=600, seed=0, jitter=0.04):
        """`jitter` is the standard deviation of the logit's daily random walk."""
        rng, count, ads = np.random.default_rng(seed), days * daily, 60 + 3 * days
        category, quality = rng.integers(CATEGORIES, size=ads), rng.normal(0, 0.6, ads)
        interest, user_bias = rng.integers(CATEGORIES, size=users), rng.normal(0, 0.4, users)
        time = np.sort(rng.integers(days * DAY_MS, size=count))
        day, user, slot = time // DAY_MS, rng.integers(users, size=count), rng.integers(len(SLOTS), size=count)
        ad = 3 * day + rng.integers(60, size=count)
        day_bias = -2.6 + WEEK[day % 7] + rng.normal(-0.005, jitter, days).cumsum()[day]
        self._visit_logit, self._interest = (
            day_bias + user_bias[user] + np.array([*SLOTS.values()])[slot],
            interest[user],
        )
        self._quality, self._category = quality, category
        self.rates = self.compute_true_ctr(np.arange(count), ad)
        self.day, self.uniform_draws = day, rng.random(count)
        self.items = pd.DataFrame({"item_id": np.arange(ads), "category": [f"c{n}" for n in category]})
        self.shown = pd.DataFrame(
            {"user_id": user, "item_id": ad, "timestamp": START_MS + time, "slot": np.array([*SLOTS])[slot]}
        )

    def get_active_ads(self, day):
        return 3 * day + np.arange(60)

    def compute_true_ctr(self, visit, ad):
        """Return the true CTR of `ad` at the rows `visit` of `shown`."""
        logit = self._visit_logit[visit] + self._quality[ad] + 1.2 * (self._category[ad] == self._interest[visit])
        return 1 / (1 + np.exp(-logit))

    def build_tables(self, days, factor=1.0, during=(), events_too=True):
        """Return the first `days`. On the days `during`, `factor` scales clicks, and events if `events_too`."""
        clicked = self.uniform_draws < self.rates * np.where(np.isin(self.day, during), factor, 1)
        events = self.shown[(clicked if events_too else self.uniform_draws < self.rates) & (self.day < days)]
        return {
            "events": events.drop(columns="slot").assign(timestamp=events.timestamp + 5000),
            "impressions": self.shown.assign(clicked=clicked)[self.day < days],
            "items": self.items,
        }
