"""The commands that score files and evaluate models."""

from typing import Annotated

from typer import Option

import dien_ctr
from dien_cli import options as opt
from dien_cli.printing import check_outputs, print_results, print_table, to_json, write_output
from dien_tables import ReadOptions

By = Annotated[str, Option(help="Slice by columns of the impressions or items, or by day.", metavar="COL,COL")]


@opt.add_model_options("reading", ReadOptions, opt.READING)
def score(
    *,
    models: opt.Models,
    events: opt.Events = None,
    items: opt.Items = None,
    users: opt.Users = None,
    impressions: Annotated[
        str | None, Option(help="Shown ads, for the live counts and, without events, the histories.", metavar="FILE")
    ] = None,
    pairs: Annotated[str, Option(help="What to score: user_id, item_id, timestamp.", metavar="FILE")],
    out: Annotated[str, Option(help="The pairs with their ctr and cvr, as CSV or .parquet.", metavar="FILE")],
    device: opt.DeviceOption = "auto",
    reading: ReadOptions,
) -> None:
    """Score a file of pairs, exactly as the service would."""
    model = dien_ctr.Model(models, device)
    ctr_N = model.score(
        pairs=pairs, events=events, items=items, users=users, impressions=impressions, out=out, **dict(reading)
    )
    print(f"Scored {len(ctr_N):,} pairs on {model.device} into {out}")


@opt.add_model_options("reading", ReadOptions, opt.READING)
def evaluate(
    *,
    models: opt.Models,
    events: opt.Events = None,
    items: opt.Items = None,
    users: opt.Users = None,
    impressions: opt.Impressions = None,
    by: By = "",
    json_file: opt.JsonFile = None,
    html: opt.HtmlFile = None,
    device: opt.DeviceOption = "auto",
    reading: ReadOptions,
) -> None:
    """Evaluate a model on impressions, or on events that it never trained on."""
    check_outputs([events, items, users, impressions], json_file, html)
    model = dien_ctr.Model(models, device)
    evaluation = model.evaluate(
        events=events, items=items, users=users, impressions=impressions, by=by, **dict(reading)
    )
    print_results(evaluation.build_page(), evaluation, json_file, html)


@opt.add_model_options("reading", ReadOptions, opt.READING)
def report(
    *,
    impressions: Annotated[str, Option(help="Shown ads with their model_version and ctr.", metavar="FILE")],
    items: opt.Items = None,
    by: By = "",
    baseline: Annotated[str | None, Option(help="The version to treat as live.", metavar="VERSION")] = None,
    json_file: opt.JsonFile = None,
    html: opt.HtmlFile = None,
    reading: ReadOptions,
) -> None:
    """Evaluate each version on what it served, and say whether to promote a canary, roll it back or wait."""
    check_outputs([impressions, items], json_file, html)
    result = dien_ctr.report(impressions, items=items, by=by, baseline=baseline, **dict(reading))
    print_results(result.build_page(), result, json_file, html)


@opt.add_model_options("reading", ReadOptions, opt.READING)
def compare(
    *,
    events: opt.Events = None,
    items: opt.Items = None,
    users: opt.Users = None,
    impressions: opt.Impressions = None,
    context: opt.Context = None,
    event_fields: opt.EventFields = None,
    models: Annotated[
        str, Option(help="The first is the base. Each may carry settings, as in dien:time_gaps=false.")
    ] = "sum,din,dien",
    seeds: Annotated[int, Option(min=1, help="Runs of each model.")] = 3,
    max_history: opt.MaxHistory = None,
    epochs: opt.Epochs = None,
    json_file: opt.JsonFile = None,
    device: opt.DeviceOption = "auto",
    config_file: opt.ConfigFile = None,
    reading: ReadOptions,
) -> None:
    """Train several models on one split, and compare their accuracy and serving time."""
    check_outputs([events, items, users, impressions], json_file)
    results = dien_ctr.compare(
        events=events,
        items=items,
        users=users,
        impressions=impressions,
        models=opt.split_names(models) or (),
        seeds=seeds,
        device=device,
        config=config_file,
        on_result=lambda results: write_output(json_file, to_json(results)),
        context=opt.split_names(context),
        event_fields=opt.split_names(event_fields),
        max_history=max_history,
        epochs=epochs,
        **dict(reading),
    )
    print_table(
        ["Model", "AUC", "95% interval", "GAUC", "RelaImpr", "ms for 500 ads"], (r.format_row() for r in results)
    )


COMMANDS = (score, evaluate, report, compare)
