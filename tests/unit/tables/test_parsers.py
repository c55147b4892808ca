"""Ids and times parse identically in files (SQL) and in requests (Python)."""

import json
import random
import re
import sys
from datetime import UTC, datetime, timedelta, timezone

import pytest
from pydantic import TypeAdapter, ValidationError

from dien_core.errors import UserError
from dien_core.ids import WHITESPACE, Id
from dien_core.limits import END_OF_TIME
from dien_core.timestamps import CLOCKS, COMPACT_DATES, DATES, Timestamp
from dien_tables import ReadOptions, Tables
from dien_tables.scan import Column
from dien_tables.times import build_time_sql
from dien_tables.values import ROUNDED_ID, build_id_parser


def parse_with_pydantic(kind, values):
    adapter = TypeAdapter(kind)

    def parse_value(value):
        try:
            return adapter.validate_json(json.dumps(value), strict=True)
        except ValidationError:
            return None

    return [parse_value(value) for value in values]


def parse_with_sql(build_sql, values, type_):
    cells = [json.dumps(value) if type_ == "JSON" else str(value) for value in values]
    with Tables() as tables:
        tables.db.execute(f"CREATE TABLE cells AS SELECT unnest(?)::{type_} AS c0", [cells])
        return [
            value
            for (value,) in tables.db.execute(f"SELECT {build_sql(Column('', 'c0', type_))} FROM cells").fetchall()
        ]


def find_differences(values, sent, stored):
    assert 0.1 < sent.count(None) / len(sent) < 0.9
    return [each for each in zip(values, sent, stored, strict=True) if each[1] != each[2]]


def test_whitespace_constant_matches_pydantic():
    characters = [chr(code) for code in range(sys.maxunicode) if chr(code).isspace() or code < 256]
    stripped = parse_with_pydantic(Id, [f"a{character}" for character in characters])
    assert "".join(c for c, id_ in zip(characters, stripped, strict=True) if id_ == "a") == WHITESPACE


@pytest.mark.parametrize("type_", ["VARCHAR", "JSON"])
def test_sql_and_python_parse_ids_identically(type_):
    rng = random.Random(0)
    alphabet = [*WHITESPACE, *"\0\x1c\x1f\x7f\u200b\ufeff\u0301", *"0017aZ-_.+é中😀'\"\\" * 3]
    values = ["".join(rng.choices(alphabet, k=rng.randrange(6))) for _ in range(4000)]
    values += [" " * pad + letter * size for pad in (0, 3) for letter in "aé😀" for size in (256, 257)]
    values += [rng.randrange(-(10**digits), 10**digits) for digits in range(1, 40)]
    if type_ == "JSON":
        values += [None, [1], {"a": 1}, True]
    assert not any(re.fullmatch(ROUNDED_ID, str(value)) for value in values)  # only files are checked for rounding
    stored = parse_with_sql(lambda column: build_id_parser(column).sql, values, type_)
    assert not find_differences(values, parse_with_pydantic(Id, values), stored)


def make_random_time(rng):
    micros = rng.randrange(10**10, rng.choice([2 * 10**15, 2 * 10**15, 2 * 10**16]))
    moment = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=micros)
    moment = moment.astimezone(timezone(timedelta(minutes=rng.randrange(-720, 720, 15))))
    number = rng.choice([micros // 10**6, micros // 1000, micros, micros * 1000, micros / 1e6, micros / 1e3])
    date = rng.choice([*DATES, "%Y-%m-%d", "%Y/%m/%d", "%Y.%-m.%-d", "%B %-d, %Y", "%a, %d %b %Y"])
    clock = rng.choice([*CLOCKS, "T%H:%M:%S.%f", "T%H:%M:%S,%f", "T%H:%M:%S", " %-H:%M", " 24:00:00", " %H:%M:60"])
    zone = rng.choice(["", "", "", "Z", " UTC", "%z", " %z", "-03", "+05:30", " EST", " Mars/Base"])
    formatted = moment.strftime(rng.choice([date + clock + zone] * 5 + ["%Y%m%dT%H%M%S" + zone, "%G-W%V-%u"]))
    value = rng.choice([number, -number, str(number), f"{number:.{rng.randrange(12)}e}", *[formatted] * 8])
    if isinstance(value, str) and rng.random() < 0.4:
        at = rng.randrange(len(value) + 1)
        value = value[:at] + rng.choice(["", *" 0139-:.T٣\u2028\t"]) + value[at + rng.randrange(2) :]
    return value


@pytest.mark.parametrize("type_", ["VARCHAR", "JSON"])
def test_sql_and_python_parse_times_identically(type_):
    rng = random.Random(0)
    values = [make_random_time(rng) for _ in range(3000)]
    values += [limit + step for limit in (0, 10**11, 10**13, 10**15, 10**16, 10**18, 2**63) for step in (-1, 0)]
    values += ["/Date(1741000000000+0100)/", "/Date(-5)/", "ISODate('2024-01-31T15:00:00Z')", "Date(1741000000000)"]
    values += [f"2024-{day} 02:30:00 Europe/Paris" for day in ("01-31", "03-31", "07-01", "10-27")]
    if type_ == "VARCHAR":
        values = list(map(str, values))

    def is_accepted(time):
        return (
            time is not None
            and 0 <= time < END_OF_TIME
            and not re.fullmatch("|".join(COMPACT_DATES.values()), str(time))
        )

    stored = parse_with_sql(lambda column: build_time_sql(column, ReadOptions(), None), values, type_)
    assert not find_differences(
        values, parse_with_pydantic(Timestamp, values), [time if is_accepted(time) else None for time in stored]
    )


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1700042400000000, 1700042400000),
        ("2023-11-15 10:00:00 UTC", 1700042400000),
        ("15/11/2023 10:00", 1700042400000),
        ("11/15/2023 10:00 AM", 1700042400000),
        *((value, None) for value in (20240131, "20240131", 2024013115, 25030309, 202401311500, "03/04/2024", True)),
    ],
)
def test_request_timestamp_matches_a_single_row_file(value, expected, tmp_path):
    (tmp_path / "events").write_text(json.dumps({"user_id": "u", "item_id": "a", "timestamp": value}))
    with Tables() as tables:
        try:
            tables.read("events", tmp_path / "events")
            [(stored,)] = tables.db.sql("SELECT timestamp FROM events").fetchall()
        except UserError:
            stored = None
    assert [stored] == parse_with_pydantic(Timestamp, [value]) == [expected]
