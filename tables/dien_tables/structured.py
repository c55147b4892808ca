"""Opens Parquet, JSON and data frames, and extracts fields from their objects and lists."""

import ast
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

from dien_core.errors import UserError
from dien_core.progress import print_note
from dien_tables.columns import ReadSpec, match_columns
from dien_tables.options import FIXED_COLUMNS
from dien_tables.scan import Column, Scan, TextFile, build_numbered_sql, quote_path, quote_value
from dien_tables.sql import Database, fetch_row, quote_literal


def open_parquet(db: Database, names: dict[Path, str], is_partitioned: bool, keep_order: bool) -> Iterator[Scan]:
    """Yield one scan for each run of files with the same schema, as a scan costs far more than a small file."""
    paths = f"[{', '.join(map(quote_path, names))}]"
    query = f"""SELECT file_name, hash(list((name, type, converted_type, logical_type, precision, scale)),
        regexp_extract_all(file_name, '[^/]+=')) FROM parquet_schema({paths})
        WHERE file_name IN (SELECT file_name FROM parquet_file_metadata({paths}) WHERE num_rows > 0) GROUP BY 1"""
    schemas = {Path(path): schema for path, schema in db.execute(query).fetchall()}
    files = [path for path in names if path in schemas]
    for _, group in groupby(files if keep_order else sorted(files, key=schemas.__getitem__), schemas.get):
        paths = f"[{', '.join(map(quote_path, run := list(group)))}]"
        rows = f"read_parquet({paths}, hive_partitioning = {is_partitioned}, hive_types_autocast = false)"

        def locate_row(n: int, rows: str = rows) -> str:
            path, index = fetch_row(db, f"SELECT filename, file_row_number FROM {rows} LIMIT 1 OFFSET {n - 1}")
            return f"{names.get(Path(path), path)}, row {index + 1}"

        yield _scan_relation(db, names[run[0]], rows, locate_row)


def _scan_relation(db: Database, name: str, rows: str, locate: Callable[[int], str], names: Sequence[str] = ()) -> Scan:
    described = db.execute(f"DESCRIBE FROM {rows}").fetchall()
    columns = [Column((names[i] if names else row[0]).strip(), f"c{i}", row[1]) for i, row in enumerate(described)]
    return Scan(name, build_numbered_sql(rows, len(columns)), columns, locate)


def open_json(db: Database, file: TextFile, is_lines: bool) -> Scan | None:
    """With `is_lines`, a malformed line gives a row of NULLs and the scan continues."""
    json_format = "'newline_delimited', ignore_errors = true" if is_lines else "'auto'"
    # Keys come from every record and values stay JSON: inference from a sample loses rare keys and long ids.
    arguments = f"{quote_path(file.path)}, format = {json_format}, hive_partitioning = false"
    keys = db.execute(f"""
        SELECT key
        FROM (SELECT DISTINCT json_keys(json) AS keys FROM read_json_objects({arguments})),
            unnest(keys) WITH ORDINALITY AS listed(key, key_index)
        WHERE key <> '' GROUP BY key ORDER BY min(key_index), key
    """).fetchall()
    if not keys:
        return None
    columns = [Column(key.strip(), f"c{i}", "JSON") for i, (key,) in enumerate(keys)]
    types = ", ".join(f"{quote_literal(key)}: 'JSON'" for (key,) in keys)
    return Scan(
        file.name,
        build_numbered_sql(f"read_json({arguments}, records = true, columns = {{{types}}})", len(columns)),
        columns,
        lambda n: f"{file.name}, record {n}",
        is_complete=file.is_complete or not is_lines,
        malformed_sql=f"coalesce({', '.join(column.sql for column in columns)}) IS NULL",
        describe_malformed=lambda _: "Malformed JSON, or no values. Fix or remove the record.",
    )


def convert_python_literals(file: TextFile) -> TextFile:
    """Convert one Python dict per line, as in Amazon's 2014 metadata, to JSON Lines."""
    with file.path.open(encoding="utf-8") as lines, (path := file.path.with_suffix(".jsonl")).open("w") as output:
        for line_number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    print(json.dumps(ast.literal_eval(line.strip())), file=output)
            except (SyntaxError, TypeError, ValueError) as error:
                cause = f"{quote_value(line)} is neither JSON nor a Python literal"
                raise UserError(f"{file.name}, line {line_number}: {cause}. Fix or remove the line.") from error
    return file._replace(path=path, is_complete=True)


