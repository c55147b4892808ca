"""The calibrator's regressions, on logits with a known distortion."""

import numpy as np
import pytest

from dien_model.calibration import POSITION_COUNT, Calibration, logit, sigmoid
from dien_model.training.calibrator import fit_intercept, fit_slope

PERIODS = np.arange(56) + 14 * 2800  # four weeks of half-days, starting with weekday 0
DAYS = np.arange(56) // 2
WEEKDAY_OFFSETS = np.array([0, 0, 0, 0, 0, 0.1, 0.1])


def estimate_offsets(offset_D, impressions=25_000):
    """Return the fitted logit offset of each weekday, given each period's true offset."""
    rng = np.random.default_rng(0)
    logit_DN = rng.normal(-2.5, 0.8, (len(offset_D), 500))
    clicks_D = rng.binomial(impressions, sigmoid(logit_DN + offset_D[:, None]).mean(1))
    totals, index_N = (np.full(len(offset_D), float(impressions)), clicks_D), np.arange(len(offset_D)).repeat(500)
    intercept, weekday_7 = fit_intercept(
        PERIODS[: len(offset_D)], *totals, index_N, logit_DN.ravel(), np.ones(logit_DN.size)
    )
    return intercept + weekday_7


@pytest.mark.parametrize("non_click_weight", [1, 10])
def test_fit_slope_recovers_distortion(non_click_weight):
    rng = np.random.default_rng(0)
    logit_N = rng.normal(-1, 1.5, 400_000)
    clicked_N = rng.random(len(logit_N)) < sigmoid(0.7 * logit_N - 2)
    kept_N = clicked_N | (rng.random(len(logit_N)) < 1 / non_click_weight)
    weight_N = np.where(clicked_N, 1.0, non_click_weight)
    assert fit_slope(logit_N[kept_N], clicked_N[kept_N], weight_N[kept_N]) == pytest.approx((0.7, -2), abs=0.03)


@pytest.mark.parametrize(
    ("offset_D", "expected", "tolerance"),
    [
        pytest.param(0 * DAYS - 0.3, -0.3, 0.04, id="constant"),
        pytest.param(-0.01 * DAYS, -0.27, 0.04, id="trend"),
        pytest.param(-0.5 * (DAYS >= 24), -0.5, 0.08, id="shift for four days"),
        pytest.param(-1.6 * (DAYS == 25), 0, 0.04, id="outlier"),
        pytest.param(-0.7 * (DAYS == 27), 0, 0.05, id="outlier on the last day"),
        pytest.param(0.7 * (DAYS >= 26), 0, 0.05, id="outlier on the last two days"),
        pytest.param(-9.0 * (DAYS == 27), 0, 0.05, id="no clicks on the last day"),
    ],
)
def test_fit_intercept_tracks_drift_and_ignores_outliers(offset_D, expected, tolerance):
    actual = estimate_offsets(offset_D + WEEKDAY_OFFSETS[DAYS % 7])
    assert actual == pytest.approx(expected + WEEKDAY_OFFSETS, abs=tolerance)


@pytest.mark.parametrize("period_count", [1, 2, 3, 8])
def test_fit_intercept_has_no_weekday_offsets_under_a_week(period_count):
    actual = estimate_offsets(np.full(period_count, 0.8))
    assert np.ptp(actual) == 0 and actual[0] == pytest.approx(0.8, abs=0.05)


def test_apply_position_uses_missing_offset_and_clamps_late_positions():
    calibration = Calibration(
        slope=1,
        intercept=0,
        weekday_offsets=[0] * 7,
        without_counts=(1, 0),
        position_offsets=(-0.1 * np.arange(POSITION_COUNT)).tolist(),
        missing_position_offset=-0.25,
    )
    ctr_N = calibration.apply_position(np.full(4, 0.5), np.array([0, 2, -1, 5000]))
    assert logit(ctr_N) == pytest.approx([0, -0.2, -0.25, -3.1])
