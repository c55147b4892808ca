"""Sorting, expected values and JSON serialisation of scores."""

import json

import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dien_core.ids import join_ids
from dien_service.catalogue.candidates import CandidateReader
from dien_service.protocol.errors import Problem
from dien_service.protocol.scores import serialize_scores, sort_descending


@given(
    st.lists(st.text(st.characters(codec="utf-8", min_codepoint=32)) | st.text('",\\n %b[]', max_size=200), min_size=1),
    st.integers(1, 30),
    st.integers(0, 3),
    st.sampled_from([("ctr",), ("ctr", "value"), ("ctr", "cvr", "value")]),
)
def test_serialize_scores_round_trips_any_ids_and_columns(ids, top_k, steps, names):
    rng = np.random.default_rng(len(ids))
    values, order = rng.random((len(ids), len(names)), np.float32) ** 20, rng.permutation(len(ids))[:top_k]
    attention = rng.random((len(order), steps), np.float32)
    explanations = {"attention": attention} if steps else {}
    scores = json.loads(orjson.dumps(serialize_scores(join_ids(ids), names, values, order, explanations)))
    assert [score["ad_id"] for score in scores] == [ids[n] for n in order]
    np.testing.assert_array_equal(np.float32([[score[name] for name in names] for score in scores]), values[order])
    np.testing.assert_array_equal(np.float32([score.get("attention", []) for score in scores]), attention)


@given(st.lists(st.floats(0, width=32).map(abs) | st.just(0.25), min_size=1))
def test_sort_descending_is_stable(values):
    values = values * 20
    assert sort_descending(np.float32(values)).tolist() == sorted(range(len(values)), key=lambda n: -values[n])


def read_candidates(*bids, calibrated=True, has_conversions=True):
    return CandidateReader({}, calibrated, has_conversions).read([{"ad_id": "a", **bid} for bid in bids])


def test_value_mixes_click_and_conversion_bids():
    candidates = read_candidates({"bid": 0.4}, {"cpa_bid": 12, "bid": None}, {"bid": 0})
    names, values = candidates.append_values(np.float32([[0.012, 0.02], [0.031, 0.08], [0.5, 0.5]]))
    assert names == ("ctr", "cvr", "value") and values[:, 2] == pytest.approx([0.0048, 0.02976, 0])
    assert read_candidates({"bid": None}).append_values(np.float32([[0.1, 0.2]]))[0] == ("ctr", "cvr")
    assert read_candidates({"bid": 1}).append_values(np.float32([[0.1]]))[0] == ("ctr", "value")


@pytest.mark.parametrize(
    ("bids", "model", "invalid_field"),
    [
        ([{"cpa_bid": 1}, {}], {}, "candidates[1].bid"),
        ([{"bid": 1}, {"bid": 1, "cpa_bid": 1}], {}, "candidates[1].cpa_bid"),
        ([{"bid": 1}, {"cpa_bid": 1}], {"has_conversions": False}, "candidates[1].cpa_bid"),
        ([{"bid": 1}], {"calibrated": False}, "candidates[0].bid"),
    ],
)
def test_unusable_bid_is_rejected_with_its_field(bids, model, invalid_field):
    with pytest.raises(Problem) as raised:
        read_candidates(*bids, **model)
    assert (raised.value.status, raised.value.field) == (422, invalid_field)
