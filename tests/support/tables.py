"""Helpers for tests of the table reader. Paths are relative to the working directory."""

import json
from pathlib import Path

import duckdb
import pytest

from dien_core.errors import UserError
from dien_tables import ReadOptions, Tables

HEADER = "user_id,item_id,timestamp\n"
BODY = "007,a,1700000000\nNA,é,1700000060\n"
CLEAN = HEADER + BODY
ROWS = [("007", "a", 1700000000000), ("NA", "é", 1700000060000)]
RECORDS = [{"user_id": user, "item_id": item, "timestamp": time} for user, item, time in ROWS]


def write_file(content, name="table"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_parquet(query, name="table.parquet"):
    duckdb.sql(query).write_parquet(name)
    return Path(name)


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def format_times(*times):
    return HEADER + "".join(f'u,a,"{time}"\n' for time in times)


def read_table(kind, source, features=(), select="*", **options):
    """Return the `Table` and its rows. A `source` that is not a `Path` is a file's content."""
    with Tables(ReadOptions(**options)) as tables:
        table = tables.read(kind, source if isinstance(source, Path) else write_file(source), features)
        rows = tables.db.sql(f"SELECT {select} FROM {table.name} ORDER BY rowid").fetchall()
        assert table.rows == len(rows)
        return table, rows


def read_rows(*arguments, **options):
    return read_table(*arguments, **options)[1]


def read_error(*arguments, **options):
    with pytest.raises(UserError) as error:
        read_table(*arguments, **options)
    return str(error.value)
