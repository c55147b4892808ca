"""`dien_ctr.report`: canary roles, verdicts, revenue and slices."""

import re
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import dien_ctr
from dien_ctr.reports.charts import draw_intervals
from dien_ctr.reports.formatting import describe_auc, describe_bias
from dien_ctr.reports.report import build_report
from dien_model.evaluation.confidence_intervals import Interval
from harness.canaries import HOUR_MS, simulate_canary, to_served_log


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def simulate_single_version(rng, name, hours, row_count=3000, click_lift=1.0):
    return simulate_canary(rng, row_count, click_lift, (name, name), fraction=1, hours=hours)


def compare_frame(frame):
    [comparison] = build_report(to_served_log(frame), ["live", "canary"], "").comparisons
    return comparison


@pytest.mark.parametrize(("bid_sigma", "options"), [(None, {}), (None, {"ramp": True}), (2, {"fraction": 0.1})])
def test_equal_versions_get_at_most_2_percent_false_verdicts(rng, bid_sigma, options):
    outcomes = Counter()
    for _ in range(300):
        frame = simulate_canary(rng, 5000, **options)
        outcomes[
            compare_frame(frame.assign(bid=rng.lognormal(0, bid_sigma, 5000)) if bid_sigma else frame).outcome
        ] += 1
    assert outcomes["better"] + outcomes["worse"] <= 6


def test_real_difference_is_detected(rng):
    comparisons = [compare_frame(simulate_canary(rng, 200_000, lift)) for lift in (1.15, 0.85)]
    assert [(each.outcome, each.action) for each in comparisons] == [("better", "promote"), ("worse", "roll back")]
    assert compare_frame(simulate_canary(rng, 5000)).action == "wait"


def test_equal_versions_with_many_clicks_are_equivalent(rng):
    comparison = compare_frame(simulate_canary(rng, 1_178_000, fraction=0.5))
    bound = max(-comparison.lift.low, comparison.lift.high)
    assert comparison.outcome == "equivalent" and f"within {bound:.1%}" in comparison.describe()


@pytest.mark.parametrize(("live", "canary"), [("old", "new"), ("v9", "v10"), ("20240102", "20240101")])
@pytest.mark.parametrize("history", ["none", "live", "canary then live"])
def test_canary_is_identified_by_traffic_not_by_name(rng, live, canary, history):
    parts = [simulate_canary(rng, 20_000, 0.5, (live, canary), 0.2 if history == "none" else 0.7, hours=(4, 9))]
    parts += [simulate_single_version(rng, live, (2, 4))] * (history != "none")
    parts += [simulate_single_version(rng, canary, (0, 2))] * (history == "canary then live")
    result = dien_ctr.report(pd.concat(parts))
    assert result.verdict[0].startswith(f"Roll back. The canary {canary} is worse than {live}")
    assert result.comparisons[0].impressions == pytest.approx(20_000, abs=30)


def test_baseline_overrides_roles(rng):
    frame = simulate_canary(rng, 20_000, 0.5)
    [comparison] = dien_ctr.report(frame, baseline="canary").comparisons
    assert (comparison.live, comparison.outcome) == ("canary", "better")
    with pytest.raises(dien_ctr.Error, match=r"baseline='typo'.*Choose from canary, live"):
        dien_ctr.report(frame, baseline="typo")


@pytest.mark.parametrize("pricing", ["bid", "cpa_bid"])
def test_canary_with_fewer_clicks_and_more_revenue_is_better(rng, pricing):
    frame = simulate_canary(rng, 300_000, 0.9)
    frame[pricing] = rng.lognormal(0, 0.5, len(frame)) * np.where(frame.model_version == "canary", 1.3, 1)
    frame["converted"] = frame.clicked & (rng.random(len(frame)) < 0.5)
    result = dien_ctr.report(frame, by=[pricing, "item_id"])
    [comparison] = result.comparisons
    assert len(result.by[pricing]) == 2 * 10 and len(result.by["item_id"]) == 2 * 200
    assert result.verdict[0].startswith("Promote.") and comparison.metric == "revenue_per_impression"
    assert 0 < comparison.lift.low < 0.17 < comparison.lift.high and comparison.click_lift.high < 0
    revenue = (frame[pricing] * (frame.clicked if pricing == "bid" else frame.converted)).groupby(frame.model_version)
    assert {name: each.revenue_per_impression.value for name, each in result.versions.items()} == pytest.approx(
        revenue.mean().to_dict()
    )


