"""Predicted click rates under default settings, on simulated logs whose true rates are known."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

from dien_model.calibration import sigmoid
from dien_model.config import Config
from harness.positions import simulate_position_log
from harness.synthetic_ad_log import DAY_MS, START_MS
from harness.training import predict_pairs, train_checkpoint

MINUTE_MS = 60_000
AD_LOGITS = np.random.default_rng(0).normal(-2.2, 0.5, 40)


def simulate_impressions(count, start_ms, span_ms, seed):
    """Return impressions with their true `rate`, and a uniform `noise` that decides each click."""
    rng = np.random.default_rng(seed)
    ad = rng.integers(len(AD_LOGITS), size=count)
    columns = {"user_id": rng.integers(20_000, size=count), "item_id": ad, "rate": sigmoid(AD_LOGITS[ad])}
    time = START_MS + start_ms + rng.integers(span_ms, size=count)
    return pd.DataFrame(columns | {"timestamp": time, "noise": rng.random(count)})


def build_tables(impressions, clicked):
    rows = impressions.drop(columns=["rate", "noise"]).assign(clicked=clicked)
    browsing = simulate_impressions(5000, -DAY_MS, DAY_MS + int(rows.timestamp.max()) - START_MS, seed=9)
    return {"events": browsing[["user_id", "item_id", "timestamp"]], "impressions": rows}


def test_late_clicks_do_not_bias_first_training():
    end_ms = 150 * MINUTE_MS
    impressions = simulate_impressions(40_000, 0, end_ms, seed=1)
    click_time = impressions.timestamp + np.random.default_rng(2).exponential(5 * MINUTE_MS, len(impressions))
    tables = build_tables(impressions, (impressions.noise < impressions.rate) & (click_time < START_MS + end_ms))
    checkpoint = train_checkpoint(tables, Config(epochs=2))
    assert checkpoint.summary.trained_until == impressions.timestamp.max() + 1 - 30 * MINUTE_MS
    pairs = simulate_impressions(2000, end_ms, MINUTE_MS, seed=3)
    for with_counts in (True, False):
        assert predict_pairs(checkpoint, tables, pairs, with_counts).sum() == pytest.approx(pairs.rate.sum(), rel=0.1)


def test_numeric_field_is_continuous_and_calibrated_in_its_top_percentile():
    def add_quality(rows, quality):
        return rows.assign(quality=quality, rate=sigmoid(AD_LOGITS[rows.item_id] - 0.5 + 0.8 * quality))

    rng = np.random.default_rng(4)
    impressions = add_quality(simulate_impressions(80_000, 0, 5 * DAY_MS, 1), rng.normal(size=80_000).round(2))
    # Stratified clicks: independent ones would have a standard error of 5% in the top percentile alone.
    tables = build_tables(impressions, impressions.quality.rank(method="first") * 0.618034 % 1 < impressions.rate)
    checkpoint = train_checkpoint(tables, Config(epochs=2, ad_fields=["quality"]))
    top = add_quality(simulate_impressions(1000, 4 * DAY_MS, DAY_MS, 2), np.sort(rng.normal(size=100_000))[-1000:])
    ratio = predict_pairs(checkpoint, tables, top).sum() / top.rate.sum()
    assert ratio == pytest.approx(1, abs=0.12)
    grid = top.iloc[[0] * 801].assign(quality=np.linspace(-4, 4, 801))
    ctr = predict_pairs(checkpoint, tables, grid)
    assert ctr[560] * 1.3 < ctr[650] < ctr[800] / 1.3  # at 1.6, 2.5 and 4
    assert np.abs(np.diff(np.log(ctr))).max() < 0.03


def test_weights_undo_sampling_of_non_clicks():
    impressions = simulate_impressions(100_000, 0, 5 * DAY_MS, seed=1).assign(clicked=lambda x: x.noise < x.rate)
    sample = impressions[impressions.clicked | (impressions.index % 10 == 0)]
    tables = build_tables(sample.assign(weight=np.where(sample.clicked, 1, 10)), sample.clicked)
    pairs = simulate_impressions(2000, 5 * DAY_MS, MINUTE_MS, seed=3)
    ctr = predict_pairs(train_checkpoint(tables, Config(epochs=2)), tables, pairs)
    assert ctr.sum() == pytest.approx(pairs.rate.sum(), rel=0.05)


def test_position_column_is_used_without_an_option_and_blanks_are_missing_values():
    events, impressions, true_ctr = simulate_position_log(slates=8000)
    impressions["position"] = impressions.position.astype("Int64").mask(impressions.index % 13 == 0)
    tables = {"events": events, "impressions": impressions}
    checkpoint = train_checkpoint(tables, Config(epochs=2))
    pairs = pd.DataFrame({"user_id": 7, "item_id": range(len(true_ctr)), "timestamp": impressions.timestamp.max()})
    ctr = predict_pairs(checkpoint, tables, pd.concat([pairs.assign(user_id=user) for user in range(30)]))
    ctr = ctr.reshape(30, -1).mean(0)
    assert ctr.sum() == pytest.approx(true_ctr.sum(), rel=0.1) and spearmanr(ctr, true_ctr).statistic > 0.8
    for index in (1, 5):
        actual = checkpoint.summary.calibration.apply_position(ctr, np.full(len(ctr), index))
        assert actual.sum() == pytest.approx(true_ctr.sum() / (index + 1), rel=0.15)
