"""Weighted metrics and the coverage of their confidence intervals."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from dien_model.evaluation.confidence_intervals import Sample
from dien_model.evaluation.metrics import compute_metrics
from harness.canaries import simulate_canary


def test_intervals_have_nominal_coverage_with_correlated_user_rows():
    rng, results = np.random.default_rng(1), []
    for _ in range(300):
        frame = simulate_canary(rng, 6000)
        sample, ctr = Sample(frame.clicked.to_numpy(), frame.user_id.to_numpy()), frame.ctr.to_numpy()
        results.append(
            [each.to_interval() for each in (sample.estimate_auc(ctr), sample.estimate_ratio(ctr, sample.label_N))]
        )
    assert results[-1][0].value == pytest.approx(roc_auc_score(sample.label_N, ctr))
    for intervals in zip(*results, strict=True):
        expected = np.mean([interval.value for interval in intervals])
        assert 0.92 < np.mean([interval.low < expected < interval.high for interval in intervals]) < 0.99


def test_weighted_rows_equal_repeated_rows():
    rng = np.random.default_rng(0)
    ctr, user, weight = rng.integers(1, 30, 2000) / 50, rng.integers(60, size=2000), rng.integers(1, 6, 2000)
    columns = label, _, _ = rng.random(2000) < ctr, ctr, user
    assert compute_metrics(*columns, weight) == pytest.approx(compute_metrics(*(x.repeat(weight) for x in columns)))
    actual = Sample(label, user, weight).estimate_auc(ctr)
    expected = Sample(label.repeat(weight), user.repeat(weight)).estimate_auc(ctr.repeat(weight))
    np.testing.assert_allclose(actual.error_G, expected.error_G, atol=1e-12)
    assert actual.value == pytest.approx(roc_auc_score(label, ctr, sample_weight=weight))
