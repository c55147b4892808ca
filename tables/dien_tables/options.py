"""The table kinds, their columns, and the options for reading them."""

import io
from typing import Any, Literal, Self

import duckdb
from pydantic import BaseModel, Field, field_validator, model_validator

from dien_core.errors import Parameter, UserError

# A file, a directory or a glob; or a pandas, Polars or Arrow table.
Source = Any

Kind = Literal["events", "items", "users", "impressions", "pairs"]
TimeUnit = Literal["d", "h", "min", "s", "ms", "us", "ns"]

FIXED_COLUMNS: dict[Kind, tuple[str, ...]] = {
    "events": ("user_id", "item_id", "timestamp"),
    "items": ("item_id",),
    "users": ("user_id",),
    "impressions": ("user_id", "item_id", "timestamp", "clicked"),
    "pairs": ("user_id", "item_id", "timestamp"),
}
# What was served with an impression. These are parsed only on request, as other logs use the names differently.
SERVED_COLUMNS = {"model_version": "VARCHAR", "ctr": "DOUBLE", "cvr": "DOUBLE", "bid": "DOUBLE", "cpa_bid": "DOUBLE"}
# The `impressions` table always has these columns, with NULL where the source has no value.
OPTIONAL_COLUMNS = {
    "impression_id": "VARCHAR",
    "click_timestamp": "BIGINT",
    "converted": "BOOLEAN",
    "conversion_timestamp": "BIGINT",
    "weight": "DOUBLE",
    "position": "SMALLINT",
} | SERVED_COLUMNS
# A catalogue has one row per id, and all its other columns are features. The other kinds are logs.
CATALOGUES: tuple[Kind, ...] = ("items", "users")


class TooFewRows(UserError):
    """A table is well formed, but has no rows, or none with a required label."""


class ReadOptions(BaseModel, frozen=True, extra="forbid"):
    """Each field is an option of the command and a keyword in Python."""

    column: tuple[str, ...] = Field((), description="Name a file's column, as in events.user_id=visitor.")
    header: tuple[str, ...] = Field((), description="Name a headerless file's columns: items=item_id,category.")
    date_format: str | None = Field(None, description="The strptime format of dates, as in %d/%m/%Y.")
    time_unit: TimeUnit | None = Field(None, description="The unit of numeric times that are not Unix times.")
    encoding: str | None = Field(None, description="Of the text files, if not UTF-8: cp1252, utf-16, shift_jis, ...")
    bad_rows: float = Field(0.001, ge=0, lt=1, description="The fraction of a table's rows that may be invalid.")
    guest: tuple[str, ...] = Field((), description="A user id that means a guest. Disables placeholder detection.")

    @field_validator("column", "header", "guest", mode="before")
    @classmethod
    def _wrap_string(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_syntax(self) -> Self:
        kinds = f"TABLE is one of {', '.join(FIXED_COLUMNS)}."
        for option in self.column:
            target, equals, _ = option.partition("=")
            kind, _, name = target.partition(".")
            if not (equals and name.strip() and kind in FIXED_COLUMNS):
                raise UserError(Parameter("column", option), f": expected TABLE.NAME=COLUMN. {kinds}")
        for option in self.header:
            kind, _, names = option.partition("=")
            if not (names and kind in FIXED_COLUMNS):
                raise UserError(Parameter("header", option), f": expected TABLE=NAME,NAME. {kinds}")
        try:
            if self.date_format:
                duckdb.connect().execute("SELECT try_strptime('', ?)", [self.date_format])
        except duckdb.Error:
            raise UserError(Parameter("date_format", self.date_format), " is not a strptime format.") from None
        try:
            io.TextIOWrapper(io.BytesIO(), "utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise UserError(Parameter("encoding", self.encoding), ": no such encoding. An example is cp1252.") from None
        return self

    def get_renames(self, kind: Kind) -> dict[str, str]:
        pairs = (option.partition(".")[2].split("=", 1) for option in self.column if option.startswith(kind))
        return {name.strip(): source_column.strip() for name, source_column in pairs}

    def get_header(self, kind: Kind) -> list[str]:
        names = dict(option.split("=", 1) for option in self.header).get(kind)
        return names.split(",") if names else []


def suggest_column(kind: str, name: str, source_column: str = "COLUMN") -> Parameter:
    return Parameter("column", f"{kind}.{name}={source_column}")
