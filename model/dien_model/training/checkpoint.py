"""A checkpoint: one .npz file with a network, its encoder, and the state for resuming an unfinished run."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self
from zipfile import BadZipFile

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from dien_core.errors import UserError
from dien_core.filesystem import write_atomically
from dien_model.checkpoint_io import (
    CATALOGUE,
    FORMAT,
    TABLE,
    TABLE_WEIGHT,
    StoredConfig,
    compute_checksum,
    read_array,
    read_arrays,
    read_item_ids,
    read_weights,
)
from dien_model.config import Config
from dien_model.features.encoder import Encoder
from dien_model.features.schema import Schema
from dien_model.network.model import CtrModel
from dien_model.summary import Summary

State = dict[str, Tensor]


class _Header(BaseModel):
    format: Literal[1, 2, 3]
    config: StoredConfig
    features: Schema
    summary: Summary
    fingerprint: str
    beside: dict[str, str] = {}  # the checksums of the separately stored arrays


@dataclass
class Checkpoint:
    config: Config
    encoder: Encoder
    summary: Summary
    weights: State  # the best so far
    fingerprint: str = ""  # of the data and the settings, while the run is unfinished
    progress: State = field(default_factory=dict)

    def build_network(self) -> CtrModel:
        network = CtrModel(self.encoder.schema, self.config)
        network.load_state_dict(self.weights)
        return network.eval()

    def save(self, path: Path, separate_files: bool = False) -> None:
        """`separate_files` stores the table and the catalogue in their own files, as in a version."""
        arrays = {
            f"{part}/{name}": tensor.numpy(force=True)
            for part, state in (("weights", self.weights), ("progress", self.progress))
            for name, tensor in state.items()
        }
        arrays["catalogue"], arrays["last_used"] = self.encoder.catalogue, self.encoder.last_used
        large = {TABLE: f"weights/{TABLE_WEIGHT}", CATALOGUE: "catalogue"} if separate_files else {}
        for file_name, name in large.items():
            np.save(path.with_name(file_name), arrays.pop(name))
        header = _Header(
            format=FORMAT,
            config=self.config,
            features=self.encoder.schema,
            summary=self.summary,
            fingerprint=self.fingerprint,
            beside={file_name: compute_checksum(path.with_name(file_name)) for file_name in large},
        )
        arrays["header"] = np.frombuffer(header.model_dump_json().encode(), np.uint8)
        arrays["item_ids"] = np.frombuffer("\n".join(self.encoder.item_ids).encode(), np.uint8)
        with write_atomically(path) as temp_path, temp_path.open("wb") as file:
            (np.savez_compressed if separate_files else np.savez)(file, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            header = _Header.model_validate_json(read_array(path, "header").tobytes())
            for name, expected in header.beside.items():
                if not path.with_name(name).is_file() or compute_checksum(path.with_name(name)) != expected:
                    raise UserError(f"{path} needs the {name} of its own version beside it. Copy the whole version.")
            catalogue = np.load(path.with_name(CATALOGUE)) if header.beside else read_array(path, "catalogue")
            last_used = read_arrays(path, "last_used").get("", header.summary.last_time)  # format 1 has none
            encoder = Encoder(header.features, catalogue, read_item_ids(path), last_used)
            weights, progress = (
                {name: torch.from_numpy(np.require(array, requirements="W")) for name, array in arrays.items()}
                for arrays in (read_weights(path), read_arrays(path, "progress/"))
            )
        except (OSError, KeyError, ValueError, BadZipFile, zlib.error) as error:
            raise UserError(
                f"{path} is not a checkpoint that this release can read ({str(error).splitlines()[0]}). "
                "Give a checkpoint.npz that training wrote."
            ) from error
        return cls(header.config, encoder, header.summary, weights, header.fingerprint, progress)
