"""The commands that run the service."""

from pathlib import Path
from typing import Annotated

from typer import Option

import dien_ctr
from dien_cli import options as opt
from dien_core.errors import UserError
from dien_core.limits import MAX_HISTORY
from dien_service.settings import DEFAULT_REDIS_URL, Settings
from dien_tables import ReadOptions

RedisUrl = Annotated[str, Option(envvar="DIEN_REDIS_URL", help="A server or a cluster's node.")]


def demo(
    port: Annotated[int, Option(min=0, max=65535, help="The port to serve on.")] = 8000,
    write: Annotated[
        Path | None, Option(help="Only write the shop's events, items and impressions here.", metavar="DIRECTORY")
    ] = None,
) -> None:
    """Train on a simulated shop, show clicks changing a ranking, and keep serving."""
    if write:
        from dien_cli.demo.shop import write_shop

        if existing := [
            path for name in ("events", "items", "impressions") if (path := write / f"{name}.csv").exists()
        ]:
            raise UserError(f"{existing[0]} already exists. Give --write another directory.")
        shop = write_shop(write, with_ads=True)
        print(f"Wrote {shop.events}, {shop.items} and {shop.impressions}")
    else:
        from dien_cli.demo.run import run_demo

        run_demo(port)


@opt.add_model_options("reading", ReadOptions, opt.READING)
def load(
    *,
    events: Annotated[str | None, Option(help="Behaviours: user_id, item_id, timestamp.", metavar="FILE")] = None,
    items: opt.Items = None,
    users: opt.Users = None,
    impressions: opt.Impressions = None,
    logs: Annotated[
        str | None, Option(help="A directory with any of events, items, users and impressions.", metavar="DIRECTORY")
    ] = None,
    event_fields: opt.EventFields = None,
    change_fields: Annotated[
        bool, Option("--change-fields", help="Change the event fields or profile columns that Redis keeps.")
    ] = False,
    position: Annotated[
        str | None, Option(help="The impressions' column of positions.", metavar="COL", show_default="position")
    ] = None,
    config_file: opt.ConfigFile = None,
    model: Annotated[str | None, Option(help="A model whose event fields to load.", metavar="MODELS")] = None,
    redis_url: RedisUrl = DEFAULT_REDIS_URL,
    history_cap: Annotated[
        int | None, Option(min=1, max=MAX_HISTORY, help="Events that Redis keeps a user.", show_default="100")
    ] = None,
    reading: ReadOptions,
) -> None:
    """Put histories, the catalogue, profiles and live counts into Redis. It is safe to repeat.

    With no table, it declares that Redis is meant to be as it is, even empty.
    """
    loaded = dien_ctr.load(
        events=events,
        items=items,
        users=users,
        impressions=impressions,
        logs=logs,
        position=position,
        redis_url=redis_url,
        history_cap=history_cap,
        event_fields=opt.split_names(event_fields),
        change_fields=change_fields,
        config=config_file,
        model=model,
        **dict(reading),
    )
    for name, rows in loaded.items():
        print(f"Loaded {rows:,} {name}")
    if not loaded:
        print("Redis now counts as loaded, with what it holds")


def collect(
    out: Annotated[str, Option(help="The directory or URL that gets events/ and impressions/.", metavar="LOGS")],
    redis_url: RedisUrl = DEFAULT_REDIS_URL,
) -> None:
    """Move what the service has accepted into Parquet."""
    for name, rows in dien_ctr.collect(out=out, redis_url=redis_url).items():
        print(f"Collected {rows:,} {name}")


@opt.add_model_options("settings", Settings, env=True)
def serve(*, settings: Settings) -> None:
    """Rank ads over HTTP."""
    from dien_service import workers

    workers.serve(settings)


COMMANDS = (demo, load, serve, collect)
