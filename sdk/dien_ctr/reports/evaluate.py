"""`dien evaluate`: a model's metrics on a log, with baselines, slices and feature importances."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dien_core.arrays import Floats, Ints, Mask
from dien_core.errors import Parameter, UserError
from dien_ctr.reports import charts
from dien_ctr.reports.baselines import compute_baseline_scores
from dien_ctr.reports.formatting import (
    INTERVAL_NOTE,
    METRIC_DEFINITIONS,
    METRIC_NAMES,
    describe_auc,
    describe_bias,
    format_cell,
    is_better_than_chance,
)
from dien_ctr.reports.importance import compute_importances
from dien_ctr.reports.page import Page, Section
from dien_ctr.reports.slices import SliceResult, Slicing, build_slice_section, compute_slices
from dien_model.config import Config
from dien_model.data.dataset import Dataset
from dien_model.data.split import get_label_cutoff
from dien_model.evaluation.confidence_intervals import MIN_SAMPLE_COUNT, Estimate, Interval, Sample
from dien_model.evaluation.eval_set import EvalSet, Predict
from dien_model.evaluation.holdout import (
    apply_logged_positions,
    build_sample,
    estimate_conversion_metrics,
    find_unseen_targets,
)
from dien_model.evaluation.metrics import Metrics, compute_calibration_curve, compute_calibration_gaps, compute_metrics
from dien_model.summary import Epoch, Summary

_MAX_EVENTS = 200_000
_HISTORY_LENGTH_EDGES = (0, 1, 5, 20, 100)

Intervals = dict[str, Interval]


@dataclass(frozen=True)
class Evaluation:
    version: str
    verdict: list[str]
    basis: str  # describes the evaluated rows
    files: dict[str, str]
    rates: bool  # whether the scores were evaluated as probabilities, as well as a ranking
    share_with_counts: float | None
    intervals: Intervals
    baselines: dict[str, Intervals]
    conversions: Intervals  # of `cvr`, over the clicks
    slices: dict[str, Metrics]
    by: dict[str, list[SliceResult]]
    importances: Intervals  # the AUC lost by permuting each feature
    calibration_curve: list[tuple[float, float]]
    learning_curve: list[Epoch]

    def build_page(self) -> Page:
        metrics = list(METRIC_DEFINITIONS) if self.rates else ["auc", "gauc"]
        definitions, rankers = [*METRIC_DEFINITIONS.values()], {"this model": self.intervals, **self.baselines}
        sections = []
        if self.intervals:
            aucs = {name: intervals["auc"] for name, intervals in rankers.items()}
            chart = charts.draw_intervals("AUC", aucs, (0.5 if min(a.value for a in aucs.values()) >= 0.5 else 0, 1))
            rows = [[name, *(format_cell(each.get(key)) for key in metrics[:2])] for name, each in rankers.items()]
            notes = [*definitions[:2], "Popularity is an item's earlier events and clicks.", INTERVAL_NOTE]
            sections.append(Section("Ranking, beside baselines", notes, ["Ranked by", "AUC", "GAUC"], rows, chart))
        if self.intervals and self.rates:
            compared = self.intervals, self.baselines["chance"]
            rows = [[METRIC_NAMES[key], *(format_cell(each.get(key)) for each in compared)] for key in metrics[2:]]
            chart = charts.draw_calibration_curve("Calibration", self.calibration_curve)
            sections.append(Section("Click rates", definitions[2:], ["Metric", "This model", "Chance"], rows, chart))
        if rows := [[METRIC_NAMES[key], format_cell(interval)] for key, interval in self.conversions.items()]:
            note = "Over the clicks, allowing for conversions that have not arrived yet."
            sections.append(Section("Conversion rates", [note], ["Metric", "Conversions"], rows))
        sections += [build_slice_section(name, results) for name, results in self.by.items()]
        columns = ["pairs", *metrics]
        rows = [[name, *(format_cell(values[key]) for key in columns)] for name, values in self.slices.items()]
        note = "New items have no trained embedding, and repeated ones are in the history. Small slices are noisy."
        sections.append(Section("Slices", [note], ["Slice", *(METRIC_NAMES[key] for key in columns)], rows))
        if rows := [[name, format_cell(loss)] for name, loss in self.importances.items()]:
            note = "The AUC lost when a feature is shuffled across rows. Correlated features mask each other."
            sections.append(Section("Feature importance", [note], ["Feature", "AUC lost"], rows))
        if len(self.learning_curve) > 1:
            aucs = {f"epoch {n}": Interval(e.auc, e.auc, e.auc) for n, e in enumerate(self.learning_curve, 1)}
            sections.append(Section("Validation in training", chart=charts.draw_intervals("AUC", aucs, (0.5, 1))))
        files = "; ".join(f"{name}: {source}" for name, source in self.files.items())
        return Page(f"Model {self.version}", self.verdict, [self.basis, files], sections)

    def html(self) -> str:
        return self.build_page().render_html()


def evaluate_model(
    data: Dataset,
    predict: Predict,
    version: str,
    config: Config,
    summary: Summary,
    files: dict[str, str],
    slicings: Mapping[str, Slicing] = {},
) -> Evaluation:
    """`slicings` have one index per target of `data`."""
    eval_set, basis = _draw_eval_set(data, config, summary)
    shape, counted_pairs = eval_set.item_UC.shape, 0
    outputs_UC2, repeated_UC = np.empty((*shape, 2), np.float32), np.empty(shape, bool)
    for rows, inputs in eval_set.iter_batches(data):
        outputs_UC2[rows] = np.atleast_3d(predict(inputs))
        repeated_UC[rows] = (inputs.ads[:, :, None, 0] == inputs.history[:, None, :, 0]).any(-1)
        counted_pairs += int(inputs.ads[..., data.items_NS.shape[1] :].any(-1).sum())
    counted_fraction = counted_pairs / repeated_UC.size if data.counts else None
    if counted_fraction is not None:
        basis += f" {counted_fraction:.0%} had live counts."
    if summary.calibrated and data.targets.clicked is None:
        cli_option, keyword = Parameter("impressions").format_for_cli(), Parameter("impressions").format_argument()
        basis += f" To evaluate its click rates, give {cli_option} (in Python, {keyword})."
    elif counted_fraction is not None and counted_fraction < 0.9:
        basis += " Give the whole log, as the counts are computed from the earlier rows."

    sample, user_N = build_sample(data, eval_set), eval_set.get_users(data)
    ctr_N = apply_logged_positions(data, eval_set, summary.calibration, outputs_UC2[..., 0].ravel())
    rates = summary.calibrated and data.targets.clicked is not None
    baseline_scores = {name: score_UC.ravel() for name, score_UC in compute_baseline_scores(data, eval_set).items()}
    verdict, intervals, baselines = _compare_with_baselines(sample, ctr_N, user_N, baseline_scores, rates)
    if not summary.calibrated:
        verdict.append("Its scores are a ranking, not click rates, as it was trained without impressions.")
    estimates = estimate_conversion_metrics(data, eval_set, outputs_UC2[:, 0, 1], config.conversion_window_hours)
    if conversions := {name: estimate.to_interval() for name, estimate in estimates.items()}:
        bias = describe_bias(conversions["predicted_over_observed"], "conversions")
        verdict.append(f"It {bias}, and its AUC over the clicks is {conversions['auc']:.3f}.")
    target_N, by = eval_set.target_U.repeat(shape[1]), {}
    for name, slicing in slicings.items():
        results = compute_slices(sample, ctr_N, slicing.select_rows(target_N), rates).values()
        by[name] = sorted(results, key=lambda result: -result.deviation)
    slices = {
        name: compute_metrics(sample.label_N[mask_N], ctr_N[mask_N], user_N[mask_N], sample.weight_N[mask_N])
        for name, mask_N in _build_slice_masks(data, eval_set, repeated_UC.ravel()).items()
        if mask_N.any()
    }
    return Evaluation(
        version=version,
        verdict=verdict,
        basis=basis,
        files=files,
        rates=rates,
        share_with_counts=counted_fraction,
        intervals=intervals,
        baselines=baselines,
        conversions=conversions,
        slices=slices,
        by=by,
        importances=compute_importances(data, eval_set, predict) if sample.is_sufficient else {},
        calibration_curve=compute_calibration_curve(sample.label_N, ctr_N, sample.weight_N),
        learning_curve=summary.epochs,
    )


def _compare_with_baselines(
    sample: Sample, ctr_N: Floats, user_N: Ints, baseline_scores: dict[str, Floats], rates: bool
) -> tuple[list[str], Intervals, dict[str, Intervals]]:
    """Return (verdict, the model's intervals, each baseline's intervals)."""

    def compute_ranking_intervals(auc: Estimate, score_N: Floats) -> Intervals:
        estimates = {"auc": auc, "gauc": sample.estimate_gauc(score_N, user_N)}
        return {name: estimate.to_interval().clip() for name, estimate in estimates.items() if estimate}

    if not sample.is_sufficient:
        return [f"There are too few rows to evaluate: it takes {MIN_SAMPLE_COUNT} clicks and as many users."], {}, {}
    auc, aucs = sample.estimate_auc(ctr_N), {name: sample.estimate_auc(s_N) for name, s_N in baseline_scores.items()}
    intervals = compute_ranking_intervals(auc, ctr_N)
    baselines = {"chance": dict.fromkeys(("auc", "gauc"), Interval(0.5, 0.5, 0.5))}
    baselines |= {name: compute_ranking_intervals(aucs[name], baseline_scores[name]) for name in aucs}
    if not is_better_than_chance(intervals["auc"]):
        ranking = describe_auc(intervals["auc"])
    elif unbeaten := [name for name, other in aucs.items() if (auc - other).to_interval().low <= 0]:
        ranking = f"better than chance, but no better than {' or '.join(unbeaten)}"
    else:
        ranking = f"better than {', '.join([*baselines][:-1])} and {[*baselines][-1]}"
    verdict = [f"The model ranks {ranking}: its AUC is {intervals['auc']:.3f}."]
    if rates:
        loss, constant_loss = sample.estimate_log_loss(ctr_N), sample.estimate_constant_log_loss()
        intervals["log_loss"], baselines["chance"]["log_loss"] = loss.to_interval(), constant_loss.to_interval()
        bias = sample.estimate_ratio(ctr_N, sample.label_N)
        intervals["predicted_over_observed"] = bias.to_interval().clip(0, np.inf)
        gap_N = compute_calibration_gaps(sample.label_N, ctr_N, sample.weight_N)
        intervals["calibration_error"] = sample.estimate_mean(gap_N).to_interval().clip()
        verdict.append(f"It {describe_bias(intervals['predicted_over_observed'])}.")
        if (loss - constant_loss).to_interval().high >= 0:
            verdict.append("Its click rates are no better than one constant rate for every ad.")
    return verdict, intervals, baselines


def _build_slice_masks(data: Dataset, eval_set: EvalSet, repeated_N: Mask) -> dict[str, Mask]:
    new_N = data.items_NS[eval_set.item_UC.ravel(), 0] < 0
    length_N = eval_set.get_history_lengths(data).repeat(eval_set.item_UC.shape[1])
    masks: dict[str, Mask] = {"all": length_N >= 0}
    for low, high in pairwise(_HISTORY_LENGTH_EDGES):
        masks[f"history {low}-{high - 1}" if low else "no history"] = (length_N >= low) & (length_N < high)
    return masks | {
        f"history {_HISTORY_LENGTH_EDGES[-1]} or more": length_N >= _HISTORY_LENGTH_EDGES[-1],
        "new items": new_N,
        "repeated items": repeated_N & ~new_N,
        "first-time items": ~repeated_N & ~new_N,
    }


def _draw_eval_set(data: Dataset, config: Config, summary: Summary) -> tuple[EvalSet, str]:
    """Return the evaluation set and its description."""
    unseen_N, later_N = find_unseen_targets(data, summary), data.targets.time > summary.last_time
    unseen_N &= data.targets.time < get_label_cutoff(data.targets, config)
    kind = "events" if data.targets.clicked is None else "impressions"
    if not (unseen_N.any() or later_N.any()):
        raise UserError(f"The model may have trained on every one of these {kind}. Give a log with later ones.")
    if data.targets.clicked is None:
        eval_set = EvalSet.draw(data, unseen_N, _MAX_EVENTS)
        basis = f"{len(eval_set.target_U):,} events that the model never trained on, each against 4 sampled items."
        return eval_set, basis
    eval_set = EvalSet.draw(data, later_N if later_N.any() else unseen_N, len(later_N))
    clause = "are later than the training log" if later_N.any() else "the model never trained on, as none is later"
    return eval_set, f"The {len(eval_set.target_U):,} of {len(later_N):,} impressions that {clause}."
