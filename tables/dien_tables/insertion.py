"""Inserts a source's scans into one normalised table, and skips or rejects the invalid rows."""

from dataclasses import replace

from dien_core.errors import Message, Parameter, UserError
from dien_core.limits import END_OF_TIME, MAX_POSITION
from dien_core.progress import print_note
from dien_tables import features, times, values
from dien_tables.columns import ColumnMapping, ReadSpec
from dien_tables.options import CATALOGUES, FIXED_COLUMNS, OPTIONAL_COLUMNS, ReadOptions, TooFewRows
from dien_tables.scan import Column, Table, quote_value
from dien_tables.sources import wrap_read_errors
from dien_tables.sql import Database, build_in_sql, fetch_row, rewrite_table
from dien_tables.times import TimeParsers

_FIXED_TYPES = {"timestamp": "BIGINT", "clicked": "BOOLEAN"} | dict.fromkeys(("user_id", "item_id"), "TEXT DEFAULT ''")
# `impressions.normalize_rows` consumes and drops these.
_STAGING_TYPES = {"impressions": "DOUBLE", "clicks": "DOUBLE", "conversions": "DOUBLE", "is_stream": "BOOLEAN"}


def insert_rows(db: Database, spec: ReadSpec, mappings: list[ColumnMapping]) -> Table:
    vector_names = features.find_vector_columns(db, mappings) if spec.kind in CATALOGUES else []
    names = dict.fromkeys(name for mapping in mappings for name in mapping.features if name not in vector_names)
    vectors = {name: f"v{i}" for i, name in enumerate(vector_names)}
    table = Table(spec.kind, spec.source_name, 0, {name: f"f{i}" for i, name in enumerate(names)}, vectors=vectors)
    types = {name: _FIXED_TYPES[name] for name in FIXED_COLUMNS[spec.kind]}
    types |= dict.fromkeys(table.features.values(), "VARCHAR") | dict.fromkeys(vectors.values(), "FLOAT[]")
    types |= OPTIONAL_COLUMNS | _STAGING_TYPES if spec.kind == "impressions" else {}
    db.execute(f"CREATE OR REPLACE TABLE {table.name} ({', '.join(map(' '.join, types.items()))}, is_valid BOOLEAN)")

    time_columns = [(m.scan, column) for m in mappings for name, column in m.typed.items() if "timestamp" in name]
    time_parsers, first_error = times.make_time_parsers(db, time_columns, spec.options), Message()
    for mapping in mappings:
        with wrap_read_errors(mapping.scan.name):
            row_count, error = _insert_scan(db, table, mapping, time_parsers)
        table, first_error = replace(table, rows=table.rows + row_count), first_error or error
    if first_error and spec.kind == "pairs":
        raise UserError(*first_error)  # every pair must get a score
    if first_error:
        table = drop_invalid_rows(db, table, "NOT is_valid", first_error, spec.options)
    if not table.rows:
        raise TooFewRows(f"{table.source}: there are no rows. Check that the export of the {table.name} finished.")
    db.execute(f"ALTER TABLE {table.name} DROP COLUMN is_valid")
    return features.normalize_features(db, table, any(mapping.scan.is_delimited for mapping in mappings))


def drop_invalid_rows(db: Database, table: Table, is_invalid: str, error: Message, options: ReadOptions) -> Table:
    """Drop the rows for which the SQL `is_invalid` holds, up to `options.bad_rows`. `error` describes the first."""
    [count] = fetch_row(db, f"SELECT count(*) FROM {table.name} WHERE {is_invalid}")
    if count > options.bad_rows * table.rows:
        # Where an option parses the rows, skipping them would lose data.
        limit = f" {count:,} of {table.rows:,} rows are invalid, more than ", Parameter("bad_rows"), " allows."
        raise UserError(*error, *(limit if count < table.rows and isinstance(error[-1], str) else ()))
    print_note(f"Skipped {count:,} of {table.rows:,} {table.name} as invalid. The first is ", *error)
    rewrite_table(db, table.name, "*", f"NOT ({is_invalid})")
    return replace(table, rows=table.rows - count)


