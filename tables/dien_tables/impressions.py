"""Converts the rows of an impression log into distinct impressions."""

from dataclasses import replace

from dien_core.limits import GUEST
from dien_core.progress import print_note
from dien_tables.options import OPTIONAL_COLUMNS, SERVED_COLUMNS
from dien_tables.scan import Table
from dien_tables.sql import Database, fetch_row, has_row

_IS_GUEST = f"(user_id = '{GUEST}')"
_IS_UNIDENTIFIED = "(impression_id ISNULL AND weight ISNULL)"
_BY_ID = "WHEN impression_id NOTNULL THEN concat_ws(chr(31), item_id, impression_id)"
_BY_USER = f"WHEN NOT {_IS_GUEST} AND weight ISNULL THEN concat_ws(chr(31), item_id, user_id, timestamp)"
_MIN_CLICKS, _MAX_CLICK_DELAY_MS, _SAMPLE_ROWS = 20, 3_600_000, 500_000
_ROW_ORDER = "PARTITION BY user_id, item_id ORDER BY timestamp, clicked, converted IS TRUE, n ROWS"


def normalize_rows(db: Database, table: Table) -> Table:
    """Expand rows of totals into weighted rows, attribute separate click rows, and drop the staging columns."""
    if has_row(db, "impressions", "impressions NOTNULL OR weight = 0"):
        _expand_totals(db)
    if (keyed_rows := _build_click_rows_sql(db, table)) and _merge_rows(db, table, "impressions", keyed_rows):
        note = "each click is a row of its own, and was joined to the latest impression of its user and item"
        print_note(f"{table.source}: {note}. For an exact join, give both rows the same impression_id.")
    for name in ("impressions", "clicks", "conversions", "is_stream"):
        db.execute(f"ALTER TABLE impressions DROP COLUMN {name}")
    distinct = merge_impressions(db, table)
    if "weight" in distinct.present:
        [total] = fetch_row(db, "SELECT sum(coalesce(weight, 1)) FROM impressions")
        print_note(f"{table.source}: by their weights or totals, {table.rows:,} rows are {total:,.0f} impressions.")
    elif distinct.rows < table.rows:
        print_note(f"{table.source}: merged {table.rows:,} rows into {distinct.rows:,} impressions.")
    return distinct


def merge_impressions(db: Database, table: Table) -> Table:
    """Leave one row per impression in `impressions`, and the rows that the service counts in `counted_impressions`."""
    # In a log dated by whole minutes or days, a user's repeated rows are separate impressions, but are counted once.
    is_coarse = not has_row(db, "impressions", "timestamp % 60000 <> 0")
    keyed_rows = "(SELECT rowid AS n, CASE {} END AS key, * FROM impressions)"
    _merge_rows(db, table, "impressions", keyed_rows.format(_BY_ID if is_coarse else f"{_BY_ID} {_BY_USER}"))
    has_repeats = is_coarse and _merge_rows(db, table, "merged", keyed_rows.format(_BY_USER))
    db.execute(f"CREATE OR REPLACE VIEW counted_impressions AS FROM {'merged' if has_repeats else 'impressions'}")
    value_counts = fetch_row(db, f"SELECT count(COLUMNS({list(OPTIONAL_COLUMNS)})) FROM impressions")
    present = frozenset(name for name, count in zip(OPTIONAL_COLUMNS, value_counts, strict=True) if count)
    return replace(table, rows=len(db.table("impressions")), present=present)


def _expand_totals(db: Database) -> None:
    """Replace a row of totals with up to three: its conversions, its other clicks and its non-clicks."""
    db.execute("""
        CREATE OR REPLACE TABLE impressions AS
        SELECT * EXCLUDE (part) REPLACE (part[1] AS clicked, part[2] AS converted,
            if(impressions ISNULL, weight, part[3] * coalesce(weight, 1)) AS weight,
            if(impressions ISNULL, impression_id, NULL) AS impression_id)
        FROM (SELECT *, unnest(if(impressions ISNULL, [(clicked, converted, 1.0)], [
            (true, true, least(coalesce(conversions, 0), clicks)),
            (true, if(conversions NOTNULL, false, NULL), clicks - coalesce(conversions, 0)),
            (false, NULL, impressions - clicks)])) AS part FROM impressions)
        WHERE part[3] * coalesce(weight, 1) > 0
    """)


