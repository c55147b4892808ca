"""Real exports: guests, invalid rows, lists, duplicate rows, and values that other tools corrupted."""

import json
import re
import resource
import shlex
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

from dien_core.errors import UserError
from dien_core.limits import GUEST
from dien_ctr.score_output import check_output
from dien_model.data.logs import require_both_labels
from dien_tables import ReadOptions, Tables, TooFewRows
from tests.support.tables import (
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

DOCS = Path(__file__).parents[3] / "docs"
VALID_ROWS = "".join(f"u{i % 500},a,{1700000000 + i}\n" for i in range(1500))


def read_user_ids(*arguments, **options):
    return [row[0] for row in read_rows(*arguments, **options)]


def read_tables(**contents):
    with Tables() as tables:
        for kind, content in contents.items():
            tables.read(kind, write_file(content, kind))
        return {kind: tables.db.table(kind).fetchall() for kind in contents}


@pytest.mark.parametrize("marker", ["_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/hoodie.properties"])
def test_lakehouse_table_format_is_rejected(marker):
    write_file("{}", f"lake/{marker}")
    write_file(CLEAN, "lake/day=1/part.csv")
    for source in ("lake", "lake/day=1", "lake/*/*.csv"):
        assert re.search("Delta Lake|Iceberg|Hudi", read_error("events", Path(source)))


def test_null_user_ids_become_guests(capsys):
    log = CLEAN + "".join(f"{user},a,1700000000\n" for user in ("", " ", r"\N", "NULL", "(not set)"))
    assert read_user_ids("events", log) == read_user_ids("pairs", log) == ["007", "NA", *[GUEST] * 5]
    assert "5 of 7 events" in capsys.readouterr().err
    frame = pd.DataFrame({"user_id": [11, np.nan], "item_id": "a", "timestamp": 1700000001, "clicked": [0, 1]})
    frame.to_parquet("log")
    assert read_user_ids("impressions", Path("log")) == ["11", GUEST]
    assert read_user_ids("events", format_json_lines([*RECORDS, {"item_id": "a", "timestamp": 1700000000}]))[2] == GUEST
    assert read_rows("users", "user_id,age\nu,1\n\\N,2\n,3\n") == [("u", "1")]
    assert "every user_id is empty" in read_error("events", HEADER + ",a,1700000001\n")


def test_placeholder_is_detected_by_name_and_row_count():
    def format_log(user, times):
        return HEADER + VALID_ROWS + f"{user},a,1700000000\n" * times

    assert (
        read_user_ids("events", format_log("-1", 200)).count(GUEST)
        == read_user_ids("events", format_log("Guest", 200)).count(GUEST)
        == 200
    )
    assert GUEST not in read_user_ids("events", format_log("0", 8)) + read_user_ids(
        "events", format_log("keen", 200)
    ) + read_user_ids("pairs", format_log("0", 200))
    assert GUEST not in read_user_ids("events", format_log("0", 200), guest=[""])
    assert read_user_ids("events", format_log("kiosk", 2), guest=["kiosk"]).count(GUEST) == 2
    shown = format_log("0", 200).replace("\n", ",1\n").replace("timestamp,1", "timestamp,clicked")
    actual = read_tables(events=format_log("0", 2), impressions=shown, pairs=format_log("0", 1))
    assert [[row[0] for row in table].count(GUEST) for table in actual.values()] == [2, 200, 1]


@pytest.mark.parametrize("bad", ["u,a,-5", "u,,1700000000", "u,a", "u,a,1700000000,b,c,d", "u,a,soon"])
def test_invalid_rows_below_the_threshold_are_skipped(bad, capsys):
    log = HEADER + VALID_ROWS + f"{bad}\n" + "v,b,1700000000\n"
    with Tables() as tables:
        assert tables.read("events", write_file(log)).rows == 1501
        assert tables.db.sql("SELECT rowid FROM events WHERE user_id = 'v'").fetchall() == [(1500,)]
    assert re.match("Skipped 1 of 1,502 events .* table, line 1502: ", capsys.readouterr().err)
    assert "line 1502" in read_error("events", log, bad_rows=0)
    assert "line 1502" in read_error("pairs", log)


def test_truncated_file_is_rejected_regardless_of_size():
    assert len(read_rows("events", HEADER + VALID_ROWS + "u,a,-5\n")) == 1500
    for ending in ("u,a", "u,a\n", "u,a,", "u,a,2023-11-", "u,a,17000"):
        assert "line 1502" in read_error("events", HEADER + VALID_ROWS + ending)
    lines = format_json_lines(RECORDS * 750)
    assert len(read_rows("events", lines + '{"user_id": "u", "it\n' + lines)) == 3000
    assert "record 1501: Malformed JSON" in read_error("events", lines + '{"user_id": "u", "it')
    assert "truncated" in read_error("events", json.dumps(RECORDS * 750, indent=1)[:-9])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "gb18030"])
