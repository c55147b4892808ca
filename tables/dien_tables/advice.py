"""Inspects a sample of a source's rows, to say which option reads each unused column."""

import re
from collections import defaultdict
from contextlib import suppress

from dien_core.errors import Message, Parameter
from dien_core.timestamps import parse_timestamp_ms
from dien_tables.columns import ColumnMapping, ReadSpec, is_outcome, to_feature_name
from dien_tables.options import SERVED_COLUMNS, suggest_column
from dien_tables.scan import Column, quote_value
from dien_tables.sql import Database, fetch_row

_SAMPLE_ROWS = 20_000
_COUNT_NAME = r"(row_?|n_)?(count|cnt|freq|frequency|n|views|shows|pv|impressions?)"
_TIME_NAME = r"time|stamp|date|epoch|(\b|_)(ts|ms|at)$"


def describe_unused_columns(db: Database, spec: ReadSpec, mappings: list[ColumnMapping]) -> Message:
    unused = {to_feature_name(column.name): (mapping, column) for mapping in mappings for column in mapping.unused}
    skipped = {*SERVED_COLUMNS, *(to_feature_name(path.partition(".")[0]) for path in spec.renames.values())}
    groups = defaultdict(list)
    for name in (name for name in unused if name not in skipped):
        if group := _classify_column(db, spec, *unused[name]):
            groups[group].append(name)
    parts: Message = ()
    for group, names in groups.items():
        parts += {
            "index": ("; to keep row numbers, rename them with ", suggest_column(spec.kind, "NAME")),
            "count": ("; if a row stands for several, pass ", suggest_column("impressions", "weight", names[0])),
            "label": ("; non-clicks are events too, unless the file is passed only as ", Parameter("impressions")),
            "outcome": (f"; an outcome is never a feature: {', '.join(names)}",),
        }.get(group, ("; train with ", Parameter(group, names)))
    listing = ", ".join(quote_value(name) for names in groups.values() for name in names)
    return (f"{spec.source_name}: unused columns {listing}", *parts) if parts else ()


def _classify_column(db: Database, spec: ReadSpec, mapping: ColumnMapping, column: Column) -> str | None:
    """Return the parameter that takes `column`, a key of the other advice, or None for a blank column."""
    if is_outcome(column.name, has_totals="impressions" in mapping.typed):
        return "label" if spec.kind == "events" else "outcome"
    item, value = mapping.typed.get("item_id", column).sql, f"nullif({column.text_sql}, '')"
    counts = f"count(DISTINCT {value}), count(DISTINCT {item}) = count(DISTINCT ({item}, {value}))"
    value_count, is_per_item = fetch_row(db, f"SELECT {counts} FROM (FROM {mapping.scan.rows} LIMIT {_SAMPLE_ROWS})")
    if not value_count or spec.kind != "impressions":
        return ("event_fields" if spec.kind == "events" else "index") if value_count else None
    if re.fullmatch(_COUNT_NAME, column.name.lower()):
        return "count"
    return "ad_fields" if value_count > 1 and is_per_item else "context"


def suggest_time_column(db: Database, spec: ReadSpec, mapping: ColumnMapping) -> Message:
    """If the inferred time column has whole days or hours and an unused one has finer times, return that advice."""

    def has_fine_times(column: Column) -> bool:
        texts = db.execute(f"SELECT {column.text_sql} FROM {mapping.scan.rows} LIMIT 100").fetchall()
        with suppress(ValueError):
            return any(time > 10**12 and time % 3_600_000 for time in (parse_timestamp_ms(t) for (t,) in texts if t))
        return False

    time = None if "timestamp" in spec.renames else mapping.typed.get("timestamp")
    for column in (c for c in mapping.unused if re.search(_TIME_NAME, c.name.lower()) and not is_outcome(c.name)):
        if time and has_fine_times(column) and not has_fine_times(time):
            cause = f"{mapping.scan.name}: {quote_value(column.name)} has finer times than {quote_value(time.name)}"
            return f"{cause}. To use it, pass ", suggest_column(spec.kind, "timestamp", column.name)
    return ()
