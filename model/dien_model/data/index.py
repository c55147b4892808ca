"""Converts the tables into sorted arrays of row indices."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dien_core.arrays import SLICE, Ints
from dien_core.limits import DAY_MS, GUEST
from dien_model.data.logs import Logs, build_pack_sql
from dien_model.data.timeline import Impressions, Targets, Timeline
from dien_tables import Table

# Optional impression column -> its array's name and SQL.
_OPTIONAL_ARRAYS = {
    "position": ("position", "coalesce(position, -1)::SMALLINT"),
    "weight": ("weight", "coalesce(weight, 1)::FLOAT"),
    "converted": ("converted", "coalesce(converted AND clicked, false)"),
    "click_timestamp": ("click_time", "coalesce(click_timestamp, -1)"),
    "conversion_timestamp": ("conversion_time", "coalesce(conversion_timestamp, -1)"),
}


class Index(NamedTuple):
    """Arrays of rowids in the tables `user_index`, `item_index` and `context_index`, which `build_index` creates."""

    timeline: Timeline
    impressions: Impressions
    targets: Targets


def build_index(logs: Logs) -> Index:
    events, targets = logs.events, logs.targets
    others = [table.name for table in (logs.impressions, logs.pairs) if table]
    other_users_sql = "".join(f" UNION SELECT user_id FROM {name}" for name in others)
    other_items_sql = "".join(f" UNION SELECT item_id, '' FROM {name}" for name in others)
    ad_features_sql = build_pack_sql(logs.ads) if logs.ads and logs.ads.features else None
    if targets and ad_features_sql:
        other_items_sql += f" UNION SELECT item_id, {ad_features_sql} FROM {targets.name}"
    contexts = f"SELECT DISTINCT {build_pack_sql(targets)} FROM {targets.name}" if targets else "SELECT ''"
    logs.db.execute(f"""
        CREATE TABLE user_index AS FROM (SELECT DISTINCT user_id FROM events {other_users_sql}) ORDER BY user_id;
        CREATE TABLE item_index AS
            FROM (SELECT DISTINCT item_id, {build_pack_sql(events)} AS features FROM events {other_items_sql})
            ORDER BY item_id || features;
        CREATE TABLE context_index AS FROM ({contexts}) AS contexts(features) ORDER BY features
    """)
    timeline, impressions = _build_timeline(logs), _build_impressions(logs)
    if not targets:
        known = slice(timeline.starts[0], None)  # guests have no history, so their events are not targets
        user, time, item = timeline.user[known], timeline.time[known], timeline.item[known]
        return Index(
            timeline, impressions, Targets(user, time, item, timeline.seek(user, time), np.broadcast_to(0, len(user)))
        )

    keys = "u.rowid::INTEGER, timestamp, c.rowid::INTEGER, i.rowid::INTEGER"
    rows = _build_index_join_sql(targets.name, ad_features_sql)
    rows += f" JOIN context_index c ON c.features = {build_pack_sql(targets)}"
    if logs.pairs:
        user, time, context, item, row = _fetch_sorted(logs, f"SELECT {keys}, pairs.rowid FROM {rows}")
        return Index(timeline, impressions, Targets(user, time, item, timeline.seek(user, time), context, row=row))
    labels = _get_label_columns(targets) | {"row": "impressions.rowid::INTEGER"}
    user, time, context, item, *values = _fetch_sorted(logs, f"SELECT {keys}, {', '.join(labels.values())} FROM {rows}")
    end = timeline.seek(user, time)
    return Index(
        timeline, impressions, Targets(user, time, item, end, context, **dict(zip(labels, values, strict=True)))
    )


def _get_label_columns(impressions: Table) -> dict[str, str]:
    """Return SQL for each optional array of `Targets` and `Impressions` that the log has values for."""
    return {"clicked": "clicked"} | {
        name: sql for column, (name, sql) in _OPTIONAL_ARRAYS.items() if column in impressions.present
    }


def _build_index_join_sql(table: str, features: str | None = None) -> str:
    return f"""{table} JOIN user_index u USING (user_id)
        JOIN item_index i ON i.item_id = {table}.item_id AND i.features = {features or "''"}"""


def _find_user_starts(logs: Logs, user_N: Ints) -> Ints:
    """Return each user's first row index. Guests sort first, and get an empty range."""
    [(user_count, guest_count)] = logs.db.execute(
        "SELECT count(*), count_if(user_id = ?) FROM user_index", [GUEST]
    ).fetchall()
    return user_N.searchsorted(np.arange(user_count + 1, dtype=user_N.dtype).clip(min=guest_count)).astype(np.int32)


