"""Finds the files of a source, and opens each according to its signature."""

import errno
import glob
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import groupby
from pathlib import Path
from tempfile import gettempdir
from uuid import uuid4

import duckdb

from dien_core.errors import Message, Parameter, UserError
from dien_core.object_store import fetch_to_local, list_names
from dien_tables import structured
from dien_tables.columns import ReadSpec
from dien_tables.delimited import open_delimited
from dien_tables.options import Source
from dien_tables.scan import Scan, TextFile
from dien_tables.sql import Database

_DECOMPRESSORS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f": "compression.zstd", b"\xfd7z": "lzma", b"BZh9": "bz2"}
# These directories also hold superseded files, which only the format's transaction log identifies.
_TABLE_FORMATS = {"_delta_log": "Delta Lake", "metadata/*.metadata.json": "Iceberg", ".hoodie": "Hudi"}
_NO_SPACE = "|".join([*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "max_temp_directory_size"])


def open_source(db: Database, source: Source, spec: ReadSpec, temp_directory: Path) -> list[Scan]:
    """Return the source's non-empty scans, in input order."""
    name, scans = spec.source_name, list[Scan | None]()
    if not isinstance(source, str | os.PathLike):
        with wrap_read_errors(name, "Give its columns plain types: text, numbers, times or lists."):
            scans.append(structured.open_frame(db, source, name))
    elif not (name and (paths := find_files(local := fetch_to_local(name, temp_directory)))):
        raise UserError(f"{name}: no such file. Give a file, a directory, or a glob in quotes.")
    else:
        if is_partitioned := paths != [Path(local).expanduser()]:
            _reject_table_formats(name, paths)
        names = {_copy_if_pipe(p, temp_directory): str(p) if local == name else f"{name} ({p.name})" for p in paths}
        for signature, group in groupby(names, _read_signature):
            if signature == b"PAR1":
                files = {path.absolute(): names[path] for path in group}
                scans += structured.open_parquet(db, files, is_partitioned, keep_order=spec.kind != "impressions")
            else:
                scans += [_open_text(db, names[path], path, signature, spec, temp_directory) for path in group]
    if spec.header and (scan := next((scan for scan in scans if scan and not scan.is_delimited), None)):
        raise UserError(f"{scan.name} has column names. Use ", Parameter("column"), ", not ", Parameter("header"))
    return [structured.flatten_nested_columns(db, scan, spec) for scan in scans if scan]


def list_entries(source: Source) -> set[str]:
    """Return the names in a directory or under a URL. Any other source has none."""
    return set(list_names(os.fspath(source))) if isinstance(source, str | os.PathLike) else set()


def raise_if_disk_full(error: BaseException) -> None:
    if re.search(_NO_SPACE, str(error)):
        raise UserError(
            f"There is no space left in {gettempdir()}, which holds the tables while they are read. "
            "Free some, or set TMPDIR to a directory on a larger disk."
        ) from error


@contextmanager
def wrap_read_errors(
    name: str, fix: str = "The file is corrupt or truncated: export it again.", expected: type[Exception] = duckdb.Error
) -> Iterator[None]:
    """Convert an I/O error or an `expected` one into a `UserError` that names the source."""
    try:
        yield
    except (expected, OSError) as error:
        raise_if_disk_full(error)
        # Remove DuckDB's suggestions, which name options that users cannot set.
        cause = re.split(r"Possible [fF]ix|Possible Sol|\nTry |\n\nLINE", str(error))[0]
        cause = re.sub(r"^[\w ]+ Error: | in file \".*?\"", "", cause).strip().replace("\n", "; ")[:300]
        cause = cause.replace("in record/value", "near record")  # its record number may be one too high
        advice: Message = (fix,)
        if isinstance(error, UnicodeError):
            cause = f"it is not {getattr(error, 'encoding', 'UTF-8').upper()} text"
            advice = "Name its encoding, as in ", Parameter("encoding", "cp1252")
        elif isinstance(error, OSError) and error.strerror:
            cause, advice = error.strerror, ("Check the path and its permissions.",)
        raise UserError(f"{name}: cannot be read: {cause.rstrip('.; ')}. ", *advice) from error


def find_files(source: str) -> list[Path]:
    """Return the files in natural order: part-2 before part-10."""
    path, files = Path(source).expanduser(), set()
    for match in [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True)):  # noqa: PTH207
        if match.is_dir():
            # Skip marker files, such as Spark's _SUCCESS and .crc.
            relative_paths = (file.relative_to(match) for file in match.rglob("*") if file.is_file())
            files |= {match / file for file in relative_paths if not any(part[0] in "._" for part in file.parts)}
        else:
            files.add(match)
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)), file))


def _reject_table_formats(name: str, paths: list[Path]) -> None:
    for directory in {directory for path in paths for directory in path.absolute().parents}:
        for marker, table_format in _TABLE_FORMATS.items():
            if any(directory.glob(marker)):
                raise UserError(
                    f"{name}: this is a table in {table_format} format, whose files also hold updated and deleted "
                    f"rows. Export it to Parquet, or read it with a {table_format} library and pass the frame."
                )


def _copy_if_pipe(path: Path, temp_directory: Path) -> Path:
    if path.is_file():
        return path
    with path.open("rb") as pipe, (copy := temp_directory / uuid4().hex).open("wb") as output:
        shutil.copyfileobj(pipe, output)
    return copy


def _read_signature(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(4)


def _open_text(db: Database, name: str, path: Path, signature: bytes, spec: ReadSpec, directory: Path) -> Scan | None:
    if signature in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise UserError(f"{name}: this is a zip archive or an Excel workbook. Extract it, or save it as CSV.")
    codec = next((module for prefix, module in _DECOMPRESSORS.items() if signature.startswith(prefix)), "io")
    copy = directory / uuid4().hex
    open_text = partial(import_module(codec).open, path, "rt", encoding=spec.options.encoding or "utf-8")
    with wrap_read_errors(name, expected=Exception), open_text() as text, copy.open("wb") as output:
        head = chunk = text.read(1 << 16).removeprefix("\ufeff")
        file = TextFile(name, copy, is_complete=True, has_quotes=False)
        while chunk:  # a decompressor detects truncation itself
            output.write(chunk.encode())
            file = TextFile(name, copy, chunk.endswith("\n") or codec != "io", file.has_quotes or '"' in chunk)
            chunk = text.read(1 << 20)
    with wrap_read_errors(name):
        if (start := head.lstrip()).startswith("{'"):
            return structured.open_json(db, structured.convert_python_literals(file), is_lines=True)
        if re.match(r"\{\s*[\"}]|\[\s*[{\]]", start) or re.search(r"\.(nd)?jsonl?(\.gz|\.zst)?$", name):
            return structured.open_json(db, file, is_lines=bool(re.match(r"\{.*\}\s*\n\{", start)))
        return open_delimited(db, file, head, spec) if start else None
