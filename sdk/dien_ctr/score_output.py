"""Writes the pairs with their scores."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

import duckdb
import numpy as np

from dien_core.errors import Parameter, UserError
from dien_core.object_store import open_for_write
from dien_tables.columns import to_feature_name
from dien_tables.options import Source
from dien_tables.scan import Scan, Table
from dien_tables.sources import find_files
from dien_tables.sql import Database, fetch_row, quote_identifier, quote_literal

# What a spreadsheet would evaluate. An id such as -abc is not escaped, so that the scores still join.
_FORMULA = r"(?s)^(=|[+@-].*[(|!])"


def check_output(out: str | os.PathLike[str], inputs: Iterable[Source], parameter: str = "out") -> None:
    """Reject an output path that is, or would become, a file of one of the `inputs`."""
    path = Path(out).expanduser().resolve()  # this also makes URLs comparable
    for source in (os.fspath(source) for source in inputs if isinstance(source, str | os.PathLike)):
        is_inside = path.is_relative_to(Path(source).expanduser().resolve())
        if is_inside or (path.is_file() and any(path.samefile(file) for file in find_files(source) if file.exists())):
            raise UserError(Parameter(parameter, out), f" overlaps the input {source}. Choose another path.")


def write_scores(db: Database, pairs: Table, predictions: np.ndarray, out: str | os.PathLike[str]) -> None:
    """Write the pairs' own columns and `predictions`: ctr [N], or ctr and cvr [N, 2]."""
    scores, out = dict(zip(("ctr", "cvr"), predictions.reshape(pairs.rows, -1).T, strict=False)), os.fspath(out)
    is_parquet = out.lower().endswith(".parquet")
    queries = [f"SELECT {_build_columns_sql(db, scan, is_parquet, scores)} FROM {scan.rows}" for scan in pairs.scans]
    scored = f"FROM ({' UNION ALL BY NAME '.join(queries)}) POSITIONAL JOIN scores"  # both preserve the row order
    options = "FORMAT parquet" if is_parquet else "FORMAT csv, HEADER"
    db.register("scores", {name: np.ascontiguousarray(values, np.float32) for name, values in scores.items()})
    try:
        with open_for_write(out) as temp_path:
            db.execute(f"COPY ({scored}) TO {quote_literal(str(temp_path.absolute()))} ({options})")
    except (OSError, duckdb.IOException) as error:
        raise UserError(Parameter("out", out), f" cannot be written: {getattr(error, 'strerror', error)}.") from error
    finally:
        db.unregister("scores")


def _build_columns_sql(db: Database, scan: Scan, is_parquet: bool, replaced: Collection[str]) -> str:
    selected = []
    for index, column in enumerate(scan.columns):
        name, sql = column.name or f"column{index}", column.text_sql if column.type == "JSON" else column.sql
        if not is_parquet:
            [name] = fetch_row(db, f"SELECT {_build_escape_sql(quote_literal(name))}")
            sql = f"nullif({_build_escape_sql(column.text_sql)}, '')"
        if to_feature_name(column.name) not in replaced:
            selected.append(f"{sql} AS {quote_identifier(name)}")
    return ", ".join(selected)


def _build_escape_sql(text: str) -> str:
    escaped = rf"regexp_replace({text}, {quote_literal(_FORMULA)}, '''\1')"
    return f"if(ascii({text}) IN {tuple(b'=+@-')}, {escaped}, {text})"  # the first character rules out most cells
