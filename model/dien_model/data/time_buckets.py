"""The boundaries of a log's eras. With impressions an era spans at least a week, or it would encode the weekday."""

import numpy as np

from dien_core.arrays import Ints
from dien_core.limits import DAY_MS, WEEK_MS
from dien_model.data.timeline import Targets
from dien_model.features.encoder import Encoder

_MAX_ERAS = 16
_WARMUP_DAYS = 1, 2, 4


def fit_era_edges(time_U: Ints, targets: Targets) -> list[float]:
    """Return quantiles of the sampled `time_U`. A log of a week or less cannot separate weekdays from trends anyway."""
    quantiles = np.quantile(time_U, np.arange(1, _MAX_ERAS) / _MAX_ERAS, method="inverted_cdf")
    edges: list[float] = np.unique(quantiles[quantiles > time_U.min()]).tolist()  # the first era must not be empty
    if targets.clicked is None or targets.last_time - time_U.min() <= WEEK_MS:
        return edges
    weekly_edges: list[float] = [targets.last_time]
    for edge in reversed(edges):
        if weekly_edges[0] - edge >= WEEK_MS:
            weekly_edges.insert(0, edge)
    # Histories and counts grow fastest at the start of a log, which would otherwise bias those days' weekdays.
    warmup_edges = [int(time_U.min()) + days * DAY_MS for days in _WARMUP_DAYS]
    first_edge = min(weekly_edges[0], targets.last_time - WEEK_MS)
    return [edge for edge in warmup_edges if edge < first_edge] + weekly_edges[:-1]


def extend_era_edges(parent: Encoder, end: int) -> list[float]:
    """Return the edges of `parent`, with a new one each week that replaces the oldest."""
    edges, parent_end = parent.schema.fields[-1].edges, int(parent.last_used.max())
    starts_era = end > parent_end and parent_end - max(edges, default=0) >= WEEK_MS
    return [*edges, parent_end + 1][1 - _MAX_ERAS :] if starts_era else edges
