"""The targets of an incremental run: the new ones, and a replay sample of older ones."""

import numpy as np

from dien_core.arrays import Mask
from dien_core.errors import Parameter, UserError
from dien_core.limits import WEEK_MS
from dien_core.progress import console
from dien_model.data.dataset import Dataset
from dien_model.summary import Summary

_MIN_CLICKS, _MIN_EVENTS = 1000, 10_000  # at least this many of the latest count as new
_REPLAY_RATIO = 3  # older targets per new one, so that the model does not forget other weekdays and ads
_REPLAY_POOL_RATIO = 28  # the replay sample is drawn from this many of the latest targets per new one
_MIN_HISTORY_MS = 3 * WEEK_MS  # a log that is trimmed to this span still has adequate histories


def has_new_targets(data: Dataset, parent: Summary) -> bool:
    """Return whether the log has targets of the same kind as those of `parent`, and later ones."""
    return parent.calibrated == (data.targets.clicked is not None) and int(data.targets.time.max()) > parent.last_time


def select_increment(data: Dataset, parent: Summary) -> Mask | None:
    """Return the targets to train on, or None if there are no new ones, in which case all are used."""
    if not has_new_targets(data, parent):
        return None
    targets, time_N = data.targets, data.targets.time
    _require_histories(data, parent)
    times, minimum = (time_N, _MIN_EVENTS) if targets.clicked is None else (time_N[targets.clicked], _MIN_CLICKS)
    latest_start = int(np.partition(times, -minimum)[-minimum]) if len(times) > minimum else 0
    start = min(parent.tail_start or parent.trained_until or latest_start, parent.last_time + 1, latest_start)
    selected_N = time_N >= start
    new_count, old_N = np.count_nonzero(selected_N), np.flatnonzero(~selected_N)
    if len(old_N) > (pool_size := _REPLAY_POOL_RATIO * new_count):
        old_N = old_N[time_N[old_N] >= np.partition(time_N[old_N], -pool_size)[-pool_size]]
    if len(old_N):
        slate_N = targets.find_slate_starts(old_N).cumsum() - 1
        noise_N = np.random.default_rng(start).random(slate_N[-1] + 1)[slate_N]
        old_N = old_N[noise_N < _REPLAY_RATIO * new_count / len(old_N)]
    selected_N[old_N] = True
    console.print(f"Continuing with the latest {new_count:,} targets, and {len(old_N):,} older ones")
    return selected_N


def _require_histories(data: Dataset, parent: Summary) -> None:
    """The service has complete histories, so click rates that are fitted to truncated ones would be biased."""
    time_N, span_ms = data.timeline.time, min(data.encoder.schema.max_age_ms or _MIN_HISTORY_MS, _MIN_HISTORY_MS)
    past_count = np.count_nonzero(time_N <= parent.last_time)
    if parent.calibrated and past_count < parent.events / 2 and not (time_N <= parent.last_time - span_ms).any():
        raise UserError(
            Parameter("start"),
            " needs the earlier events too, as they are the users' histories: the earlier version's log had "
            f"{parent.events:,}, and this one has {past_count:,} of that time. Give them all, or train without ",
            Parameter("start"),
            ".",
        )
