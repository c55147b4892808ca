"""Opens CSV and other delimited text: finds the header, and marks the rows with the wrong field count."""

import csv
import re
from contextlib import suppress
from itertools import islice
from typing import Final, NamedTuple

import duckdb

from dien_core.errors import Parameter, UserError
from dien_tables.columns import ReadSpec
from dien_tables.options import FIXED_COLUMNS
from dien_tables.scan import Column, Scan, TextFile, build_numbered_sql, quote_path, quote_value
from dien_tables.sql import Database, fetch_row, has_row, quote_literal

_MAX_TITLE_ROWS = 50
_SEPARATORS = (",", "\t", ";", "|", "::")
_OVERFLOW_COLUMNS = 8  # these receive a row's extra fields


class Dialect(NamedTuple):
    file: TextFile
    separator: str
    quote: str
    escape: str
    column_count: int

    def build_rows_sql(self, strict: bool = True) -> str:
        """Read every record as text. An empty field is '', and a missing one is NULL."""
        types = ", ".join(f"c{i}: 'VARCHAR'" for i in range(self.column_count))
        # Title rows need null_padding, which supports quoted line breaks only in a serial scan.
        table_function = f"""read_csv(
            {quote_path(self.file.path)}, auto_detect = false, header = false, columns = {{{types}}},
            delim = {quote_literal(self.separator)}, quote = '{self.quote}', escape = '{self.escape}',
            null_padding = true, parallel = false, nullstr = chr(10), allow_quoted_nulls = false,
            strict_mode = {strict}, hive_partitioning = false)"""
        return build_numbered_sql(table_function, self.column_count)

    def locate_record(self, n: int) -> str:
        """Return the first line of record `n`. DuckDB counts neither empty lines nor quoted line breaks."""
        with self.file.path.open(encoding="utf-8") as text, suppress(csv.Error):
            quoting: Final = csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE
            reader = csv.reader(text, delimiter=self.separator[0], quoting=quoting, skipinitialspace=True)
            for record in islice(filter(None, reader), n - 1, n):
                line_breaks = "".join(record).removesuffix("\n").count("\n")
                return f"{self.file.name}, line {reader.line_num - line_breaks}"
        return f"{self.file.name}, row {n}"


def open_delimited(db: Database, file: TextFile, head: str, spec: ReadSpec) -> Scan:
    """`head` is the start of the file's text."""
    separator = _select_separator([line for line in head.split("\n") if line.strip()][:_MAX_TITLE_ROWS], spec)
    quote, escape, column_count = db.execute(f"""
        SELECT Quote, Escape, len(Columns) FROM sniff_csv({quote_path(file.path)}, delim = {quote_literal(separator)},
            header = false, all_varchar = true, null_padding = true, comment = '')
    """).fetchall()[0]
    # The sniffer's sample may end before the first quote, and an apostrophe is not a quote.
    quote = '"' if separator in ",;" or (quote == '"' and separator != "::") else ""
    escape = escape if quote and escape == "\\" else quote
    dialect = Dialect(file, separator, quote, escape, max(column_count, len(spec.header)) + _OVERFLOW_COLUMNS)
    scan = _scan_records(db, dialect, spec)
    return _check_quotes(db, dialect, scan, spec) if quote and file.has_quotes else scan


def _select_separator(lines: list[str], spec: ReadSpec) -> str:
    """Return the separator that gives the expected header. DuckDB's sniffer prefers the one with the most columns."""

    def score_separator(separator: str) -> tuple[int, bool, int]:
        rows = [[cell.strip(' "') for cell in line.rstrip(separator).split(separator)] for line in lines]
        matches = len(rows[0]) >= len(spec.header) if spec.header else max(map(spec.count_matches, rows))
        return matches, separator != " ", min(map(len, rows if spec.header else rows[-2:]))

    return max(_SEPARATORS + (" ",) * (not re.search(r"[,\t;|]", lines[0])), key=score_separator)


