"""Timestamp parsing for requests. The SQL for files shares these patterns, and a property test checks it agrees."""

import re
from datetime import UTC, datetime, timedelta
from time import time
from typing import Annotated
from unicodedata import category
from zoneinfo import ZoneInfo

from pydantic import PlainValidator

from dien_core.ids import WHITESPACE
from dien_core.limits import END_OF_TIME, FIRST_MILLISECOND

# The magnitude of a Unix time gives its unit.
FIRST_MICROSECOND, FIRST_NANOSECOND = 10**15, 10**18
# A fraction, or scientific notation that keeps every digit down to the second.
DECIMAL = r"\d+\.\d*|\d\.\d{9,}[eE]\+?\d\d?"
ISO = (
    r"(\d{4})-(\d\d?)-(\d\d?)(?:[T ](\d\d?):([0-5]\d)(?::([0-5]\d)(?:\.(\d+))?)?"
    r"(?:Z| UTC| GMT|([+-]\d\d)(?::?(\d\d))?| ([A-Z]\w+/[\w/-]+))?)?"
)
YEAR_LAST = r"^(\d\d?)[/.-](\d\d?)[/.-](\d{4})\b"
DAY_FIRST, MONTH_FIRST = r"\3-\2-\1", r"\3-\1-\2"
DOTNET_DATE = r"\\?/Date\(([0-9]{1,13})(?:[+-][0-9]{4})?\)\\?/"  # UTC milliseconds, whatever the offset
# Each substitution is applied once, and converts a format towards ISO 8601.
REWRITES = {
    r"""^[A-Za-z]+\(["']([^"']*)["']\)$""": r"\1",
    r"^(\d{4})[/.](\d\d?)[/.]": r"\1-\2-",
    r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)": r"\1-\2-\3T\4:\5:\6",
    r"(:\d\d),(\d)": r"\1.\2",
    r" ([+-]\d\d:?\d\d)$": r"\1",
}
# The other accepted formats are a date and a time of day, each given as strptime format -> pattern.
DATES = {
    "%Y-%m-%d": r"\d{4}-\d\d?-\d\d?",
    "%d %b %Y": r"\d\d? +[A-Za-z]{3} \d{4}",
    "%d %B %Y": r"\d\d? +[A-Za-z]{4,9} \d{4}",
    "%b %d %Y": r"[A-Za-z]{3} +\d\d? \d{4}",
    "%B %d %Y": r"[A-Za-z]{4,9} +\d\d? \d{4}",
    "%d-%b-%Y": r"\d\d?-[A-Za-z]{3}-\d{4}",
    "%a %d %b %Y": r"[A-Za-z]{3} +\d\d? [A-Za-z]{3} \d{4}",
}
CLOCKS = {
    "": "",
    " %H:%M:%S": r" +\d\d?:\d\d:[0-5]\d",
    " %H:%M": r" +\d\d?:\d\d",
    " %I:%M:%S %p": r" +\d\d?:\d\d:[0-5]\d [AaPp][Mm]",
    " %I:%M %p": r" +\d\d?:\d\d [AaPp][Mm]",
    " %H:%M:%S%z": r" +\d\d?:\d\d:[0-5]\d[+-][01]\d:?[0-5]\d",
    " %H:%M:%S GMT": r" +\d\d?:\d\d:[0-5]\d GMT",
}
FORMATTED_TIME = "".join(f"(?:{'|'.join(f'({regex})' for regex in part.values())})" for part in (DATES, CLOCKS))
_MONTH_DAY = r"(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
# Dates without separators also parse as Unix times. These patterns match the resulting milliseconds.
COMPACT_DATES = {
    "%Y%m%d": rf"(19|20)\d\d{_MONTH_DAY}000",
    "%Y%m%d%H": rf"20\d\d{_MONTH_DAY}[0-2]\d000",
    "%Y%m%d%H%M": rf"20\d\d{_MONTH_DAY}[0-2]\d[0-5]\d",
    "%y%m%d": rf"[12]\d{_MONTH_DAY}000",
    "%y%m%d%H": rf"[12]\d{_MONTH_DAY}[0-2]\d000",
    "%y%m%d%H%M": rf"2[1-9]{_MONTH_DAY}[0-2]\d[0-5]\d000",
    "%y%m%d%H%M%S": rf"[12]\d{_MONTH_DAY}[0-2]\d([0-5]\d){{2}}",
}

