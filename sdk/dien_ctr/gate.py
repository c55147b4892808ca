"""The promotion gate. It scores the new and the live version as published, through the engine."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dien_core.arrays import Floats
from dien_core.progress import console
from dien_ctr.log_health import LastDay, detect_truncation
from dien_ctr.reports.formatting import MAX_BIAS
from dien_engine.engine import Engine
from dien_engine.gate_result import GateResult, Outcome
from dien_engine.version import Version
from dien_model.data.dataset import Dataset
from dien_model.data.split import get_label_cutoff
from dien_model.evaluation.confidence_intervals import MIN_SAMPLE_COUNT, Interval
from dien_model.evaluation.eval_set import EvalSet
from dien_model.evaluation.holdout import (
    apply_logged_positions,
    build_sample,
    estimate_conversion_metrics,
    find_unseen_targets,
    get_holdout_start,
)
from dien_model.features.fields import parse_number
from dien_model.summary import Summary
from dien_service.protocol.requests import LIMITS

_MAX_EVENTS = 20_000
_MAX_IMPRESSIONS = 200_000
_CONFIDENCE = 0.9  # each bound of an interval is then a one-sided test at 5%
_LOG_LOSS_MARGIN = 0.02  # relative to the live version's log loss
_MAX_CVR_CHANGE = 2  # a larger factor between two versions' mean CVRs suggests lost conversions
_CHANCE_MARGIN = 0.02  # of AUC

Metrics = dict[str, float]


@dataclass
class GateCandidate:
    """A version, and the new log encoded with that version's encoder."""

    version: Version
    data: Dataset

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self.version, "cpu")

    @cached_property
    def last_day(self) -> LastDay | None:
        """The log's last day, as this version predicts it. None unless both have impressions."""
        if self.data.targets.clicked is None or not self.version.manifest.summary.calibrated:
            return None
        return LastDay.measure_rates(self.data, self.version.manifest, self.predict)

    def predict(self, eval_set: EvalSet, counted: bool = True) -> Floats:
        """Return the CTRs at the logged positions."""
        ctr_N = eval_set.predict(self.data, self._engine.backend.predict, counted).ravel()
        return apply_logged_positions(self.data, eval_set, self.version.load_calibration(), ctr_N)

    def predict_cvrs(self, eval_set: EvalSet) -> Floats:
        return eval_set.predict_outputs(self.data, self._engine.backend.predict)[:, 0, 1]


def check_log_health(live: GateCandidate, is_warm_start: bool) -> list[str]:
    """Return the reasons why any version that is trained on `live.data` would fail the gate."""
    errors = [*detect_truncation(live.data, live.version.manifest, is_warm_start)]
    return errors or ([*live.last_day.detect_lost_rows()] if live.last_day else [])


def evaluate_gate(new: GateCandidate, live: GateCandidate | None, parent: Version | None = None) -> GateResult:
    """`parent` is the version that training was warm-started from."""
    metrics: Metrics = {}
    outcome, reason = _run_checks(new, live, bool(parent), metrics)
    live_name, parent_name = live.version.name if live else None, parent.name if parent else None
    return GateResult(outcome=outcome, reason=reason, compared_with=live_name, parent=parent_name, figures=metrics)


def _run_checks(
    new: GateCandidate, live: GateCandidate | None, is_warm_start: bool, metrics: Metrics
) -> tuple[Outcome, str]:
    published, fitted = new.version.load_encoder(), new.data.encoder
    if published.schema.fields != fitted.schema.fields or not np.array_equal(published.catalogue, fitted.catalogue):
        return "failed", "its vocabulary does not match this log"
    if not live:
        return _compare_with_chance(new.version.manifest.summary, metrics)
    errors = [*_check_requests(new.version, live.version), *check_log_health(live, is_warm_start)]
    if live.last_day:
        metrics |= live.last_day.get_metrics()
        errors = errors or [*live.last_day.detect_bias(new.predict, metrics)]
    return ("failed", "; ".join(errors)) if errors else _compare_accuracy(new, live, metrics)


def _compare_with_chance(summary: Summary, metrics: Metrics) -> tuple[Outcome, str]:
    """Test a first version's validation AUC, with the Mann-Whitney standard error and a 99% interval."""
    value, positives = summary.validation.get("auc"), summary.validation.get("clicks") or 0
    negatives, description = (summary.validation.get("pairs") or 0) - positives, "it has no validation AUC"
    if value is not None and positives and negatives:
        radius = 2.58 * ((1 / positives + 1 / negatives) / 12) ** 0.5
        auc = Interval(value, value - radius, value + radius).clip()
        metrics |= {"auc": value, "auc_low": auc.low, "auc_high": auc.high}
        description = f"its validation AUC is {auc:.3f}"
        if min(positives, negatives) >= MIN_SAMPLE_COUNT and auc.low > 0.5:
            return "first", f"there was no live version to compare it with, and {description}"
        if min(positives, negatives) >= MIN_SAMPLE_COUNT and auc.high < 0.5 + _CHANCE_MARGIN:
            return "failed", f"{description}, which is {'worse' if auc.high < 0.5 else 'no better'} than chance"
    reason = f"the log is too small to tell whether the model is better than chance: {description}"
    console.print(f"Warning: {reason}.")
    return "first", reason


