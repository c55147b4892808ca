"""Served impressions as arrays, and the metrics of one version's rows."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from dien_core.arrays import Floats, Ints, Mask
from dien_model.evaluation.confidence_intervals import Interval, Sample


@dataclass(frozen=True)
class ServedLog:
    """One row per impression, sorted by time and cluster."""

    version: Ints
    cluster: Ints
    time: Ints
    weight: Floats
    clicked: Mask
    position: Ints  # -1 where missing
    ctr: Floats  # at the first position, or NaN
    converted: Mask
    expected_conversions: Floats  # of a click: cvr × the probability that its conversion has arrived. Otherwise NaN
    revenue: Floats  # NaN without a bid

    def select_rows(self, rows: Ints | Mask) -> "ServedLog":
        return ServedLog(*(getattr(self, field.name)[rows] for field in fields(self)))

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.clicked, self.cluster, self.weight)

    @cached_property
    def has_bids(self) -> bool:
        return not np.isnan(self.revenue).all()

    @cached_property
    def first_position_mask(self) -> Mask:
        """The rows with a `ctr` at the first position, or all rows with a `ctr` if they have no positions."""
        scored_N = ~np.isnan(self.ctr)
        positions = self.position[scored_N & (self.position >= 0)]
        mask_N: Mask = scored_N & (self.position == (positions.min() if len(positions) else -1))
        return mask_N

    @cached_property
    def position_ctr(self) -> Floats:
        """`ctr` at the logged position. A position's factor is its observed / predicted ratio over the first's."""
        first_N, index_N = self.first_position_mask, self.position + 1
        click_N, predicted_N = self.weight * (self.clicked & ~np.isnan(self.ctr)), self.weight * np.nan_to_num(self.ctr)
        clicks_P, predicted_P = np.bincount(index_N, click_N), np.bincount(index_N, predicted_N)
        factor_P = (clicks_P + 1) / (predicted_P * click_N[first_N].sum() / (predicted_N[first_N].sum() or 1) + 1)
        return np.where(first_N, self.ctr, (self.ctr * factor_P[index_N]).clip(max=1))


@dataclass(frozen=True)
class VersionReport:
    """An interval is None where the sample is too small. The metrics of predictions use the rows that have one."""

    impressions: int
    clicks: int
    conversions: int | None
    predicted_clicks: float | None
    with_ctr: int
    click_rate: Interval
    revenue_per_impression: Interval | None
    conversions_predicted_over_observed: Interval | None
    predicted_over_observed: Interval | None
    auc: Interval | None
    log_loss: Interval | None
    chance_log_loss: Interval | None


def _estimate_bias(sample: Sample, predicted_N: Floats, mask_N: Mask) -> Interval | None:
    if not (sample := sample.select_rows(mask_N)).is_sufficient:
        return None
    return sample.estimate_ratio(predicted_N[mask_N], sample.label_N).to_interval().clip(0, np.inf)


def compute_version_report(log: ServedLog) -> VersionReport:
    scored_N, conversions = ~np.isnan(log.ctr), Sample(log.converted, log.cluster, log.weight)
    scored, ctr_N = log.sample.select_rows(scored_N), log.position_ctr[scored_N]
    revenue = log.sample.estimate_mean(np.nan_to_num(log.revenue)).to_interval().clip(0, np.inf)
    return VersionReport(
        impressions=log.sample.size,
        clicks=log.sample.positive_count,
        conversions=conversions.positive_count or None,
        predicted_clicks=float(scored.weight_N @ ctr_N) if scored.size else None,
        with_ctr=scored.size,
        click_rate=log.sample.compute_rate_interval(),
        revenue_per_impression=revenue if log.has_bids else None,
        conversions_predicted_over_observed=_estimate_bias(
            conversions, log.expected_conversions, ~np.isnan(log.expected_conversions)
        ),
        predicted_over_observed=_estimate_bias(log.sample, log.ctr, log.first_position_mask),
        auc=scored.estimate_auc(ctr_N).to_interval().clip() if scored.is_sufficient else None,
        log_loss=scored.estimate_log_loss(ctr_N).to_interval() if scored.is_sufficient else None,
        chance_log_loss=scored.estimate_constant_log_loss().to_interval() if scored.is_sufficient else None,
    )
