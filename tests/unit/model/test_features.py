"""Field encoding, time buckets and packed feature text."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dien_model.data.logs import build_pack_sql
from dien_model.data.type_inference import is_numeric_column
from dien_model.features.fields import FRACTION_UNIT, PADDING, Field
from dien_model.features.text import pack_features, to_text, unpack_features
from dien_model.features.time_features import AGE, GAP, POSITION, TimeBucketizer
from dien_tables import Tables
from harness.simulate import write_csv

DAY = 86_400_000


def fit_field(counts):
    return Field.fit("f", "item", 10, counts, min_count=2, numeric=is_numeric_column("f", Counter(counts)))


def test_out_of_vocabulary_values_get_distinct_negative_codes():
    field = fit_field({"shoes": 5, "hats": 2, "rare": 1})
    assert [field.encode(text) for text in ("hats", "shoes", None, "")] == [[11], [12], [10], [10]]
    [rare], [new] = field.encode("rare"), field.encode("new")
    assert rare < 0 and new < 0 and rare != new and field.encode("new") == [new]


def test_integer_categories_ignore_trailing_decimal_zeros():
    field = fit_field({"7.0": 2, "12.0": 2, "007": 2})
    assert not field.edges
    assert field.encode("7") == field.encode("7.0") != field.encode("007")


def test_numeric_field_interpolates_within_its_range_and_encodes_non_numbers_as_missing():
    field = fit_field({f"{n}.5": 1 for n in range(160)} | {"n/a": 40})

    def decode_number(text):
        row, fraction = field.encode(text)
        assert field.unknown < row < field.end - 1
        return np.interp(row - field.unknown - 1 - fraction / FRACTION_UNIT, range(len(field.edges)), field.edges)

    texts = "-1e308", "0.5", "3.3", "80", "159.4", "1e308"
    assert [*map(decode_number, texts)] == pytest.approx([0.5, 0.5, 3.3, 80, 159.4, 159.5], abs=1e-4)
    assert field.encode("n/a") == field.encode("NaN") == field.encode(None) == [field.unknown, PADDING]


def test_numeric_field_of_format_2_keeps_its_buckets():
    field = Field.model_validate({"name": "f", "group": "item", "unknown": 10, "edges": [1, 2]})
    assert [field.encode(text) for text in ("0", "1", "1.9", "2", "n/a")] == [[11], [12], [12], [13], [10]]
    assert field.end == 14 and field.extend_vocabulary(20, {"7": 5}, 1).encode("7") == [23]


@pytest.mark.parametrize(
    ("name", "is_skewed_numeric", "is_uniform_numeric"),
    [(name, True, True) for name in ("price_cents", "bid", "view count", "year")]
    + [(name, False, False) for name in ("author_id", "brand", "zipcode", "campaignid")]
    + [(name, True, False) for name in ("x", "country", "account")],
)
def test_integer_column_type_is_inferred_from_name_then_distribution(name, is_skewed_numeric, is_uniform_numeric):
    rng = np.random.default_rng(0)
    skewed, even = rng.lognormal(7, 1, 2000).astype(int), rng.integers(1000, 9000, 2000)
    assert [is_numeric_column(name, Counter(map(str, each))) for each in (skewed, even)] == [
        is_skewed_numeric,
        is_uniform_numeric,
    ]
    assert not is_numeric_column(name, Counter(f"{n:05}" for n in skewed)) and not is_numeric_column(
        name, Counter(map(str, even % 9))
    )


def test_multi_valued_field_deduplicates_and_pads_values():
    field = fit_field({"a|b|c": 2, "b": 2})
    assert field.encode("c | a|c") == [13, 11, PADDING]
    assert field.encode(None) == [10, PADDING, PADDING]


def test_time_buckets_are_clamped_to_trained_range():
    times = np.array([[1, 2, 4, 8]]) * DAY
    clock = TimeBucketizer.fit(times, np.array([4]), np.array([9 * DAY]), time_gaps=True)

    def encode_clock(gap, age):
        return clock.encode(np.array([[0, gap, 0]]), np.array([2]), np.array([gap + age]))[0].tolist()

    assert encode_clock(5_000, 2_000)[1] == encode_clock(DAY, DAY)[1] != encode_clock(4 * DAY, 8 * DAY)[1]
    assert encode_clock(4 * DAY, 8 * DAY)[1] == encode_clock(900 * DAY, 3650 * DAY)[1]
    first, second, padding = encode_clock(4 * DAY, DAY)
    assert first[GAP] != second[GAP] and first[AGE] != second[AGE] and first[POSITION] != second[POSITION]
    assert padding == [0, 0, 0]
    assert clock.covers(DAY, 8 * DAY) and not clock.covers(2_000, DAY) and not clock.covers(DAY, 3650 * DAY)


@given(st.dictionaries(st.text("abé' {", min_size=1), st.text().map(to_text).filter(bool)))
def test_pack_features_round_trips(features):
    assert unpack_features(pack_features(features)) == features


@pytest.mark.parametrize("name", ["colour", "o'brien\"; drop table items; --"])
def test_pack_sql_matches_pack_features(tmp_path, name):
    file = write_csv(tmp_path / "items.csv", f"item_id,zone,{name},gap", [["a", "Zürich", "True", ""], ["b", 1, 2, 3]])
    with Tables() as tables:
        items = tables.read("items", file)
        first = tables.db.execute(f"SELECT {build_pack_sql(items)} FROM items").fetchone()[0]
    assert first == pack_features({"zone": "Zürich", name: to_text(True), "gap": ""})
