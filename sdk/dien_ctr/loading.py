"""`dien load`: tables into Redis."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection

from dien_core.errors import Parameter, UserError
from dien_core.limits import GUEST, MAX_HISTORY
from dien_core.progress import console, track_progress
from dien_core.timestamps import format_time
from dien_ctr.errors import translate_errors
from dien_ctr.log_directory import find_tables
from dien_ctr.options import Location, parse_read_options, split_settings
from dien_engine.registry import ModelRegistry
from dien_model.counts.incremental import join_rows
from dien_model.counts.user import MAX_USER_IMPRESSIONS
from dien_model.data.logs import Sources, build_pack_sql
from dien_service.settings import DEFAULT_REDIS_URL
from dien_store import keys
from dien_store.connection import connect
from dien_store.counts import split_rows
from dien_store.feedback import Feedback
from dien_store.impression_history import CLICKED_END, MAX_ROWS, SHOWN_END, trim_impressions
from dien_store.partition import index_by_hash
from dien_store.store import Store
from dien_tables import ReadOptions, Source, Table, Tables
from dien_tables.options import CATALOGUES
from dien_tables.sql import fetch_row

_TIMEOUT_SECONDS = 10
_BATCH_BYTES = 1 << 20  # of users' or items' values in one write
_MIN_TRIM_BYTES = MAX_USER_IMPRESSIONS * keys.TIME_DIGITS
_SLICE_ROWS = 250_000  # fetched at a time
_IMPRESSION_COLUMNS = {
    "position": "coalesce(position, -1)",
    "weight": "coalesce(weight, 1)",
    "converted": "(converted AND clicked) IS TRUE",
    "conversion_timestamp": "coalesce(conversion_timestamp, 0)",
    "impression_id": "coalesce(impression_id, '')",
}
# User key -> the SQL that selects its rows, and their time.
_USER_LISTS: dict[keys.UserKey, tuple[str, str]] = {
    "shown": ("true", "timestamp"),
    "clicked": ("clicked", "greatest(timestamp, click_timestamp)"),
    "converted": ("clicked AND converted", "greatest(timestamp, conversion_timestamp)"),
}


@translate_errors
def load(
    *,
    events: Source | None = None,
    items: Source | None = None,
    users: Source | None = None,
    impressions: Source | None = None,
    logs: Location | None = None,
    redis_url: str = DEFAULT_REDIS_URL,
    history_cap: int | None = None,
    event_fields: Sequence[str] | None = None,
    change_fields: bool = False,
    position: str | None = None,
    config: Location | None = None,
    model: Location | None = None,
    **reading: Any,
) -> dict[str, int]:
    """Put histories, the catalogue, profiles and counts into Redis. It is safe to repeat. Returns tables' row counts.

    `event_fields` defaults to that of `config`, of `model`, or of Redis. With no table, it declares that Redis is
    meant to be as it is, even empty.
    """
    sources = Sources(events, items, users, impressions)
    if logs:
        sources = find_tables(os.fspath(logs), sources)
    if history_cap is not None and not 1 <= history_cap <= MAX_HISTORY:
        raise UserError(Parameter("history_cap"), f" is from 1 to {MAX_HISTORY:,}, and not {history_cap}.")
    settings = split_settings(config, {"event_fields": event_fields, "position": position})[0]
    fields = settings.event_fields if "event_fields" in settings.model_fields_set or change_fields else None
    if model and not fields:
        fields = ModelRegistry(os.fspath(model)).open_live().manifest.config.event_fields
    options = parse_read_options(reading)
    loaded = run_with_store(
        redis_url,
        lambda store: load_tables(store, sources, options, fields, history_cap, settings.position, change_fields),
    )
    return {table.name: table.rows for table in loaded}


def run_with_store[T](redis_url: str, work: Callable[[Store], Awaitable[T]]) -> T:
    async def run() -> T:
        async with connect(redis_url, _TIMEOUT_SECONDS) as connection:
            return await work(Store(connection))

    with ThreadPoolExecutor(1) as pool:  # the caller's thread may have an event loop, as a notebook's does
        return pool.submit(asyncio.run, run()).result()


async def load_tables(
    store: Store,
    sources: Sources,
    options: ReadOptions,
    event_fields: Sequence[str] | None = None,
    cap: int | None = None,
    position: str | None = None,
    change_fields: bool = False,
) -> list[Table]:
    """Nothing is written until every table is read. Each write is a union or a replacement, so it may be repeated."""
    contents = store.contents
    if event_fields is None:
        event_fields = await contents.fetch_event_fields()
    with Tables(options) as tables:
        db = tables.db
        events = tables.read("events", sources.events, event_fields) if sources.events is not None else None
        items = tables.read("items", sources.items) if sources.items is not None else None
        users = tables.read("users", sources.users) if sources.users is not None else None
        impressions = None
        if sources.impressions is not None:
            impressions = tables.read("impressions", sources.impressions, position=position)
        events, impressions = (log and tables.drop_future_rows(log) for log in (events, impressions))
        loaded = [table for table in (events, items, users, impressions) if table]
        fields = event_fields if events or (event_fields and not loaded) else None
        columns = [*users.features, *users.vectors] if users else None
        replace = await contents.begin_load(cap, fields, columns, change_fields)
        start_id, max_events = contents.id, contents.cap
        await store.counts.prepare()
        for batch in _fetch_packed(db, items, "item_id"):
            await store.catalogue.put(batch)
            await store.counts.reassign_items(batch)
        for batch in _fetch_packed(db, users, "user_id"):
            await store.users.put_profiles(batch, include_deleted=False)
        if events:
            suffix = f"{build_pack_sql(events)} || chr(10)"
            for batch in _fetch_user_rows(db, events, "true", "timestamp", suffix, max_events):
                await store.add_events({user: text.split("\n")[:-1] for user, text in batch.items()}, replace)
            await _load_counts(db, events, store)
        if impressions:
            if "weight" in impressions.present:
                [time] = fetch_row(db, "SELECT max(if(weight > 1, timestamp, 0)) FROM impressions")
                await contents.record_weighted_rows(time)
            await _load_user_lists(db, impressions, store)
            await _load_counts(db, impressions, store)
        if loaded:
            periods = {table.name: _find_period(db, table) for table in loaded}
            await contents.finish_load(start_id, periods, fields, max_events if events else None, columns)
        else:
            await contents.accept(fields, contents.kept if cap else max_events)
            for partition in store.counts.partitions:
                await partition.clear_unverified()
        for log in filter(None, (events, impressions)):
            first, last = map(format_time, contents.get_period(log.name))
            console.print(f"Redis was loaded with {log.name} from {first} to {last}")
        if (kept := contents.kept) < max_events:
            console.print(
                f"Histories were cut to {kept} events. Rankings that need more are degraded until events are loaded"
            )
    return loaded


def _find_period(db: DuckDBPyConnection, table: Table) -> Sequence[int]:
    return () if table.name in CATALOGUES else fetch_row(db, f"SELECT min(timestamp), max(timestamp) FROM {table.name}")


def _fetch_packed(db: DuckDBPyConnection, table: Table | None, key: str) -> Iterator[dict[str, str]]:
    if table:
        yield from _fetch_batches(
            db, table, [f"SELECT {key}, {build_pack_sql(table, vectors=True)}, 1 FROM {table.name}"]
        )


def _fetch_user_rows(
    db: DuckDBPyConnection, log: Table, condition: str, time: str, suffix: str, limit: int
) -> Iterator[dict[str, str]]:
    """Yield each user's latest rows, and those from the future, which displace no others.

    Each query takes a share of the users, as gathering a user's rows does not spill to disk.
    """
    row = f"lpad(({time})::VARCHAR, {keys.TIME_DIGITS}, '0') || item_id || {suffix}"
    distinct = "list_distinct" if log.name == "events" else ""  # the reader has merged the impressions
    past, future = (
        f"list_sort({distinct}(list(encoded) FILTER ({negation} is_future)))[-{count}:]"
        for negation, count in (("NOT", limit), ("", keys.FUTURE_KEPT))
    )
    share_count = 1 + log.rows // 4_000_000
    queries = [
        f"""SELECT user_id, array_to_string(list_concat({past}, {future}), ''), count(*) FROM (
                SELECT user_id, {row} AS encoded, {time} >= {keys.get_future_cutoff_ms()} AS is_future FROM {log.name}
                WHERE {condition} AND user_id <> '{GUEST}' AND hash(user_id) % {share_count} = {share}
            ) GROUP BY user_id"""
        for share in range(share_count)
    ]
    return _fetch_batches(db, log, queries)


def _fetch_batches(db: DuckDBPyConnection, table: Table, queries: list[str]) -> Iterator[dict[str, str]]:
    """Each query gives a key, a value and the number of the table's rows that they stand for."""
    with track_progress(f"Loading {table.name}", table.rows) as advance:
        for query in queries:
            result, batch, size = db.execute(query), dict[str, str](), 0
            while (fetched := result.fetchmany(100)) or batch:
                batch |= {key: value for key, value, _ in fetched}
                size += sum(len(value) + 100 for _, value, _ in fetched)
                advance(sum(row_count for *_, row_count in fetched))
                if size >= _BATCH_BYTES or not fetched:
                    yield batch
                    batch, size = {}, 0


