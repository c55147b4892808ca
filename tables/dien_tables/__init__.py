"""The reader of users' tables, shared by `train`, `load`, `score`, `evaluate` and `report`."""

from dien_tables.options import Kind, ReadOptions, Source, TooFewRows
from dien_tables.reader import Tables
from dien_tables.scan import Table

__all__ = ["Kind", "ReadOptions", "Source", "Table", "Tables", "TooFewRows"]
