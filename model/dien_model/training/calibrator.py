"""Fits a network's `Calibration` by regularised logistic regression on its logit.

The slope comes from held-out impressions. The intercept and the weekday offsets come from all recent impressions,
under a random-walk prior on the intercept, which weights the latest periods most.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dien_core.arrays import Floats, Ints, Mask
from dien_core.limits import DAY_MS, WEEK_MS
from dien_model.calibration import Calibration, Doubles, LogitCalibration, logit, sigmoid
from dien_model.conversion_delay import ConversionLabels
from dien_model.data.dataset import Dataset
from dien_model.data.split import Split, get_weights
from dien_model.evaluation.eval_set import EvalSet
from dien_model.features.encoder import Inputs
from dien_model.features.schema import WEEKDAY
from dien_model.network.model import CtrModel

PERIOD_MS = DAY_MS // 2
_WINDOW_MS = 4 * WEEK_MS
# A period's mean prediction needs only a sample: this many impressions for the last, decaying to the minimum.
_MAX_PERIOD_SAMPLE, _MIN_PERIOD_SAMPLE = 10_000, 1000
_MAX_HOLDOUT_SAMPLE, _WITHOUT_COUNTS_SAMPLE = 2_000_000, 10_000
_MAX_BLOCK_SIZE, _INTERCEPT_SAMPLE = 32, 10_000

# Standard deviations, in logits. The first three are priors.
_SLOPE_STD, _INTERCEPT_STD, _WEEKDAY_STD = 0.1, 10.0, 0.05
_MIN_DRIFT_STD, _MAX_DRIFT_STD = 0.012, 0.1  # of the intercept, per period
_PARENT_STD = 0.03  # of the parent's level, one day later
_WEEKDAY_RESIDUAL_STD = 1.0  # weak, as its labels are predictions
_PERIOD_NOISE_STD = 0.015  # limits the weight of one period, however many clicks it has

_OUTLIER_RATIO = 1.5
_OUTLIER_WINDOW = 11  # periods, so that a shift that lasts for three days is not an outlier


def _fit_logistic_regression(
    features_GK: Doubles, group_N: Ints, offset_N: Doubles, label_N: Doubles, weight_N: Doubles, prior_std_K: Doubles
) -> Doubles:
    """Return the MAP coefficients by Newton's method. Row n has the features `features_GK[group_N[n]]`."""
    precision_K, coefficients_K = prior_std_K**-2.0, np.zeros(len(prior_std_K))
    for _ in range(50):
        ctr_N = sigmoid(offset_N + (features_GK @ coefficients_K)[group_N])
        error_G, curvature_G = (
            np.bincount(group_N, weight_N * term_N, len(features_GK))
            for term_N in (ctr_N - label_N, ctr_N * (1 - ctr_N))
        )
        hessian_KK = (features_GK.T * curvature_G) @ features_GK + np.diag(precision_K)
        step_K = np.linalg.solve(hessian_KK, error_G @ features_GK + precision_K * coefficients_K)
        coefficients_K -= step_K / max(1, 2 * np.abs(step_K).max())
        if np.abs(step_K).max() < 1e-6:
            break
    return coefficients_K


def fit_slope(logit_N: Doubles, label_N: Doubles, weight_N: Doubles) -> tuple[float, float]:
    """Return the (slope, intercept) of Platt scaling. Labels may be probabilities."""
    features_N2 = np.column_stack([logit_N, np.ones(len(logit_N))])
    weight_N = weight_N * weight_N.sum() / max(weight_N @ weight_N, 1e-300)  # sums to the effective sample size
    slope_change, intercept = _fit_logistic_regression(
        features_N2, np.arange(len(logit_N)), logit_N, label_N, weight_N, np.array([_SLOPE_STD, _INTERCEPT_STD])
    )
    return 1 + float(slope_change), float(intercept)