def test_pending_conversions_do_not_penalise_a_canary_that_serves_cpa_bids(rng):
    frame = simulate_canary(rng, 200_000, hours=(0, 24))
    is_canary, arrival = frame.model_version == "canary", frame.timestamp + rng.exponential(6 * HOUR_MS, len(frame))
    converted = frame.clicked & (rng.random(len(frame)) < 0.5) & (arrival < frame.timestamp.max())
    frame = frame.assign(bid=np.where(is_canary, np.nan, 1), cpa_bid=np.where(is_canary, 2, np.nan), cvr=0.5)
    result = dien_ctr.report(frame.assign(converted=converted, conversion_timestamp=arrival.where(converted).round()))
    assert result.comparisons[0].lift.value == pytest.approx(0, abs=0.08)
    assert result.versions["live"].conversions_predicted_over_observed.value == pytest.approx(1, abs=0.05)


def test_running_canary_leads_and_ended_canaries_are_tabulated(rng):
    parts = [simulate_canary(rng, 4000, 1, ("live", f"c{19 - n:02}"), hours=(24 * n, 24 * n + 24)) for n in range(20)]
    result = dien_ctr.report(pd.concat(parts))
    assert [each.canary for each in result.comparisons] == [f"c{n:02}" for n in range(20)]
    assert [bool(each.action) for each in result.comparisons] == [True] + [False] * 19
    assert "c00" in result.verdict[0] and "from 2023-12-03 22:" in result.verdict[0] and len(result.verdict) == 3
    assert len(result.build_page().sections[0].rows) == 20
    ended = dien_ctr.report(pd.concat([parts[0], simulate_single_version(rng, "live", (24, 240))]))
    assert ended.verdict[0].startswith("No canary is running.")


def test_chart_shows_the_shared_period(rng):
    earlier = simulate_single_version(rng, "live", (0, 6), 40_000, click_lift=3)
    result = dien_ctr.report(pd.concat([earlier, simulate_canary(rng, 40_000, 1.3, hours=(6, 12))]))
    [comparison] = result.comparisons
    assert result.versions["live"].click_rate.value > result.versions["canary"].click_rate.value
    assert comparison.means["canary"].value / comparison.means["live"].value == pytest.approx(1 + comparison.lift.value)
    live_x, canary_x = map(float, re.findall(r'<circle cx="([\d.]+)"', result.html()))
    assert comparison.outcome == "better" and canary_x > live_x


def test_miscalibrated_canary_is_rolled_back_unless_live_shares_the_bias(rng):
    frame = simulate_canary(rng, 40_000, 1.3)
    biased = dien_ctr.report(frame.assign(ctr=(frame.ctr * np.where(frame.model_version == "canary", 3, 1)).clip(0, 1)))
    assert re.match(r"Roll back\. canary predicts (2\.9|3\.0)\d .* times the clicks", biased.verdict[0])
    assert dien_ctr.report(frame.assign(ctr=frame.ctr / 2)).comparisons[0].action == "promote"


def test_canary_without_clicks_has_zero_click_rate(rng):
    result = dien_ctr.report(simulate_canary(rng, 33_000, 0))
    rate = result.versions["canary"].click_rate
    assert rate.value == 0 < rate.high < 0.001 and "0.000%" in result.html()
    assert (result.comparisons[0].action, result.comparisons[0].lift.value) == ("roll back", -1)


def test_consecutive_versions_are_not_compared(rng):
    switchover = simulate_canary(rng, 200, 1, ("a", "b"), hours=(1, 1.01))
    parts = [simulate_single_version(rng, "a", (0, 1)), simulate_single_version(rng, "b", (1.01, 2))]
    for frames in (parts, [*parts, switchover], [*parts, simulate_single_version(rng, "a", (2, 3))]):
        result = dien_ctr.report(pd.concat(frames))
        assert not result.comparisons and result.verdict[0].startswith("No canary was compared")


