"""The outcome of a canary and the recommended action."""

from dataclasses import dataclass
from datetime import UTC, datetime
from math import log
from typing import Literal

import numpy as np

from dien_core.arrays import Floats, Mask
from dien_ctr.reports.canary import estimate_lift
from dien_ctr.reports.formatting import MAX_BIAS
from dien_ctr.reports.served_log import ServedLog, VersionReport, compute_version_report
from dien_model.evaluation.confidence_intervals import Interval

Outcome = Literal["better", "worse", "equivalent", "undecided"]
Action = Literal["promote", "roll back", "wait"]
Metric = Literal["revenue_per_impression", "click_rate"]

EQUIVALENCE_MARGIN = 0.05
_ACTIONS: dict[Outcome, Action] = {
    "better": "promote",
    "equivalent": "promote",
    "worse": "roll back",
    "undecided": "wait",
}


@dataclass(frozen=True)
class Comparison:
    """All values are of the period in which both versions served."""

    canary: str
    live: str
    outcome: Outcome
    action: Action | None  # None once the canary has ended
    metric: Metric
    lift: Interval | None  # the relative change in `metric`
    click_lift: Interval | None
    means: dict[str, Interval]  # of `metric`, by version
    miscalibration: str | None
    impressions: int
    canary_share: float
    start: datetime
    end: datetime

    def describe(self) -> str:
        metric = self.metric.replace("_", " ")
        if not self.lift:
            outcomes = "clicks" if self.metric == "click_rate" else "paid outcomes"
            text = f"The canary {self.canary} and {self.live} have too few {outcomes} to compare"
        elif self.outcome == "equivalent":
            bound = max(-self.lift.low, self.lift.high)
            text = f"The canary {self.canary} is equivalent to {self.live}, within {bound:.1%}"
        elif self.outcome == "undecided":
            text = f"The canary {self.canary} needs more impressions beside {self.live}"
        else:
            text = f"The canary {self.canary} is {self.outcome} than {self.live}"
        if self.lift:
            text += f": its {metric} differs by {self.lift:+.1%}"
        if self.click_lift and self.metric != "click_rate":
            text += f", and its click rate by {self.click_lift.value:+.1%}"
        sentences = [
            self.action.capitalize() if self.action else "No canary is running",
            self.miscalibration,
            text,
            f"They served together from {self.start:%Y-%m-%d %H:%M} to {self.end:%Y-%m-%d %H:%M} UTC",
        ]
        return " ".join(f"{sentence}." for sentence in sentences if sentence)


def select_outcome(shared: ServedLog, metric: Metric) -> Floats | Mask:
    return shared.clicked if metric == "click_rate" else np.nan_to_num(shared.revenue)


def _classify_lift(lift: Interval | None) -> Outcome:
    if not lift:
        return "undecided"
    if lift.low > 0 or lift.high < 0:
        return "better" if lift.value > 0 else "worse"
    return "equivalent" if max(-lift.low, lift.high) < EQUIVALENCE_MARGIN else "undecided"


def _describe_miscalibration(name: str, canary: VersionReport, live: VersionReport) -> str | None:
    """A bias that the live version shares, such as one from late clicks, is not the canary's."""
    for outcome, ratio, live_ratio in (
        ("clicks", canary.predicted_over_observed, live.predicted_over_observed),
        ("conversions", canary.conversions_predicted_over_observed, live.conversions_predicted_over_observed),
    ):
        if ratio and (ratio.low > MAX_BIAS or ratio.high < 1 / MAX_BIAS):
            live_bias = abs(log(live_ratio.value or 1)) if live_ratio else 0
            if not np.exp(-live_bias) / MAX_BIAS**0.5 < ratio.value < np.exp(live_bias) * MAX_BIAS**0.5:
                return f"{name} predicts {ratio:.2f} times the {outcome}, which misprices bids"
    return None


def compare_versions(shared: ServedLog, names: list[str], canary: int, live: int, is_running: bool) -> Comparison:
    sides = {index: shared.select_rows(shared.version == index) for index in (canary, live)}
    has_bids = all(side.has_bids for side in sides.values())
    metric: Metric = "revenue_per_impression" if has_bids else "click_rate"
    click_lift = estimate_lift(shared, canary, shared.clicked)
    lift = estimate_lift(shared, canary, select_outcome(shared, metric)) if has_bids else click_lift
    outcome = _classify_lift(lift and lift.relative)
    miscalibration = _describe_miscalibration(names[canary], *map(compute_version_report, sides.values()))
    return Comparison(
        canary=names[canary],
        live=names[live],
        outcome=outcome,
        action=_ACTIONS["worse" if miscalibration else outcome] if is_running else None,
        metric=metric,
        lift=lift.relative if lift else None,
        click_lift=click_lift.relative if click_lift else None,
        means={names[live]: lift.live, names[canary]: lift.canary} if lift else {},
        miscalibration=miscalibration,
        impressions=shared.sample.size,
        canary_share=float(sides[canary].weight.sum() / shared.weight.sum()),
        start=datetime.fromtimestamp(shared.time[0] // 1000, UTC),
        end=datetime.fromtimestamp(shared.time[-1] // 1000, UTC),
    )
