"""Statistics of a canary: when two versions shared the traffic, which one was the canary, and its lift."""

from itertools import pairwise
from math import log
from typing import NamedTuple

import numpy as np

from dien_core.arrays import Floats, Ints, Mask
from dien_ctr.reports.served_log import ServedLog
from dien_model.evaluation.confidence_intervals import MIN_SAMPLE_COUNT, Interval

CONFIDENCE = 0.99  # stricter than 95%, as a running canary is checked repeatedly
MIN_EXPECTED_OUTCOMES = 20  # on the smaller side

_STRATUM_MS = 600_000
_MIN_STRATUM_ROWS = 100
_MIN_SHARED_RUNS = 6
_NEIGHBOUR_RUNS = 10


class SharedPeriod(NamedTuple):
    mask_N: Mask
    canary: int  # version index


class Lift(NamedTuple):
    relative: Interval
    live: Interval  # the mean outcome per impression, with the same stratum weights as `relative`
    canary: Interval


def _find_exclusive_runs(length_R: Ints) -> Mask:
    """Of two versions' alternating runs, return those too long for a random split of the surrounding traffic."""
    exclusive_R, kernel = np.zeros(len(length_R), bool), np.insert(np.ones(2 * _NEIGHBOUR_RUNS), _NEIGHBOUR_RUNS, 0)
    for runs in (slice(0, None, 2), slice(1, None, 2)):
        log_sum, count = (
            np.convolve(x, kernel)[_NEIGHBOUR_RUNS:-_NEIGHBOUR_RUNS]
            for x in (np.log(length_R[runs]), length_R[runs] > 0)
        )
        # Run lengths are geometrically distributed, so their mean is at most twice their geometric mean.
        exclusive_R[runs] = length_R[runs] > 2 * np.exp(log_sum / (count + 1)) * (log(len(length_R)) + 8)
    return exclusive_R


def find_shared_period(pair: ServedLog) -> SharedPeriod | None:
    """Find the latest period in which the two versions of `pair` alternated. R is the axis of one version's runs.

    The baseline is the version that served alone just before, or else the one with more impressions.
    """
    is_start_N = np.diff(pair.version, prepend=-1) != 0
    start_R = np.flatnonzero(is_start_N)
    length_R = np.add.reduceat(is_start_N | (np.diff(pair.cluster, prepend=0) != 0), start_R, dtype=np.int64)
    version_R, run_N = pair.version[start_R], is_start_N.cumsum() - 1
    exclusive_R = _find_exclusive_runs(length_R)
    exclusive = np.flatnonzero(exclusive_R)
    for after, before in pairwise([len(start_R), *exclusive[::-1].tolist(), -1]):
        if after - before <= _MIN_SHARED_RUNS:
            continue
        rows = slice(*run_N.searchsorted([before + 1, after]))
        baseline = version_R[before] if before >= 0 else np.bincount(pair.version[rows], pair.weight[rows]).argmax()
        canary = int(version_R[:2].sum() - baseline)
        # Replicas also mix two versions briefly while they switch from one to the other.
        is_replaced = after < len(start_R) and version_R[after] == canary
        if (
            is_replaced
            and np.ptp(pair.time[rows]) < _STRATUM_MS
            and length_R[after] > length_R[before + 1 : after].sum()
        ):
            continue
        # The period spans earlier pauses of the canary, back to when the canary last served alone.
        earlier = exclusive[exclusive <= before]
        role_changes = np.flatnonzero(version_R[earlier] == canary)
        first = earlier[role_changes[-1] + 1] if len(role_changes) else 0
        return SharedPeriod((run_N >= first) & (run_N < after) & ~exclusive_R[run_N], canary)
    return None


def estimate_lift(shared: ServedLog, canary: int, outcome_N: Floats | Mask) -> Lift | None:
    """Return the Mantel-Haenszel ratio of the mean `outcome_N`, or None if the sample is too small.

    Time strata remove the bias from a canary fraction that changes while the outcome rate does.
    """
    first_row_N = shared.time.searchsorted(shared.time // _STRATUM_MS * _STRATUM_MS)
    _, stratum_N = np.unique(first_row_N // _MIN_STRATUM_ROWS, return_inverse=True)
    canary_N, weight_N, sample = shared.version == canary, shared.weight, shared.sample
    fraction_N, mean_N, rate_N = (
        (np.bincount(stratum_N, weight_N * x_N) / np.bincount(stratum_N, weight_N))[stratum_N]
        for x_N in (canary_N, outcome_N, outcome_N > 0)
    )
    variance_N, side_N = fraction_N * (1 - fraction_N), canary_N - fraction_N
    if (weight_N * variance_N) @ rate_N < MIN_EXPECTED_OUTCOMES or sample.cluster_count < MIN_SAMPLE_COUNT:
        return None
    live, treated = (sample.estimate_ratio(outcome_N * x_N, x_N) for x_N in ((-side_N).clip(0), side_N.clip(0)))
    scale = (weight_N @ variance_N) * (live.value or treated.value)
    lift = float((treated.value - live.value) / (live.value or treated.value))
    # With skewed bids, the observed variance is too low when the smaller side has no large outcome, and the
    # randomisation variance is too low when it has one. So the wider interval is used.
    intervals = (
        sample.build_estimate(lift, x_N * (outcome_N - mean_N) / scale).to_interval(CONFIDENCE)
        for x_N in (side_N, np.sqrt(variance_N))
    )
    relative = max(intervals, key=lambda interval: interval.high).clip(-1, np.inf)
    return Lift(relative, *(mean.to_interval().clip(0, np.inf) for mean in (live, treated)))
