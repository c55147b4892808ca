"""Point-in-time features: from dated rows, from the impression itself, and from earlier events only."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dien_core.errors import UserError
from dien_model.config import Config
from dien_model.data.batches import Sampler
from dien_model.data.logs import Sources
from dien_model.data.prepare import prepare_datasets
from dien_tables import ReadOptions

T0 = 1_700_000_000_123


def make_frame(columns, rows):
    table = pd.DataFrame(rows, columns=columns.split())
    return table.assign(timestamp=table.timestamp + T0) if "timestamp" in table else table


def make_impressions(rows, extra_columns=""):
    """Only the first row is clicked."""
    return make_frame(f"user_id item_id timestamp {extra_columns}", rows).assign(
        clicked=[n == 0 for n in range(len(rows))]
    )


def build_dataset(events, items=None, users=None, impressions=None, **settings):
    config = Config(**{"min_count": 1, "live_counts": False} | settings)
    return prepare_datasets(Sources(events, items, users, impressions), ReadOptions(), config)[0]


def decode_values(data, name, codes):
    [field] = [field for field in data.encoder.schema.fields if field.name == name]
    return [{row: value for value, row in field.rows.items()}.get(code) for code in codes.tolist()]


def build_inputs(data):
    return data.build_inputs(np.arange(len(data.targets.time)), data.targets.item[:, None])


def get_value_at(rows, time):
    return rows[max((since for since in rows if since <= time), default=min(rows))]


changes = st.dictionaries(st.integers(0, 12), st.sampled_from(["x", "y", "z", None]), min_size=1, max_size=4)


@settings(max_examples=4)
@given(changes, changes, changes)
def test_ads_histories_and_profiles_use_the_row_valid_at_target_time(a_changes, b_changes, user_changes):
    colours = {"a": a_changes, "b": b_changes, "c": {0: "x", 1: "y"}}
    items = make_frame("item_id timestamp colour", [(i, *row) for i, rows in colours.items() for row in rows.items()])
    users = make_frame(
        "user_id timestamp tier", [*(("u", *row) for row in user_changes.items()), ("v", 0, "x"), ("v", 1, "y")]
    )
    events = make_frame("user_id item_id timestamp", [("u", "b", -1), ("v", "c", 20)])
    data = build_dataset(events, items, users, make_impressions([("u", "a", time) for time in range(14)]))
    actual = build_inputs(data)
    assert decode_values(data, "colour", actual.ads[:, 0, 1]) == [get_value_at(a_changes, time) for time in range(14)]
    assert decode_values(data, "colour", actual.history[:, 0, 1]) == [
        get_value_at(b_changes, time) for time in range(14)
    ]
    assert decode_values(data, "tier", actual.situation[:, 0]) == [
        get_value_at(user_changes, time) for time in range(14)
    ]
    assert decode_values(data, "colour", data.encoder.items(["a"])[:, 1]) == [get_value_at(a_changes, 99)]


def test_event_batches_contain_no_future_feature_values():
    items = make_frame(
        "item_id timestamp era_of", [(i, t, era) for i in range(40) for t, era in ((0, "old"), (50, "new"))]
    )
    events = make_frame("user_id item_id timestamp", [("u", time % 40, time) for time in range(100)])
    data, rng = build_dataset(events, items, click_steps=100), np.random.default_rng(0)
    for mask, eras in ((data.targets.time < T0 + 50, {"old"}), (data.targets.time >= T0 + 50, {"new"})):
        sampler = Sampler(data, Config(click_steps=100), T0 + 100)
        batch = sampler.build_batch(np.concatenate(sampler.plan_epoch(mask, rng)[0]), mask, rng)
        assert set(decode_values(data, "era_of", batch.ads_NS[:, 1])) == eras  # the negatives too
    first = sampler.build_batch(np.array([2]), data.targets.time < T0 + 50, rng)
    assert set(decode_values(data, "era_of", first.history_MS[1:, 1])) == {"old"}


def test_ad_fields_override_the_catalogue():
    items = make_frame("item_id timestamp badge", [("a", 0, "listed"), ("a", 3, "relisted"), ("b", 0, None)])
    rows = [("u", "a", 1, None), ("u", "a", 1, "sale"), ("u", "a", 2, None), ("u", "a", 4, "new"), ("u", "b", 5, None)]
    events = make_frame("user_id item_id timestamp", [("u", "a", 0)])
    data = build_dataset(events, items, impressions=make_impressions(rows, "badge"), ad_fields=["badge"])
    assert decode_values(data, "badge", build_inputs(data).ads[:, 0, 1]) == ["sale", "listed", "new", None]
    assert data.targets.clicked.tolist() == [True, False, False, False]  # a click need not repeat the columns
    assert not data.encoder.schema.get_fields("context")
    with pytest.raises(UserError, match="Choose one"):
        build_dataset(events, impressions=make_impressions(rows, "badge"), ad_fields=["badge"], context=["badge"])


def test_features_and_counts_do_not_depend_on_later_events():
    minute = 60_000
    impressions = make_impressions(
        [("u", item, time * minute) for time in range(10, 90, 10) for item in ("ad", "listed")]
    )
    items = make_frame("item_id category", [("listed", "hats"), ("boots", "shoes")])

    def build_with_event(later):
        events = [("u", "boots", 0, "shoes"), ("u", "ad", 1, None), ("v", "listed", 2, "shoes"), later]
        data = build_dataset(
            make_frame("user_id item_id timestamp category", events), items, None, impressions,
            event_fields=["category"], live_counts=True,
        )  # fmt: skip
        targets = np.arange(len(data.targets.time))
        counts = data.compute_count_values(targets, data.targets.item[:, None])[0][:, 0]
        assert decode_values(data, "category", build_inputs(data).history[:, 1, 1]) == [None] * 16
        return data, decode_values(data, "category", build_inputs(data).ads[:, 0, 1]), counts

    data, derived, counts = build_with_event(("v", "ad", 50 * minute, "shoes"))
    _, other_derived, other_counts = build_with_event(("v", "boots", 50 * minute, "shoes"))
    assert (
        derived[::2] == [None] * 5 + ["shoes"] * 3
        and other_derived[::2] == [None] * 8
        and derived[1::2] == ["hats"] * 8
    )
    assert np.array_equal(counts[:10], other_counts[:10]) and not np.array_equal(counts[10:], other_counts[10:])
    assert decode_values(data, "category", data.encoder.items(["ad"])[:, 1]) == ["shoes"]  # for the service


def test_numeric_and_categorical_override_type_inference():
    rng = np.random.default_rng(0)
    ids = [f"a{n}" for n in range(200)]
    items = pd.DataFrame({"item_id": ids, "price_cents": 100 + np.arange(200) // 2, "stars": np.arange(200) % 5})
    impressions = make_impressions([("u", item, n, int(rng.lognormal(7))) for n, item in enumerate(ids)], "floor_price")

    def get_numeric_fields(**settings):
        events = make_frame("user_id item_id timestamp", [("u", "a0", 0)])
        schema = build_dataset(events, items, None, impressions, context=["floor_price"], **settings).encoder.schema
        assert [field.name for field in schema.get_fields("item", "context")[1:]] == [
            "price_cents",
            "stars",
            "floor_price",
        ]
        return {field.name for field in schema.get_fields("item", "context") if field.edges}

    assert get_numeric_fields() == {"price_cents", "floor_price"}
    assert get_numeric_fields(numeric=["stars"], categorical=["price_cents", "floor_price"]) == {"stars"}
    with pytest.raises(UserError, match="--numeric cost: no such feature"):
        get_numeric_fields(numeric=["cost"])
