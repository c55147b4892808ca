"""Checks of id columns: placeholders for guests, ids saved as floats, and the overlap between tables."""

from dataclasses import replace

from dien_core.errors import Message, Parameter, UserError
from dien_core.ids import GUEST_PLACEHOLDERS
from dien_core.limits import GUEST
from dien_core.progress import print_note
from dien_tables.options import CATALOGUES, FIXED_COLUMNS, Kind, suggest_column
from dien_tables.scan import Table, format_examples, quote_value
from dien_tables.sql import Database, all_match, build_in_sql, build_match_sql, fetch_row, has_row, rewrite_table

# Any of these may be a real user, so it must also have far more rows than real users do.
_WORDS = "0 00 000 -1 -99 -999 - -- ? na n/a nil none null nan guest anon anonymous unknown default missing unset"
_PLACEHOLDERS = {to_case(word) for word in _WORDS.split() for to_case in (str.lower, str.upper, str.title)}
_PLACEHOLDERS |= {digit * size for digit in "09" for size in range(4, 33)} | {"[object Object]", "(none)", "(unknown)"}
_MIN_ROWS, _MIN_ROW_RATIO = 50, 3
_DOMINANT_FRACTION = 0.05
_MIN_OVERLAP = 0.1  # of the smaller id set, since a catalogue may be far larger than a log, or cover only its ads
_MIN_PAIR_IDS = 20  # with fewer distinct ids, the pairs may all be of new users and new ads


def normalize_ids(
    db: Database, kind: Kind, table: Table, earlier: dict[Kind, Table], placeholders: set[str], guests: tuple[str, ...]
) -> Table:
    """A placeholder that is detected in one log is added to `placeholders`, and is a guest in all tables."""
    if kind in ("events", "impressions") and not guests and (new := _find_placeholders(db, table) - placeholders):
        placeholders |= new
        for log in (log for log in earlier.values() if log.name not in CATALOGUES):
            _replace_guest_ids(db, log, new)
    if kind != "items":
        _replace_guest_ids(db, table, {*GUEST_PLACEHOLDERS, *guests, *placeholders})
    for column in (name for name in FIXED_COLUMNS[kind] if name.endswith("_id")):
        _reject_float_ids(db, table, column)
    return replace(table, rows=len(db.table(table.name)))


def _find_placeholders(db: Database, log: Table) -> set[str]:
    """Return the placeholders with an outlying row count. Any other id that dominates the log is only reported."""
    is_suspect = f"({build_in_sql('user_id', _PLACEHOLDERS)} OR (n >= {_DOMINANT_FRACTION * log.rows} AND users > 20))"
    outliers = db.execute(f"""
        WITH counts AS (SELECT user_id, count(*) AS n, count(*) OVER () AS users FROM {log.name}
                        WHERE NOT {build_in_sql("user_id", GUEST_PLACEHOLDERS)} GROUP BY user_id)
        SELECT user_id, n FROM counts WHERE {is_suspect} AND n >= {_MIN_ROWS}
            AND n > {_MIN_ROW_RATIO} * (SELECT quantile_disc(n, 0.999) FROM counts WHERE NOT {is_suspect})
    """).fetchall()
    for user_id, row_count in outliers:
        if user_id not in _PLACEHOLDERS:
            share = f"user_id {quote_value(user_id)} has {row_count / log.rows:.0%} of the {log.name}"
            print_note(f"{log.source}: {share}. If it is a placeholder for guests, pass ", Parameter("guest", user_id))
    return {user_id for user_id, _ in outliers} & _PLACEHOLDERS


def _replace_guest_ids(db: Database, table: Table, ids: set[str]) -> None:
    """A log keeps these rows under the id `GUEST`. The users table drops them."""
    is_guest = build_in_sql("user_id", ids)
    counts = dict(db.execute(f"SELECT user_id, count(*) FROM {table.name} WHERE {is_guest} GROUP BY 1").fetchall())
    if not (row_count := sum(counts.values())):
        return
    listing = " or ".join(quote_value(user_id) if user_id else "empty" for user_id in sorted(counts))
    fix: Message = ("To take the ids from another column, pass ", suggest_column(table.name, "user_id"))
    if counts.keys() - GUEST_PLACEHOLDERS:
        fix = "If that is a real user, name the actual placeholder, or none, as in ", Parameter("guest", "")
    if row_count == table.rows and table.name in ("events", "users"):
        raise UserError(f"{table.source}: every user_id is {listing}, which means a guest. ", *fix)
    summary = f"{row_count:,} of {table.rows:,} {table.name} have a user_id that is {listing}"
    print_note(f"{table.source}: {summary}. They are guests, who have no history or profile. ", *fix)
    if table.name == "users":
        rewrite_table(db, table.name, "*", f"NOT {is_guest}")
    elif counts.keys() != {GUEST}:
        rewrite_table(db, table.name, f"* REPLACE (if({is_guest}, '{GUEST}', user_id) AS user_id)")