def _build_click_rows_sql(db: Database, table: Table) -> str | None:
    """If clicks are separate rows without an id, return the rows with a `key` that joins each to its impression.

    That is so in an event stream, and where 90% of the clicks follow a non-click far sooner than non-clicks do.
    """
    is_shown = "NOT clicked AND converted IS NOT TRUE"
    rows = f"""(SELECT *, count(*) FILTER ({is_shown}) OVER earlier + ({is_shown})::INTEGER AS shown_index,
            count(*) FILTER (clicked) OVER earlier AS click_index,
            coalesce(timestamp - max(timestamp) FILTER ({is_shown}) OVER earlier, 1e18) AS gap
        FROM (SELECT rowid AS n, * FROM impressions WHERE {_IS_UNIDENTIFIED} AND {{}})
        WINDOW earlier AS ({_ROW_ORDER} BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING))"""
    delays = db.execute(f"""
        SELECT {_IS_GUEST}, quantile_disc(gap, 0.9) FILTER (clicked) AS delay
        FROM {rows.format(f"hash(user_id, item_id) % {1 + table.rows // _SAMPLE_ROWS} = 0")} GROUP BY 1
        HAVING count_if(clicked) >= {_MIN_CLICKS} AND delay <= {_MAX_CLICK_DELAY_MS}
            AND delay < quantile_disc(gap, 0.25) FILTER (NOT clicked)
    """).fetchall()
    if not delays and not has_row(db, "impressions", f"is_stream AND {_IS_UNIDENTIFIED}"):
        return None
    is_joined = [f"(({_IS_GUEST} = {is_guest} OR {delay} > 0) AND gap <= {20 * delay})" for is_guest, delay in delays]
    # Guests share one user id, so their clicks move to earlier impressions until each has its own.
    later = f"OVER ({_ROW_ORDER} BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING)"
    guest_target = f"click_index + min(shown_index - click_index) FILTER (clicked) {later}"
    click_target = f"max(target) FILTER (clicked) OVER ({_ROW_ORDER} UNBOUNDED PRECEDING)"
    key = f"concat_ws(chr(31), item_id, user_id, if(clicked OR {is_shown}, target, coalesce({click_target}, target)))"
    return f"""(SELECT * EXCLUDE (shown_index, click_index, gap, target),
            if({" OR ".join([f"({is_shown})", "is_stream", *is_joined])}, {key}, NULL) AS key
        FROM (SELECT *, if(clicked AND {_IS_GUEST}, {guest_target}, shown_index) AS target FROM {rows.format("true")})
        UNION ALL BY NAME SELECT rowid AS n, * FROM impressions WHERE NOT {_IS_UNIDENTIFIED})"""


def _merge_rows(db: Database, table: Table, output_table: str, keyed_rows: str) -> bool:
    """Merge the `keyed_rows` that share a non-NULL `key` into `output_table`. Return False if there are none."""
    query = f"SELECT hash(key) AS key_hash FROM {keyed_rows} WHERE key NOTNULL GROUP BY key_hash HAVING count(*) > 1"
    if not fetch_row(db, f"CREATE OR REPLACE TABLE repeated_keys AS {query}")[0]:
        return False
    # A later row may lack a value, or have one that depends on the outcome, so the earliest value is used.
    columns = ["position", "impression_id", *SERVED_COLUMNS, *table.features.values()]
    merged = [f"arg_min({column}, (timestamp, clicked, {column})) AS {column}" for column in columns]
    for label, time in (("clicked", "click_timestamp"), ("converted", "conversion_timestamp")):
        row_time = f"nullif(min(timestamp) FILTER ({label}), min(timestamp))"
        merged += f"bool_or({label}) AS {label}", f"coalesce(min({time}), {row_time}) AS {time}"
    is_repeated = "(key NOTNULL AND hash(key) IN (FROM repeated_keys))"
    db.execute(f"""
        CREATE OR REPLACE TABLE {output_table} AS SELECT * EXCLUDE (n) FROM (
            SELECT * EXCLUDE (key) FROM {keyed_rows} WHERE NOT {is_repeated}
            UNION ALL BY NAME
            SELECT min(n) AS n, max(user_id) AS user_id, min(item_id) AS item_id, min(timestamp) AS timestamp,
                if(bool_or(clicked), max(weight) FILTER (clicked), max(weight)) AS weight, {", ".join(merged)}
            FROM {keyed_rows} WHERE {is_repeated} GROUP BY key
        ) ORDER BY n
    """)
    return True
