"""The table behind the item cache, against a dictionary."""

from itertools import count

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dien_core.ids import join_ids
from dien_core.limits import MAX_ID_LENGTH
from dien_service.catalogue.id_table import IdTable

# Ids that differ only in order, in length or at their very end.
LONG = "🛒" * (MAX_ID_LENGTH - 1)
IDS = ["", " ", "a", "aa", "ab", "ba", "é", "e\u0301", f"{LONG}🛒", f"{LONG}🛑", LONG, *map(str, range(30))]
OPERATIONS = st.tuples(st.sampled_from(["put"] * 5 + ["drop", "clear"]), st.lists(st.sampled_from(IDS), unique=True))


def make_rows(numbers):
    return np.array(numbers, np.int32).reshape(-1, 1) * [1, -1]


@given(st.lists(OPERATIONS), st.sampled_from([1, 5, 20, 1000]))
def test_get_returns_the_latest_row_or_zeros(steps, capacity):
    table, latest, numbers = IdTable(2, capacity), {}, count(1)
    for action, ids in steps:
        if action == "put":
            latest |= dict(zip(ids, numbers, strict=False))
            table.put(join_ids(ids), make_rows([latest[each] for each in ids]))
            assert table.get(join_ids(ids[:capacity]))[1] == 0
        elif action == "drop":
            latest |= dict.fromkeys(ids, 0)
            table.drop(join_ids(ids))
        else:
            latest.clear()
            table.clear()
        (actual, missing_count), expected = table.get(join_ids(IDS)), make_rows([latest.get(each, 0) for each in IDS])
        present_mask = actual.any(axis=1)
        assert len(IDS) - missing_count == present_mask.sum() <= capacity
        np.testing.assert_array_equal(actual, expected * present_mask[:, None] if capacity < len(IDS) else expected)


def test_full_table_evicts_a_quarter_of_its_ids():
    table, ids = IdTable(2, 100_000), [f"item-{n}" for n in range(100_500)]
    expected = make_rows(range(1, len(ids) + 1))
    for start in range(0, 100_000, 500):
        table.put(join_ids(ids[start : start + 500]), expected[start : start + 500])
    np.testing.assert_array_equal(table.get(join_ids(ids[:100_000]))[0], expected[:100_000])
    table.put(join_ids(ids[100_000:]), expected[100_000:])
    present_mask = (table.get(join_ids(ids))[0] == expected).all(axis=1)
    assert present_mask.sum() == 75_000 and present_mask[100_000:].all()


def test_only_the_codes_at_key_slots_are_part_of_the_key():
    table, ids, codes = IdTable(2, 10, key_slots=[1]), join_ids(["a", "a"]), np.int32([[7, 1], [7, 2]])
    table.put(ids, make_rows([5, 6]), codes)
    np.testing.assert_array_equal(table.get(ids, codes + np.int32([1, 0]))[0], make_rows([5, 6]))
    assert table.get(ids, codes + 2)[1] == 2
