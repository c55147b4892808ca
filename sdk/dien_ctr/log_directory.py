"""Finds the tables in a log directory, such as the one that `collect` writes."""

from contextlib import suppress
from dataclasses import replace

from dien_core import object_store
from dien_core.errors import Command, UserError
from dien_core.progress import console
from dien_model.config import Config
from dien_model.data.logs import Sources, require_both_labels
from dien_tables import ReadOptions, Tables, TooFewRows

MIN_CLICKS = 1000  # to learn CTRs from, where the events are an alternative


def find_tables(logs: str, explicit: Sources) -> Sources:
    """Each table is a subdirectory or one file, named after its kind. An `explicit` source takes precedence."""
    logs = logs.rstrip("/")
    paths: dict[str, str] = {}
    for name in object_store.list_names(logs):
        kind, dot, _ = name.partition(".")
        if kind not in ("events", "items", "users", "impressions") or getattr(explicit, kind) is not None:
            continue
        if dot or any(part[0] not in "._" for part in object_store.list_names(f"{logs}/{name}")):
            if kind in paths:
                raise UserError(f"{logs} has both {paths[kind]} and {logs}/{name}. Move them into {logs}/{kind}.")
            paths[kind] = f"{logs}/{name}"
    sources = replace(explicit, **paths)
    if all(source is None for source in vars(sources).values()):
        cause = f"{logs} has no events, impressions, items or users"
        raise UserError(
            f"{cause}. Put a log in {logs}/impressions or {logs}/events, or run ", Command("collect", out=logs)
        )
    return sources


def drop_sparse_impressions(sources: Sources, config: Config, options: ReadOptions) -> tuple[Sources, Config]:
    """Train on the events alone, if there are any, while the impressions have fewer than `MIN_CLICKS` clicks."""
    if sources.events is None:
        return sources, config
    clicks = 0
    if sources.impressions is not None:
        with Tables(options) as tables, suppress(TooFewRows), console.capture():  # training reads them again
            require_both_labels(tables.db, tables.read("impressions", sources.impressions))
            [(clicks,)] = tables.db.execute(
                "SELECT sum(coalesce(weight, 1))::BIGINT FROM impressions WHERE clicked"
            ).fetchall()
    if clicks >= MIN_CLICKS:
        return sources, config
    console.print(f"Training on the events alone: the impressions have {clicks} of the {MIN_CLICKS:,} clicks needed")
    absent = {*config.context, *config.ad_fields}
    types = {option: tuple(sorted(set(getattr(config, option)) - absent)) for option in ("numeric", "categorical")}
    config = config.model_copy(update={"context": (), "ad_fields": (), "position": None, **types})
    return replace(sources, impressions=None), config
