"""SQL helpers. External text, such as a path, enters SQL only through the quoting functions here."""

from collections.abc import Iterable
from typing import Any

from duckdb import DuckDBPyConnection

Database = DuckDBPyConnection


def quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def build_match_sql(sql: str, pattern: str) -> str:
    return f"regexp_full_match({sql}, {quote_literal(pattern)})"


def build_in_sql(sql: str, texts: Iterable[str]) -> str:
    return f"({sql} IN ({', '.join(map(quote_literal, sorted(texts)))}))"


def fetch_row(db: Database, query: str) -> tuple[Any, ...]:
    """Return the first row of `query`, or () if it has none."""
    return next(iter(db.execute(query).fetchall()), ())


def has_row(db: Database, rows: str, condition: str) -> bool:
    return bool(fetch_row(db, f"SELECT 1 FROM {rows} WHERE {condition} LIMIT 1"))


def all_match(db: Database, rows: str, sql: str, pattern: str) -> bool:
    return not has_row(db, rows, f"NOT {build_match_sql(sql, pattern)}")


def rewrite_table(db: Database, table: str, columns: str, condition: str = "true") -> None:
    """Unlike UPDATE and DELETE, this spills to disk and keeps the rowids contiguous."""
    db.execute(f"CREATE OR REPLACE TABLE {table} AS SELECT {columns} FROM {table} WHERE {condition}")