def _compute_running_median(residual_D: Doubles) -> Doubles:
    """The window is shifted at the ends, not padded, so that the last period can be an outlier too."""
    size = min(_OUTLIER_WINDOW, len(residual_D))
    first_D = (np.arange(len(residual_D)) - size // 2).clip(0, len(residual_D) - size)
    median_D: Doubles = np.median(residual_D[first_D[:, None] + np.arange(size)], axis=1)
    return median_D


def _find_outliers(deviation_D: Doubles, variance_D: Doubles) -> Mask:
    """Flag the periods with a large deviation, and their neighbours, which may be partly affected."""
    outlier_D = np.abs(deviation_D) > np.maximum(np.log(_OUTLIER_RATIO), 3 * np.sqrt(variance_D))
    dilated_D: Mask = np.convolve(outlier_D, [True] * 3)[1:-1]
    return dilated_D & (np.count_nonzero(~dilated_D) >= 2)


def fit_intercept(
    period_D: Ints, impressions_D: Doubles, clicks_D: Doubles, index_N: Ints, logit_N: Doubles, weight_N: Doubles
) -> tuple[float, Doubles]:
    """Return the intercept at the end of the last period, and the 7 weekday offsets.

    The `_D` arrays hold each period's totals. The `_N` arrays are a sample, and `index_N` indexes the periods.
    """
    weight_N = weight_N * (impressions_D / np.bincount(index_N, weight_N))[index_N]
    expected_D = np.bincount(index_N, weight_N * sigmoid(logit_N))
    residual_D = np.log((clicks_D + 0.5) / (expected_D + 0.5))
    variance_D = 1 / (expected_D * np.exp(np.median(residual_D)) + 0.5)
    median_D = _compute_running_median(residual_D)
    inlier_D = ~_find_outliers(residual_D - median_D, variance_D)
    # The drift is the variance of daily changes that sampling noise does not explain, plus any lasting step.
    residual_I, variance_I = residual_D[inlier_D], variance_D[inlier_D]
    noise_I = variance_I[2:] + variance_I[:-2]
    precision_I = (noise_I + _PERIOD_NOISE_STD**2) ** -2
    drift_variance = precision_I @ ((residual_I[2:] - residual_I[:-2]) ** 2 - noise_I) / max(2 * precision_I.sum(), 1)
    drift_variance = np.clip(drift_variance, _MIN_DRIFT_STD**2, _MAX_DRIFT_STD**2)
    step_std_D = np.sqrt(drift_variance * np.diff(period_D) + np.diff(median_D) ** 2)

    weekday_D7 = np.eye(7)[period_D * PERIOD_MS // DAY_MS % 7] * (np.ptp(period_D) * PERIOD_MS >= WEEK_MS)
    features_DK = np.column_stack([np.ones(len(period_D)), weekday_D7, period_D[:, None] < period_D[1:]])
    prior_std_K = np.concatenate([[_INTERCEPT_STD], [_WEEKDAY_STD] * 7, step_std_D])
    weight_N *= (inlier_D / (1 + _PERIOD_NOISE_STD**2 / variance_D))[index_N]
    label_N = (clicks_D / impressions_D)[index_N]
    coefficients_K = _fit_logistic_regression(features_DK, index_N, logit_N, label_N, weight_N, prior_std_K)
    return float(coefficients_K[0]), coefficients_K[1:8]


def _sample_slates(data: Dataset, target_N: Ints, probability_N: Doubles | float) -> Mask:
    """Sample at least one target. The ads of a slate share the cost of scoring, so they are sampled in blocks."""
    starts_block_N = data.targets.find_slate_starts(target_N)
    starts_block_N[::_MAX_BLOCK_SIZE] = True
    noise_N = np.append(0, np.random.default_rng(0).random(len(target_N)))[starts_block_N.cumsum() - 1]
    sampled_N: Mask = noise_N < probability_N
    return sampled_N


def _sample_periods(data: Dataset, target_N: Ints, index_N: Ints) -> Mask:
    """Sample at least one target from each period, and more from the later ones."""
    size_D = np.bincount(index_N)
    sample_size_D = np.maximum(_MAX_PERIOD_SAMPLE * 0.7 ** np.arange(len(size_D))[::-1], _MIN_PERIOD_SAMPLE)
    sampled_N = _sample_slates(data, target_N, (sample_size_D / size_D)[index_N])
    sampled_N[np.unique(index_N, return_index=True)[1]] = True
    return sampled_N


def _compute_logits(network: CtrModel, data: Dataset, output: int, target_U: Ints, with_counts: bool = True) -> Doubles:
    """Return the logits of `output` (0 for clicks, 1 for conversions) in the last era, as they would be served."""

    def predict_in_last_era(inputs: Inputs) -> Floats:
        inputs.situation[:, -1] = data.encoder.schema.table_rows - 1
        return network.predict(inputs)

    eval_set = EvalSet(target_U, data.targets.item[target_U, None], np.zeros((len(target_U), 1), bool))
    return logit(eval_set.predict_outputs(data, predict_in_last_era, with_counts)[:, 0, output])


def _fit_output(
    data: Dataset,
    end: int,
    holdout_N: Mask,
    compute_logits: Callable[[Ints], Doubles],
    label_N: Mask,
    maturity_N: Floats,
) -> tuple[float, float, Doubles]:
    """Return (slope, intercept, weekday offsets) such that P(label) = rate × maturity."""
    time_N, slope = data.targets.time, 1.0
    if len(holdout_U := EvalSet.draw(data, holdout_N & (maturity_N > 0), _MAX_HOLDOUT_SAMPLE).target_U):
        weight_U = get_weights(data, holdout_U) * maturity_N[holdout_U]
        slope, _ = fit_slope(
            compute_logits(holdout_U), label_N[holdout_U] / maturity_N[holdout_U].astype(float), weight_U
        )

    usable_N = (time_N < end) & (maturity_N > 0)
    target_N = np.flatnonzero(usable_N & (time_N > time_N.max(where=usable_N, initial=0) - _WINDOW_MS))
    period_D, index_N = np.unique(time_N[target_N] // PERIOD_MS, return_inverse=True)
    weight_N, sampled_N = get_weights(data, target_N), _sample_periods(data, target_N, index_N)
    logit_U = compute_logits(target_N[sampled_N])
    pivot = (1 - slope) * float(logit_U.mean())  # keeps the mean logit, which the outlier test relies on
    exposure_N = weight_N * maturity_N[target_N]
    exposure_D, label_D = (
        np.bincount(index_N, x_N).astype(float) for x_N in (exposure_N, weight_N * label_N[target_N])
    )
    intercept, weekday_7 = fit_intercept(
        period_D, exposure_D, label_D, index_N[sampled_N], slope * logit_U + pivot, exposure_N[sampled_N]
    )
    return slope, pivot + intercept, weekday_7


def _update_without_counts(network: CtrModel, data: Dataset, split: Split, output: int, buffer_2: Tensor) -> Doubles:
    """Fit `buffer_2` to the calibrated predictions with counts, which are less noisy labels than the outcomes.

    Counts carry part of the weekly cycle, so return each weekday's remaining logit difference.
    """
    time_N, end = data.targets.time, min(split.end, data.targets.last_time + 1)
    start = min(max(end - WEEK_MS, (int(time_N.min()) + end) // 2), split.validation_start)
    sample_U = np.flatnonzero((time_N >= start) & (time_N < end))
    sample_U = sample_U[_sample_slates(data, sample_U, _WITHOUT_COUNTS_SAMPLE / len(sample_U))]
    logit_U, target_logit_U = (_compute_logits(network, data, output, sample_U, counts) for counts in (False, True))
    slope, intercept = fit_slope(logit_U, sigmoid(target_logit_U), weight_U := get_weights(data, sample_U))
    buffer_2.mul_(slope)[1] += intercept
    fitted_U, weekday_U = slope * logit_U + intercept, time_N[sample_U] // DAY_MS % 7
    return _fit_logistic_regression(
        np.eye(7), weekday_U, fitted_U, sigmoid(target_logit_U), weight_U, np.full(7, _WEEKDAY_RESIDUAL_STD)
    )


def _read_calibration(network: CtrModel, data: Dataset, weekday_residuals: Iterable[float] = [0.0] * 7) -> Calibration:
    weights = {name: weight.numpy(force=True) for name, weight in network.state_dict().items() if weight.ndim == 1}
    calibration = Calibration.from_weights(weights, data.encoder.schema)
    return calibration.model_copy(update={"without_counts_residuals": [*map(float, weekday_residuals)]})


def _get_position_offsets(calibration: Calibration, data: Dataset, target_U: Ints) -> Doubles | float:
    return 0 if data.targets.position is None else calibration.get_position_offsets(data.get_positions(target_U))


@torch.no_grad()
def calibrate_network(network: CtrModel, data: Dataset, split: Split) -> Calibration:
    """Fit and set the calibration buffers. The current weekday offsets are the prior mean of the new ones."""
    assert data.targets.clicked is not None
    prior, weekdays = _read_calibration(network, data), data.encoder.schema.fields[WEEKDAY]

    def compute_position_logits(target_U: Ints) -> Doubles:
        return _compute_logits(network, data, 0, target_U) + _get_position_offsets(prior, data, target_U)

    labels = data.targets.clicked, np.broadcast_to(1.0, len(data.targets.time))
    slope, intercept, weekday_7 = _fit_output(
        data, split.end, split.calibration_mask_N, compute_position_logits, *labels
    )
    network.calibration.copy_(torch.tensor([slope, intercept]))
    network.calibration_weekdays *= slope
    for weekday, row in weekdays.rows.items():
        network.calibration_weekdays[row - weekdays.unknown] += weekday_7[int(weekday)]
    if not data.counts:
        return _read_calibration(network, data)
    residual_7 = _update_without_counts(network, data, split, 0, network.calibration_without_counts)
    return _read_calibration(network, data, residual_7)


@torch.no_grad()
def update_intercept(network: CtrModel, data: Dataset, split: Split, parent: Calibration | None) -> Calibration:
    """Calibrate a warm start whose impressions are too few for live counts, by a Kalman update of the intercept."""
    assert data.targets.clicked is not None
    calibration = _read_calibration(network, data, parent.without_counts_residuals if parent else [0] * 7)
    usable_N = split.train_mask_N | split.holdout_mask_N
    target_U = EvalSet.draw(data, usable_N, _INTERCEPT_SAMPLE).target_U
    logit_U = _compute_logits(network, data, 0, target_U, False) + _get_position_offsets(calibration, data, target_U)
    logit_U += np.take(calibration.without_counts_residuals, data.targets.time[target_U] // DAY_MS % 7)
    weight_N = get_weights(data, np.flatnonzero(usable_N))
    click_count = weight_N @ data.targets.clicked[usable_N] + 0.5
    label_U = np.full(len(target_U), click_count / (weight_N.sum() + 1))
    [shift] = _fit_logistic_regression(
        np.ones((1, 1)), 0 * target_U, logit_U, label_U, get_weights(data, target_U), np.array([_INTERCEPT_STD])
    )
    # Shrinking by at most two standard errors lets a real change through.
    shift -= np.clip(shift / (1 + click_count * _PARENT_STD**2), -2 / click_count**0.5, 2 / click_count**0.5)
    network.calibration[1] += shift
    network.calibration_without_counts[1] += (1 - network.calibration_without_counts[0]) * shift
    return _read_calibration(network, data, calibration.without_counts_residuals)


@torch.no_grad()
def calibrate_conversions(network: CtrModel, data: Dataset, split: Split, labels: ConversionLabels) -> LogitCalibration:
    """Fit and set the conversion buffers. Conversions are sparse, so the slope uses the whole holdout."""
    compute_logits = partial(_compute_logits, network, data, 1)
    slope, intercept, _ = _fit_output(data, data.targets.last_time + 1, split.holdout_mask_N, compute_logits, *labels)
    network.conversion_calibration.copy_(torch.tensor([slope, intercept]))
    if data.counts:
        _update_without_counts(network, data, split, 1, network.conversion_calibration_without_counts)
    without_counts = network.conversion_calibration_without_counts.tolist()
    return LogitCalibration(slope=slope, intercept=intercept, without_counts=without_counts)