async def _load_user_lists(db: DuckDBPyConnection, impressions: Table, store: Store) -> None:
    suffix = f"if(clicked, '{CLICKED_END}', '{SHOWN_END}')"
    for name, (condition, time) in _USER_LISTS.items():
        # More rows than are kept, so that trimming records what is missing.
        for batch in _fetch_user_rows(db, impressions, condition, time, suffix, 3 * MAX_ROWS):
            for user_id in [user_id for user_id, text in batch.items() if len(text) > _MIN_TRIM_BYTES]:
                batch[user_id] = trim_impressions(batch[user_id].encode()).decode()
            await store.users.append_rows(name, batch, compact=True)


async def _load_counts(db: DuckDBPyConnection, log: Table, store: Store) -> None:
    # The features of an event without an item identify it, as an id does.
    source, columns = "events", {"impression_id": f"if(item_id = '', {build_pack_sql(log)}, '')"}
    if log.name == "impressions":
        columns = {name: sql for name, sql in _IMPRESSION_COLUMNS.items() if name in log.present}
        # Rows that the reader does not merge are numbered, so that loading them again finds the same ones.
        unmerged = f"impression_id ISNULL AND (user_id = '{GUEST}' OR weight NOTNULL)"
        order = "PARTITION BY user_id, item_id, timestamp ORDER BY clicked, converted, position"
        source = f"""(SELECT *, row_number() OVER ({order}) - 1 AS ordinal FROM counted_impressions WHERE {unmerged}
            UNION ALL SELECT *, 0 FROM counted_impressions WHERE NOT ({unmerged}))"""
        columns |= {"clicked": "clicked", "ordinal": "ordinal"}
    selected = ", ".join(f"{sql} AS {name}" for name, sql in columns.items())
    db.execute(f"CREATE OR REPLACE TEMP TABLE counted AS SELECT user_id, item_id, timestamp, {selected} FROM {source}")
    id_of_hash = index_by_hash(db.execute("SELECT DISTINCT item_id FROM counted").fetchnumpy()["item_id"].tolist())
    partitions, unverified_count = store.counts.partitions, 0
    with ExitStack() as stack, track_progress(f"Counting {log.name}", log.rows) as advance:
        files = [stack.enter_context(TemporaryFile()) for _ in partitions]  # so that memory holds one partition
        for first in range(0, len(db.table("counted")), _SLICE_ROWS):
            result = db.execute("FROM counted WHERE rowid >= ? AND rowid < ?", [first, first + _SLICE_ROWS])
            arrays = {name: np.asarray(values) for name, values in result.fetchnumpy().items()}
            identities = arrays["impression_id"].tolist() if "impression_id" in arrays else None
            ids = arrays["user_id"].tolist(), arrays["item_id"].tolist()
            rows = await store.counts.build_rows(Feedback(*ids, arrays["timestamp"], identities, arrays))
            for file, part in zip(files, split_rows(rows), strict=True):
                file.write(part)
        for partition, file in zip(partitions, files, strict=True):
            file.seek(0)
            unverified_count += await partition.load(store.counts.fields, join_rows(file.read()), id_of_hash)
            advance(log.rows // len(files))
    if unverified_count:
        console.print(
            f"Warning: {unverified_count:,} {log.name} were not counted: their days are past the deduplication window, "
            "and had other rows. Rankings of their ads are degraded. Load all tables into an empty Redis, or run "
            "`dien load` alone to accept the counts as they are."
        )