def test_encoding_option_decodes_text(encoding):
    for text in (CLEAN, "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)):
        assert read_rows("events", text.encode(encoding), encoding=encoding) == ROWS
        assert "--encoding" in read_error("events", text.encode(encoding))
    with pytest.raises(UserError, match="no such encoding"):
        ReadOptions(encoding="hex")


def test_float_ids_in_one_file_are_rejected():
    write_file(HEADER + "11,a,1700000000\n", "log/1.csv")
    for others in ("12.0,a,1700000000\n,a,1700000000\n", "11.0,a,1700000000\nx,a,1700000000\n"):
        write_file(HEADER + others, "log/2.csv")
        assert "user_ids end in .0" in read_error("events", Path("log"))
    assert read_user_ids("events", HEADER + "1.0,a,1700000001\n1.1,a,1700000001\n") == ["1.0", "1.1"]


def test_float32_timestamps_are_rejected():
    assert "rounded" in read_error(
        "events", write_parquet("SELECT 1 AS user_id, 1 AS item_id, 1700000001::FLOAT AS ts")
    )
    for unit in (1, 1000):
        assert "rounded" in read_error(
            "events", format_times(*(int(np.float32((1.7e9 + 500 * i) * unit)) for i in range(9)))
        )
    assert len(read_rows("events", format_times(*(f"2024-01-{day}" for day in range(10, 20))))) == 10


def test_compact_dates_mixed_with_unix_times_are_rejected():
    assert "--date-format %Y%m%d" in read_error("events", format_times(20240131, 1700000000))


def test_stray_quotes_do_not_merge_rows():
    items = 'item_id,kind,note\na,x,"big\nb,y,plain\nc,x,12"\nd,y,plain\n'
    assert [row[2] for row in read_rows("items", items.replace(",", "\t"))] == ['"big', "plain", '12"', "plain"]
    assert "line 2: a quote opens" in read_error("items", items)
    assert read_rows("items", 'item_id\tnote\na\t"two\nlines"\n') == [("a", "two lines")]


def test_repeated_catalogue_rows_merge(capsys):
    table, actual = read_table("items", "Unnamed: 0,id,maker,size,tag\n0,cap,acme,S,\n1,cap,,M,new\n2,mug,zen,L,\n")
    assert (list(table.features), actual) == (["maker", "tag"], [("cap", "acme", "new"), ("mug", "zen", None)])
    message = capsys.readouterr().err
    assert "dropped column 'size'" in message and "unused columns 'unnamed: 0'; to keep row numbers" in message
    actual = read_rows("items", "item_id,price\n0,5\n" + "".join(f"{i},{i}\n" for i in range(2000)))
    assert len(actual) == 2000 and actual[:2] == [("0", None), ("1", "1")]


def test_list_path_gives_one_row_per_element(capsys):
    listed = [{"aid": 7, "ts": 1700000000, "type": "view"}, {"aid": 8, "ts": 1700000050, "type": "cart"}]
    sessions = [{"who": {"id": "u"}, "cart": {"events": events}} for events in ([], listed)]
    paths = {"action": "cart.events.type", "item_id": "cart.events.aid", "timestamp": "cart.events.ts"}
    column = ["events.user_id=who.id", *(f"events.{ours}={theirs}" for ours, theirs in paths.items())]
    pd.DataFrame(sessions).to_parquet("typed")
    for source in (format_json_lines(sessions), Path("typed")):
        actual = read_rows("events", source, ["action"], column=column)
        assert actual == [("u", "7", 1700000000000, "view"), ("u", "8", 1700000050000, "cart")]
        [message] = capsys.readouterr().err.splitlines()
        assert "skipped 1 records with an empty list" in message
    basket = format_json_lines([{"user": "u", "ts": 1700000001, "skus": ["a", "b"]}])
    assert read_rows("events", basket, column=["events.item_id=skus"]) == [
        ("u", "a", 1700000001000),
        ("u", "b", 1700000001000),
    ]
    assert "no column 'skus.id'" in read_error("events", CLEAN, column=["events.item_id=skus.id"])


def test_nested_feature_path_adds_no_rows():
    item = {"id": "a", "tags": [{"it's": "x"}, {"it's": "y"}], "details": {"brand": "acme"}}
    column = ["items.tag=tags.it's", "items.brand=details.brand"]
    assert read_rows("items", format_json_lines([item]), column=column) == [("a", "x|y", "acme")]


def test_documented_query_unpacks_packed_impressions():
    write_file("USER_ID,ITEM_ID,TIMESTAMP,IMPRESSION\n01,y,1700000000,x|y\n01,,1700000060,z\n", "packed.csv")
    exec(re.search(r"```python\n(.*?)```", (DOCS / "tables.md").read_text(), re.S)[1])
    actual = sorted(
        (user, item, clicked) for user, item, _, clicked, *_ in read_rows("impressions", Path("impressions.parquet"))
    )
    assert actual == [("01", "x", False), ("01", "y", True), ("01", "z", False)]


@pytest.mark.parametrize("name", ["log.csv.zst", "log.json.zst"])
def test_zstd_is_read_and_truncation_is_detected(name):
    duckdb.execute(f"""COPY (SELECT 'é,"' || hash(range) AS user_id, 'a' AS item_id, 1700000001 AS ts FROM range(20000))
        TO '{name}' (COMPRESSION zstd)""")
    packed = Path(name).read_bytes()
    actual = read_user_ids("events", packed * 2)
    assert len(actual) == 40000 and actual[0].startswith('é,"')
    for size in (len(packed) // 2, len(packed) - 1):
        assert "truncated" in read_error("events", packed[:size])


def test_space_is_the_separator_only_without_other_separators():
    assert read_rows("events", CLEAN.replace(",", " ")) == ROWS
    assert read_rows("items", "item id\nred cap\n") == [("red cap",)]


def test_ids_without_leading_zeros_are_rejected_and_new_ids_are_accepted():
    def format_log(user, item, ids=range(30)):
        return HEADER + "".join(f"{user.format(i)},{item.format(i)},1700000000\n" for i in ids)

    events = format_log("{:02}", "{:02}")
    for pairs in (format_log("{}", "{:02}"), format_log("{:02}", "{}", [7])):
        with pytest.raises(UserError, match=r"^pairs: .* only with leading zeros"):
            read_tables(events=events, pairs=pairs)
    with pytest.raises(UserError, match="pairs does not match events"):
        read_tables(events=events, pairs=format_log("U{}", "I{}"))
    read_tables(events=events, pairs=format_log("new{}", "{:02}"))
    read_tables(events=events, pairs=format_log("new{}", "ad{}", [1, 2]))
    read_tables(
        events=events,
        items=format_log("", "{:02}") + format_log("", "ad{}")[len(HEADER) :],
        pairs=format_log("new{}", "ad{}"),
    )


def test_check_output_rejects_an_input_path():
    write_file(CLEAN, "logs/day.csv")
    Path("link.csv").symlink_to("logs/day.csv")
    for out, source in [("./logs/day.csv", "logs/*.csv"), ("link.csv", Path("logs/day.csv")), ("logs/new.csv", "logs")]:
        with pytest.raises(UserError, match=r"^--out .* overlaps the input"):
            check_output(out, [None, pd.DataFrame(), source])
    check_output("logs/new.csv", ["logs/day.csv"])


def test_full_temporary_disk_error_names_tmpdir():
    write_parquet("SELECT hash(range) AS user_id, 1 AS item_id, 1700000001 AS ts FROM range(200000)")
    code = "from dien_tables import Tables\nwith Tables() as tables: tables.read('events', 'table.parquet')"
    done = subprocess.run(
        [sys.executable, "-c", code],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert re.search("UserError: There is no space left in .* set TMPDIR", done.stderr.splitlines()[-1])


def test_files_may_lack_features_or_rows():
    Path("log").mkdir()
    fixed = "'a' AS item_id, 1700000001 AS timestamp, false AS clicked"
    write_parquet(f"SELECT 'u' AS user_id, {fixed}", "log/1")
    write_parquet("SELECT 1 AS other LIMIT 0", "log/2")
    write_parquet(f"SELECT NULL AS user_id, {fixed}, 'top' AS slot, 2 AS position", "log/3")
    with Tables() as tables:
        table = tables.read("impressions", "log", ["slot"], optional=["ctr", "position"])
        assert list(table.features) == ["slot", "position"]
        assert tables.db.sql("SELECT user_id, f0, f1 FROM impressions").fetchall() == [
            ("u", None, None),
            ("", "top", "2"),
        ]
        with pytest.raises(TooFewRows, match="no impression is clicked"):
            require_both_labels(tables.db, table)
        with pytest.raises(TooFewRows, match="no rows"):
            tables.read("impressions", "log/2")
    assert "no device column" in read_error("impressions", Path("log"), ["device"])


def test_blank_item_id_is_valid_with_an_event_field():
    log = "user_id,item_id,timestamp,brand\nu,,1700000001,acme\n"
    assert read_rows("events", log, ["brand"]) == [("u", "", 1700000001000, "acme")]
    assert "item_id is empty" in read_error("events", log + "u,,1700000001,\n", ["brand"])


def test_documented_taobao_command_skips_negative_times():
    command = re.search(r"dien train --events UserBehavior.csv[^`]*", (DOCS / "datasets.md").read_text())[0]
    words = shlex.split(command)
    header, fields = (words[words.index(option) + 1] for option in ("--header", "--event-fields"))
    log = "".join(f"{i},2,3,pv,{-1586903608 if i == 7 else 1511544070 + i}\n" for i in range(1, 2001))
    actual = read_rows("events", log, fields.split(","), header=[header])
    assert len(actual) == 1999 and actual[0] == ("1", "2", 1511544071000, "pv", "3")


VECTOR = [0.5, -1.0, 2.0, 0.25]
WITH_VECTORS = {
    "frame": pd.DataFrame({"id": ["a", "b", "c"], "emb": [np.float32(VECTOR), None, np.full(4, np.nan, np.float32)]}),
    "json": format_json_lines([{"id": "a", "emb": VECTOR}, {"id": "b"}, {"id": "c", "emb": []}]),
    "list": f'id,emb\na,"{VECTOR}"\nb,\nc,[]\na,\n',
    "numpy": 'id,emb\na,"[ 0.5  -1.\n  2.    0.25]"\nb,\nc,\n',
    "postgres": 'id,emb\na,"{0.5,-1,2,2.5e-1}"\nb,\nc,\n',
    "recbole": "id:token\temb:float_seq\na\t0.5 -1 2 0.25\nb\t\nc\t\n",
}


@pytest.mark.parametrize("name", WITH_VECTORS)
def test_vector_columns_are_parsed_as_floats(name):
    source = WITH_VECTORS[name]
    with Tables() as tables:
        table = tables.read("users", write_file(source) if isinstance(source, str) else source)
        assert (table.features, table.vectors) == ({}, {"emb": "v0"})
        assert tables.db.table("users").fetchall() == [("a", VECTOR), ("b", None), ("c", None)]


def test_other_lists_are_features_and_vector_lengths_must_match():
    items = [{"id": n, "codes": [1, 2, 3, 4], "sizes": [7.5] * n, "words": "a b c 0.5"} for n in (4, 5)]
    assert list(read_table("items", format_json_lines(items))[0].features) == ["codes", "sizes", "words"]
    items = [{"id": n, "emb": VECTOR * (1 + (n == 30))} for n in range(31)]
    assert "'0' has 4 numbers and '30' has 8" in read_error("items", format_json_lines(items))


def test_dated_catalogue_keeps_latest_rows_and_history():
    items = "item_id,price,Valid From\na,7,2024-02-01\nb,1,\na,5,2024-01-01\na,,2024-02-01\n"
    with Tables() as tables:
        table = tables.read("items", write_file(items))
        assert (table.rows, table.features) == (2, {"price": "f0"})
        assert tables.db.table("items").fetchall() == [("a", "7"), ("b", "1")]
        dated = [("a", 1706745600000, "7"), ("b", 0, "1"), ("a", 1704067200000, "5")]
        assert tables.db.table(table.dated).fetchall() == dated
    renamed = items.replace("Valid From", "since")
    assert read_rows("items", renamed, column=["items.timestamp=since"]) == [("a", "7"), ("b", "1")]
    assert "valid from 'soon' is not a time" in read_error("items", items + "b,2,soon\n")
    assert read_table("items", "item_id,date\na,2024-01-01\nb,2024-01-02\n")[0].dated is None
