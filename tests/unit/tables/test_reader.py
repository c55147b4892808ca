"""The table reader: equivalent formats give the same rows, and each error names its cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import threading
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import duckdb
import numpy as np
import pytest

from dien_core.errors import UserError
from dien_ctr.score_output import write_scores
from dien_tables import ReadOptions, Tables, insertion
from tests.support.tables import (
    BODY,
    CLEAN,
    HEADER,
    RECORDS,
    ROWS,
    format_json_lines,
    format_times,
    read_error,
    read_rows,
    read_table,
    write_file,
    write_parquet,
)

EQUIVALENT_EVENTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "pipes": CLEAN.replace(",", "|"),
    "colons": CLEAN.replace(",", "::"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": HEADER + BODY.replace("\n", "\r\n"),
    "blank rows": "\n" + HEADER + "\n  \n" + BODY + ",,\n\n",
    "title": "Clicks, May\n\n" + CLEAN,
    "padded title": "Clicks,,\n,,\n" + CLEAN,
    "comment": "# by a, b, c and d\n" + CLEAN,
    "spaces": CLEAN.replace(",", " , "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "repeated header": HEADER + BODY.replace("\n", "\n" + HEADER),
    "words": "User ID,Item-Id, TimeStamp \n" + BODY,
    "other names": "userId,ad_id,time_stamp\n" + BODY,
    "recbole": "user_id:token,item_id:token,timestamp:float\n" + BODY,
    "xz": lzma.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "gzip": gzip.compress(CLEAN.encode()),
    "json lines": format_json_lines(RECORDS),
    "json lines of old Macs": format_json_lines(RECORDS).replace("\n", "\r"),
    "json array": json.dumps(RECORDS, indent=2),
    "gzipped json": gzip.compress(format_json_lines(RECORDS).encode()),
    "python literals": "\n".join(map(repr, RECORDS)),
}


@pytest.mark.parametrize("name", EQUIVALENT_EVENTS)
def test_format_variants_give_the_same_rows(name):
    assert read_rows("events", EQUIVALENT_EVENTS[name]) == ROWS


INVALID_EVENTS = {
    "line 4: expected 3 fields but found 2": CLEAN + "u,a",
    "line 4: expected 3 fields but found 4": CLEAN + "u,a,1700000000,b\n",
    "line 4: a quote is opened": CLEAN + '"u,a,1700000000\n' + BODY,
    "line 4: the last timestamp, '170000'": CLEAN + "u,a,170000",
    "line 6: item_id is empty": CLEAN + "\n\nu,,1700000000\n",
    "line 4: item_id is empty": 'user_id,item_id,timestamp,note\nu,a,1,"two\nlines"\nu,,2,\n',
    "line 4: user_id '1.2E+15' was saved as a rounded number": CLEAN + "1.2E+15,a,1700000000\n",
    "line 4: user_id 'a\\tb' contains a control character": CLEAN + "a\tb,a,1700000000\n",
    "is longer than 256 characters": CLEAN + "u" * 257 + ",a,1700000000\n",
    "user_ids end in .0": HEADER + "1.0,a,1700000001\n2.0,a,1700000002\n",
    "record 3: timestamp is empty": format_json_lines([*RECORDS, {"user_id": "u", "item_id": "a"}]),
    "record 1: user_id '[1]' is not an id": format_json_lines([RECORDS[0] | {"user_id": [1]}]),
    "Malformed JSON": format_json_lines(RECORDS)[:-9],
    "is neither JSON nor a Python literal": "{'user_id': open('x')}",
    "--column events.user_id=COLUMN": "who,item_id,timestamp\n" + BODY,
    "--header events=": BODY,
    "'ad_id' and 'product_id' could both be item_id": "user,ad_id,product_id,ts\nu,a,b,1\n",
    "there are no rows": HEADER,
    "table: there are no rows": "",
    "not UTF-8": CLEAN.encode("latin-1"),
    "Excel workbook": b"PK\x03\x04....",
    "truncated": gzip.compress(CLEAN.encode())[:-12],
    "line 2: timestamp '03/04/2024' may have the day or the month first": format_times("03/04/2024"),
    "has the day first, but": format_times("25/04/2024", "04/25/2024"),
    "'03/04/24' is not a time": format_times("03/04/24"),
    "'2024-02-30' is not a time": format_times("2024-02-30"),
    "'-5' is not a time": format_times(-5),
    "'20240131120000' is not a time": format_times(20240131120000),
    "'1.7E+12' was saved as a rounded number": format_times("1.7E+12"),
    "--date-format %Y%m%d": format_times(20240131, 20240201),
    "spreadsheet's day numbers": format_times(45321, 45322.5),
}


@pytest.mark.parametrize("expected", INVALID_EVENTS)
def test_errors_name_the_file_and_the_cause(expected):
    actual = read_error("events", INVALID_EVENTS[expected])
    assert actual.startswith("table") and expected in actual


def test_common_time_formats_parse_to_the_same_timestamp():
    formats = [
        *(1706713200, 1706713200000, 1706713200000000, 1706713200000000000, "1706713200.0", "1.706713200e9"),
        *("2024-01-31T15:00:00Z", "2024-01-31 15:00", "2024-01-31T20:30:00+05:30", "2024/01/31 15:00:00"),
        *("2024-01-31 10:00:00 -0500", "2024-01-31 15:00:00 UTC", "2024-01-31 16:00:00 Europe/Paris"),
        *(
            "31 Jan 2024 15:00",
            "January 31, 2024 3:00 PM",
            "Wed, 31 Jan 2024 15:00:00 GMT",
            "31.01.2024 15:00",
        ),
    ]
    assert [row[2] for row in read_rows("events", format_times(*formats))] == [1706713200000] * len(formats)
    fractions = format_times("1706713200.123", "2024-01-31T15:00:00.1239Z")
    assert [row[2] for row in read_rows("events", fractions)] == [1706713200123] * 2


def test_day_month_order_is_inferred_or_set_by_date_format():
    april_3, march_4 = 1712102400000, 1709510400000
    assert read_rows("events", format_times("03/04/2024", "25/04/2024"))[0][2] == april_3
    assert read_rows("events", format_times("03/04/2024", "4/25/2024"))[0][2] == march_4
    assert read_rows("events", format_times("03/04/24"), date_format="%d/%m/%y")[0][2] == april_3
    assert read_rows("events", format_times(20240403), date_format="%Y%m%d")[0][2] == april_3
    assert read_rows("events", CLEAN, date_format="%Y%m%d") == ROWS
    assert "does not match --date-format" in read_error("events", format_times(20241345), date_format="%Y%m%d")
    assert "not a strptime format" in read_error("events", CLEAN, date_format="%Q")


def test_typed_ids_and_times_match_their_text():
    typed = write_parquet("""SELECT 12345678901234567890::DECIMAL(20, 0) AS user_id, 42::DOUBLE AS item_id,
        '2023-11-14 23:13:20+01'::TIMESTAMPTZ AS timestamp""")
    record = {"user_id": 12345678901234567890, "item_id": 42.0, "timestamp": 1700000000}
    expected = [("12345678901234567890", "42", 1700000000000)]
    assert read_rows("events", typed) == read_rows("events", format_json_lines([record])) == expected
    assert "row 1: item_id '1.2e+17' was saved" in read_error("items", write_parquet("SELECT 1.2e17 AS item_id"))


def test_files_are_read_in_natural_order_with_their_own_headers():
    write_file("timestamp,item_id,user_id\n1700000060,é,NA\n", "it's [a] log/part-10.csv")
    write_file(HEADER + "007,a,1700000000\n", "it's [a] log/part-2.csv")
    write_file("", "it's [a] log/part-3.csv")
    write_file("done", "it's [a] log/_SUCCESS")
    assert read_rows("events", Path("it's [a] log")) == read_rows("events", Path("*/part-*.csv")) == ROWS
    assert "no such file" in read_error("events", Path("*.tsv"))


def test_hive_partition_directory_becomes_a_column():
    Path("items/shop=007").mkdir(parents=True)
    write_parquet("SELECT 'a' AS item_id", "items/shop=007/0.parquet")
    assert read_rows("items", Path("items")) == [("a", "007")]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe_is_read():
    os.mkfifo("pipe")
    threading.Thread(target=write_file, args=(CLEAN, "pipe"), daemon=True).start()
    assert read_rows("events", Path("pipe")) == ROWS


def test_column_and_header_options_map_columns():
    assert read_rows("events", "who,item_id,timestamp\n" + BODY, column=["events.user_id=Who"]) == ROWS
    header = ["events=user_id,item_id,timestamp"]
    assert read_rows("events", BODY, header=header) == read_rows("events", CLEAN, header=header) == ROWS
    assert "the first row has 4" in read_error("events", "u,a,5,1700000000\n", header=header)
    assert "the first row has 2" in read_error("items", "a,b\n", header=["items=item_id"])
    assert "no column 'who'" in read_error("events", CLEAN, column=["events.user_id=who"])
    for options in ({"column": ["user_id=who"]}, {"header": ["user_id,item_id"]}):
        with pytest.raises(UserError, match="TABLE is one of"):
            ReadOptions(**options)


def test_movielens_titles_keep_their_commas_and_quotes():
    movies = '1::Heist, The (1999)::Crime|Drama\n2::"Up": A Tale (2001)::Comedy\n'
    assert read_rows("items", movies, header=["items=item_id,title,genres"]) == [
        ("1", "Heist, The (1999)", "Crime|Drama"),
        ("2", '"Up": A Tale (2001)', "Comedy"),
    ]


def test_logs_keep_only_the_named_features():
    shown = "user,time_stamp,adgroup_id,pid,nonclk,clk\nu,1700000005,a,top,1,0\nu,1700000005,a,,0,TRUE\n"
    table, actual = read_table("impressions", shown, ["pid"])
    assert [row[:5] for row in actual] == [("u", "a", 1700000005000, True, "top")]
    assert table.features == {"pid": "f0"}
    assert "no slot column" in read_error("impressions", shown, ["slot"])
    assert "cannot also be clicked" in read_error("impressions", shown, ["clicked"])
    assert "clk '2' is not a label" in read_error("impressions", shown.replace("TRUE", "2"))


def test_item_id_column_is_optional_with_event_fields():
    log = "user,time_stamp,btag,cate\nu,1700000005,pv,9\nu,1700000005,pv,9\n"
    assert read_rows("events", log, ["action", "category"]) == [("u", "", 1700000005000, "pv", "9")] * 2
    assert "no item_id column" in read_error("events", log, ["action"])


def test_catalogue_features_become_text():
    first = {
        "id": "a",
        " Tags ": ["x", None, "y\tz\xa0!"],
        "new": True,
        "price": 1e-7,
        "note": " ",
        "big": 1e20,
    }
    unusable = {"rank": {"Toys": 3}, "blurb": "x" * 1025}
    table, actual = read_table(
        "items", format_json_lines([first | unusable, {"id": "b", "paths": [["A", "B"], ["C"]]}])
    )
    assert [dict(zip(table.features, row[1:], strict=True)) for row in actual] == [
        {
            "tags": "x|y z !",
            "new": "true",
            "price": "0.0000001",
            "note": None,
            "big": f"{10**20}.0",
            "paths": None,
        },
        dict.fromkeys(table.features) | {"paths": "B"},
    ]
    assert not {"rank", "blurb"} & table.features.keys()
    typed = write_parquet("SELECT 1 AS item_id, [1, 2], true, 0.1::FLOAT, 'nan'::DOUBLE, {'a': 1}, 170::DOUBLE")
    assert read_rows("items", typed) == [("1", "1|2", "true", "0.1", None, "170.0")]
    assert read_rows("items", "item_id:token\tclass:token_seq\n1\tWar Drama\n") == [("1", "War|Drama")]


def test_catalogue_columns_can_be_renamed_or_ignored():
    items = 'item_id,title,cate_id,Maker,"x""; DROP TABLE items"\na,T,9,m,x\n'
    table, actual = read_table("items", items, column=["items.title=", "items.brand=maker"])
    assert list(table.features) == ["category", "brand", 'x"; drop table items']
    assert actual == [("a", "9", "m", "x")]
    assert "two columns are named 'size'" in read_error("items", "item_id,size,Size\na,1,2\n")


def test_data_row_is_not_detected_as_header():
    assert "no item_id column among 'code', 'type'" in read_error("items", "code,type\na,item\nb,item\n")


def test_decimal_commas_and_thousands_separators_are_normalized():
    items = "item_id;eu;us;text\na;1.234,5;1,234.5;1,2,3\nb;7;8;x\n"
    assert read_rows("items", items) == [("a", "1234.5", "1234.5", "1,2,3"), ("b", "7", "8", "x")]
    assert "decimals or thousands" in read_error("items", "item_id;price\na;1,234\n")


def test_duplicate_catalogue_rows_merge_and_total_row_is_rejected():
    assert read_rows("users", "user_id,age\nb,1\na,\nb,1\n") == [("b", "1"), ("a", None)]
    assert "last row holds totals" in read_error("users", "user_id,age\nb,1\na,2\nTotal,3\n")


@pytest.mark.parametrize("order", [("events", "items"), ("items", "events")])
def test_items_with_low_id_overlap_are_rejected(order):
    def read_events_and_items(logged, listed):
        write_file(HEADER + "".join(f"u,{item},1700000001\n" for item in logged), "events")
        write_file("item_id\n" + "".join(f"{item}\n" for item in listed), "items")
        with Tables() as tables:
            return [tables.read(kind, kind) for kind in order]

    read_events_and_items(range(3), range(500))
    read_events_and_items(range(500), range(3))
    with pytest.raises(UserError, match=r"items does not match events: only 1 .* '0', .* '000', '001'"):
        read_events_and_items([f"{i:03}" for i in range(101)], range(101))


def score_pairs(source, ctr, out):
    with Tables() as tables:
        write_scores(tables.db, tables.read("pairs", source), np.float32(ctr), Path(out))


def test_write_scores_preserves_input_text():
    pairs = "Title\nUser;ad_id;CTR;Date;=note\n007;-abc;9;2024-01-31;=1+1\n\n"
    pairs += "u;a,b;9;1700000000;\nu;@a(1);9;1700000000.0;-5\n"
    score_pairs(write_file(pairs), [0.1, 1 / 3, 1e-9], "new/scores.csv")
    assert Path("new/scores.csv").read_text().splitlines() == [
        "User,ad_id,Date,'=note,ctr",
        "007,-abc,2024-01-31,'=1+1,0.1",
        'u,"a,b",1700000000,,0.33333334',
        "u,'@a(1),1700000000.0,-5,1e-09",
    ]
    assert [path.name for path in Path("new").iterdir()] == ["scores.csv"]
    with pytest.raises(UserError, match="--out"):
        score_pairs("table", [0, 0, 0], "new")


def test_write_scores_preserves_order_and_types_across_files():
    for part, ids in enumerate(["range(259000)", "range(259000, 260000)"]):
        write_parquet(f"SELECT range AS user_id, '=a' AS item_id, 1700000001 AS timestamp FROM {ids}", f"{part}.pq")
    with Tables() as tables:
        tables.read("pairs", "*.pq")
        assert not tables.db.sql("FROM pairs WHERE user_id::INTEGER <> rowid").fetchall()
    score_pairs("*.pq", np.arange(260_000), "scores.parquet")
    scores = duckdb.read_parquet("scores.parquet").fetchnumpy()
    assert scores["ctr"].dtype == np.float32 and scores["item_id"][0] == "=a"
    assert np.array_equal(scores["user_id"], np.arange(260_000))
    assert np.array_equal(scores["ctr"], np.arange(260_000))


def test_temporary_directory_is_removed_on_exit():
    with Tables() as tables:
        [(path,)] = tables.db.sql("SELECT path FROM duckdb_databases() WHERE path NOTNULL").fetchall()
    assert not Path(path).parent.exists()


# With the last two seeds, DuckDB's sniffer picks the wrong separator.
@pytest.mark.parametrize("seed", [*range(6), 61, 331])
def test_random_logs_round_trip_in_random_formats(seed):
    rng = random.Random(seed)

    def make_word():
        return rng.choice("0aé中#'\"") + "".join(rng.choices("07aZ ,;|'\"\\é😀", k=rng.randrange(6))) + "x"

    def format_time(time):
        zone = rng.choice([UTC, timezone(timedelta(minutes=rng.randrange(-720, 720, 15)))])
        moment = datetime.fromtimestamp(0, zone) + timedelta(milliseconds=time)
        return rng.choice([time, f"{time / 1000:.3f}", moment.isoformat(rng.choice("T "))])

    expected = [
        (make_word(), make_word(), rng.randrange(10**12, 2 * 10**12), make_word()) for _ in range(rng.randint(1, 40))
    ]
    names = ["user_id", "item_id", "timestamp", "action"]
    records = [dict(zip(names, (u, i, format_time(t), a), strict=True)) for u, i, t, a in expected]
    text = io.StringIO()
    writer = csv.DictWriter(
        text,
        rng.sample(names, 4),
        delimiter=rng.choice(",;\t|"),
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    writer.writeheader()
    writer.writerows(records)
    assert read_rows("events", text.getvalue(), ["action"]) == expected
    assert read_rows("events", format_json_lines(records), ["action"]) == expected


def test_directory_is_read_again_when_its_files_are_merged_during_the_read(monkeypatch):
    insert_rows, query = insertion.insert_rows, "SELECT 'u' user_id, 'a' item_id, 1700000000 + range AS timestamp FROM"
    Path("log").mkdir()
    parts = [write_parquet(f"{query} range({n}, {n + 1})", f"log/{n}.parquet") for n in range(2)]

    def merge_then_insert(*arguments):
        if parts[0].exists():
            write_parquet(f"{query} range(2)", "log/merged.parquet")
            for part in parts:
                part.unlink()
        return insert_rows(*arguments)

    monkeypatch.setattr(insertion, "insert_rows", merge_then_insert)
    assert read_rows("events", Path("log")) == [("u", "a", 1700000000000), ("u", "a", 1700000001000)]
