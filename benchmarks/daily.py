"""A real log's rows marked `later`, scored by a model trained once and by one that is warm-started each day."""

import argparse
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import dien_ctr
from benchmarks.impressions import compute_metrics, format_metrics
from dien_core.limits import DAY_MS
from dien_core.progress import console


def run_benchmark(log, models, context):
    tables = {name: pd.read_parquet(log / f"{name}.parquet") for name in ("events", "impressions")}
    entity_tables = {name: path for name in ("items", "users") if (path := log / f"{name}.parquet").exists()}
    later = tables["impressions"].query("later")
    first, days, once = later.timestamp.min(), [], None
    for day, pairs in later.groupby((later.timestamp - first) // DAY_MS):
        past = {name: rows[rows.timestamp < first + day * DAY_MS] for name, rows in tables.items()}
        started = time.process_time()
        with suppress(dien_ctr.Error):  # a rejected version leaves the live one serving
            dien_ctr.train(**past, **entity_tables, context=context, start=models if once else None, out=models)
        seconds, outcome = time.process_time() - started, dien_ctr.versions(models)[-1].verdict.outcome
        live = dien_ctr.Model(models)
        once = once or live
        days.append(pairs.assign(ctr=live.score(pairs=pairs, **tables, **entity_tables)))
        print(
            f"Day {day + 1}: {outcome} after {seconds:.0f} CPU seconds;",
            format_metrics(compute_metrics(days[-1])),
            flush=True,
        )
    later = later.assign(ctr=once.score(pairs=later, **tables, **entity_tables))
    for name, rows in ("once", later), ("daily", pd.concat(days)):
        print(f"Trained {name}: {format_metrics(compute_metrics(rows))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "log", type=Path, help="a directory with events.parquet, impressions.parquet and any other table"
    )
    parser.add_argument("--context", type=lambda names: names.split(","), default=[])
    arguments, console.quiet = parser.parse_args(), True
    with TemporaryDirectory() as directory:
        run_benchmark(arguments.log, directory, arguments.context)
