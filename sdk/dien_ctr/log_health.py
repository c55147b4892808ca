"""Checks that a log is not truncated and has not lost rows. They need only the live version, so they precede training.

A new click rate is accepted once it is the median of the days before the last, which takes four days.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import log
from typing import Self

import numpy as np

from dien_core.arrays import Floats, Ints, Mask
from dien_core.limits import DAY_MS, MAX_FUTURE_MS
from dien_engine.version import Manifest
from dien_model.data.dataset import Dataset
from dien_model.data.split import get_label_cutoff
from dien_model.evaluation.confidence_intervals import Sample
from dien_model.evaluation.eval_set import EvalSet
from dien_model.evaluation.holdout import build_sample
from dien_model.evaluation.metrics import resolve_weights

_REFERENCE_DAYS = 5, 7  # windows of the reference medians: the first adapts sooner, and the second spans a week
_MAX_RATE_CHANGE = log(1.5)  # log ratio of the last day's CTR to the reference
_MAX_BIAS = log(1.25)  # log ratio of a version's mean prediction to another's, or to the observed CTR
_MIN_CLICKS = 30
_MAX_IMPRESSIONS = 200_000
_CLICK_TO_EVENT_MS = 600_000
_ADVICE = "If the change is real, it passes once the log shows it for four days"

PredictCtrs = Callable[[EvalSet, bool], Floats]


def detect_truncation(data: Dataset, live: Manifest, is_warm_start: bool) -> Iterator[str]:
    summary, targets = live.summary, data.targets
    # A log that ends after its version was created has an outlier timestamp.
    is_plausible = summary.last_time <= live.created.timestamp() * 1000 + MAX_FUTURE_MS
    if is_plausible and (days := (summary.last_time - targets.last_time) / DAY_MS) > 1:
        yield f"its log ends {days:,.0f} days before the live version's, so it may be truncated"
    sizes = {"events": (len(data.timeline.time), summary.events)}
    if targets.clicked is not None and summary.calibrated:
        sizes["impressions"] = len(targets.time), summary.targets
    for kind, (count, live_count) in sizes.items():
        if not is_warm_start and count < live_count / 2:
            yield f"its log has {count:,} {kind} and the live version's had {live_count:,}, so it may be truncated"


@dataclass(frozen=True)
class LastDay:
    """The click rates of a log's last day. Predictions are without live counts, which would follow a corrupted log."""

    data: Dataset
    day_N: Ints  # each target's age in days, or -1 if its click may still arrive
    eval_set: EvalSet
    sample: Sample
    rate: float
    reference_rate: float
    live_prediction: float
    live_click_count: float  # in the live version's validation set

    @classmethod
    def measure_rates(cls, data: Dataset, live: Manifest, predict_live: PredictCtrs) -> Self:
        targets, validation, day_count = data.targets, live.summary.validation, max(_REFERENCE_DAYS)
        assert targets.clicked is not None
        day_N = ((get_label_cutoff(targets, live.config) - 1 - targets.time) // DAY_MS).clip(-1, day_count + 1)
        eval_set = EvalSet.draw(data, day_N == 0, _MAX_IMPRESSIONS)
        sample, live_click_count = build_sample(data, eval_set), validation.get("clicks") or 1
        rate = (sample.positive_count + 0.5) / (sample.size + 0.5)

        weight_N = resolve_weights(targets.weight, len(day_N))
        impressions_D, clicks_D = (
            np.bincount(day_N + 1, weight_N * x_N)[2 : day_count + 2] for x_N in (1, targets.clicked)
        )
        rates_D = clicks_D[impressions_D > 0] / impressions_D[impressions_D > 0]
        # With under three earlier days, the reference is the CTR of the live version's validation set.
        medians = [float(np.median(rates_D[:days])) if len(rates_D) > 2 else 0 for days in _REFERENCE_DAYS]
        references = [median or live_click_count / (validation.get("pairs") or 1) for median in medians]
        reference_rate = min(references, key=lambda reference: abs(log(rate / reference)))
        live_prediction = sample.estimate_mean(predict_live(eval_set, False)).value
        return cls(data, day_N, eval_set, sample, rate, reference_rate, live_prediction, live_click_count)

    def get_metrics(self) -> dict[str, float]:
        return {
            "click_rate": self.rate,
            "usual_click_rate": self.reference_rate,
            "live_predicted": self.live_prediction,
        }

    def detect_lost_rows(self) -> Iterator[str]:
        rate, reference_rate, sample = self.rate, self.reference_rate, self.sample
        if error := _detect_lost_clicks(self.data, self.day_N):
            yield error
        elif reference_rate * sample.size >= _MIN_CLICKS and _exceeds_limit(rate / reference_rate, _MAX_RATE_CHANGE):
            observed, residual = sample.estimate_mean(sample.label_N).to_interval(0.999), rate / self.live_prediction
            is_unexplained = _exceeds_limit(residual, _MAX_BIAS) and (rate > reference_rate) == (residual > 1)
            if is_unexplained and not observed.low <= reference_rate <= observed.high:
                yield (
                    f"the last day's click rate is {rate:.2%} where {reference_rate:.2%} is usual, as if "
                    f"{'clicks' if rate < reference_rate else 'impressions without a click'} were lost. {_ADVICE}"
                )

    def detect_bias(self, predict_new: PredictCtrs, metrics: dict[str, float]) -> Iterator[str]:
        """After training: report a change from the live version's mean prediction that the log does not justify."""
        metrics["predicted"] = self.sample.estimate_mean(predict_new(self.eval_set, False)).value
        target_rate = self.reference_rate if _exceeds_limit(self.rate / self.reference_rate, _MAX_BIAS) else self.rate
        needed_factor, factor = target_rate / self.live_prediction, metrics["predicted"] / self.live_prediction
        limit = max(_MAX_BIAS, 3 / self.live_click_count**0.5)  # a calibration that had few clicks is noisy
        if _exceeds_limit(factor, limit) and _exceeds_limit(factor / needed_factor, abs(log(needed_factor)) / 2):
            error = f"it predicts {factor:.2f} times the live version's clicks"
            yield f"{error}, though the usual rate is {self.reference_rate:.2%}. {_ADVICE}"


def _exceeds_limit(ratio: float, limit: float) -> bool:
    return abs(log(ratio)) > limit


def _detect_lost_clicks(data: Dataset, day_N: Ints) -> str | None:
    """Detect lost clicks from the events that follow them, in a log whose clicks are also events."""
    assert data.targets.clicked is not None
    followed_N = _find_followed_impressions(data)
    last_day_N, earlier_N = (data.targets.clicked[followed_N & mask_N] for mask_N in (day_N == 0, day_N > 0))
    if min(len(last_day_N), len(earlier_N)) < _MIN_CLICKS or earlier_N.mean() < 0.5:
        return None
    if last_day_N.mean() > min(0.75 * earlier_N.mean(), earlier_N.mean() - 2 / len(last_day_N) ** 0.5):
        return None
    return (
        f"of the last day's impressions that an event of the same user and ad followed, {last_day_N.mean():.0%} are "
        f"clicked, and before it {earlier_N.mean():.0%}, so clicks were lost"
    )


def _find_followed_impressions(data: Dataset) -> Mask:
    """Return the mask of the impressions whose user's next event is of the same ad, within `_CLICK_TO_EVENT_MS`."""
    targets, timeline, id_N = data.targets, data.timeline, data.items_NS[:, 0]
    next_N = targets.end.clip(max=len(timeline.time) - 1)
    followed_N: Mask = (timeline.user[next_N] == targets.user) & (id_N[timeline.item[next_N]] == id_N[targets.item])
    followed_N &= np.abs(timeline.time[next_N] - targets.time) < _CLICK_TO_EVENT_MS
    return followed_N