def get_event_time_offset_ms(logs: Logs) -> int:
    """Return the offset that moves coarse event times to their interval's end, after their own impressions."""

    def get_resolution_ms(table: str) -> int:
        for step_ms in (DAY_MS, 3_600_000, 60_000, 1000):  # days may start at midnight in another time zone
            [(is_aligned,)] = logs.db.execute(f"""
                SELECT max(timestamp % {step_ms}) = if(min(timestamp) < max(timestamp), min(timestamp % {step_ms}), 0)
                FROM {table}
            """).fetchall()
            if is_aligned:
                return step_ms
        return 1

    if not logs.impressions or logs.pairs or logs.clicks_are_events:
        return 0
    return coarse - 1 if (coarse := get_resolution_ms("events")) > get_resolution_ms("impressions") else 0


def _build_timeline(logs: Logs) -> Timeline:
    rows = _build_index_join_sql("events", build_pack_sql(logs.events))
    user, time, item = _fetch_sorted(
        logs, f"SELECT u.rowid::INTEGER, timestamp + {get_event_time_offset_ms(logs)}, i.rowid::INTEGER FROM {rows}"
    )
    distinct = np.ones(len(user), bool)
    distinct[1:] = (user[1:] != user[:-1]) | (time[1:] != time[:-1]) | (item[1:] != item[:-1])
    if not distinct.all():
        user, time, item = user[distinct], time[distinct], item[distinct]
    return Timeline(_find_user_starts(logs, user), user, time, item)


def _build_impressions(logs: Logs) -> Impressions:
    user, time, item = np.empty(0, np.int32), np.empty(0, np.int64), np.empty(0, np.int32)
    arrays: dict[str, NDArray[Any]] = {"clicked": np.empty(0, bool)}
    if logs.impressions:
        labels = _get_label_columns(logs.impressions)
        columns = f"u.rowid::INTEGER, timestamp, i.rowid::INTEGER, {', '.join(labels.values())}"
        user, time, item, *values = _fetch_sorted(
            logs, f"SELECT {columns} FROM {_build_index_join_sql('counted_impressions')}"
        )
        arrays = dict(zip(labels, values, strict=True))
    arrays.setdefault("position", np.full(len(user), -1, np.int16))
    return Impressions(_find_user_starts(logs, user), user, time, item, **arrays)


def _fetch_sorted(logs: Logs, query: str) -> list[NDArray[Any]]:
    """Return the columns of `query` in sorted order. The sort spills to disk, and is fetched in slices."""
    [(rows,)] = logs.db.execute(f"CREATE OR REPLACE TABLE sorted AS {query} ORDER BY ALL").fetchall()
    columns: list[NDArray[Any]] = []
    for first in range(0, rows or 1, SLICE):
        chunk = logs.db.execute("FROM sorted WHERE rowid >= ? AND rowid < ?", [first, first + SLICE]).fetchnumpy()
        columns = columns or [np.empty(rows, np.asarray(values).dtype) for values in chunk.values()]
        for column, values in zip(columns, chunk.values(), strict=True):
            column[first : first + SLICE] = values
    logs.db.execute("DROP TABLE sorted")
    return columns
