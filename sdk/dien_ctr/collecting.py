"""`dien collect`: the journal into Parquet files that training reads as they are."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zlib import crc32

import duckdb
import orjson

from dien_core import object_store
from dien_core.errors import Parameter, UserError
from dien_core.filesystem import acquire_file_lock, remove_path, remove_temp_files
from dien_core.progress import console
from dien_core.timestamps import get_now_ms
from dien_ctr.errors import translate_errors
from dien_ctr.loading import run_with_store
from dien_ctr.options import Location
from dien_service.settings import DEFAULT_REDIS_URL
from dien_store.journal import Kind
from dien_store.store import Store
from dien_tables.options import OPTIONAL_COLUMNS
from dien_tables.sql import quote_identifier, quote_literal

_IDENTITY = {"user_id": "VARCHAR", "item_id": "VARCHAR", "timestamp": "BIGINT"}
_COLUMNS: dict[Kind, dict[str, str]] = {
    "events": _IDENTITY | {"action": "VARCHAR"},
    "impressions": _IDENTITY | {"clicked": "BOOLEAN"} | OPTIONAL_COLUMNS,
}
_ALWAYS_WRITTEN = {*_IDENTITY, "clicked", "position", "model_version", "ctr"}
_OVERFLOW = "other_features"  # as JSON, those past `MAX_FEATURE_COLUMNS`
_RESERVED = {"impressions", "clicks", "sample_weight", _OVERFLOW}  # besides the table's own columns
MAX_FEATURE_COLUMNS = 100

# A file is named for its claim. A merged one is named for its first input, with its level and a hash of all inputs.
_FILE_NAME = re.compile(r"(?P<claim>\d+-\d+)(-level(?P<level>\d)-\w+)?\.parquet")
MERGE_FILE_COUNT, _MAX_LEVEL = 24, 2


@translate_errors
def collect(*, out: Location, redis_url: str = DEFAULT_REDIS_URL) -> dict[str, int]:
    """Move the journal into `out`/events and `out`/impressions. Returns the number of events and of impressions."""

    async def move_journal(store: Store) -> dict[str, int]:
        totals = dict.fromkeys(map(str, _COLUMNS), 0)
        while claim := await store.journal.claim(f"{get_now_ms()}-{os.getpid()}"):
            # An interrupted claim comes again whole, and so replaces its own files.
            for kind, rows in claim.rows.items():
                totals[kind] += _write_claim(directory, kind, rows, claim.name) if rows else 0
            await store.journal.release(claim)
            if claim.is_last:
                break
        if lost_count := await store.journal.take_lost_count():
            console.print(
                f"Warning: {lost_count:,} rows were lost, as the journal was full or expired. Collect more often."
            )
        return totals

    with _lock_directory(directory := os.fspath(out).rstrip("/")):
        totals = run_with_store(redis_url, move_journal)
        for kind in _COLUMNS:
            _merge_files(directory, kind)
    return totals


@contextmanager
def _lock_directory(directory: str) -> Iterator[None]:
    """Remove the temporary files of a killed collector, and report a failed write as one of `out`."""
    try:
        if object_store.is_url(directory):
            yield
            return
        Path(directory).mkdir(parents=True, exist_ok=True)
        with acquire_file_lock(Path(directory, ".collect.lock"), wait=True):
            for name in ("", *_COLUMNS):
                remove_temp_files(Path(directory, name))
            yield
    except (OSError, duckdb.IOException) as error:
        cause = getattr(error, "strerror", None) or str(error).rpartition(": ")[2]
        raise UserError("Cannot write to ", Parameter("out", directory), f": {cause}. No row is lost.") from error


@contextmanager
def _open_parquet(location: str) -> Iterator[tuple[duckdb.DuckDBPyConnection, Path]]:
    """Yield a database and a scratch directory. The table `output` then becomes the file."""
    with object_store.open_for_write(location) as temp_path:
        (scratch := temp_path.with_suffix(".scratch")).mkdir()
        try:
            with duckdb.connect(config={"temp_directory": str(scratch), "memory_limit": "1GB"}) as db:
                yield db, scratch
                db.sql("FROM output ORDER BY timestamp").write_parquet(str(temp_path), compression="zstd")
        finally:
            remove_path(scratch)


def _list_files(directory: str, kind: Kind) -> list[re.Match[str]]:
    return [match for name in object_store.list_names(f"{directory}/{kind}") if (match := _FILE_NAME.fullmatch(name))]


def _build_read_sql(directory: str, kind: Kind, names: list[str], scratch: Path) -> str:
    paths = ", ".join(
        quote_literal(object_store.fetch_to_local(f"{directory}/{kind}/{name}", scratch)) for name in names
    )
    return f"read_parquet([{paths}], union_by_name = true, hive_partitioning = false)"


def _flatten_rows(kind: Kind, rows: list[dict[str, Any]]) -> dict[str, str]:
    """Give each feature a column, with a prefix if its name is taken, as in context_ctr. Return the columns' types."""
    fixed = _COLUMNS[kind]
    for row in rows:
        for group in ("context", "features"):
            for name, text in (row.pop(group, None) or {}).items():
                if name == "action" and name in fixed:  # as in a history
                    row[name] = row.get(name) or text
                elif text:
                    row[f"{group}_{name}" if name in fixed or name in _RESERVED or name in row else name] = text
        if kind == "impressions":
            row.setdefault("clicked", False)
            if not (row.get("user_id") or row.get("impression_id")):  # in the journal of release 52c5c35
                row["impression_id"] = str(row["timestamp"])
    frequencies = Counter(name for row in rows for name, value in row.items() if value is not None)
    features = [name for name, _ in frequencies.most_common() if name not in fixed]
    if overflow := set(features[MAX_FEATURE_COLUMNS:]):
        console.print(f"The {kind} have {len(features):,} feature names. The rarest are JSON in the column {_OVERFLOW}")
        for row in rows:
            if names := sorted(overflow.intersection(row)):
                row[_OVERFLOW] = orjson.dumps({name: row.pop(name) for name in names}).decode()
        features[MAX_FEATURE_COLUMNS:] = [_OVERFLOW]
    types = {name: sql_type for name, sql_type in fixed.items() if name in _ALWAYS_WRITTEN or name in frequencies}
    return types | dict.fromkeys(sorted(features), "VARCHAR")


