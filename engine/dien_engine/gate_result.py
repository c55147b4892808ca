"""The result of the promotion gate, which is stored with the version."""

from typing import Literal

from pydantic import BaseModel

from dien_engine.version import MANIFEST, Version
from dien_model.checkpoint_io import compute_checksum

VERDICT = "verdict.json"

Outcome = Literal["first", "passed", "undecided", "failed"]


class GateResult(BaseModel):
    outcome: Outcome
    reason: str
    compared_with: str | None = None  # the version that was live
    parent: str | None = None  # the version that training started from
    figures: dict[str, float] = {}

    def attach(self, version: Version) -> None:
        """Write this result into `version`, which must not be in its registry yet."""
        (version.path / VERDICT).write_text(self.model_dump_json(indent=2), encoding="utf-8")
        version.manifest.sha256[VERDICT] = compute_checksum(version.path / VERDICT)
        (version.path / MANIFEST).write_text(version.manifest.model_dump_json(indent=2), encoding="utf-8")
