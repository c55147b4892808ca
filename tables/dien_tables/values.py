"""SQL that parses a source's cells into ids, labels, numbers and features."""

import re
from collections.abc import Callable
from typing import NamedTuple

from dien_core.errors import Message
from dien_core.ids import WHITESPACE
from dien_core.limits import CONTROL_CHARACTERS, MAX_ID_LENGTH
from dien_tables.options import suggest_column
from dien_tables.scan import Column
from dien_tables.sql import build_in_sql, build_match_sql, quote_literal

ROUNDED = "was saved as a rounded number, so its digits are lost. Export the column again, as text."
ROUNDED_ID = r"-?\d(\.\d+)?[eE]\+\d+|-?\d{16,}\.0"
_SPECIAL = rf"{CONTROL_CHARACTERS}\x85\pZ+\\"
# Needs no trimming, contains no JSON escape, and is not a rounded number.
_PLAIN_ID = rf"[^{_SPECIAL}.]+|[^{_SPECIAL}][^{CONTROL_CHARACTERS}+\\]*([^{_SPECIAL}0]|[^{_SPECIAL}.]0)"
# The labels of an event stream, in which a click or a conversion is a row of its own.
IMPRESSION_WORDS = {"impression", "imp", "view", "show", "shown", "served", "display"}
CONVERSION_WORDS = {"conversion", "purchase", "install"}


class Parser(NamedTuple):
    sql: str  # NULL where the cell is invalid
    describe_error: Callable[[str], Message]  # an invalid cell's text -> the cause and the fix


def build_id_parser(column: Column, allow_blank: str = "false") -> Parser:
    """Where the SQL condition `allow_blank` holds, an empty cell is the empty id."""
    # `trim` is slow with a character list, and removes only spaces without one.
    has_breaks = rf"regexp_matches({column.text_sql}, '[\t-\r\x85\p{{Zl}}\p{{Zp}}]')"
    text = f"if({has_breaks}, trim({column.text_sql}, {quote_literal(WHITESPACE)}), trim({column.text_sql}))"
    is_missing = f"{column.sql} IS NULL" if column.type == "BLOB" else "true"  # undecodable bytes are not blank
    blank = f"if(({allow_blank}) AND coalesce({text} IN ('', 'nan', '-nan', 'NaN'), {is_missing}), '', NULL)"
    is_invalid = f"strlen({text}) = 0 OR length({text}) > {MAX_ID_LENGTH}"
    is_invalid += f" OR regexp_matches({text}, '[{CONTROL_CHARACTERS}]')"
    is_invalid += f" OR ((contains({text}, '+') OR contains({text}, '.')) AND {build_match_sql(text, ROUNDED_ID)})"
    # An integer that is stored as a float means its digits, if the float represents it exactly.
    digits = rf"regexp_replace({text}, '\.0+$', '')"
    if column.type in ("FLOAT", "DOUBLE"):
        is_invalid += f" OR NOT abs({column.sql}) < {2**24 if column.type == 'FLOAT' else 2**53}"
        text = digits
    elif column.type.startswith("DECIMAL"):
        text = digits
    elif column.type == "JSON":
        is_invalid += f" OR json_type({column.sql}) IN ('OBJECT', 'ARRAY', 'BOOLEAN')"
        text = f"if(json_type({column.sql}) = 'DOUBLE', {digits}, {text})"
    elif column.is_nested:
        is_invalid = "true"
    parsed = column.text_sql if column.is_integer else f"if({is_invalid}, NULL, {text})"
    if column.type in ("VARCHAR", "JSON"):  # the fast path
        pattern = _PLAIN_ID if column.type == "VARCHAR" else rf'"({_PLAIN_ID})"|\d+'
        is_plain = f"strlen({column.sql}) <= {MAX_ID_LENGTH} AND {build_match_sql(column.sql, pattern)}"
        parsed = f"if({is_plain}, {column.text_sql}, {parsed})"
    return Parser(f"coalesce({parsed}, {blank})", _describe_id_error)


def _describe_id_error(text: str) -> Message:
    if len(text) > MAX_ID_LENGTH:
        return (f"is longer than {MAX_ID_LENGTH} characters. Use shorter ids.",)
    if re.search(f"[{CONTROL_CHARACTERS}]", text):
        return ("contains a control character, such as a tab or a line break. Remove it.",)
    return (ROUNDED if re.match(r"-?\d", text) else "is not an id. Give one string or integer.",)


def build_label_parser(column: Column, allow_counts: bool) -> Parser:
    def describe_error(text: str) -> Message:
        if re.fullmatch(r"\d[\d,.]*", text):
            cause = "is not a label, which is 0 or 1. For rows of totals, name the impression count with "
            return cause, suggest_column("impressions", "impressions")
        return ("is not a label. Write 0 or 1, true or false, or impression or click.",)

    if column.is_integer or column.type == "BOOLEAN":
        number = f"{column.sql}::DOUBLE"
        return Parser(f"if({number} BETWEEN 0 AND {1e12 if allow_counts else 1}, {number} > 0, NULL)", describe_error)
    text = f"lower(trim({column.text_sql}))"
    number = f"TRY_CAST({text} AS DOUBLE)"
    sql = f"""CASE WHEN {build_in_sql(text, {"0", "false", "f", "no", *IMPRESSION_WORDS, *CONVERSION_WORDS})} THEN false
        WHEN {text} IN ('1', 'true', 't', 'yes', 'click') THEN true
        WHEN {number} {"BETWEEN 0 AND 1e12" if allow_counts else "IN (0, 1)"} THEN {number} > 0 END"""
    return Parser(sql, describe_error)


def build_number_parser(column: Column, maximum: int, is_whole: bool = False) -> Parser:
    text = column.sql if column.is_integer or column.type == "DOUBLE" else f"trim({column.text_sql})"
    if column.type == "VARCHAR":
        # Outside a column of integers, 1,234 is ambiguous and stays invalid, and 1.234 is a decimal.
        is_grouped = build_match_sql(text, r"[1-9]\d{0,2}([,.\pZ]\d{3})+" if is_whole else r"[1-9]\d{0,2},\d{3}")
        ungrouped = rf"regexp_replace({text}, '\D', '', 'g')" if is_whole else "NULL"
        decimal = rf"regexp_replace({text}, '[,.\pZ](\d{{3}}[,.])|\pZ', '\1', 'g')"
        text = f"if({is_grouped}, {ungrouped}, replace({decimal}, ',', '.'))"
    number = f"TRY_CAST({text} AS DOUBLE)"
    is_valid = f"{number} BETWEEN 0 AND {maximum}" + f" AND {number} = round({number})" * is_whole
    expected = f"{'an integer' if is_whole else 'a number'} from 0 to {maximum:,}"
    return Parser(f"if({is_valid}, {number}, NULL)", lambda _: (f"is not {expected}. Correct it.",))
