"""Negative sampling, for logs that have only positive events."""

import numpy as np

from dien_core.arrays import SLICE, Floats, Ints
from dien_model.counts.daily_cap import apply_daily_cap
from dien_model.counts.decay import EVENT
from dien_model.data.dataset import Dataset

_MAX_PERIODS = 20
_MIN_PERIOD_EVENTS = 1000


class NegativeSampler:
    """Draws from the items that are active in a period, half by popularity and half uniformly.

    Sampling only by popularity would hide popularity from the model, and other periods' items would leak the time.
    A `catalogue_fraction` is drawn uniformly from all items, which lowers the scores of inactive and new ones.
    """

    def __init__(self, data: Dataset, end: int, catalogue_fraction: float = 0) -> None:
        timeline, items = data.timeline, len(data.items_NS)
        times = timeline.time[:: 1 + len(timeline.time) // SLICE]
        times = times[times < end]
        periods = np.clip(len(times) // _MIN_PERIOD_EVENTS, 1, _MAX_PERIODS)
        levels = np.arange(1, periods) / periods
        self._starts = np.unique(np.quantile(times, levels, method="lower")) if periods > 1 else times[:0]
        self._starts = self._starts[self._starts > times.min(initial=end)]
        self._item_count = items

        counts = np.zeros((len(self._starts) + 1, items), np.float32)
        counted_N = apply_daily_cap(timeline, EVENT, data.id_N, timeline.time < end)
        for part in (slice(first, first + SLICE) for first in range(0, len(counted_N), SLICE)):
            np.add.at(counts, (self.get_period(timeline.time[part]), timeline.item[part]), counted_N[part].astype("f4"))
        for period in counts:
            if not period.any():
                period[:] = 1
            period[:] = (period / period.sum() + (period > 0) / np.count_nonzero(period)) / 2
        self._probabilities = (1 - catalogue_fraction) * counts + catalogue_fraction / items
        self._cumulative = self._probabilities.cumsum(dtype=np.float64)

    def get_period(self, time_N: Ints) -> Ints:
        return self._starts.searchsorted(time_N, side="right")

    def draw(self, time_U: Ints, count: int, rng: np.random.Generator) -> Ints:
        uniform_UC = self.get_period(time_U)[:, None] + rng.random((len(time_U), count))
        return self._cumulative.searchsorted(uniform_UC) % self._item_count

    def draw_shared(self, time_U: Ints, count: int, rng: np.random.Generator) -> tuple[Ints, Floats]:
        """Return `count` negatives that all targets share, and their log importance weights [U, count]."""
        item_K = self.draw(rng.choice(time_U, count), 1, rng)[:, 0]
        period_U = self.get_period(time_U)
        probabilities_PK = self._probabilities[:, item_K] + np.float32(1e-12)
        mixture_K = (np.bincount(period_U, minlength=len(probabilities_PK)) / len(time_U)).astype(
            np.float32
        ) @ probabilities_PK
        return item_K, np.log(probabilities_PK / mixture_K)[period_U]
