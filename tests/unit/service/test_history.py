"""Parsing of a user's stored events."""

from hypothesis import given
from hypothesis import strategies as st

from dien_core.ids import split_ids
from dien_core.limits import END_OF_TIME
from dien_model.features.text import pack_features
from dien_service.history import parse_events
from dien_store.keys import encode_event

texts = st.text(st.characters(codec="utf-8", min_codepoint=32), max_size=8)
features = st.dictionaries(texts, texts, max_size=2).map(pack_features)


@given(st.lists(st.tuples(st.integers(0, END_OF_TIME - 1), texts, features)))
def test_parse_events_inverts_encode_event(rows):
    ids, times, packed = parse_events([encode_event(time, item_id + text) for time, item_id, text in rows])
    assert list(zip(times.tolist(), split_ids(ids), packed or [""] * len(rows), strict=True)) == rows
    assert (packed is None) == (not any(text for *_, text in rows))
