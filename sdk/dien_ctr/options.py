"""Parses the keyword arguments that several functions share: read options and training settings."""

from os import PathLike
from pathlib import Path
from typing import Any

from dien_core.errors import UserError, validate_options
from dien_model.config import Config
from dien_tables import ReadOptions

Location = str | PathLike[str]


def parse_read_options(keywords: dict[str, Any]) -> ReadOptions:
    if unknown := keywords.keys() - ReadOptions.model_fields.keys():
        raise UserError(f"There is no keyword {min(unknown)}. Choose from {', '.join(ReadOptions.model_fields)}.")
    return validate_options(ReadOptions, keywords)


def split_settings(config: Location | None, keywords: dict[str, Any]) -> tuple[Config, ReadOptions]:
    """A keyword overrides the TOML file `config`."""
    reading = {name: value for name, value in keywords.items() if name in ReadOptions.model_fields}
    settings = {name: value for name, value in keywords.items() if name not in reading}
    return Config.load(Path(config) if config else None, **settings), parse_read_options(reading)
