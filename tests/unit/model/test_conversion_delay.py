"""Conversion labels and the estimate of the delay distribution."""

from types import SimpleNamespace

import numpy as np
import pytest

from dien_core.limits import DAY_MS
from dien_model.conversion_delay import build_conversion_labels

ROW_COUNT, END = 100_000, 14 * DAY_MS
DELAYS_IN_DAYS = {
    "immediate": lambda rng: np.zeros(ROW_COUNT),
    "exponential, 6 hours": lambda rng: rng.exponential(0.25, ROW_COUNT),
    "exponential, 3 days": lambda rng: rng.exponential(3, ROW_COUNT),
    "exponential, 7 days": lambda rng: rng.exponential(7, ROW_COUNT),
    "lognormal": lambda rng: rng.lognormal(0.6, 1, ROW_COUNT),
    "mixture": lambda rng: rng.exponential(rng.choice([0.05, 5], ROW_COUNT)),
    "constant": lambda rng: np.full(ROW_COUNT, 2),
}


def simulate_clicks(delay_name, export_time=END, trend=0.0):
    rng = np.random.default_rng(0)
    time = rng.integers(END, size=ROW_COUNT)
    converts = rng.random(ROW_COUNT) < 0.1 * (1 + trend * time / END)
    arrival = time + (DELAYS_IN_DAYS[delay_name](rng) * DAY_MS).astype(np.int64)
    converted = converts & (arrival <= export_time)
    log = SimpleNamespace(time=time, clicked=np.ones(ROW_COUNT, bool), converted=converted)
    log.conversion_time = np.where(converted, arrival, -1)
    return log, converts, arrival - time


@pytest.mark.parametrize("export_time", [END, END + 5 * DAY_MS])
@pytest.mark.parametrize("delay_name", DELAYS_IN_DAYS)
def test_corrected_rate_matches_eventual_rate(delay_name, export_time):
    log, converts, _ = simulate_clicks(delay_name, export_time)
    label, maturity = build_conversion_labels(log, END, None)
    assert label.sum() / maturity.sum() == pytest.approx(converts.mean(), rel=0.05)
    assert 0 <= maturity.min() <= maturity.max() <= 1 and (maturity[label] > 0).all()


def test_delay_estimate_is_independent_of_a_trend_in_the_rate():
    log, _, _ = simulate_clicks("exponential, 3 days", trend=2)
    expected = 1 - np.exp((log.time - END) / (3 * DAY_MS))
    np.testing.assert_allclose(build_conversion_labels(log, END, None).maturity_N, expected, atol=0.03)


def test_conversions_after_the_window_are_negatives():
    log, converts, delay = simulate_clicks("exponential, 3 days")
    label, maturity = build_conversion_labels(log, END, 24)
    assert label.sum() / maturity.sum() == pytest.approx((converts & (delay <= DAY_MS)).mean(), rel=0.02)


@pytest.mark.parametrize(("window_hours", "skipped_ms"), [(None, DAY_MS), (72, 3 * DAY_MS), (0, 0)])
def test_recent_clicks_are_skipped_without_timestamps(window_hours, skipped_ms):
    log, _, _ = simulate_clicks("exponential, 6 hours")
    log.conversion_time, log.clicked = None, np.arange(ROW_COUNT) % 2 == 0
    label, maturity = build_conversion_labels(log, END, window_hours)
    np.testing.assert_array_equal(maturity, log.clicked & (log.time <= END - skipped_ms))
    np.testing.assert_array_equal(label, log.converted & (maturity == 1))