_EPOCH, _MILLISECOND = datetime.fromtimestamp(0, UTC), timedelta(milliseconds=1)
_SPACES = "".join(c for c in WHITESPACE if category(c) == "Zs")  # the characters that SQL's trim removes
_PLAIN_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-][01]\d:\d\d)?", re.ASCII)


def get_now_ms() -> int:
    return int(time() * 1000)


def format_time(time_ms: int) -> str:
    return f"{_EPOCH + time_ms * _MILLISECOND:%Y-%m-%d %H:%M:%S}"


def parse_timestamp_ms(value: object) -> int:
    """Parse a JSON value into Unix milliseconds, with the formats that a table accepts."""
    try:
        if type(value) is int:
            time_ms = _parse_integer(value)
        elif isinstance(value, float):
            time_ms = _parse_float(value)
        else:
            time_ms = _parse_text(value) if isinstance(value, str) else -1
    except (ValueError, OverflowError, LookupError, OSError):  # the last two are for unknown time zones
        time_ms = -1
    if 10**12 <= time_ms < 2 * 10**12:  # from 2001 to 2033, where no compact date falls
        return time_ms
    if not 0 <= time_ms < END_OF_TIME:
        raise ValueError("give Unix seconds, Unix milliseconds or ISO 8601, between 1970 and 2286")
    if re.fullmatch("|".join(COMPACT_DATES.values()), str(time_ms)):
        raise ValueError("this looks like a date without separators: write it as 2024-01-31")
    return time_ms


Timestamp = Annotated[int, PlainValidator(parse_timestamp_ms, json_schema_input_type=float | str)]


def _parse_integer(number: int) -> int:
    if number < FIRST_MICROSECOND:
        return number * 1000 if number < FIRST_MILLISECOND else number
    return number // 1000 if number < FIRST_NANOSECOND else number // 10**6 if number < 2**63 else -1


def _parse_float(number: float) -> int:
    # Round to microseconds first, since the float nearest to 0.123 may be below it.
    return round(number * 1e6) // 1000 if number < FIRST_MILLISECOND else _parse_integer(round(number))


def _parse_text(text: str) -> int:
    if _PLAIN_ISO.fullmatch(text) and text[11:13] != "24":
        return _to_unix_ms(datetime.fromisoformat(text))
    text = text.strip(_SPACES)
    if not text.isascii() or len(text) > 100:
        return -1
    if text.isdecimal():
        return _parse_integer(int(text))
    if re.fullmatch(DECIMAL, text):
        return _parse_float(float(text))
    if iso := re.fullmatch(ISO, text):
        return _parse_iso(iso)
    if match := re.fullmatch(DOTNET_DATE, text):
        return int(match[1])

    text = text.replace(", ", " ")
    for pattern, replacement in REWRITES.items():
        text = re.sub(pattern, replacement, text, count=1)
    if (date := re.match(YEAR_LAST, text)) and max(int(date[1]), int(date[2])) > 12:
        text = re.sub(YEAR_LAST, DAY_FIRST if int(date[1]) > 12 else MONTH_FIRST, text)
    if iso := re.fullmatch(ISO, text):
        return _parse_iso(iso)
    if match := re.fullmatch(FORMATTED_TIME, text):
        formats = (each for each, part in zip([*DATES, *CLOCKS], match.groups(), strict=True) if part is not None)
        return _to_unix_ms(datetime.strptime(text, "".join(formats)))
    return -1


def _parse_iso(iso: re.Match[str]) -> int:
    year, month, day, hour, minute, second, fraction, zone_hours, zone_minutes, zone = iso.groups("0")
    clock = timedelta(0, int(hour) * 3600 + int(minute) * 60 + int(second), int(fraction[:6].ljust(6, "0")))
    if clock > timedelta(days=1):
        return -1
    moment = datetime(int(year), int(month), int(day)) + clock
    if zone != "0":  # at a DST transition the time is ambiguous, and the later one is used
        return max(_to_unix_ms(moment.replace(tzinfo=ZoneInfo(zone), fold=fold)) for fold in (0, 1))
    offset = abs(int(zone_hours)) * 60 + int(zone_minutes)
    return _to_unix_ms(moment) + (offset if zone_hours[0] == "-" else -offset) * 60_000


def _to_unix_ms(moment: datetime) -> int:
    return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MILLISECOND
