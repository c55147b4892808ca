"""`Tables`: a temporary database, and the steps that read a source into it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Self

import duckdb

from dien_core.errors import UserError
from dien_core.filesystem import remove_path
from dien_core.limits import GUEST, MAX_FUTURE_MS
from dien_core.progress import print_note
from dien_core.timestamps import format_time, get_now_ms
from dien_core.vectors import encode_vector
from dien_tables import advice, catalogues, ids, impressions, insertion, sources, times
from dien_tables.columns import ColumnMapping, ReadSpec, is_outcome
from dien_tables.options import CATALOGUES, OPTIONAL_COLUMNS, SERVED_COLUMNS, Kind, ReadOptions, Source
from dien_tables.scan import Scan, Table
from dien_tables.sql import fetch_row, has_row

_DUCKDB_CONFIG = {"memory_limit": "1500MB", "autoinstall_known_extensions": "0", "autoload_known_extensions": "0"}
_SYNONYMS = {"clicks": "clicked", "conversions": "converted", "sample_weight": "weight"}


class Tables:
    """Owns a DuckDB database in a temporary directory, which is removed on exit."""

    def __init__(self, options: ReadOptions = ReadOptions()) -> None:  # noqa: B008 (it is frozen)
        self._options = options
        self._tables: dict[Kind, Table] = {}
        self._placeholders: set[str] = set()
        with sources.wrap_read_errors("TMPDIR"):
            self._directory = TemporaryDirectory(prefix="dien-")
            self.db = duckdb.connect(Path(self._directory.name, "tables.duckdb"), config={**_DUCKDB_CONFIG})
        self.db.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
        self.db.execute("PRAGMA disable_checkpoint_on_shutdown")
        self.db.create_function("vector_text", encode_vector, [duckdb.sqltype("FLOAT[]")], duckdb.sqltype("VARCHAR"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.db.close()
        self._directory.cleanup()
        if isinstance(error, duckdb.Error):
            sources.raise_if_disk_full(error)

    def read(
        self,
        kind: Kind,
        source: Source,
        features: Sequence[str] = (),
        optional: Sequence[str] = (),
        position: str | None = None,
        served: bool = False,
    ) -> Table:
        """Read a file, a directory, a glob or a frame into the table `kind`.

        A catalogue keeps all its columns. A log keeps `features`, and those of `optional` that it has. Impressions
        are deduplicated; `position` names their position column, and `served` also parses `SERVED_COLUMNS`.
        """
        self._tables.pop(kind, None)
        db, options, renames = self.db, self._options, self._options.get_renames(kind)
        typed = ["item_id"] if kind == "events" and {*features} - {"action"} else []  # a field may describe the item
        # A missing user column means guests, unless another table shows that the users are known.
        has_users = any(has_row(db, name, f"user_id <> '{GUEST}'") for name in self._tables if name != "items")
        if kind in ("impressions", "pairs") and (not has_users or renames.get("user_id") == ""):
            typed.append("user_id")
        if kind == "impressions":  # a feature named `weight`, `impressions` or `position` is only that feature
            excluded = {"weight", "impressions"} & {*features, *optional} | {"position"} & {*features} - {position}
            excluded |= set() if served else {*SERVED_COLUMNS}
            typed += [name for name in ("clicked", "impressions", *OPTIONAL_COLUMNS) if name not in excluded]
            renames = {"position" if name == position else _SYNONYMS.get(name, name): renames[name] for name in renames}
        name = str(source) if isinstance(source, str | os.PathLike) else f"the {kind} {type(source).__name__}"
        spec = ReadSpec(kind, name, options, renames, options.get_header(kind), features, optional, typed, position)

        temp_directory = Path(mkdtemp(dir=self._directory.name))
        scans, mappings, table = self._insert_source(source, spec, temp_directory)
        used = [(c.name, m.typed) for m in mappings for feature, c in m.features.items() if feature != "action"]
        table = replace(table, outcomes=[name for name, typed in used if is_outcome(name, "impressions" in typed)])
        time_advice = advice.suggest_time_column(db, spec, mappings[0])
        if kind not in CATALOGUES and (time_error := times.find_time_error(db, table, options)):
            raise UserError(*(time_advice or (f"{name}: the timestamps ", *time_error)))
        print_note(*time_advice)
        table = ids.normalize_ids(db, kind, table, self._tables, self._placeholders, options.guest)
        if kind == "pairs":
            table = replace(table, scans=scans)
        else:
            table = replace(table, unused_note=advice.describe_unused_columns(db, spec, mappings))
            remove_path(temp_directory)
        if kind in CATALOGUES:
            table = catalogues.deduplicate_catalogue(db, table, spec, mappings[0])
        if kind == "impressions":  # only training uses their other columns, and prints that note itself
            table = impressions.normalize_rows(db, table)
        else:
            print_note(*table.unused_note)
        self._tables[kind] = table
        ids.check_overlaps(db, self._tables, kind)
        return table

    def _insert_source(
        self, source: Source, spec: ReadSpec, temp_directory: Path
    ) -> tuple[list[Scan], list[ColumnMapping], Table]:
        """Start again if a file is deleted during the read, as when `collect` merges a directory's files."""
        entries = sources.list_entries(source)
        try:
            with sources.wrap_read_errors(spec.source_name):
                mappings = spec.map_scans(self.db, scans := sources.open_source(self.db, source, spec, temp_directory))
                return scans, mappings, insertion.insert_rows(self.db, spec, mappings)
        except UserError:
            if entries <= sources.list_entries(source):
                raise
        return self._insert_source(source, spec, temp_directory)

    def drop_future_rows(self, log: Table) -> Table:
        """For a log that is trained on or served, a row more than a day in the future is invalid."""
        is_future = f"timestamp > {get_now_ms() + MAX_FUTURE_MS}"
        if not (row := fetch_row(self.db, f"SELECT user_id, timestamp FROM {log.name} WHERE {is_future} LIMIT 1")):
            return log
        error = f"{log.source}: user {row[0]!r} has a row at {format_time(row[1])}, over a day in the future."
        log = insertion.drop_invalid_rows(self.db, log, is_future, (error,), self._options)
        return impressions.merge_impressions(self.db, log) if log.name == "impressions" else log
