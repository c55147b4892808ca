"""Live counts in tables: against a direct sum, against the records that a store keeps, and what they may not see."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dien_model.config import Config
from dien_model.counts.decay import (
    CONVERSION,
    EVERY_HALF_LIFE,
    FIRST,
    HALF_LIVES,
    MINUTE_MS,
    RECORD,
    compact_records,
    sum_records,
)
from dien_model.counts.offline import build_count_index
from dien_model.counts.user import UserImpressions, compute_user_values, get_user_widths
from dien_model.data.logs import Sources
from dien_model.data.prepare import prepare_datasets
from dien_model.features.count_stats import CountFeatureStats
from dien_model.features.encoder import Query
from dien_tables import ReadOptions
from harness.simulate import START

T0 = START * 1000
rows = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 300) | st.integers(1, 10**6), st.floats(0, 4, width=32)))


@given(rows, st.integers(0, 400), st.integers(0, 400), st.booleans())
def test_index_and_compacted_records_equal_direct_sums(rows, compacted_at, later, weighted):
    key, minute, weight = (np.array([row[n] for row in rows], kind) for n, kind in enumerate(("i4", "i8", "f4")))
    cutoff, weights = compacted_at + later, weight if weighted else np.ones(len(rows))
    index = build_count_index(
        np.arange(3, dtype=np.int32), key, minute * MINUTE_MS + 59_999, weight[: None if weighted else 0]
    )
    for each in range(3):
        counted = (key == each) & (minute < cutoff)
        ages = cutoff - minute[counted]
        expected = [
            *(weights[counted] @ 0.5 ** (ages[:, None] / HALF_LIVES)),
            max(ages, default=0),
            min(ages, default=0),
        ]
        records = np.array([(m, 0, EVERY_HALF_LIFE, w) for m, w in zip(minute, weights, strict=True)], RECORD)
        records = records[key == each]
        for now in (compacted_at // 2, compacted_at):
            records, _ = compact_records(records, np.zeros(len(records), np.int64), 1, now, 0)
        np.testing.assert_allclose(sum_records(records, np.array([0, len(records)]), cutoff)[0, 0], expected, atol=1e-9)
        np.testing.assert_allclose(
            index.get_sums(np.int32([each]), np.array([cutoff]))[0], expected, rtol=1e-6, atol=1e-9
        )


def make_log(seed, size=400):
    rng = np.random.default_rng(seed)
    columns = {"user_id": rng.integers(100, size=size), "item_id": rng.integers(8, size=size)}
    return pd.DataFrame(columns | {"timestamp": T0 + rng.integers(30 * MINUTE_MS, size=size)})


ITEMS = pd.DataFrame({"item_id": range(8), "category": list("aabbccdd")})


@pytest.mark.parametrize(("seed", "now"), [(0, 5 * MINUTE_MS), (1, 20 * MINUTE_MS - 1), (2, 25 * MINUTE_MS + 31_000)])
def test_clicks_change_inputs_after_two_minutes_and_not_within_one(seed, now):
    shown = make_log(seed).assign(clicked=np.arange(400) % 3 == 0)
    shown.loc[0, "timestamp"], age = T0 + now, T0 + now - shown["timestamp"]
    [first] = prepare_datasets(Sources(make_log(seed + 1), ITEMS, impressions=shown), ReadOptions(), Config())

    def encode_ads(changed):
        other = shown.assign(clicked=shown["clicked"] ^ changed)
        _, data = prepare_datasets(
            Sources(make_log(seed + 1), ITEMS, impressions=other), ReadOptions(), Config(), also=[first.encoder]
        )
        return data.encode_ads(np.flatnonzero(data.targets.time == T0 + now)[:1], np.arange(8)[None])

    np.testing.assert_array_equal(encode_ads(False), encode_ads(age <= 60_000))
    assert (encode_ads(False) != encode_ads(age >= 120_000)).any()


def test_stale_impression_stream_disables_counts():
    shown = make_log(0).assign(clicked=np.arange(400) % 3 == 0)
    [first] = prepare_datasets(Sources(make_log(1), ITEMS, impressions=shown), ReadOptions(), Config())
    late = shown[:2].assign(timestamp=[T0 + 35 * MINUTE_MS, T0 + 90 * MINUTE_MS])
    sources = Sources(make_log(1), ITEMS, impressions=pd.concat([shown, late]))
    _, data = prepare_datasets(sources, ReadOptions(), Config(), also=[first.encoder])
    soon, stopped = (np.flatnonzero(data.targets.time == time) for time in late["timestamp"])
    plain = first.encoder.batch([Query(data.items_NS[:0], [], T0, [], data.items_NS[:1])]).ads
    np.testing.assert_array_equal(data.encode_ads(stopped, np.array([[0]])), plain)
    assert (data.encode_ads(soon, np.array([[0]])) != plain).any()


def make_busy_log(hours=48, size=30_000):
    rng = np.random.default_rng(0)
    columns = {"user_id": rng.integers(3000, size=size), "item_id": rng.integers(8, size=size)}
    time = T0 + np.sort(rng.integers(hours * 60 * MINUTE_MS, size=size))
    return pd.DataFrame(columns | {"timestamp": time, "clicked": rng.random(size) < 0.1})


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda log: log, True),
        (lambda log: log.assign(clicked=log.clicked & (log.index % 2 == 0)), True),
        (lambda log: log.assign(clicked=log.clicked & (log.index < 28_000)), False),
        (lambda log: log.assign(clicked=log.index == 0), False),
        (lambda log: log[-300:], False),
        (lambda log: log[-5000:], True),
    ],
    ids=["unchanged", "half the rate", "clicks stop", "no clicks", "30 minutes old", "8 hours old"],
)
def test_counts_are_disabled_when_clicks_stop_or_counts_have_just_begun(change, expected):
    log, events = make_busy_log(), make_busy_log().drop(columns="clicked")
    [fitted] = prepare_datasets(Sources(events, impressions=log), ReadOptions(), Config())
    _, data = prepare_datasets(Sources(events, impressions=change(log)), ReadOptions(), Config(), also=[fitted.encoder])
    assert data.counts.features.is_live(data.counts.compute_totals(np.array([log.timestamp.max()]))) == expected


def test_conversion_counts_from_its_own_time():
    log = make_log(0).assign(clicked=np.arange(400) % 2 == 0, converted=np.arange(400) % 4 == 0)
    log["conversion_timestamp"] = (
        pd.Series(T0 + 25 * MINUTE_MS, log.index, "Int64").clip(log.timestamp).where(log.converted)
    )
    [data] = prepare_datasets(Sources(make_log(1), impressions=log), ReadOptions(), Config())
    before, after = data.counts.compute_totals(T0 + np.array([25, 28]) * MINUTE_MS)[:, CONVERSION, FIRST - 1]
    assert before == 0 and after > 50


@pytest.mark.parametrize("span", [1000, 86_400_000])
def test_coarsely_dated_click_is_not_in_its_own_history_or_counts(span):
    time = T0 + np.arange(1, 201) * 86_400_123 + 7_654_321
    shown = pd.DataFrame({"user_id": range(200), "item_id": range(200), "timestamp": time, "clicked": time % 7 < 3})
    events = shown[shown["clicked"]].assign(timestamp=lambda own: own["timestamp"] // span * span)
    [data] = prepare_datasets(Sources(events, impressions=shown), ReadOptions(), Config())
    assert not data.get_windows(np.arange(200))[1].any()
    values, _ = data.compute_count_values(np.arange(200), data.targets.item[:, None])
    assert not values[:, 0, 1].any()  # the age of the ad's first event


def test_click_row_merges_with_its_impression():
    shown = make_log(0).assign(clicked=False)
    both = pd.concat([shown[:100].assign(clicked=True), shown, shown[:10]])
    [data] = prepare_datasets(Sources(make_log(1), impressions=both), ReadOptions(), Config())
    assert (len(data.targets.clicked), data.targets.clicked.sum()) == (400, 100)


@pytest.mark.parametrize("pair_recency", [False, True])
def test_user_values_have_item_recency_and_two_conversion_values_per_field(pair_recency):
    stats = CountFeatureStats(click_rate=0.1, conversion_rate=0.5, positions=False, pair_recency=pair_recency)
    items_NS, cutoff, half_life = np.int32([[5, 9], [6, 9], [7, 8]]), 1000, HALF_LIVES[4]
    times_I = (cutoff - np.array([300, 60, 4])) * MINUTE_MS
    user = UserImpressions(items_NS[[0, 1, 0]], times_I, np.array([False, True, False]), items_NS[[1]], times_I[1:2])
    values_CK, slots_G2 = (
        np.full((3, sum(get_user_widths(2, stats).values())), np.nan, np.float32),
        np.array([[0, 1], [1, 2]]),
    )
    compute_user_values(items_NS, user, items_NS[:0], times_I[:0], cutoff, slots_G2, (0.1, 0.5), values_CK)
    assert np.isfinite(values_CK).all()
    if pair_recency:
        expected = np.log1p(half_life / np.array([[300, 4], [60, 60], [np.inf, np.inf]]))
        np.testing.assert_allclose(values_CK[:, 9:11], expected, rtol=1e-6)
    weight_I = 0.5 ** (np.array([300, 60, 4]) / half_life)
    impressions_C = values_CK[:, 11 + 2 * pair_recency]
    np.testing.assert_allclose(impressions_C, np.log1p([weight_I[0] + weight_I[2], weight_I[1], 0]), rtol=1e-6)
    conversions_CG = values_CK[:, [-4, -2]]
    np.testing.assert_allclose(conversions_CG, np.log1p(weight_I[1] * np.array([[0, 1], [1, 1], [0, 0]])), rtol=1e-6)