def _insert_scan(db: Database, table: Table, mapping: ColumnMapping, time_parsers: TimeParsers) -> tuple[int, Message]:
    """Append the scan's rows to `table`. Return their count, and the error of the first invalid one."""
    totals = {"clicked": "clicks", "converted": "conversions"} if "impressions" in mapping.typed else {}
    scan, columns = mapping.scan, {totals.get(name, name): column for name, column in mapping.typed.items()}
    parsers = {name: _build_parser(table, name, column, mapping, time_parsers) for name, column in columns.items()}
    parsed = f"(SELECT *, {', '.join(f'{parser.sql} AS {name}' for name, parser in parsers.items())} FROM {scan.rows})"
    conditions = {}
    for name, column in columns.items():
        is_valid = f"(({name} BETWEEN 0 AND {END_OF_TIME - 1}) IS TRUE)" if "timestamp" in name else f"({name} NOTNULL)"
        is_optional = name not in (*_FIXED_TYPES, "impressions")
        conditions[name] = f"if({is_valid}, true, {is_optional} AND {column.is_null_sql})"

    def find_error(order: str) -> tuple[Message, bool]:
        """Return the error of the first invalid row in `order`, and whether the row is malformed."""
        cases = [f"WHEN NOT {sql} THEN ['{name}', trim({columns[name].text_sql})]" for name, sql in conditions.items()]
        error = f"CASE WHEN {scan.malformed_sql} THEN ['', ''] {' '.join(cases)} END"
        n, (name, text) = fetch_row(db, f"SELECT n, {error} AS error FROM {parsed} WHERE error NOTNULL {order} LIMIT 1")
        if not name:
            return (f"{scan.locate(n)}: {scan.describe_malformed(n)}",), True
        location = f"{scan.locate(n)}: {columns[name].name}"
        if not text:
            return (f"{location} is empty. Fill it in, or remove the row.",), False
        return (f"{location} {quote_value(text)} ", *parsers[name].describe_error(text)), False

    selected = {name: name for name in columns} | _derive_labels(columns)
    selected["is_valid"] = " AND ".join([f"NOT {scan.malformed_sql}", *conditions.values()])
    for name, column in mapping.features.items():
        build_sql = features.build_vector_sql if name in table.vectors else features.build_feature_sql
        selected[(table.features | table.vectors)[name]] = build_sql(column)
    query = f"SELECT {', '.join(f'{sql} AS {name}' for name, sql in selected.items())} FROM {parsed}"
    [row_count] = fetch_row(db, f"INSERT INTO {table.name} BY NAME {query}")
    added = f"(SELECT rowid - {table.rows} + 1 AS n, * FROM {table.name} WHERE rowid >= {table.rows})"
    error_count, last_error_number = fetch_row(db, f"SELECT count(*), max(n) FROM {added} WHERE NOT is_valid")
    first_error = find_error("")[0] if error_count else ()
    if last_error_number == row_count:
        error, is_malformed = find_error("ORDER BY n DESC")
        if is_malformed or not scan.is_complete:  # a truncated file lacks more than this row
            raise UserError(*(first_error if error_count == row_count else error))
    if scan.is_delimited and "timestamp" in columns:
        times.reject_truncated_time(db, f"{added} WHERE n >= {row_count - 1}", scan, columns["timestamp"])
    return row_count, first_error


def _derive_labels(columns: dict[str, Column]) -> dict[str, str]:
    """Return SQL for the impression columns that follow from others. An outcome time of 0 is a missing one."""
    derived = {name: f"nullif({name}, 0)" for name in columns if name.endswith("_timestamp")}
    if "impressions" in columns:
        return derived | {"clicks": "coalesce(clicks, 0)"}
    if (label := columns.get("clicked")) and not (label.is_integer or label.type == "BOOLEAN"):
        word = f"lower(trim({label.text_sql}))"
        derived["is_stream"] = build_in_sql(word, {"click", *values.IMPRESSION_WORDS, *values.CONVERSION_WORDS})
        derived["converted"] = f"nullif({build_in_sql(word, values.CONVERSION_WORDS)}, false)"
    if "click_timestamp" in columns:
        derived["clicked"] = "coalesce(click_timestamp > 0, false)"
    if "conversion_timestamp" in columns:
        derived["converted"] = "nullif(conversion_timestamp > 0, false)"
    return derived | {name: name for name in ("clicked", "converted") if name in columns}


def _build_parser(table: Table, name: str, column: Column, mapping: ColumnMapping, time: TimeParsers) -> values.Parser:
    if "timestamp" in name:
        return time(column)
    if name in ("clicked", "converted"):
        return values.build_label_parser(column, allow_counts=name == "converted")
    if name in ("user_id", "item_id"):  # a guest has no id, and an event's other fields may describe its item
        fields = [each for field, each in mapping.features.items() if field != "action" and table.name == "events"]
        conditions = [str(name == "user_id"), *(f"{features.build_feature_sql(each)} NOTNULL" for each in fields)]
        return values.build_id_parser(column, allow_blank=" OR ".join(conditions))
    if name == "impression_id":
        parser = values.build_id_parser(column)
        return parser._replace(sql=f"if({column.is_null_sql}, NULL, {parser.sql})")
    if name == "model_version":
        return values.Parser(features.build_feature_sql(column), lambda _: ())
    maximum = {"position": MAX_POSITION, "ctr": 1, "cvr": 1}.get(name, 10**12)
    return values.build_number_parser(column, maximum, is_whole=name in ("position", "impressions", "clicks"))
