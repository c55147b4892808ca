"""Converts feature columns to text, and the vector columns of a catalogue to floats."""

from dataclasses import replace

from dien_core.errors import UserError
from dien_core.limits import CONTROL_CHARACTERS, MAX_VALUE_LENGTH, VALUE_SEPARATOR
from dien_core.progress import print_note
from dien_core.vectors import MAX_LENGTH, MIN_LENGTH
from dien_tables.columns import ColumnMapping
from dien_tables.options import CATALOGUES, suggest_column
from dien_tables.scan import Column, Table, format_examples, quote_value
from dien_tables.sql import Database, all_match, fetch_row, has_row, rewrite_table

_NESTED = "chr(1)"  # marks a nested object. No value can equal it, because values contain no control characters
_DECIMAL_POINT = r"-?(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?"
_DECIMAL_COMMA = r"-?(\d+|[1-9]\d{0,2}([.\p{Zs}]\d{3})+)(,\d+)?"


def build_feature_sql(column: Column) -> str:
    if column.is_integer:
        return column.text_sql
    if column.type == "JSON" or column.is_nested:
        return _build_json_feature_sql(column.sql if column.type == "JSON" else f"to_json({column.sql})")
    if column.type in ("FLOAT", "DOUBLE"):
        return _build_decimal_sql(column.text_sql)
    text = _build_clean_sql(column.text_sql)
    if column.name.endswith("_seq") and ":" in column.name:  # RecBole's lists
        return f"regexp_replace({text}, ' +', '{VALUE_SEPARATOR}', 'g')"
    return text


def _build_clean_sql(text: str) -> str:
    text = rf"trim(regexp_replace({text}, '[{CONTROL_CHARACTERS}\xa0]', ' ', 'g'))"
    # Spreadsheets write TRUE and pandas writes True.
    return f"""CASE {text} WHEN '' THEN NULL WHEN 'TRUE' THEN 'true' WHEN 'True' THEN 'true'
        WHEN 'FALSE' THEN 'false' WHEN 'False' THEN 'false' ELSE {text} END"""


def _build_decimal_sql(text: str) -> str:
    """Format a float without an exponent. NaN and infinity become NULL."""
    small = f"rtrim(TRY_CAST({text} AS DECIMAL(38, 36))::VARCHAR, '0')"
    large = f"TRY_CAST({text} AS DECIMAL(38, 1))::VARCHAR"
    return f"""CASE WHEN NOT isfinite({text}::DOUBLE) THEN NULL WHEN NOT contains({text}, 'e') THEN {text}
        ELSE coalesce(regexp_replace({small}, '\\.$', '.0'), {large}, {text}) END"""


def _build_json_feature_sql(value: str) -> str:
    text = f"({value} ->> '$')"
    elements = f"list_transform({value} ->> '$[*]', lambda element: {_build_clean_sql('element')})"
    # A list of lists holds category paths, as in Amazon's metadata. DIEN uses the last element of the first.
    return f"""CASE json_type({value})
        WHEN 'OBJECT' THEN {_NESTED}
        WHEN 'DOUBLE' THEN {_build_decimal_sql(text)}
        WHEN 'ARRAY' THEN CASE
            WHEN list_contains(json_type({value}, '$[*]'), 'OBJECT') THEN {_NESTED}
            WHEN json_type({value}, '$[0]') = 'ARRAY' THEN {_build_clean_sql(f"({value} ->> '$[0][#-1]')")}
            ELSE nullif(array_to_string({elements}, '{VALUE_SEPARATOR}'), '') END
        ELSE {_build_clean_sql(text)} END"""


def normalize_features(db: Database, table: Table, is_delimited: bool) -> Table:
    """Drop the features with nested or long values, and normalise numbers and vectors."""
    features = dict(table.features)
    for name, sql in table.features.items():
        if has_row(db, table.name, f"{sql} = {_NESTED} OR length({sql}) > {MAX_VALUE_LENGTH}"):
            cause = f"column {quote_value(name)} has nested objects, or values over {MAX_VALUE_LENGTH} characters"
            fix = "Shorten them, or select one field with ", suggest_column(table.name, "NAME", "COLUMN.FIELD")
            if table.name not in CATALOGUES:
                raise UserError(f"{table.source}: {cause}. ", *fix)
            print_note(f"{table.source}: {cause}, and is not used. ", *fix)
            db.execute(f"ALTER TABLE {table.name} DROP COLUMN {features.pop(name)}")
        elif is_delimited and has_row(db, table.name, f"contains({sql}, ',')"):
            _normalize_numbers(db, table, name, sql)
    for name, sql in table.vectors.items():
        _check_vectors(db, table, name, sql)
    return replace(table, features=features)


