"""pandas, Polars and Arrow tables give the same rows as files."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from dien_core.errors import UserError
from dien_ctr.score_output import write_scores
from dien_tables import ReadOptions, Tables

EVENTS = {"user_id": ["007", "NA"], "item_id": [5, 6], "timestamp": [1700000000, 1700000060]}
ROWS = [("007", "5", 1700000000000), ("NA", "6", 1700000060000)]
FRAMES = {
    "pandas": lambda: pd.DataFrame(EVENTS, index=[9, 3]),
    "reversed": lambda: pd.DataFrame({name: values[::-1] for name, values in EVENTS.items()})[::-1],
    "indexed": lambda: pd.DataFrame(EVENTS).set_index(["user_id", "timestamp"]),
    "index and column": lambda: pd.DataFrame(EVENTS).set_index("user_id", drop=False),
    "categorical": lambda: pd.DataFrame(EVENTS, dtype="category"),
    "objects": lambda: pd.DataFrame(EVENTS, dtype=object),
    "arrow types": lambda: pd.DataFrame(EVENTS).convert_dtypes(dtype_backend="pyarrow"),
    "zoned": lambda: pd.DataFrame(EVENTS).assign(
        timestamp=pd.to_datetime(EVENTS["timestamp"], unit="s", utc=True).tz_convert("Asia/Tokyo")
    ),
    "polars": lambda: pl.DataFrame(EVENTS, schema_overrides={"user_id": pl.Categorical}),
    "lazy": lambda: pl.LazyFrame(EVENTS),
    "arrow": lambda: pa.table(EVENTS),
    "stream": lambda: pa.table(EVENTS).to_reader(1),
}


def read_frame(kind, source, **options):
    with Tables(ReadOptions(**options)) as tables:
        table = tables.read(kind, source)
        return list(table.features), tables.db.sql(f"FROM {kind}").fetchall()


@pytest.mark.parametrize("name", FRAMES)
def test_frames_are_read_and_written_with_scores(name, tmp_path):
    with Tables() as tables:
        pairs = tables.read("pairs", FRAMES[name]())
        assert tables.db.sql("FROM pairs").fetchall() == ROWS
        write_scores(tables.db, pairs, np.float32([0.25, 0.5]), tmp_path / "scores.csv")
    scores = pd.read_csv(tmp_path / "scores.csv", dtype=str, keep_default_na=False)
    assert scores[["user_id", "ctr"]].to_numpy().tolist() == [["007", "0.25"], ["NA", "0.5"]]


def test_pandas_dtypes_and_missing_values_become_text():
    items = pd.DataFrame(
        {
            "item_id": ["a", "b"],
            "price": [1.5, np.nan],
            "size": pd.array([2, pd.NA], "Int64"),
            "brand": pd.Categorical(["x", None]),
            "tags": [["p", "q"], None],
            "band": pd.cut([1, np.nan], [0.5, 2.5]),
            "sparse": pd.arrays.SparseArray([3.0, np.nan]),
            "nothing": [None, None],
            7: [True, None],
        }
    )
    before = items.copy()
    assert read_frame("items", items) == (
        ["price", "size", "brand", "tags", "band", "sparse", "nothing", "7"],
        [("a", "1.5", "2", "x", "p|q", "(0.5, 2.5]", "3.0", None, "true"), ("b", *[None] * 8)],
    )
    assert items.equals(before)


def test_rare_type_in_an_object_column_is_preserved():
    sizes = pd.Series([1] * 5001 + [2.5, "big"] + [1] * 5000, dtype=object)
    actual = read_frame("items", pd.DataFrame({"item_id": range(len(sizes)), "size": sizes}))[1]
    assert [size for _, size in actual[5000:5003]] == ["1", "2.5", "big"]


@pytest.mark.parametrize(
    ("message", "source"),
    [
        (r"the events DataFrame, row index 1: timestamp", pl.DataFrame(EVENTS | {"timestamp": [1, -1]})),
        ("the events DataFrame: there are no rows", pd.DataFrame(EVENTS)[:0]),
        ("the events DataFrame: cannot be read", pd.DataFrame()),
        ("the events Table: no user_id column", pa.table({"a": [1]})),
        ("the events dict: this is not a table", EVENTS),
        ("the events Series: this is not a table", pd.Series([1])),
    ],
)
def test_errors_name_the_frame(message, source):
    with pytest.raises(UserError, match=f"^{message}"):
        read_frame("events", source)


def test_frames_are_read_without_pyarrow():
    code = f"""
import sys
sys.modules["pyarrow"] = None
import pandas, polars
from dien_ctr.score_output import write_scores
from dien_tables import Tables
for make in (pandas.DataFrame, polars.DataFrame, polars.LazyFrame):
    with Tables() as tables:
        tables.read("events", make({EVENTS}))
        assert tables.db.sql("FROM events").fetchall() == {ROWS}
"""
    subprocess.run([sys.executable, "-c", code], check=True)
