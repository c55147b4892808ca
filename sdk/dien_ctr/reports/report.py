"""`dien report`: the results of each version on the impressions that it served, and of each canary."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from dien_core.arrays import Ints
from dien_ctr.reports import charts
from dien_ctr.reports.canary import CONFIDENCE, MIN_EXPECTED_OUTCOMES, estimate_lift, find_shared_period
from dien_ctr.reports.comparison import Comparison, compare_versions, select_outcome
from dien_ctr.reports.formatting import INTERVAL_NOTE, METRIC_DEFINITIONS, describe_auc, describe_bias
from dien_ctr.reports.page import Page, Section, tabulate
from dien_ctr.reports.served_log import ServedLog, VersionReport, compute_version_report
from dien_ctr.reports.slices import SliceResult, Slicing, build_slice_section, compute_slices

_MAX_LATER_CLUSTERS = 50  # a canary has ended once third versions have served more users than this after it
_CANARY_COLUMNS = {
    "live": ("Live", ""),
    "start": ("From (UTC)", "%Y-%m-%d %H:%M"),
    "end": ("To", "%Y-%m-%d %H:%M"),
    "canary_share": ("Share", ".0%"),
    "metric": ("Metric", ""),
    "lift": ("Lift", "+.1%"),
    "outcome": ("Outcome", ""),
}
_OUTCOME_COLUMNS = {
    "impressions": ("Impressions", ""),
    "clicks": ("Clicks", ""),
    "predicted_clicks": ("Predicted clicks", ",.1f"),
    "click_rate": ("Click rate", ".3%"),
    "conversions": ("Conversions", ""),
    "revenue_per_impression": ("Revenue per impression", ".4g"),
}
_PREDICTION_COLUMNS = {
    "predicted_over_observed": ("Predicted / observed", ".3f"),
    "auc": ("AUC", ".3f"),
    "log_loss": ("Log loss", ".3f"),
    "chance_log_loss": ("Log loss of chance", ".3f"),
    "conversions_predicted_over_observed": ("Conversions predicted / observed", ".3f"),
}


@dataclass(frozen=True)
class Report:
    verdict: list[str]
    basis: str
    versions: dict[str, VersionReport]
    comparisons: list[Comparison]  # running canaries first, then by end time, descending
    by: dict[str, list[SliceResult]]

    def build_page(self) -> Page:
        sections, chart = [], ""
        if self.comparisons:
            latest = self.comparisons[0]
            label = f"{latest.metric.replace('_', ' ').capitalize()} while both versions served"
            chart = charts.draw_intervals(label, latest.means, is_percentage=latest.metric == "click_rate")
            rows = [(each.canary + " (running)" * bool(each.action), each) for each in self.comparisons]
            notes = [f"Lift is the canary's relative change while both served, with a {CONFIDENCE:.0%} interval."]
            sections.append(Section("Canaries", notes, *tabulate("Canary", rows, _CANARY_COLUMNS), chart))
        sections += [build_slice_section(name, results) for name, results in self.by.items()]
        rates = {} if self.comparisons else {name: each.click_rate for name, each in self.versions.items()}
        notes = ["These totals cover different periods, so only a canary compares two versions fairly."]
        chart = charts.draw_intervals("Click rate", rates, is_percentage=True)
        sections.append(
            Section("Outcomes", notes, *tabulate("Version", self.versions.items(), _OUTCOME_COLUMNS), chart)
        )
        notes = [*filter(None, map(METRIC_DEFINITIONS.get, _PREDICTION_COLUMNS)), INTERVAL_NOTE]
        sections.append(Section("Predictions", notes, *tabulate("Version", self.versions.items(), _PREDICTION_COLUMNS)))
        return Page("Served versions", self.verdict, [self.basis], sections)

    def html(self) -> str:
        return self.build_page().render_html()


class _Experiment(NamedTuple):
    comparison: Comparison
    canary: int
    rows: Ints


def build_report(
    log: ServedLog, names: list[str], basis: str, slicings: Mapping[str, Slicing] = {}, baseline: str | None = None
) -> Report:
    """`log.version` indexes `names`."""
    version_rows = _group_rows(log.version)
    logs = {names[index]: log.select_rows(rows) for index, rows in version_rows.items()}
    versions = {name: compute_version_report(version_log) for name, version_log in logs.items()}
    experiments = sorted(
        _find_experiments(log, names, version_rows, baseline),
        key=lambda each: (bool(each.comparison.action), baseline == each.comparison.live, each.rows[-1]),
        reverse=True,
    )
    comparisons = [experiment.comparison for experiment in experiments]
    running = [comparison for comparison in comparisons if comparison.action]
    verdict = [comparison.describe() for comparison in running or comparisons[:1]]
    verdict = verdict or ["No canary was compared, as no two versions served at the same time."]
    current = [name for each in running for name in (each.canary, each.live)] or [names[log.version[-1]]]
    verdict += [f"Version {name} {_describe_version(versions[name])}." for name in dict.fromkeys(current)]

    by = {}
    for column, slicing in slicings.items():
        results = {
            index: _compute_version_slices(names[index], logs[names[index]], slicing.select_rows(rows))
            for index, rows in version_rows.items()
        }
        for experiment in experiments[:1]:
            _add_slice_lifts(log, experiment, slicing, results[experiment.canary])
        by[column] = sorted((r for each in results.values() for r in each.values()), key=lambda r: -r.deviation)
    return Report(verdict, basis, versions, comparisons, by)


def _group_rows(key_N: Ints) -> dict[int, Ints]:
    order = np.argsort(key_N, kind="stable")
    keys, starts = np.unique(key_N[order], return_index=True)
    return dict(zip(keys.tolist(), np.split(order, starts[1:]), strict=True))


def _find_experiments(
    log: ServedLog, names: list[str], version_rows: dict[int, Ints], baseline: str | None
) -> Iterator[_Experiment]:
    for (first, first_rows), (second, second_rows) in combinations(version_rows.items(), 2):
        if first_rows[0] > second_rows[-1] or second_rows[0] > first_rows[-1]:
            continue
        rows = np.sort(np.concatenate([first_rows, second_rows]), kind="stable")
        if not (period := find_shared_period(log.select_rows(rows))):
            continue
        canary, live = period.canary, first + second - period.canary
        if names[canary] == baseline:
            canary, live = live, canary
        is_running = period.mask_N[-1] and len(np.unique(log.cluster[rows[-1] :])) <= _MAX_LATER_CLUSTERS
        rows = rows[period.mask_N]
        yield _Experiment(compare_versions(log.select_rows(rows), names, canary, live, is_running), canary, rows)


def _describe_version(version: VersionReport) -> str:
    if not version.with_ctr:
        return "cannot be evaluated, as its impressions were logged without `ctr`"
    if not (version.auc and version.predicted_over_observed):
        return f"has too few clicks to evaluate: {version.clicks:,} in {version.impressions:,} impressions"
    text = f"{describe_bias(version.predicted_over_observed)}, and ranks {describe_auc(version.auc)}"
    text += f", with an AUC of {version.auc:.3f}"
    ratio = version.conversions_predicted_over_observed
    return f"{text}. It {describe_bias(ratio, 'conversions')}" if ratio else text


def _compute_version_slices(name: str, log: ServedLog, slicing: Slicing) -> dict[int, SliceResult]:
    results = compute_slices(log.sample, log.position_ctr, slicing, is_calibrated=True)
    size_V, revenue_V = (np.bincount(slicing.index_N, log.weight * x_N) for x_N in (1, np.nan_to_num(log.revenue)))
    for index, result in results.items():
        result.version = name
        result.revenue_per_impression = float(revenue_V[index] / size_V[index]) if log.has_bids else None
    return results


def _add_slice_lifts(
    log: ServedLog, experiment: _Experiment, slicing: Slicing, results: dict[int, SliceResult]
) -> None:
    for index, rows in _group_rows(slicing.index_N[experiment.rows]).items():
        shared = log.select_rows(experiment.rows[rows])
        if index not in results or shared.weight @ shared.clicked < MIN_EXPECTED_OUTCOMES:
            continue
        if lift := estimate_lift(shared, experiment.canary, select_outcome(shared, experiment.comparison.metric)):
            results[index].lift = lift.relative
            results[index].deviation = max(results[index].deviation, lift.relative.low, -lift.relative.high)
