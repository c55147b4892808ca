"""The reader's data types: a scan of a source's raw rows, and the normalised table that scans are inserted into."""

import glob
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dien_core.errors import Message
from dien_core.ids import GUEST_PLACEHOLDERS
from dien_tables.sql import Database, build_in_sql, quote_literal

_NULL_MARKERS = GUEST_PLACEHOLDERS | {"NA", "NaT", "-", "--", "-1", "-1.0"}


class TextFile(NamedTuple):
    name: str  # for messages
    path: Path  # a temporary copy: uncompressed, in UTF-8, with \n line ends
    is_complete: bool  # false if the last line may be truncated
    has_quotes: bool


class Column(NamedTuple):
    name: str  # as in the source, without surrounding white space
    sql: str  # c0, c1, ...
    type: str  # the DuckDB type

    @property
    def is_integer(self) -> bool:
        return self.type.removeprefix("U") in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT")

    @property
    def is_nested(self) -> bool:
        return self.type.endswith("]") or self.type.startswith(("STRUCT", "MAP", "UNION", "VARIANT"))

    @property
    def text_sql(self) -> str:
        return {"JSON": "({} ->> '$')", "BLOB": "try(decode({}))"}.get(self.type, "{}::VARCHAR").format(self.sql)

    @property
    def is_null_sql(self) -> str:
        """Whether the cell of an optional column is empty or a null marker."""
        return f"coalesce({build_in_sql(f'trim({self.text_sql})', _NULL_MARKERS)}, true)"


@dataclass(frozen=True)
class Scan:
    name: str
    rows: str  # a subquery with the columns and `n`, the 1-based record number
    columns: list[Column]
    locate: Callable[[int], str]  # n -> "log.csv, line 7"
    is_delimited: bool = False
    is_complete: bool = True
    malformed_sql: str = "false"  # true for a record with the wrong structure
    describe_malformed: Callable[[int], str] = str  # n -> the error message for such a record


@dataclass(frozen=True)
class Table:
    name: str  # a table in `Tables.db`, named after its kind, whose rowid order is the input order
    source: str  # as the user gave it, for messages
    rows: int
    features: dict[str, str]  # name -> SQL column (f0, f1, ...), so that users' text never enters SQL
    unused_note: Message = ()  # names the source's unused columns, and the options that use them
    vectors: dict[str, str] = field(default_factory=dict)  # name -> FLOAT[] column (v0, ...) of one length
    dated: str | None = None  # the table with all of a catalogue's dated rows; `name` has each id's latest
    present: frozenset[str] = frozenset()  # the optional impression columns that have a value
    outcomes: Sequence[str] = ()  # the source columns of `features` that record an outcome
    scans: Sequence[Scan] = ()  # only of pairs, whose raw columns are written back with the scores


def build_numbered_sql(table_function: str, column_count: int) -> str:
    """Return a subquery with the record number `n` and the columns renamed to c0, c1, ..."""
    names = ", ".join(f"c{i}" for i in range(column_count))
    return f"(SELECT row_number() OVER () AS n, * FROM {table_function} AS file({names}))"


def quote_path(path: Path) -> str:
    """Escape glob characters, as DuckDB treats every path as a glob."""
    return quote_literal(glob.escape(str(path.absolute())))


def quote_value(value: object) -> str:
    """Format `value` for a message: truncated to 60 characters, with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:60] + "...")


def format_examples(db: Database, table: Table, column: str, condition: str) -> str:
    rows = db.execute(f"SELECT {column} FROM {table.name} WHERE {condition} LIMIT 100").fetchall()
    return ", ".join(quote_value(value) for (value,) in list(dict.fromkeys(rows))[:3])