def _scan_records(db: Database, dialect: Dialect, spec: ReadSpec) -> Scan:
    file, records = dialect.file, dialect.build_rows_sql()
    first_records = db.execute(f"FROM {records} LIMIT {_MAX_TITLE_ROWS}").fetchall()
    rows = {n: [cell for cell in cells if cell is not None] for n, *cells in first_records}
    if not (rows := {n: row for n, row in rows.items() if _count_values(row)}):
        raise UserError(f"{file.name}: there are no rows, only separators. Check the export.")
    header_number, names = _apply_header_option(file, rows, spec) if spec.header else _find_header(rows, spec)
    columns = [Column(name.strip(), f"c{i}", "VARCHAR") for i, name in enumerate(names)]

    def describe_malformed(n: int) -> str:
        cells = [cell for cell in fetch_row(db, f"FROM {records} WHERE n = {n} LIMIT 1")[1:] if cell is not None]
        fix = "The line is truncated, has an unclosed quote or is not data: fix or remove it."
        if len(cells) > len(columns):
            fix = "Put quotes around a value that contains the separator."
        return f"expected {len(columns)} fields but found {len(cells)}: {', '.join(map(quote_value, cells))}. {fix}"

    is_blank = " AND ".join(f"coalesce(trim(c{i}), '') = ''" for i in range(dialect.column_count))
    # Concatenated files repeat their header.
    is_header = " AND ".join(f"c{i} IS NOT DISTINCT FROM {quote_literal(name)}" for i, name in enumerate(names))
    is_data = f"CASE WHEN n <= {header_number} OR ({is_blank}) THEN false WHEN {is_header} THEN false ELSE true END"
    last = [column.sql for column in columns if column.name][-1]
    overflow = [f"c{i}" for i in range(len(columns), dialect.column_count)]
    malformed = f"if({overflow[0]} IS NULL, {last} IS NULL, trim(concat({', '.join(overflow)})) <> '')"
    data = f"(FROM {records} WHERE {is_data})"
    return Scan(file.name, data, columns, dialect.locate_record, True, file.is_complete, malformed, describe_malformed)


def _count_values(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _find_header(rows: dict[int, list[str]], spec: ReadSpec) -> tuple[int, list[str]]:
    """Return the row that names the most columns, of those preceded only by comments or shorter rows."""
    candidates, max_width = [], 0
    for n, row in rows.items():
        if _count_values(row) > max_width:
            candidates.append((n, row))
            max_width = max_width if row[0].startswith("#") else _count_values(row)
    best = max(candidates, key=lambda candidate: spec.count_matches(candidate[1]))
    return best if spec.count_matches(best[1]) else candidates[-1]


def _apply_header_option(file: TextFile, rows: dict[int, list[str]], spec: ReadSpec) -> tuple[int, list[str]]:
    n, first = next(iter(rows.items()))
    if len(first) < len(spec.header) or _count_values(first[len(spec.header) :]):
        actual = f"the first row has {len(first)}: {', '.join(map(quote_value, first))}"
        raise UserError(f"{file.name}: ", Parameter("header"), f" names {len(spec.header)} columns, but {actual}.")
    has_header = spec.count_matches(first) == len(FIXED_COLUMNS[spec.kind])
    return (n if has_header else 0), spec.header


def _check_quotes(db: Database, dialect: Dialect, scan: Scan, spec: ReadSpec) -> Scan:
    """Detect a stray quote, which makes the following rows one value."""
    has_break = " OR ".join(f"contains(c{i}, chr(10))" for i in range(dialect.column_count - _OVERFLOW_COLUMNS))
    record_count, n = fetch_row(db, f"SELECT count(*), min(if({has_break}, n, NULL)) FROM {dialect.build_rows_sql()}")
    # A strict serial scan stops silently at a row that starts with an unclosed quote.
    if len(db.sql(f"FROM {dialect.build_rows_sql(strict=False)}")) > record_count:
        raise UserError(f"{scan.locate(record_count + 1)}: a quote is opened and never closed. Close or remove it.")
    if not n:
        return scan
    try:
        unquoted = _scan_records(db, dialect._replace(quote="", escape=""), spec)
        if unquoted.columns != scan.columns or has_row(db, unquoted.rows, unquoted.malformed_sql):
            return scan
    except (UserError, duckdb.InvalidInputException):
        return scan
    if dialect.separator in ",;":  # these formats use quoting, whereas TSV usually does not
        raise UserError(
            f"{scan.locate(n)}: a quote opens a value that spans lines which are complete rows. Remove the quote, "
            'or double it inside quotes: "5"" nail". If it is one value, remove its line breaks.'
        )
    return unquoted