def _write_claim(directory: str, kind: Kind, rows: list[dict[str, Any]], claim_name: str) -> int:
    """Write the rows that neither repeat each other nor one of the previous file. Return the count to report."""
    types = _flatten_rows(kind, rows)
    previous = [
        match[0] for match in _list_files(directory, kind) if not match["level"] and match["claim"] < claim_name
    ]
    with _open_parquet(f"{directory}/{kind}/{claim_name}.parquet") as (db, scratch):
        (lines := scratch / "rows.jsonl").write_bytes(b"\n".join(map(orjson.dumps, rows)))
        columns = ", ".join(f"{quote_identifier(name)}: '{sql_type}'" for name, sql_type in types.items())
        # No feature has a tab in its name.
        query = f'SELECT *, false AS "\tOld" FROM read_ndjson({quote_literal(str(lines))}, columns = {{{columns}}})'
        if previous:
            source = _build_read_sql(directory, kind, previous[-1:], scratch)
            query += f' UNION ALL BY NAME SELECT *, true AS "\tOld" FROM {source}'
        names = ", ".join(map(quote_identifier, types))
        db.execute(f"""
            CREATE TABLE output AS SELECT {names} FROM (
                SELECT * EXCLUDE ("\tOld") FROM ({query}) GROUP BY ALL HAVING NOT bool_or("\tOld"))
        """)
        identity = (
            "*" if kind == "events" else ", ".join(name for name in (*_IDENTITY, "impression_id") if name in types)
        )
        [(count,)] = db.execute(f"SELECT count(*) FROM (SELECT DISTINCT {identity} FROM output)").fetchall()
    return int(count)


def _merge_files(directory: str, kind: Kind) -> None:
    """Merge each level's files into one of the next level, once there are `MERGE_FILE_COUNT` before the newest."""
    manifest = f"{directory}/_merging-{kind}.json"
    for level in range(_MAX_LEVEL):
        _delete_merged_inputs(directory, kind, manifest)
        files = [match for match in _list_files(directory, kind) if int(match["level"] or 0) == level][:-1]
        if len(files) >= MERGE_FILE_COUNT:
            inputs = [match[0] for match in files]
            output = f"{files[0]['claim']}-level{level + 1}-{crc32(''.join(inputs).encode()):08x}.parquet"
            with object_store.open_for_write(manifest) as temp_path:
                temp_path.write_bytes(orjson.dumps([output, inputs]))
            with _open_parquet(f"{directory}/{kind}/{output}") as (db, scratch):
                db.execute(
                    f"CREATE VIEW output AS SELECT DISTINCT * FROM {_build_read_sql(directory, kind, inputs, scratch)}"
                )
    _delete_merged_inputs(directory, kind, manifest)


def _delete_merged_inputs(directory: str, kind: Kind, manifest: str) -> None:
    if text := object_store.read_bytes(manifest):
        output, inputs = orjson.loads(text)
        names = object_store.list_names(f"{directory}/{kind}")
        for location in (
            *(f"{directory}/{kind}/{name}" for name in inputs if output in names and name in names),
            manifest,
        ):
            if object_store.is_url(location):
                object_store.delete_objects(location)
            else:
                Path(location).unlink()
