"""The format of a model version: an immutable directory with a manifest of checksums."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ValidationError

from dien_core.arrays import Floats
from dien_core.errors import Command, UserError
from dien_model.calibration import Calibration
from dien_model.checkpoint_io import (
    CATALOGUE,
    TABLE_WEIGHT,
    StoredConfig,
    compute_checksum,
    map_array,
    read_item_ids,
    read_weights,
)
from dien_model.features.encoder import Encoder, Inputs
from dien_model.features.schema import Schema
from dien_model.summary import Summary

MANIFEST = "manifest.json"
MODEL = "model.onnx"
SCHEMA = "schema.json"
PROBE = "probe.npz"  # a few inputs with PyTorch's scores, against which a backend is verified
CHECKPOINT = "checkpoint.npz"  # the weights, which the fused kernels read too
STAGES = "first.onnx", "between.onnx", "after.onnx"  # for a GPU: the model before, between and after its recurrences

FUSED_MODELS = "dien", "agru"
TOLERANCE = {"cpu": 1e-5, "cuda": 1e-4}  # of a score, by device

# Names in the graphs, beside those of the encoder's `Inputs`.
CTR, ATTENTION, GATES, INTEREST = "ctr", "attention", "gates", "interest"
CVR = "cvr"  # only where `Schema.has_conversions`
FIRST_GATES, STATES = "first_gates", "states"
STEERING = "steering"  # with `top_steps`, the sparse attention that the AUGRU reads


class Manifest(BaseModel):
    format: Literal[1, 2, 3]
    version: str
    created: datetime
    config: StoredConfig
    summary: Summary
    sha256: dict[str, str]


@dataclass(frozen=True)
class Version:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> Self:
        """Open the version at `path`, and verify its checksums."""

        def make_error(cause: str) -> UserError:
            return UserError(
                f"The model version {path} is damaged: {cause}. Copy it again, or make another one live with ",
                Command("promote"),
                ".",
            )

        try:
            manifest = Manifest.model_validate_json((path / MANIFEST).read_bytes())
            for name in sorted({MODEL, SCHEMA, CATALOGUE, PROBE, CHECKPOINT, *manifest.sha256}):
                if compute_checksum(path / name) != manifest.sha256.get(name):
                    raise make_error(f"{name} does not match its checksum")
        except OSError as error:
            raise make_error(f"cannot read {Path(error.filename or path).name} ({error.strerror})") from error
        except ValidationError as error:
            detail = error.errors()[0]
            if detail["loc"] == ("format",) and detail["type"] == "literal_error":
                message = f"{path} has format {detail['input']}, which this release cannot read. Upgrade dien-ctr."
                raise UserError(message) from error
            raise make_error(f"{MANIFEST} is not valid ({detail['msg']})") from error
        return cls(path, manifest)

    @property
    def name(self) -> str:
        return self.manifest.version

    @property
    def fusable(self) -> bool:
        return self.manifest.config.model in FUSED_MODELS

    def load_schema(self) -> Schema:
        return Schema.model_validate_json((self.path / SCHEMA).read_bytes())

    def load_encoder(self) -> Encoder:
        return Encoder(self.load_schema(), map_array(self.path / CATALOGUE))

    def load_item_ids(self) -> list[str]:
        return read_item_ids(self.path / CHECKPOINT)

    def load_weights(self) -> dict[str, Floats]:
        return read_weights(self.path / CHECKPOINT)

    def load_calibration(self) -> Calibration:
        """Return the calibration parameters, which formats 1 and 2 store only in the weights."""
        return self.manifest.summary.calibration or Calibration.from_weights(self.load_weights(), self.load_schema())

    def load_embedding_table(self) -> Floats:
        return self.load_weights()[TABLE_WEIGHT]

    def load_probe(self) -> tuple[Inputs, Floats]:
        with np.load(self.path / PROBE) as arrays:
            return Inputs(*(arrays[name] for name in Inputs._fields)), arrays[CTR]