def test_clicks_are_compared_at_the_logged_position(rng):
    frame = simulate_single_version(rng, "v", (0, 6), 80_000).assign(position=rng.integers(1, 5, 80_000))
    frame["clicked"] = rng.random(len(frame)) < frame.ctr / frame.position
    for factor in (1, 0.5):
        result = dien_ctr.report(frame.assign(ctr=frame.ctr * factor), by="slot")
        version = result.versions["v"]
        assert version.predicted_over_observed.low < factor < version.predicted_over_observed.high
        assert version.predicted_clicks / version.clicks == pytest.approx(version.predicted_over_observed.value, 0.01)
        assert all(row.predicted_over_observed.value == pytest.approx(factor, 0.1) for row in result.by["slot"])


def test_weighted_rows_equal_repeated_rows(rng):
    frame = simulate_canary(rng, 6000).assign(weight=rng.integers(1, 4, 6000), bid=rng.random(6000))
    repeated = frame.loc[frame.index.repeat(frame.weight)].drop(columns="weight")
    actual, expected = dien_ctr.report(frame), dien_ctr.report(repeated.assign(item_id=np.arange(len(repeated))))
    assert (
        actual.verdict[1:] == expected.verdict[1:]
        and actual.versions["live"].clicks == expected.versions["live"].clicks
    )
    assert actual.comparisons[0].lift.value == pytest.approx(expected.comparisons[0].lift.value, abs=0.01)


def test_slices_are_sorted_by_deviation(rng):
    frame = simulate_canary(rng, 60_000)
    items = pd.DataFrame({"item_id": range(200), "campaign": ["tiny", *(f"c{n % 5}" for n in range(1, 200))]})
    frame["clicked"] &= ~((frame.slot == "footer") & (frame.model_version == "canary") & (rng.random(60_000) < 0.5))
    frame["ctr"] *= np.where(frame.item_id % 5 == 3, 0.6, 1)
    by = dien_ctr.report(frame, items=items, by=["Slot", "campaign", "day"]).by
    assert (by["slot"][0].value, by["slot"][0].version) == ("footer", "canary") and by["slot"][0].lift.high < -0.3
    assert [row.value for row in by["campaign"][:2]] == ["c3", "c3"]
    assert {row.value for row in by["day"]} == {"2023-11-14", "2023-11-15"}
    assert all(sum(row.impressions for row in rows) == len(frame) for rows in by.values())
    with pytest.raises(dien_ctr.Error, match=r"by='campaign'.*no such column.*give `items`"):
        dien_ctr.report(frame, by="campaign")


def test_click_rows_are_joined_to_their_impressions(rng, tmp_path):
    frame = simulate_canary(rng, 20_000)
    frame.assign(clicked=False).to_parquet(tmp_path / "1.parquet")
    frame[frame.clicked].drop(columns=["ctr", "model_version"]).to_parquet(tmp_path / "2.parquet")
    frame[:7].assign(item_id="house ad").drop(columns="model_version").to_csv(tmp_path / "3.csv", index=False)
    result = dien_ctr.report(tmp_path)
    assert "7 more name no version" in result.basis
    for name, rows in frame.groupby("model_version"):
        version = result.versions[name]
        assert (version.impressions, version.clicks) == (len(rows), rows.clicked.sum())
        assert version.predicted_clicks == pytest.approx(rows.ctr.sum())
        assert version.auc.value == pytest.approx(roc_auc_score(rows.clicked, rows.ctr), abs=1e-6)


def test_missing_or_invalid_columns_are_named(rng):
    frame = simulate_canary(rng, 500)
    assert "without `ctr`" in dien_ctr.report(frame.drop(columns="ctr"), by="slot").html()
    for invalid, message in ((frame.assign(ctr=3.1), "0 to 1"), (frame.drop(columns="model_version"), "no impression")):
        with pytest.raises(dien_ctr.Error, match=message):
            dien_ctr.report(invalid)


def test_descriptions_distinguish_uncertain_from_correct():
    assert describe_auc(Interval(0.315, 0.25, 0.38)) == "worse than chance"
    assert describe_bias(Interval(1.3, 0.7, 1.89)).endswith("too uncertain to say")
    assert describe_bias(Interval(1.01, 0.97, 1.05)).endswith("right to within sampling noise")


def test_axis_labels_are_distinct_and_long_names_wrap():
    chart = draw_intervals("Click rate", {"x" * 100: Interval(0.0002, 0.00018, 0.00022)}, is_percentage=True)
    assert len(set(re.findall(r">([\d.]+%)<", chart))) == 6
    assert "".join(re.findall(r">(x+)<", chart)) == "x" * 100
