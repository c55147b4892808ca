"""Listing, promotion, rollback and pruning of the versions in a model registry."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import ValidationError

from dien_core.errors import Command, Parameter, UserError
from dien_ctr.errors import translate_errors
from dien_ctr.options import Location
from dien_engine.gate_result import VERDICT, GateResult
from dien_engine.registry import DeploymentState, ModelRegistry
from dien_engine.version import MANIFEST, Manifest


@dataclass(frozen=True)
class VersionInfo:
    """`created` and `model` are None for a version that this release cannot read."""

    version: str
    role: Literal["live", "canary"] | None
    share: float  # fraction of the users
    held: bool  # whether a canary or rollback blocks automatic promotion
    created: datetime | None = None
    model: str | None = None
    calibrated: bool = False
    validation_auc: float | None = None
    verdict: GateResult | None = None


@translate_errors
def versions(models: Location) -> list[VersionInfo]:
    """List the versions in `models`, oldest first."""
    registry = ModelRegistry(models)
    names = registry.list_versions()
    deployment = registry.get_deployment() if names else registry.require_deployment()
    return [_load_version_info(registry, name, deployment) for name in names or ["."]]


def _load_version_info(registry: ModelRegistry, name: str, deployment: DeploymentState | None) -> VersionInfo:
    role_fields: tuple[Literal["live", "canary"] | None, float, bool] = None, 0.0, False
    if deployment and name == deployment.live:
        role_fields = "live", 1 - deployment.canary_share, deployment.rolled_back
    elif deployment and name == deployment.canary:
        role_fields = "canary", deployment.canary_share, True
    path_parts = [] if name == "." else [name]
    try:
        manifest = Manifest.model_validate_json(registry.read_file(*path_parts, MANIFEST) or b"")
        verdict = GateResult.model_validate_json(text) if (text := registry.read_file(*path_parts, VERDICT)) else None
    except ValidationError:
        return VersionInfo(name, *role_fields)
    name, summary = name if path_parts else manifest.version, manifest.summary
    auc = summary.validation.get("auc")
    return VersionInfo(name, *role_fields, manifest.created, manifest.config.model, summary.calibrated, auc, verdict)


@translate_errors
def promote(version: str, models: Location, *, canary: float | None = None) -> None:
    """Make a version live, forward or back, or give it a `canary` fraction of the users. Running services reload."""
    check_canary_share(canary)
    ModelRegistry(models).promote(version, canary)


def check_canary_share(canary: float | None) -> None:
    if canary is not None and not 0 <= canary <= 1:
        raise UserError(Parameter("canary"), f" must be a fraction of the users from 0 to 1, not {canary}.")


@translate_errors
def rollback(models: Location) -> str:
    """End the canary, or else return to the version that was live before. Returns the version that now serves all."""
    registry = ModelRegistry(models)
    deployment = registry.require_deployment()
    if not (name := deployment.live if deployment.canary else _find_previous_version(registry, deployment)):
        listing = Command("versions", models=registry)
        raise UserError(f"{registry} has no earlier live version. ", listing, " lists its versions.")
    registry.promote(name, back=True)
    return name


def _find_previous_version(registry: ModelRegistry, deployment: DeploymentState) -> str | None:
    """Return the rollback target. A version without a verdict predates `deployment.earlier`, and may be one."""
    older = [name for name in registry.list_versions() if name < deployment.live]
    served = [name for name in deployment.earlier if name in older]
    return max(served or [name for name in older if not registry.read_file(name, VERDICT)], default=None)


@translate_errors
def prune(models: Location, keep: int) -> list[str]:
    """Remove all but the `keep` newest versions and those in use. Returns the names removed.

    Unless `keep` is 1, the version that a rollback would return to stays too.
    """
    if keep < 1:
        raise UserError(Parameter("keep"), f" must be at least 1, not {keep}.")
    registry, removed = ModelRegistry(models), []
    registry.require_deployment()
    for name in registry.list_versions()[:-keep]:
        deployment = registry.require_deployment()  # re-read, as a promotion may run concurrently
        if name not in (
            deployment.live,
            deployment.canary,
            _find_previous_version(registry, deployment) if keep > 1 else None,
        ):
            registry.remove_version(name)
            removed.append(name)
    return removed
