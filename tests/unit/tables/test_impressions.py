"""Impression logs: row identity, weights, totals, separate click rows, and time columns."""

import random
from collections import Counter
from pathlib import Path

import pytest

from dien_core.errors import UserError
from dien_tables import Tables
from tests.support.tables import (
    HEADER,
    format_json_lines,
    format_times,
    read_error,
    read_rows,
    read_table,
    write_file,
    write_parquet,
)

START = 1_700_000_001
LABELLED = "user_id,item_id,timestamp,clicked"


def format_csv(header, rows):
    return "".join(",".join(map(str, row)) + "\n" for row in [[header], *rows])


def read_impressions(header, rows, select="user_id, clicked", **options):
    return read_rows("impressions", format_csv(header, rows), select=select, **options)


def test_known_users_rows_merge_and_guests_rows_do_not(capsys):
    rows = [(user, "a", START, clicked) for user in ("u", "") for clicked in (0, 0, 1)]
    assert read_impressions(LABELLED, rows) == [("u", True), ("", False), ("", False), ("", True)]
    assert "merged 6 rows into 4 impressions" in capsys.readouterr().err


def test_rows_with_one_impression_id_and_item_merge_at_the_earliest_time():
    rows = [("", "a", START + 9, 1, "r1", 1, 7), ("", "a", START, 0, "r1", 0, 2), ("", "b", START, 0, "r1", "", "")]
    rows += [("u", "a", START, 0, impression_id, 0, 1) for impression_id in ("r2", "r3")]
    select = f"item_id, timestamp // 1000 - {START}, clicked, click_timestamp // 1000 - {START}, converted, position"
    assert read_impressions(f"{LABELLED},impression_id,converted,position", rows, select) == [
        ("a", 0, True, 9, True, 2),
        ("b", 0, False, None, None, None),
        *[("a", 0, False, None, False, 1)] * 2,
    ]


def test_repeats_in_a_daily_log_are_separate_targets_but_are_counted_once():
    with Tables() as tables:
        log = format_csv(LABELLED, [("u", "a", "2024-01-31", clicked) for clicked in (0, 0, 1)])
        assert tables.read("impressions", write_file(log)).rows == 3
        assert tables.db.sql("SELECT clicked FROM counted_impressions").fetchall() == [(True,)]


def test_weighted_rows_are_not_merged_and_zero_weights_are_dropped():
    rows = [("u", "a", START, 0, 9.5), ("u", "a", START, 1, 1), ("u", "b", START, 0, 0), ("u", "c", START, 0, "")]
    for name in ("weight", "Sample Weight"):
        actual = read_impressions(f"{LABELLED},{name}", rows, "clicked, weight")
        assert actual == [(False, 9.5), (True, 1), (False, None)]
    assert "weight '-3' is not a number" in read_error("impressions", f"{LABELLED},weight\nu,a,{START},0,-3\n")


def test_weight_formats_are_parsed_and_ambiguous_ones_rejected():
    rows = [("u", "a", START, 0, f'"{text}"') for text in ("1.2505E+03", "1,250.5", "1.250,5", "1 250,5")]
    assert read_impressions(f"{LABELLED},weight", rows, "weight") == [(1250.5,)] * 4
    assert read_impressions(f"{LABELLED},weight", rows[:1], "weight") == [(1250.5,)]
    assert "'1,250' is not a number" in read_error("impressions", f'{LABELLED},weight\nu,a,{START},0,"1,250"\n')
    assert "impressions is empty" in read_error("impressions", "day,ad,impressions,clicks\n2024-01-31,a,,3\n")


def test_rows_of_totals_become_weighted_rows():
    report = 'Day,Ad ID,Impr.,Clicks,Conversions,CTR\n2024-01-31,a,"1,200",30,2,2.5%\n2024-01-31,b,40,,,\n'
    assert read_rows("impressions", report, select="user_id, item_id, clicked, converted, weight") == [
        ("", "a", True, True, 2),
        ("", "a", True, False, 28),
        ("", "a", False, None, 1170),
        ("", "b", False, None, 40),
    ]
    rows = [("u", "a", START, 1, 4), ("u", "b", START, 3, 2)]  # a click may be reported a day after its impression
    actual = read_impressions(f"{LABELLED},shown", rows, "clicked, weight", column="impressions.impressions=shown")
    assert actual == [(True, 1), (False, 3), (True, 3)]


def test_click_count_without_an_impression_count_names_the_option():
    rows = [("u", "a", START + n, n % 3) for n in range(9)]
    message = read_error("impressions", format_csv("user,ad,ts,clicks", rows))
    assert message.endswith("--column impressions.impressions=COLUMN")
    ambiguous = f"{LABELLED},clicks,impressions\nu,a,{START},1,3,9\n"
    assert "'clicked' and 'clicks' could both be clicked" in read_error("impressions", ambiguous)
    assert read_rows("impressions", ambiguous, select="weight", column="impressions.clicks=clicks") == [(3,), (6,)]


def test_optional_column_name_can_belong_to_a_feature_or_to_text():
    log = f"{LABELLED},weight,position\nu,a,{START},0,250,top\n"
    assert read_rows("impressions", log, ["weight"], select="f0, weight, position") == [("250", None, None)]
    assert read_rows("impressions", log, select="weight", column="impressions.weight=") == [(None,)]
    assert "'top' is not an integer" in read_error("impressions", log, column="impressions.position=position")


def test_label_is_derived_from_an_outcome_time():
    rows = [("u", "a", START + n, time) for n, time in enumerate(("", 0, "NULL", START + 9))]
    assert [row[1] for row in read_impressions("user,ad,ts,click_time", rows)] == [False, False, False, True]