def _normalize_numbers(db: Database, table: Table, name: str, sql: str) -> None:
    """Convert 1,234.5 and 1.234,5 to 1234.5, if the column contains only such numbers."""
    is_point, is_comma = (all_match(db, table.name, sql, style) for style in (_DECIMAL_POINT, _DECIMAL_COMMA))
    if is_point and is_comma:
        examples = format_examples(db, table, sql, f"contains({sql}, ',')")
        cause = f"in column {quote_value(name)} ({examples}) the comma may mark decimals or thousands"
        raise UserError(f"{table.source}: {cause}. Export the numbers with a decimal point and no grouping.")
    if is_point or is_comma:
        digits = f"regexp_replace({sql}, '[^-0-9{'.' if is_point else ','}]', '', 'g')"
        db.execute(f"UPDATE {table.name} SET {sql} = replace({digits}, ',', '.')")


def build_vector_sql(column: Column) -> str:
    """In text, the numbers may be in any brackets, and separated by commas, bars or spaces."""
    if column.type.endswith("]"):
        return f"TRY_CAST({column.sql} AS FLOAT[])"
    text = column.text_sql
    numbers = f"trim({text}, '[]{{}}() ')"
    return rf"""CASE WHEN {text} LIKE '[%,%]' THEN TRY_CAST({text} AS FLOAT[])
        WHEN {numbers} <> '' THEN TRY_CAST(string_split_regex({numbers}, '[,|\s]+') AS FLOAT[]) END"""


def find_vector_columns(db: Database, mappings: list[ColumnMapping]) -> list[str]:
    """Return the features whose first values are number lists of equal length, not all of them integers."""
    is_vector: dict[str, bool] = {}
    for mapping in mappings:
        for name, column in mapping.features.items():
            if name in is_vector or not column.type.startswith(("VARCHAR", "JSON", "FLOAT[", "DOUBLE[")):
                continue
            row = fetch_row(db, f"""
                SELECT min(len(v)) >= {MIN_LENGTH} AND min(len(v)) = max(len(v))
                    AND bool_and(list_count(v) IN (0, len(v))) AND bool_or(list_bool_or([x <> round(x) FOR x IN v]))
                FROM (SELECT {build_vector_sql(column)} AS v FROM (FROM {mapping.scan.rows} LIMIT 100000)
                      WHERE len(v) > 0 LIMIT 20) HAVING count(*) > 0
            """)  # fmt: skip
            is_vector |= {name: row[0]} if row else {}
    return [name for name in is_vector if is_vector[name]]


def _check_vectors(db: Database, table: Table, name: str, sql: str) -> None:
    """Set empty and non-finite vectors to NULL, and reject a column with differing or excessive lengths."""
    is_finite = f"coalesce(list_count({sql}) = nullif(len({sql}), 0) AND isfinite(list_sum({sql})), false)"
    if has_row(db, table.name, f"{sql} NOTNULL AND NOT {is_finite}"):
        rewrite_table(db, table.name, f"* REPLACE (if({is_finite}, {sql}, NULL) AS {sql})")
    query = f"SELECT len({sql}) AS size, min(#1) FROM {table.name} WHERE size > 0 GROUP BY size ORDER BY size LIMIT 2"
    if len(sizes := db.execute(query).fetchall()) > 1 or any(size > MAX_LENGTH for size, _ in sizes):
        actual = " and ".join(f"{quote_value(id_)} has {size:,} numbers" for size, id_ in sizes)
        cause = f"{table.source}: in column {quote_value(name)}, {actual}. Give all one length up to {MAX_LENGTH:,}"
        raise UserError(f"{cause}, or ignore it with ", suggest_column(table.name, name, ""))
