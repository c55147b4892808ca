"""The commands that make model versions."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dien_ctr
from dien_cli import options as opt
from dien_engine.registry import ModelRegistry
from dien_model.config import ModelKind
from dien_tables import ReadOptions


@opt.add_model_options("reading", ReadOptions, opt.READING)
def train(
    *,
    events: opt.Events = None,
    items: opt.Items = None,
    users: opt.Users = None,
    impressions: opt.Impressions = None,
    logs: Annotated[
        str | None, Option(help="A directory with any of events, items, users and impressions.", metavar="DIRECTORY")
    ] = None,
    context: opt.Context = None,
    event_fields: opt.EventFields = None,
    position: Annotated[
        str | None, Option(help="The impressions' column of positions.", metavar="COL", show_default="position")
    ] = None,
    ad_fields: Annotated[
        str | None,
        Option(
            help="Columns of the impressions that describe the ad, such as its price at that time.", metavar="COL,COL"
        ),
    ] = None,
    numeric: Annotated[str | None, Option(help="Columns to read as numbers.", metavar="COL,COL")] = None,
    categorical: Annotated[str | None, Option(help="Columns to read as categories.", metavar="COL,COL")] = None,
    out: opt.Out,
    model: Annotated[ModelKind | None, Option(help="The interest module.", show_default="dien")] = None,
    max_history: opt.MaxHistory = None,
    epochs: opt.Epochs = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same model.", show_default="0")] = None,
    start: Annotated[
        str | None,
        Option("--from", help="Warm-start from this version, or this directory's live one.", metavar="MODELS"),
    ] = None,
    no_promote: Annotated[bool, Option("--no-promote", help="Only add the version to the directory.")] = False,
    canary: opt.Canary = None,
    device: opt.DeviceOption = "auto",
    config_file: opt.ConfigFile = None,
    reading: ReadOptions,
) -> None:
    """Fit a model to a log, export it, and make it live if the gate passes it."""
    trained = dien_ctr.train(
        events=events,
        items=items,
        users=users,
        impressions=impressions,
        out=out,
        logs=logs,
        start=start,
        promote=not no_promote,
        canary=canary,
        device=device,
        config=config_file,
        context=opt.split_names(context),
        event_fields=opt.split_names(event_fields),
        position=position,
        ad_fields=opt.split_names(ad_fields),
        numeric=opt.split_names(numeric),
        categorical=opt.split_names(categorical),
        model=model,
        max_history=max_history,
        epochs=epochs,
        seed=seed,
        **dict(reading),
    )
    deployment = ModelRegistry(out).get_deployment()
    if deployment and trained.version == deployment.canary:
        print(f"Version {trained.version} serves {100 * deployment.canary_share:g}% of the users in {out}")
    else:
        print(f"Version {trained.version} is {'kept, but is not live,' if no_promote else 'live'} in {out}")


def export(checkpoint: Annotated[Path, Argument(help="A checkpoint.npz.")], out: opt.Out) -> None:
    """Make a live version from a checkpoint."""
    print(f"Version {dien_ctr.export(checkpoint, out).version} is live in {out}")


COMMANDS = (train, export)
