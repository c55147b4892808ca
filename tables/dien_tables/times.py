"""SQL that parses times into Unix milliseconds, and the checks of a parsed time column."""

import re
from collections.abc import Callable

from dien_core import timestamps
from dien_core.errors import Message, Parameter, UserError
from dien_core.limits import DAY_MS, FIRST_MILLISECOND
from dien_core.timestamps import DECIMAL, FIRST_MICROSECOND, FIRST_NANOSECOND, ISO, YEAR_LAST, format_time
from dien_tables.options import CATALOGUES, ReadOptions
from dien_tables.scan import Column, Scan, Table, quote_value
from dien_tables.sql import Database, all_match, build_match_sql, fetch_row, has_row, quote_literal
from dien_tables.values import ROUNDED, Parser

_YEAR_1980, _YEAR_1990 = 315_532_800_000, 631_152_000_000
_FORMATS = [date + clock for date in timestamps.DATES for clock in timestamps.CLOCKS]
_UNIT_NS = {"d": DAY_MS * 10**6, "h": 3600 * 10**9, "min": 60 * 10**9, "s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}
# Compact dates that are out of range as Unix times, by their digit count.
_LONG_COMPACT_FORMATS = {14: "%Y%m%d%H%M%S", 17: "%Y%m%d%H%M%S%g", 20: "%Y%m%d%H%M%S%f"}
_SERIAL_DATE = r"(3[6-9]|4\d)\d{6}"  # days since 1900, from 1998 to 2036

type TimeParsers = Callable[[Column], Parser]


def make_time_parsers(db: Database, columns: list[tuple[Scan, Column]], options: ReadOptions) -> TimeParsers:
    """Return the parser factory for `columns`, which share one order of day and month."""
    is_day_first = None if options.date_format else _detect_day_first(db, columns)

    def describe_error(text: str) -> Message:
        cause = "is not a time between 1970 and 2286."
        if options.date_format:
            return "is outside 1970 to 2286, or does not match ", Parameter("date_format", options.date_format)
        if re.fullmatch(r"[\d.,]+[eE]\+?\d+", text):
            return (ROUNDED,)
        if text.startswith("{"):
            return "is an object. Name its field with ", Parameter("column", "TABLE.timestamp=COLUMN.FIELD")
        compact_format = re.fullmatch(r"(19|20)\d+", text) and _LONG_COMPACT_FORMATS.get(len(text))
        if not compact_format and text.isdecimal():
            return f"{cause} If it is not a Unix time, give its unit, as in ", Parameter("time_unit", "ms")
        if not compact_format and re.search(r"\d{9}|^-|^\D*$", text):  # no strptime format parses these
            return (f"{cause} Write Unix seconds or milliseconds, with no other text, or ISO 8601.",)
        return f"{cause} Give its strptime format, as in ", Parameter("date_format", compact_format or "%d/%m/%y %H:%M")

    def build_parser(column: Column) -> Parser:
        time = build_time_sql(column, options, is_day_first)
        if column.type == "FLOAT":
            return Parser(f"if({column.sql} < {2**24}, {time}, NULL)", lambda _: (ROUNDED,))
        return Parser(time, describe_error)

    return build_parser


def build_time_sql(column: Column, options: ReadOptions, is_day_first: bool | None) -> str:
    raw, text = column.text_sql, f"trim({column.text_sql})"
    if column.type.startswith(("TIMESTAMP", "DATE")):
        return f"(epoch_us({column.sql}) // 1000)"
    if column.is_integer and not (options.date_format or options.time_unit):
        return _build_unix_sql(f"TRY_CAST({column.sql} AS BIGINT)")

    date = f"replace({text}, ', ', ' ')"
    order = {YEAR_LAST: timestamps.DAY_FIRST if is_day_first else timestamps.MONTH_FIRST}
    for pattern, replacement in (timestamps.REWRITES | ({} if is_day_first is None else order)).items():
        date = f"regexp_replace({date}, {quote_literal(pattern)}, {quote_literal(replacement)})"
    # Within one list of formats, DuckDB carries a row's offset over to later rows that have none.
    naive, zoned = (", ".join(quote_literal(each) for each in _FORMATS if ("%z" in each) == z) for z in (False, True))
    formatted = f"coalesce(try_strptime({date}, [{naive}]), try_strptime({date}, [{zoned}]))"
    # Fractions go through microseconds, since the float nearest to 0.123 may be below it.
    decimal = f"if({text}::DOUBLE < {FIRST_MILLISECOND}, ({text}::DOUBLE * 1e6)::BIGINT // 1000, "
    decimal += f"{_build_unix_sql(f'TRY_CAST({text}::DOUBLE AS BIGINT)')})"
    # The patterns are stricter than DuckDB's cast and strptime, which read 03/04/24 as a day in the year 3.
    time = f"""CASE
        WHEN {build_match_sql(raw, "[0-9]{1,10}")} THEN {raw}::BIGINT * 1000
        WHEN {build_match_sql(text, "[0-9]+")} THEN {_build_unix_sql(f"TRY_CAST({text} AS BIGINT)")}
        WHEN {build_match_sql(text, ISO)} THEN epoch_us(TRY_CAST({text} AS TIMESTAMPTZ)) // 1000
        WHEN {build_match_sql(text, DECIMAL)} THEN {decimal}
        WHEN {build_match_sql(text, timestamps.DOTNET_DATE)} THEN regexp_extract({text}, '[0-9]+')::BIGINT
        WHEN {build_match_sql(date, ISO)} THEN epoch_us(TRY_CAST({date} AS TIMESTAMPTZ)) // 1000
        WHEN {build_match_sql(date, timestamps.FORMATTED_TIME)} THEN epoch_us({formatted}) // 1000 END"""
    if options.time_unit:
        scaled = f"floor(TRY_CAST({text} AS DOUBLE) * {_UNIT_NS[options.time_unit]} / 1e6 + 1e-3)"
        time = f"coalesce(TRY_CAST({scaled} AS BIGINT), {time})"
    if not options.date_format:
        return time
    # The option applies to all tables, and some may have Unix times. Eight digits would be a malformed date.
    given = f"epoch_us(try_strptime({text}, {quote_literal(options.date_format)})) // 1000"
    return f"coalesce({given}, if(length({text}) > 8, {time}, NULL))"


def _build_unix_sql(number: str) -> str:
    """Infer the unit from the magnitude: seconds, milliseconds, microseconds or nanoseconds."""
    return f"""CASE WHEN {number} < 0 THEN NULL WHEN {number} < {FIRST_MILLISECOND} THEN {number} * 1000
        WHEN {number} < {FIRST_MICROSECOND} THEN {number} WHEN {number} < {FIRST_NANOSECOND} THEN {number} // 1000
        ELSE {number} // 1000000 END"""


def _detect_day_first(db: Database, columns: list[tuple[Scan, Column]]) -> bool | None:
    """Whether 03/04/2024 is in April, inferred from dates such as 25/04/2024. None if there are no such dates."""
    examples: dict[str, str] = {}
    for scan, column in columns:
        text = f"trim({column.text_sql})"
        is_year_last = f"regexp_matches({text}, {quote_literal(YEAR_LAST)})"
        if column.is_integer or not has_row(db, f"(FROM {scan.rows} LIMIT 1000)", is_year_last):
            continue
        first, second = (f"regexp_extract({text}, {quote_literal(YEAR_LAST)}, {group})::INTEGER" for group in (1, 2))
        for order, n, value in db.execute(f"""
            SELECT CASE WHEN {first} > 12 THEN 'day' WHEN {second} > 12 THEN 'month' ELSE 'either' END,
                min(n), arg_min({text}, n)
            FROM {scan.rows} WHERE {is_year_last} GROUP BY ALL
        """).fetchall():
            examples[order] = examples.get(order) or f"{scan.locate(n)}: {column.name} {quote_value(value)}"
    if "day" in examples and "month" in examples:
        raise UserError(f"{examples['day']} has the day first, but {examples['month']} the month. Use one format.")
    if list(examples) == ["either"]:
        cause = f"{examples['either']} may have the day or the month first"
        raise UserError(f"{cause}. Give its strptime format, as in ", Parameter("date_format", "%d/%m/%Y"))
    return "day" in examples if examples else None


def find_time_error(db: Database, table: Table, options: ReadOptions) -> Message:
    """Return the error for a column whose values all parse, but are not Unix times, or ()."""
    if options.time_unit:
        return ()
    is_early = f"timestamp BETWEEN 1 AND {_YEAR_1980}"
    query = f"SELECT min(nullif(timestamp, 0)), max(timestamp), count_if({is_early}) FROM {table.name}"
    start, end, early_count = fetch_row(db, query)
    suspects = f"(FROM {table.name} WHERE {is_early if early_count else 'timestamp > 0'})"  # other files may be valid
    for date_format, pattern in timestamps.COMPACT_DATES.items():
        if end and all_match(db, suspects, "timestamp::VARCHAR", pattern):
            return "are dates without separators, not Unix times. Pass ", Parameter("date_format", date_format)
    if table.rows > 1 and all_match(db, table.name, "timestamp::VARCHAR", _SERIAL_DATE):
        return (f"such as {end // 1000} are a spreadsheet's day numbers. Format them as dates, and export again.",)
    if (not end or early_count > options.bad_rows * table.rows) and table.name not in CATALOGUES:
        cause = f"start near 1970: as Unix times they run from {format_time(start or 0)} to {format_time(end)}"
        return f"{cause}. Correct them, or give their unit, as in ", Parameter("time_unit", "ms")
    # 32-bit floats are 128 seconds or 131,072 ms apart. So are some whole minutes, such as midnights.
    if not has_row(db, table.name, "timestamp % 128000 <> 0 AND timestamp % 131072 <> 0"):
        query = f"SELECT count(DISTINCT timestamp % {DAY_MS}) FROM {table.name} WHERE timestamp % 60000 > 0"
        if fetch_row(db, query)[0] >= 3:  # a daily export has one time of day
            return (f"are 32-bit floats: each {ROUNDED}",)
    return ()


def reject_truncated_time(db: Database, last_two_rows: str, scan: Scan, column: Column) -> None:
    """A file that ends inside a Unix time still parses, but its last row is decades too early."""
    match db.execute(f"SELECT timestamp FROM {last_two_rows}").fetchall():
        case [(int(previous),), (int(last),)] if last < _YEAR_1980 and previous >= _YEAR_1990:
            n, text = fetch_row(db, f"SELECT max(n), arg_max({column.sql}, n) FROM {scan.rows}")
            cause = f"the last {column.name}, {quote_value(text)}, is decades before the previous one"
            raise UserError(f"{scan.locate(n)}: {cause}, so the file looks truncated. Copy it again.")
