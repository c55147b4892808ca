"""Reduces the items or the users table to one row per id."""

from dataclasses import replace

from dien_core.errors import Message, Parameter, UserError
from dien_core.limits import END_OF_TIME
from dien_core.progress import print_note
from dien_tables.columns import ALIASES, ColumnMapping, ReadSpec, is_outcome, match_aliases, match_columns
from dien_tables.options import FIXED_COLUMNS, ReadOptions, suggest_column
from dien_tables.scan import Column, Scan, Table, quote_value
from dien_tables.sql import Database, build_match_sql, fetch_row, has_row, rewrite_table
from dien_tables.times import find_time_error, make_time_parsers

_TIME_COLUMNS = ["timestamp", "valid_from", "effective_date", "as_of", "snapshot_date", "updated_at", "ts", "date"]
_TIME_COLUMNS += ("feature_timestamp", *" ".join(ALIASES["timestamp"]).split())


def deduplicate_catalogue(db: Database, table: Table, spec: ReadSpec, mapping: ColumnMapping) -> Table:
    [key], options = FIXED_COLUMNS[spec.kind], spec.options
    values = f"concat({', '.join(['NULL', *table.features.values()])})"
    is_total = f"lower({key}) IN ('total', 'totals', 'grand total') AND {build_match_sql(values, '[-0-9.,]+')}"
    if has_row(db, table.name, f"rowid = {table.rows - 1} AND {is_total}"):
        raise UserError(f"{table.source}: the last row holds totals, not one of the {table.name}. Remove it.")
    if log_columns := _find_log_columns(db, table, key, mapping):
        listing = ", ".join(map(quote_value, log_columns))
        print_note(f"{table.source}: this is a log. Its {listing} are not features of the {table.name}.")
        features = {name: sql for name, sql in table.features.items() if name not in log_columns}
        return _merge_rows(db, replace(table, features=features), [key], options, is_log=True)
    [id_count] = fetch_row(db, f"SELECT count(DISTINCT {key}) FROM {table.name}")
    if id_count == table.rows:
        return table
    columns = [Column(name, sql, "VARCHAR") for name, sql in table.features.items()]
    candidates = (column for name in _TIME_COLUMNS for column in match_columns(name, columns))
    if not (time := next((column for column in candidates if _varies_within_id(db, table, key, column.sql)), None)):
        return _merge_rows(db, table, [key], options)

    table = _merge_rows(db, _add_timestamp(db, table, key, time, options), [key, "timestamp"], options)
    dated = f"{table.name}_dated"
    db.execute(f"""
        DROP TABLE IF EXISTS {dated}; ALTER TABLE {table.name} RENAME TO {dated};
        CREATE TABLE {table.name} AS SELECT * EXCLUDE (timestamp) FROM {dated}
        WHERE rowid IN (SELECT arg_max(rowid, timestamp) FROM {dated} GROUP BY {key}) ORDER BY rowid
    """)
    print_note(f"{table.source}: {quote_value(time.name)} dates the {table.rows:,} rows of {id_count:,} {table.name}.")
    return replace(table, rows=id_count, dated=dated)


def _varies_within_id(db: Database, table: Table, key: str, sql: str) -> bool:
    return bool(fetch_row(db, f"SELECT 1 FROM {table.name} GROUP BY {key} HAVING min({sql}) <> max({sql}) LIMIT 1"))


def _find_log_columns(db: Database, table: Table, key: str, mapping: ColumnMapping) -> list[str]:
    """If the table is a log, return the features that are its outcomes, its times and the other entity's id."""
    names = {column: name for name, column in mapping.features.items() if name in table.features}
    other_key = "item_id" if key == "user_id" else "user_id"
    other_ids, times, labels = (match_aliases(name, list(names)) for name in (other_key, "timestamp", "clicked"))
    outcomes = [column for column in names if is_outcome(column.name)]
    # A catalogue may have a label, an owner's id or past clicks, but those differ between its rows only in a log.
    has_label = any(is_outcome(c.name) and "clicks" not in c.name.lower() for c in labels)
    has_totals = bool(outcomes and times and match_aliases("impressions", list(names)))
    if has_label or has_totals or any(_varies_within_id(db, table, key, table.features[names[c]]) for c in other_ids):
        return [name for column, name in names.items() if column in {*other_ids, *times, *labels, *outcomes}]
    return []


def _add_timestamp(db: Database, table: Table, key: str, column: Column, options: ReadOptions) -> Table:
    """Parse the feature `column` into `timestamp`. A row without one is valid from time 0."""
    rows = f"(SELECT rowid + 1 AS n, * FROM {table.name})"
    scan = Scan(table.source, rows, [column], lambda n: f"{table.source}, row {n}")
    parser = make_time_parsers(db, [(scan, column)], options)(column)
    rewrite_table(db, table.name, f"*, if({column.sql} IS NULL, 0, {parser.sql}) AS timestamp")
    is_invalid = f"(timestamp BETWEEN 0 AND {END_OF_TIME - 1}) IS NOT TRUE"
    if row := fetch_row(db, f"SELECT {key}, {column.sql} FROM {table.name} WHERE {is_invalid} LIMIT 1"):
        location = f"{table.source}: for {key} {quote_value(row[0])}, {column.name} {quote_value(row[1])} "
        raise UserError(location, *parser.describe_error(row[1]))
    if error := find_time_error(db, table, options):
        raise UserError(f"{table.source}: the values of {column.name} ", *error)
    return replace(table, features={name: sql for name, sql in table.features.items() if name != column.name})


def _merge_rows(db: Database, table: Table, keys: list[str], options: ReadOptions, is_log: bool = False) -> Table:
    """Coalesce the rows of each group. Conflicting values are dropped, and with too many the whole column is."""
    groups, kept = f"FROM {table.name} GROUP BY {', '.join(keys)}", table.features | table.vectors
    [group_count] = fetch_row(db, f"SELECT count(*) FROM (SELECT 1 {groups})")
    fix: Message = ("give each id one value, or date the rows with ", suggest_column(table.name, "timestamp"))
    if is_log:
        fix = "name it in ", Parameter("ad_fields" if table.name == "items" else "context")
    merged = {}
    for name, sql in dict(kept).items():
        # In a log, a value that only some rows have may depend on the outcome.
        conflicts = f"min({sql}) <> max({sql})" + f" OR count({sql}) BETWEEN 1 AND count(*) - 1" * is_log
        merged[name] = f"if({conflicts}, NULL, min({sql})) AS {sql}"
        query = f"SELECT count(*) OVER (), {keys[0]} {groups} HAVING {conflicts} ORDER BY min(rowid) LIMIT 1"
        for conflict_count, example_id in db.execute(query).fetchall():
            if conflict_count > options.bad_rows * group_count:
                del kept[name]
            cause = f"{conflict_count:,} {table.name}, such as {quote_value(example_id)}, have conflicting rows"
            dropped = f"dropped {'those values of ' * (name in kept)}column {quote_value(name)}"
            print_note(f"{table.source}: {cause}: {dropped}. To keep it, ", *fix)
    columns = ", ".join([*keys, *(merged[name] for name in kept)])
    db.execute(f"CREATE OR REPLACE TABLE {table.name} AS SELECT {columns} {groups} ORDER BY min(rowid)")
    features, vectors = ({n: sql for n, sql in each.items() if n in kept} for each in (table.features, table.vectors))
    return replace(table, rows=group_count, features=features, vectors=vectors)