def _check_requests(new: Version, live: Version) -> Iterator[str]:
    """Yield the reasons why `new` would reject requests that `live` accepts."""
    if live.manifest.summary.calibrated and not new.manifest.summary.calibrated:
        yield "the live version is calibrated and this one is not, so requests with bids would fail"
    new_schema, live_schema = new.load_encoder().schema, live.load_encoder().schema
    if live_schema.has_conversions and not new_schema.has_conversions:
        yield "the live version predicts conversions and this one does not, so requests with `cpa_bid` would fail"
    fields = {(field.group, field.name): field for field in new_schema.fields}
    for old in live_schema.get_fields("item", "action", "profile", "context"):
        is_sent = old.group in ("item", "context")
        if not (field := fields.get((old.group, old.name))):
            effect = "requests that carry it would fail" if is_sent else "the two cannot be compared on this log"
            yield f"it lacks the {old.group} column {old.name!r}, which the live version reads, so {effect}"
        elif is_sent and field.edges and any(parse_number(value) is None for value in old.values):
            yield f"it reads the {old.group} column {old.name!r} as a number, so requests with text there would fail"
        elif is_sent and (field.codebook and field.codebook.length) != (old.codebook and old.codebook.length):
            yield f"it reads the item column {old.name!r} as another kind of vector, so requests with it would fail"
    new_limit, live_limit = (
        min(LIMITS["candidates"], LIMITS["candidate_steps"] // each.max_history) for each in (new_schema, live_schema)
    )
    if new_limit < live_limit:
        yield f"with its longer histories, requests for more than {new_limit:,} ads would fail"


def _compare_accuracy(new: GateCandidate, live: GateCandidate, metrics: Metrics) -> tuple[Outcome, str]:
    """Fail `new` if it is worse than `live` by more than a margin, and a paired test finds that significant."""
    manifest, live_summary = new.version.manifest, live.version.manifest.summary
    max_targets = _MAX_IMPRESSIONS if manifest.summary.calibrated else _MAX_EVENTS
    is_mature_N = new.data.targets.time < get_label_cutoff(new.data.targets, manifest.config)
    unseen_N = find_unseen_targets(new.data, manifest.summary, live_summary)
    eval_set = EvalSet.draw(new.data, unseen_N & is_mature_N, max_targets)
    sample = build_sample(new.data, eval_set)
    metrics |= {"pairs": sample.size, "clicks": sample.positive_count}
    pairs = f"{sample.size:,} pairs that neither version trained on"
    if not sample.is_sufficient:
        return "undecided", f"there is no evidence either way, as the {pairs} hold {sample.positive_count} clicks"

    ctrs = new.predict(eval_set), live.predict(eval_set)
    auc, live_auc = map(sample.estimate_auc, ctrs)
    gain, margin = (auc - live_auc).to_interval(_CONFIDENCE), manifest.config.margin
    metrics |= {"auc": auc.value, "live_auc": live_auc.value, "auc_gain_low": gain.low, "auc_gain_high": gain.high}
    description = f"on {pairs}, its AUC is {auc.value:.4f} and the live version's {live_auc.value:.4f}"
    if gain.value < -margin and gain.high < 0:
        return "failed", f"{description}, which is more than the margin of {margin:.3f} apart"
    if live.data.encoder.schema.has_conversions and (error := _compare_conversions(new, live, eval_set, metrics)):
        return "failed", error

    # A version is calibrated for the end of its log, so the log loss uses only the latest impressions.
    latest_N = new.data.targets.time[eval_set.target_U] >= get_holdout_start(manifest.summary)
    is_calibrated = manifest.summary.calibrated and live_summary.calibrated
    if is_calibrated and (latest := sample.select_rows(latest_N)).is_sufficient:
        loss, live_loss = (latest.estimate_log_loss(ctr_N[latest_N]) for ctr_N in ctrs)
        metrics |= {"log_loss": loss.value, "live_log_loss": live_loss.value}
        if (
            loss.value > (1 + _LOG_LOSS_MARGIN) * live_loss.value
            and (loss - live_loss).to_interval(_CONFIDENCE).low > 0
        ):
            return "failed", (
                f"on the latest {latest.size:,} impressions, its log loss is {loss.value:.4f} and the live "
                f"version's {live_loss.value:.4f}"
            )
    if gain.low < -margin:
        return "undecided", f"there is too little evidence to tell: {description}, a difference of {gain:+.3f}"
    return "passed", description


def _compare_conversions(new: GateCandidate, live: GateCandidate, eval_set: EvalSet, metrics: Metrics) -> str | None:
    """Return the reason why the conversion rates of `new` fail on the clicks of `eval_set`, if they do."""
    config, mask_U = new.version.manifest.config, eval_set.label_UC[:, 0]
    clicks = EvalSet(eval_set.target_U[mask_U], eval_set.item_UC[mask_U], eval_set.label_UC[mask_U])
    cvrs = new.predict_cvrs(clicks), live.predict_cvrs(clicks)
    metrics["cvr_change"] = change = float(cvrs[0].mean() / cvrs[1].mean())
    error = f"it predicts {change:.2f} times the live version's conversions"
    if not 1 / _MAX_CVR_CHANGE < change < _MAX_CVR_CHANGE:
        return f"{error}. Check that the log has all its conversions"
    own, other = (estimate_conversion_metrics(new.data, clicks, x_U, config.conversion_window_hours) for x_U in cvrs)
    if not own:
        return None
    metrics |= {"cvr_auc": own["auc"].value, "live_cvr_auc": other["auc"].value}
    gain, ratio = (own["auc"] - other["auc"]).to_interval(_CONFIDENCE), own["predicted_over_observed"].to_interval()
    if gain.value < -config.margin and gain.high < 0:
        return f"its conversion AUC is {own['auc'].value:.4f} and the live version's {other['auc'].value:.4f}"
    if min(change, ratio.low) > MAX_BIAS or max(change, ratio.high) < 1 / MAX_BIAS:
        return f"{error}, and {ratio:.2f} times the observed ones"
    return None
