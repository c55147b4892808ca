"""The delay correction: a click of age t shows a conversion with probability cvr × F(t), F being the delay's CDF."""

from typing import NamedTuple, Protocol

import numpy as np

from dien_core.arrays import Floats, Ints, Mask
from dien_core.limits import DAY_MS

MIN_CONVERSION_COUNT = 10

_MAX_DELAY_MS = 30 * DAY_MS  # the default window of a log with conversion timestamps
_UNTIMED_WINDOW_MS = DAY_MS  # the default window of a log without them
_MAX_TAIL_ROWS = 5000


class OutcomeLog(Protocol):
    """Impression columns. Times are Unix milliseconds, or -1 where missing."""

    @property
    def time(self) -> Ints: ...
    @property
    def clicked(self) -> Mask | None: ...
    @property
    def converted(self) -> Mask | None: ...
    @property
    def conversion_time(self) -> Ints | None: ...


class ConversionLabels(NamedTuple):
    label_N: Mask
    maturity_N: Floats  # F(age): the probability that the row's conversion has arrived. 0 marks rows to skip


def build_conversion_labels(log: OutcomeLog, end: int, window_hours: float | None) -> ConversionLabels:
    """Label the clicks of a `log` whose impressions end at `end`. A conversion after `window_hours` is a negative."""
    assert log.clicked is not None and log.converted is not None
    label_N, window_ms = log.converted & log.clicked, None if window_hours is None else window_hours * 3_600_000
    conversion_time_N = np.full(len(label_N), -1) if log.conversion_time is None else log.conversion_time
    timed_N = label_N & (conversion_time_N >= 0)
    if np.count_nonzero(timed_N) < MIN_CONVERSION_COUNT:
        age_N = end - log.time
        if window_ms is None:  # the default never skips more than half of a short log
            window_ms = min(_UNTIMED_WINDOW_MS, float(np.median(age_N)))
        mature_N = log.clicked & (age_N >= window_ms)
        return ConversionLabels(label_N & mature_N, mature_N.astype(np.float32))

    # Conversions may have been logged after the last impression. The quantile ignores outliers.
    age_N = max(end, int(np.quantile(conversion_time_N[timed_N], 0.999, method="lower"))) - log.time
    delay_N, window_ms = (conversion_time_N - log.time).clip(min=0), window_ms or _MAX_DELAY_MS
    label_N &= ~timed_N | (delay_N <= window_ms)
    timed_N &= label_N
    maturity_N = np.zeros(len(label_N), np.float32)
    if timed_N.any():
        delay_K, age_K = delay_N[timed_N], np.maximum(age_N[timed_N], delay_N[timed_N])
        maturity_N[log.clicked] = _estimate_delay_cdf(delay_K, age_K, window_ms, age_N[log.clicked])
    return ConversionLabels(label_N & (maturity_N > 0), maturity_N)


def _estimate_delay_cdf(delay_K: Ints, age_K: Ints, window_ms: float, query_N: Ints) -> Floats:
    """Return F at `query_N`, from K conversions whose delays are right-truncated at their ages.

    Up to the horizon that a quarter of them could have reached, this is Lynden-Bell's nonparametric estimator.
    From there to `window_ms`, it extrapolates with an exponential tail.
    """
    horizon = min(max(float(np.quantile(age_K, 0.75)), 1), window_ms)
    sorted_K = np.sort(delay_K[delay_K <= horizon])
    at_risk_K = np.arange(1, len(sorted_K) + 1) - np.sort(age_K).searchsorted(sorted_K)
    steps_K = np.append((1 - 1 / at_risk_K[1:].clip(min=2))[::-1].cumprod()[::-1], 1)
    cdf_K, start = np.append(0, steps_K), horizon / 2
    cdf_N: Floats = cdf_K[sorted_K.searchsorted(query_N, "right")]
    tail_K = np.flatnonzero(delay_K > start)
    if horizon == window_ms or not len(tail_K):
        return cdf_N

    tail_K = tail_K[:: 1 + len(tail_K) // _MAX_TAIL_ROWS]
    scale_S1 = np.geomspace(horizon / 50, 5 * horizon, 200)[:, None]
    truncation_SK = np.log(-np.expm1((start - age_K[tail_K].clip(max=window_ms)) / scale_S1))
    log_likelihood_S = ((start - delay_K[tail_K]) / scale_S1 - np.log(scale_S1) - truncation_SK).sum(1)
    scale = scale_S1[np.argmax(log_likelihood_S - scale_S1[:, 0] / horizon), 0]  # the prior favours short tails
    tail_mass = (1 - cdf_K[sorted_K.searchsorted(start, "right")]) / np.expm1((horizon - start) / scale)
    cdf_N -= tail_mass * np.expm1((horizon - query_N.clip(horizon, window_ms)) / scale)
    cdf_N /= 1 - tail_mass * np.expm1((horizon - window_ms) / scale)
    return cdf_N