def test_missing_user_column_means_guests_unless_other_tables_have_users():
    log = write_file(f"ad,ts,click\na,{START},1\n", "log")
    assert read_rows("impressions", log, select="user_id") == [("",)]
    with Tables() as tables, pytest.raises(UserError, match="no user_id column"):
        tables.read("events", write_file(format_times(START)))
        tables.read("impressions", log)


@pytest.mark.parametrize(("column", "labels"), [("clicked", (0, 1)), ("event_type", ("impression", "click"))])
def test_separate_click_rows_are_joined_to_their_impressions(column, labels, capsys):
    rng = random.Random(0)
    shown = [(f"u{n % 50}" * (n % 3 > 0), f"a{n % 4}", START + 7 * n, rng.random() < 0.3) for n in range(600)]
    rows = [(*row[:3], labels[0]) for row in shown]
    rows += [(user, item, time + rng.randint(1, 99), labels[1]) for user, item, time, clicked in shown if clicked]
    select = "user_id, item_id, timestamp // 1000, clicked"
    actual = read_impressions(f"user_id,item_id,timestamp,{column}", rng.sample(rows, len(rows)), select)
    assert sorted(row for row in actual if row[0]) == sorted(row for row in shown if row[0])
    assert Counter((row[1], row[3]) for row in actual) == Counter((row[1], row[3]) for row in shown)
    assert "impression_id" in capsys.readouterr().err


def test_conversion_row_of_a_stream_is_joined_to_the_latest_click():
    rows = [("u", "a", START + n, event) for n, event in enumerate(("view", "click", "view", "purchase"))]
    assert read_impressions("user,ad,ts,event", rows, "clicked, converted") == [(True, True), (False, None)]


def test_frequent_repeats_are_not_mistaken_for_click_rows():
    rng = random.Random(0)
    rows = [(f"u{rng.randrange(5)}", "a", START + n, int(rng.random() < 0.1)) for n in range(1000)]
    assert len(read_impressions(LABELLED, rows)) == 1000


@pytest.mark.parametrize(
    ("value", "expected_ms"),
    [
        (24013115, 1706713200000),
        (240131, 1706659200000),
        (2401311530, 1706715000000),
        (240131153005, 1706715005000),
        (20240131153005, 1706715005000),
        (20240131153005250, 1706715005250),
    ],
)
def test_compact_date_error_names_a_format_that_works(value, expected_ms):
    date_format = read_error("events", format_times(value)).rpartition("--date-format ")[2]
    assert read_rows("events", format_times(value), select="timestamp", date_format=date_format) == [(expected_ms,)]


def test_times_in_1970_are_rejected_unless_time_unit_is_set():
    relative_ms = [0, *range(2_000_123, 900_000_000, 9_000_000)]
    assert "start near 1970" in (message := read_error("events", format_times(*relative_ms)))
    assert message.endswith("--time-unit ms")
    actual = read_rows("events", format_times(*relative_ms), select="timestamp", time_unit="ms")
    assert [time for (time,) in actual] == relative_ms
    assert read_error("events", format_times(2_000_123, 30_000_000_000)).endswith("--time-unit ms")
    assert read_rows("events", format_times(19753.5), select="timestamp", time_unit="d") == [(1706702400000,)]


def test_wrapped_times_are_read_or_get_advice_that_works():
    wrapped = ["/Date(1706713200000)/", "/Date(1706713200000+0100)/", "ISODate('2024-01-31T15:00:00Z')"]
    assert read_rows("events", format_times(*wrapped), select="timestamp") == [(1706713200000,)] * 3
    log = format_json_lines([{"user": "u", "ad": "a", "ts": {"$date": 1706713200000}}])
    assert "timestamp=COLUMN.FIELD" in read_error("events", log)
    assert read_rows("events", log, select="timestamp", column="events.timestamp=ts.$date") == [(1706713200000,)]
    assert "--date-format" not in read_error("events", format_times("t=1706713200"))


def test_finer_time_column_is_named(capsys):
    log = "user,ad,date,time_ms\nu,a,{},1706713200123\n"
    assert read_error("events", log.format(20240131)).endswith("--column events.timestamp=time_ms")
    read_rows("events", log.format("2024-01-31"))
    assert "--column events.timestamp=time_ms" in capsys.readouterr().err


def test_dominant_user_id_is_named_with_its_share(capsys):
    log = HEADER + "".join(f"{f'u{n}' if n % 5 == 0 else '9f3a'},a,{START + n}\n" for n in range(500))
    read_rows("events", log)
    assert (
        "'9f3a' has 80% of the events. If it is a placeholder for guests, pass --guest 9f3a" in capsys.readouterr().err
    )
    assert read_rows("events", log, select="user_id", guest="9f3a").count(("",)) == 400


@pytest.mark.parametrize("name", ["event_timestamp", "Event Time", "dt"])
def test_log_time_aliases_date_a_catalogue(name):
    table, rows = read_table("items", f"item_id,{name},price\na,2024-02-01,7\na,2024-01-01,5\n")
    assert table.dated and rows == [("a", "7")]


def test_parquet_files_with_one_schema_share_a_scan_and_errors_name_the_file():
    Path("log").mkdir()
    for n in range(6):
        write_parquet(f"SELECT 'u' AS user_id, {n} AS item_id, {START} AS ts{', 1 AS slot' * (n > 3)}", f"log/{n}")
    table, rows = read_table("pairs", Path("log"), select="item_id")
    assert len(table.scans) == 2 and rows == [(str(n),) for n in range(6)]
    write_parquet(f"SELECT 'u' AS user_id, 1 AS item_id, unnest([{START}, -5]) AS ts", "log/2")
    assert read_error("pairs", Path("log")).startswith("log/2, row 2: ts '-5'")