def _reject_float_ids(db: Database, table: Table, column: str) -> None:
    """A data frame converts integers to floats in a column with a blank, which may affect one file only."""
    is_float = f"ends_with({column}, '.0') AND " + build_match_sql(column, r"-?\d+\.0")
    if not has_row(db, table.name, is_float):
        return
    has_integer_form = f"{is_float} AND {column}[:-3] IN (SELECT {column} FROM {table.name})"
    if all_match(db, table.name, column, r"(-?\d+(\.0)?)?") or has_row(db, table.name, has_integer_form):
        raise UserError(
            f"{table.source}: {column}s end in .0 ({format_examples(db, table, column, is_float)}), "
            "so they were saved as floats and would match no others. Export them as integers or text."
        )


def check_overlaps(db: Database, tables: dict[Kind, Table], new: Kind) -> None:
    """Compare the table `new` with each one that was read before it."""
    for old in [kind for kind in tables if kind != new]:
        keys = [key for key in ("user_id", "item_id") if key in FIXED_COLUMNS[old] and key in FIXED_COLUMNS[new]]
        left, right = sorted([tables[old], tables[new]], key=lambda table: table.name not in (*CATALOGUES, "pairs"))
        for key in keys:
            if left.name in CATALOGUES and right.name != "pairs" and (error := _find_mismatch(db, left, right, key)):
                raise error
            _check_leading_zeros(db, left, right, key)
        # New ads or new users are valid, but pairs in which both are unknown would all get the same score.
        if {old, new} == {"events" if "events" in tables else "impressions", "pairs"}:
            catalogues = {"user_id": tables.get("users"), "item_id": tables.get("items")}
            references = [(table, key) for key in keys for table in (right, catalogues[key]) if table]
            errors = [_find_mismatch(db, left, table, key, _MIN_PAIR_IDS) for table, key in references]
            if errors[0] and all(errors):
                raise errors[0]


def _build_ids_sql(table: Table, key: str) -> str:
    return f"(SELECT DISTINCT {key} FROM {table.name} WHERE {key} <> '')"


def _find_mismatch(db: Database, left: Table, right: Table, key: str, min_ids: int = 0) -> UserError | None:
    left_count, right_count, shared_count = db.execute(f"""
        SELECT count(l.{key}), count(r.{key}), count_if(l.{key} = r.{key})
        FROM {_build_ids_sql(left, key)} l FULL JOIN {_build_ids_sql(right, key)} r ON l.{key} = r.{key}
    """).fetchall()[0]
    if left_count < min_ids or (shared_count := shared_count or 0) >= _MIN_OVERLAP * min(left_count, right_count):
        return None
    left_ids, right_ids = (format_examples(db, table, key, f"{key} <> ''") for table in (left, right))
    return UserError(
        f"{left.source} does not match {right.source}: only {shared_count:,} of its {left_count:,} {key}s are among "
        f"the {right_count:,} there. Its ids look like {left_ids}, and those of the {right.name} like {right_ids}. "
        "Check that the files belong together and that no leading zeros were lost, or name the column with ",
        suggest_column(left.name, key),
    )


def _check_leading_zeros(db: Database, left: Table, right: Table, key: str) -> None:
    """Reject tables of which one has the id 007, and the other has 7 and no leading zeros."""
    is_padded = f"starts_with({key}, '0') AND {key} <> '0'"
    if (left_has_zeros := has_row(db, left.name, is_padded)) == has_row(db, right.name, is_padded):
        return
    padded, unpadded = (left, right) if left_has_zeros else (right, left)
    query = f"""SELECT count(*), count(long), arg_min({key}, long), min(long)
        FROM (FROM {_build_ids_sql(unpadded, key)} ANTI JOIN {padded.name} USING ({key}))
        LEFT JOIN (SELECT {key} AS long FROM {_build_ids_sql(padded, key)} WHERE {is_padded})
            ON {key} = ltrim(long, '0')"""
    unmatched_count, match_count, short_id, long_id = fetch_row(db, query)
    if match_count > _MIN_OVERLAP * unmatched_count:
        raise UserError(
            f"{unpadded.source}: {match_count:,} of its {key}s match those of {padded.source} only with leading "
            f"zeros, as {short_id!r} and {long_id!r} do. Export the ids again as text, which keeps the zeros."
        )
