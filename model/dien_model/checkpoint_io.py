"""Reads a checkpoint without torch, and migrates older formats."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator

from dien_model.calibration import POSITION_COUNT, WEEKDAY_ROWS
from dien_model.config import Config

FORMAT = 3  # of checkpoints and versions
TABLE_WEIGHT = "table.weight"
# A version's checkpoint stores the two large arrays in separate files, which workers memory-map and share.
TABLE, CATALOGUE = "table.npy", "catalogue.npy"


def _with_format_1_defaults(config: Any) -> Any:
    return {"live_counts": False, "top_steps": 0} | config if isinstance(config, dict) else config


StoredConfig = Annotated[Config, BeforeValidator(_with_format_1_defaults)]


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def map_array(path: Path) -> NDArray[Any]:
    return np.asarray(np.load(path, mmap_mode="r"))


def read_arrays(path: Path, prefix: str) -> dict[str, NDArray[Any]]:
    """Return the arrays whose names start with `prefix`, keyed by the rest of the name."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def read_array(path: Path, name: str) -> NDArray[Any]:
    return read_arrays(path, name)[""]


def read_weights(path: Path) -> dict[str, NDArray[Any]]:
    """Return the network's state dict, with neutral values for the weights that older formats lack."""
    weights = {name.replace("wish.", "next_item_query."): each for name, each in read_arrays(path, "weights/").items()}
    if TABLE_WEIGHT not in weights:
        weights[TABLE_WEIGHT] = map_array(path.with_name(TABLE))
    if (bilinear_EH := weights.get("interest.attention.bilinear.weight")) is not None:
        fields = len(bilinear_EH) // weights[TABLE_WEIGHT].shape[1]
        weights.setdefault("interest.attention.bonus_F", np.zeros(fields, np.float32))
    sizes = {
        "calibration_weekdays": WEEKDAY_ROWS,
        "position_bias.steps": POSITION_COUNT - 1,
        "position_bias.missing": 1,
    }
    return {name: np.zeros(size, np.float32) for name, size in sizes.items()} | weights


def read_item_ids(path: Path) -> list[str]:
    """Return the ids that have an embedding row, in row order, followed by the others."""
    try:
        return read_array(path, "item_ids").tobytes().decode().split("\n")
    except KeyError:
        schema = json.loads(read_array(path, "header").tobytes())["features"]
        return [*schema["fields"][0]["values"], *schema["untrained_items"]]
