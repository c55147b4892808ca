"""Datasets from one wide table of impressions: clicks as events, and outcomes that must not become features."""

import re
import shlex
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dien_core.errors import UserError
from dien_model.config import Config
from dien_model.data.logs import Sources
from dien_model.data.prepare import prepare_datasets
from dien_tables import ReadOptions

START_MS = 1_700_000_000_123


@pytest.fixture
def log():
    """Random labels, with a column of the ad, of the user and of the request."""
    rng = np.random.default_rng(0)
    user, item, clicked = rng.integers(40, size=600), rng.integers(12, size=600), rng.random(600) < 0.2
    table = pd.DataFrame({"user_id": user, "item_id": item, "timestamp": START_MS + 60_000 * np.arange(600)})
    return table.assign(clicked=clicked, brand=item % 3, gender=user % 2, device=rng.choice(["pc", "tv"], 600))


def prepare_dataset(impressions, items=None, users=None, events=None, options=None, **settings):
    sources = Sources(events, items, users, impressions)
    return prepare_datasets(sources, options or ReadOptions(), Config(live_counts=False, **settings))[0]


def get_field_names(data, group):
    return [field.name for field in data.encoder.schema.get_fields(group)]


def test_history_has_only_the_clicks_that_happened_before_the_target(log, capsys):
    log["click_timestamp"] = (log.timestamp + 3_600_000).where(log.clicked, 0)
    data = prepare_dataset(log)
    clicks, targets = log[log.clicked], log.iloc[data.targets.row]
    expected = [
        sum((clicks.user_id == t.user_id) & (clicks.click_timestamp < t.timestamp)) for t in targets.itertuples()
    ]
    assert data.get_windows(np.arange(600))[1].tolist() == expected and data.encoder.schema.clicks_are_events
    assert "Read 600 impressions from the impressions DataFrame, 2023-11-14 22:13:20 to 2023-11-15 08:12:20 UTC" in (
        capsys.readouterr().err
    )


def test_unused_columns_note_names_the_option_for_each(log, capsys):
    prepare_dataset(log.assign(nonclk=~log.clicked, count=2, note=None))
    [note] = [line for line in capsys.readouterr().err.splitlines() if "unused" in line]
    for expected in ("--ad-fields brand;", "--context gender,device;", "never a feature: nonclk", "weight=count"):
        assert expected in note
    assert "note" not in note


def test_only_static_ad_fields_enter_the_catalogue(log):
    data = prepare_dataset(log, ad_fields=["brand", "device"])
    brand, device = data.encoder.schema.get_fields("item")[1:]
    assert data.encoder.items(["4", "5"])[:, 1:].tolist() == [[brand.rows[text], device.unknown] for text in "12"]


@pytest.mark.parametrize("label", ["clicked", "label"])
def test_log_given_as_items_and_users_yields_only_their_own_columns(log, label):
    log = log.assign(dwell=log.clicked * 30, landing=np.where(log.clicked, "home", None))
    log = log.rename(columns={"clicked": label})
    data = prepare_dataset(log, items=log, users=log)
    assert (get_field_names(data, "item"), get_field_names(data, "profile")) == (["item_id", "brand"], ["gender"])


def test_click_count_of_a_catalogue_is_not_a_feature(log):
    items = log.groupby("item_id").agg(clicks=("clicked", "sum"), brand=("brand", "first"))
    assert get_field_names(prepare_dataset(log, items), "item") == ["item_id", "brand"]


@pytest.mark.parametrize("option", ["context", "ad_fields", "event_fields"])
def test_outcome_column_is_rejected_as_a_feature(log, option):
    log["converted"] = log.clicked & (log.brand == 0)
    options = ReadOptions(column=f"{'events' if option == 'event_fields' else 'impressions'}.other=converted")
    with pytest.raises(UserError, match="'converted' is an outcome"):
        prepare_dataset(log, events=log, options=options, **{option: ["other"]})


@pytest.mark.parametrize("kind", ["noisy copy", "number", "unique text"])
def test_feature_that_predicts_the_label_stops_the_run(log, kind):
    rng = np.random.default_rng(1)
    log["extra"] = {
        "noisy copy": log.clicked ^ (rng.random(600) < 0.01),
        "number": rng.random(600) + 5 * log.clicked,
        "unique text": log.timestamp.map("id{}".format).where(log.clicked),
    }[kind]
    with pytest.raises(UserError, match="column 'extra' alone explains"):
        prepare_dataset(log, context=["device", "extra"])


def test_dated_profile_that_predicts_the_label_stops_the_run(log):
    with pytest.raises(UserError, match=r"'engaged' alone explains .* --column users.engaged="):
        prepare_dataset(log, users=log[["user_id", "timestamp"]].assign(engaged=log.clicked))


def test_blank_position_is_missing_and_does_not_shift_the_others(log):
    log["position"] = [None, *(1 + np.arange(599) % 3)]
    data = prepare_dataset(log)
    assert data.get_positions(data.targets.row.argsort()[:4]).tolist() == [-1, 0, 1, 2]


def test_column_that_goes_blank_is_named(log, capsys):
    log.loc[550:, "device"] = None
    log["gender"] = log.gender.where(log.index % 3 == 0)
    prepare_dataset(log, context=["device", "gender"])
    assert re.findall(r"column '(\w+)' is blank in the (\d+) rows", capsys.readouterr().err) == [("device", "50")]


@pytest.mark.parametrize("layout", ["avazu", "taobao"])
def test_documented_wide_layout_command_reads_its_columns(log, layout):
    page = (Path(__file__).parents[3] / "docs/datasets.md").read_text()
    words = [
        word for word in shlex.split(re.search(f"dien train --impressions {layout}[^`]*", page)[0]) if word.strip()
    ]
    values = {option: [b for a, b in pairwise(words) if a == option] for option in words}
    context, ad_fields = (values[option][0].split(",") for option in ("--context", "--ad-fields"))
    times = pd.to_datetime(log.timestamp, unit="ms")
    columns = {
        "avazu": {"id": log.index, "click": log.clicked * 1, "hour": times.dt.strftime("%y%m%d%H"), "C14": log.item_id}
        | {"device_id": log.user_id.astype(str).where(log.index % 5 == 0, "a99f214a")},
        "taobao": {"userid": log.user_id, "time_stamp": log.timestamp // 1000, "adgroup_id": log.item_id}
        | {"nonclk": ~log.clicked * 1, "clk": log.clicked * 1},
    }[layout]
    table = pd.DataFrame(columns | dict.fromkeys(context, log.device) | dict.fromkeys(ad_fields, log.brand))
    table.to_csv("log.csv", index=False)
    date_format, *_ = values.get("--date-format", [None])
    options = ReadOptions(column=values.get("--column", ()), guest=values.get("--guest", ()), date_format=date_format)
    data = prepare_dataset("log.csv", options=options, context=context, ad_fields=ad_fields)
    assert len(data.targets.time) == 600 and abs(data.targets.time.min() - START_MS) < 3_600_000
    assert (len(get_field_names(data, "context")), len(get_field_names(data, "item"))) == (
        len(context),
        1 + len(ad_fields),
    )
