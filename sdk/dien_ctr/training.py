"""The pipeline from a log or a checkpoint to a published and promoted version."""

import sys
from contextlib import nullcontext
from os import fspath
from pathlib import Path
from typing import Any

from dien_core.cores import get_usable_cores
from dien_core.errors import Command, MessagePart, Parameter, UserError
from dien_core.object_store import ObjectStoreError
from dien_core.progress import console
from dien_ctr.errors import translate_errors
from dien_ctr.gate import GateCandidate, check_log_health, evaluate_gate
from dien_ctr.log_directory import drop_sparse_impressions, find_tables
from dien_ctr.model import Model
from dien_ctr.options import Location, split_settings
from dien_ctr.versioning import check_canary_share
from dien_engine.registry import DeploymentState, ModelRegistry
from dien_engine.version import CHECKPOINT, Version
from dien_export.publish import publish_version
from dien_model.config import Device
from dien_model.data.increment import has_new_targets
from dien_model.data.logs import Sources
from dien_model.data.prepare import prepare_datasets
from dien_model.training.checkpoint import Checkpoint
from dien_model.training.distributed import init_distributed
from dien_model.training.trainer import Trainer
from dien_model.training.warm_start import inherit_config
from dien_tables import Source


@translate_errors
def train(
    *,
    events: Source | None = None,
    out: Location,
    items: Source | None = None,
    users: Source | None = None,
    impressions: Source | None = None,
    logs: Location | None = None,
    start: Location | None = None,
    promote: bool = True,
    canary: float | None = None,
    device: Device = "auto",
    config: Location | None = None,
    **settings: Any,
) -> Model:
    """Fit a model to a log, from scratch or from the version `start`, and add it to the registry `out`.

    If the gate passes it, it goes live, or to a `canary` fraction of the users. `logs` is a directory of tables.
    Any setting of docs/training.md or docs/tables.md is a keyword. Under torchrun, the other processes exit here.
    """
    check_canary_share(canary)
    if canary is not None and not promote:
        raise UserError("Give ", Parameter("canary"), " or ", Parameter("promote", False), ", and not both.")
    if events is None and impressions is None and not logs:
        raise UserError("Give ", Parameter("impressions"), ", ", Parameter("events"), " or ", Parameter("logs"))
    sources, registry = Sources(events, items, users, impressions), ModelRegistry(out)
    run_config, options = split_settings(config, settings)
    with (
        init_distributed(device) as group,
        registry.lock_for_write() if group.is_main else nullcontext(Path()) as temp_directory,
    ):
        console.quiet |= not group.is_main
        initial_deployment = registry.get_deployment()
        # The nightly job never changes its command, so it starts from scratch where a warm start is impossible.
        is_nightly = logs and start and str(ModelRegistry(start)) == str(registry)
        live = _open_live_version(registry, initial_deployment)
        parent = live if is_nightly else ModelRegistry(start).open_live() if start else None
        if logs:
            sources = find_tables(fspath(logs), sources)
            if impressions is None and not any(each and each.manifest.summary.calibrated for each in (parent, live)):
                sources, run_config = drop_sparse_impressions(sources, run_config, options)
        initial = Checkpoint.load(parent.path / CHECKPOINT) if parent else None
        run_config = inherit_config(run_config, initial.config) if initial else run_config
        if is_nightly and initial and sources.impressions is not None and not initial.summary.calibrated:
            console.print("Starting from scratch, as the live version did not learn from impressions")
            parent = initial = None
        live_encoders = [live.load_encoder()] if live else []
        data, *live_data = prepare_datasets(
            sources, options, run_config, initial.encoder if initial else None, live_encoders
        )
        if is_nightly and initial and not has_new_targets(data, initial.summary):  # repeating it would overfit
            console.print("Starting from scratch, as the log has no rows after the live version's")
            parent = initial = None
        live_candidate = GateCandidate(live, live_data[0]) if live else None
        if promote and live_candidate and (errors := check_log_health(live_candidate, bool(parent))):
            raise UserError(
                f"Nothing was trained, as the version would not go live: {'; '.join(errors)}. To train anyway, add ",
                Parameter("promote", False),
                " and then promote the version.",
            )
        console.print(f"Training {run_config.model} on {group.device.type}")
        checkpoint = Trainer(data, run_config, group, registry.path / CHECKPOINT, initial).run(get_usable_cores())
        if not group.is_main:
            sys.exit()

        console.print("Exporting, and checking the export against PyTorch")
        version = publish_version(checkpoint, temp_directory)
        gate_result = evaluate_gate(GateCandidate(version, data), live_candidate, parent)
        gate_result.attach(version)
        registry.add_version(version)
        (registry.path / CHECKPOINT).unlink()  # the version has its own
        if not promote or gate_result.outcome in ("passed", "undecided"):
            console.print(f"Gate: {gate_result.outcome}; {gate_result.reason}")
        if promote:
            _promote_version(
                registry,
                version.name,
                initial_deployment,
                gate_result.reason if gate_result.outcome == "failed" else None,
                canary,
            )
    return Model(f"{registry}/{version.name}")


@translate_errors
def export(checkpoint: Location, out: Location) -> Model:
    """Make a live version from a checkpoint."""
    registry = ModelRegistry(out)
    with registry.lock_for_write() as temp_directory:
        registry.add_version(version := publish_version(Checkpoint.load(Path(checkpoint)), temp_directory))
        _promote_version(registry, version.name, registry.get_deployment())
    return Model(f"{registry}/{version.name}")


def _open_live_version(registry: ModelRegistry, deployment: DeploymentState | None) -> Version | None:
    try:
        return registry.open_version(deployment.live) if deployment else None
    except ObjectStoreError:
        raise
    except UserError as error:
        console.print(f"The new version will not be compared with the live one. {error}")
        return None


def _promote_version(
    registry: ModelRegistry,
    name: str,
    initial_deployment: DeploymentState | None,
    error_message: str | None = None,
    canary: float | None = None,
) -> None:
    """Promote the version `name`, unless there is an `error_message` or a manual change to the deployment."""
    deployment = registry.get_deployment()
    cause: list[MessagePart] = [error_message] if error_message else []
    if deployment and not cause:
        advice = Command("promote", deployment.live, models=registry), " ends it and lets new versions in"
        if deployment.canary:
            cause = [f"the canary {deployment.canary} is running; ", *advice]
        elif deployment.rolled_back:
            cause = [f"the rollback to {deployment.live} stands; ", *advice]
        elif not initial_deployment or deployment.live != initial_deployment.live:
            cause = [f"{deployment.live} was made live during this run"]
    if cause:
        command = Command("promote", name, models=registry)
        raise UserError(f"Version {name} is kept, but is not live: ", *cause, ". To use it anyway, run ", command, ".")
    registry.promote(name, canary if deployment else None)
