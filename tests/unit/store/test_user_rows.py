"""The encodings of a user's rows in Redis."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dien_core.ids import split_ids
from dien_model.counts.decay import MINUTE_MS
from dien_model.counts.user import MAX_USER_IMPRESSIONS
from dien_model.data.timeline import Timeline
from dien_store import keys
from dien_store.impression_history import MAX_ROWS, encode_impression, parse_recent_impressions, trim_impressions

T0 = 1_700_000_000_000
ITEMS = ["a", "a b", "é%s", "{c}"]


@given(st.integers(0, 10**6), st.sampled_from([1, 3, 60]), st.integers(1, 1500))
def test_trimmed_impressions_are_exact_or_marked_incomplete(seed, minutes, count):
    rng, text, clicked = np.random.default_rng(seed), b"", {}
    times, items = T0 + rng.integers(minutes * 60, size=count) * 1000, rng.choice(ITEMS, count).tolist()
    for time, item, click in zip(times.tolist(), items, (rng.random(count) < 0.2).tolist(), strict=True):
        text += encode_impression(time, item, click).encode()
        clicked[time, item] = clicked.get((time, item)) or click
        text = trim_impressions(text) if rng.random() < 0.01 else text
    earliest_exact = max(times.tolist()) - MINUTE_MS * keys.EXACT_MINUTES * (minutes > 3)
    for before in (*rng.choice(times, 5).tolist(), earliest_exact):
        ids, actual_times, clicks, is_complete = parse_recent_impressions(text, before, MAX_USER_IMPRESSIONS)
        expected = sorted((*row, click) for row, click in clicked.items() if row[0] < before)[-MAX_USER_IMPRESSIONS:]
        assert not is_complete or list(zip(actual_times, split_ids(ids), clicks, strict=True)) == expected
    assert is_complete


def test_trimming_a_burst_of_impressions_keeps_the_latest():
    text = trim_impressions("".join(encode_impression(T0, f"{n:04}") for n in range(3000)).encode())
    ids, *_, is_complete = parse_recent_impressions(text, T0 + 1, MAX_USER_IMPRESSIONS)
    assert is_complete and split_ids(ids) == [str(n) for n in range(3000 - MAX_USER_IMPRESSIONS, 3000)]
    assert len(text) < 20 * MAX_ROWS and not parse_recent_impressions(text, T0, MAX_USER_IMPRESSIONS)[-1]


@given(
    st.sets(st.tuples(st.integers(0, 20), st.integers(0, 3)), min_size=1),
    st.integers(0, 22),
    st.integers(1, 8),
    st.none() | st.integers(0, 25),
)
def test_served_history_equals_the_training_window(events, now, max_length, max_age):
    time_N, item_N = np.array(sorted(events)).T
    timeline, user_U, now_U = (
        Timeline(np.array([0, len(events)]), 0 * time_N, time_N, item_N),
        np.array([0]),
        np.array([now]),
    )
    start_U, end_U = timeline.get_history_start(user_U, now_U, max_age), timeline.seek(user_U, now_U)
    [index_T], [length] = timeline.get_windows(start_U, end_U, max_length)
    stored = sorted(keys.encode_event(time, str(item)) for time, item in events)
    assert keys.select_history(stored, now, max_length, max_age)[0] == [stored[n] for n in index_T[:length]]