def open_frame(db: Database, frame: Any, name: str) -> Scan:
    """Copy a pandas, Polars or Arrow table, as a stream can be read only once. None of those libraries is imported."""
    libraries, names = {cls.__module__.partition(".")[0] for cls in type(frame).__mro__}, list[str]()
    if "polars" in libraries and hasattr(frame, "collect"):
        frame = frame.collect()
    if "pandas" in libraries and frame.ndim == 2:
        frame, names = _convert_pandas_types(frame)
    elif hasattr(frame, "__arrow_c_stream__") and "pandas" not in libraries:
        frame = SimpleNamespace(__arrow_c_stream__=frame.__arrow_c_stream__)  # DuckDB then needs no pyarrow
    else:
        raise UserError(f"{name}: this is not a table. Give a path, or a pandas, Polars or Arrow table.")
    db.execute(f"SET pandas_analyze_sample = {2**40}")  # infer an object column's type from all its values
    db.register("frame", frame)
    db.execute(f"CREATE TABLE {(copy := f'frame_{uuid4().hex}')} AS FROM frame").unregister("frame")
    return _scan_relation(db, name, copy, lambda n: f"{name}, row index {n - 1}", names)


def _convert_pandas_types(frame: Any) -> tuple[Any, list[str]]:
    """Return `frame` with only types that DuckDB supports, and its column names. A named index becomes a column."""
    frame = frame.reset_index([level for level in frame.index.names if level and level not in frame.columns])
    names = [str(name) for name in frame.columns]
    frame = frame.set_axis([f"c{i}" for i in range(len(names))], axis=1)
    for column, dtype in frame.dtypes.items():
        if str(dtype).startswith("Sparse"):
            frame[column] = frame[column].sparse.to_dense()
        elif str(getattr(dtype, "categories", frame[column]).dtype).startswith(("period", "interval")):
            frame[column] = frame[column].astype("string")
    return frame, names


def flatten_nested_columns(db: Database, scan: Scan, spec: ReadSpec) -> Scan:
    """Add a column for each dotted rename. A list that contains a fixed column gives one row per element."""
    fixed, columns, unnested, values = FIXED_COLUMNS[spec.kind], list(scan.columns), {}, list[str]()
    for name, path in sorted(spec.renames.items(), key=lambda rename: rename[0] not in fixed):
        top_level = match_columns(path, scan.columns)
        root, *keys = [path] if top_level else path.split(".")
        roots = match_columns(root, scan.columns) if path else []
        if len(roots) != 1 or not (keys or (name in fixed and (roots[0].type == "JSON" or roots[0].is_nested))):
            continue
        value = f"TRY_CAST({roots[0].sql} AS JSON)"
        while (json_type := _get_json_type(db, scan, value)) == "OBJECT" and keys:
            value = _build_extract_sql(value, [keys.pop(0)])
        if json_type == "ARRAY" and (name in fixed or value in unnested):
            unnested[value] = root
            value = _build_extract_sql(f"unnest({value} -> '$[*]')", keys)
        elif json_type == "ARRAY":
            value = f"to_json([{_build_extract_sql('element', keys)} FOR element IN json_extract({value}, '$[*]')])"
        elif top_level or keys or not json_type:
            continue
        columns = [*(column for column in columns if column not in top_level), Column(path, f"e{len(values)}", "JSON")]
        values.append(f"{value} AS {columns[-1].sql}")

    for value, root in unnested.items():
        if count := len(db.sql(f"FROM {scan.rows} WHERE coalesce(json_array_length({value}), 0) = 0")):
            print_note(f"{scan.name}: skipped {count:,} records with an empty list in {quote_value(root)}.")
    return replace(scan, rows=f"(SELECT *, {', '.join(values)} FROM {scan.rows})", columns=columns) if values else scan


def _build_extract_sql(value: str, keys: list[str]) -> str:
    pointer = "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
    return f"json_extract({value}, {quote_literal(pointer)})" if keys else value


def _get_json_type(db: Database, scan: Scan, value: str) -> str:
    return "".join(fetch_row(db, f"SELECT json_type({value}) AS kind FROM {scan.rows} WHERE kind <> 'NULL' LIMIT 1"))
