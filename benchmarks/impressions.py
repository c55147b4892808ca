"""Accuracy on a real impression log, through `dien train` and `dien score`.

Each seed trains once, on the rows before those marked `later`, and then scores those with and without live counts.
"""

import argparse
import os
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, logit
from sklearn.metrics import log_loss, roc_auc_score

from dien_engine.registry import ModelRegistry
from harness.processes import run_cli

METRIC_NAMES = "AUC", "AUC within a slate", "normalised entropy", "predicted / observed"


def compute_metrics(rows):
    clicked, ctr, slate_auc = rows["clicked"].astype(bool), rows["ctr"], np.nan
    entropy = log_loss(clicked, ctr) / log_loss(clicked, [clicked.mean()] * len(rows))
    if "slate_id" in rows:
        ranks = pd.DataFrame({"rank": ctr.groupby(rows["slate_id"]).rank() * clicked, "clicks": clicked, "size": 1})
        rank_sum, clicks, size = ranks.groupby(rows["slate_id"]).sum().query("0 < clicks < size").to_numpy().T
        slate_auc = np.mean((rank_sum - clicks * (clicks + 1) / 2) / (clicks * (size - clicks)))
    return [roc_auc_score(clicked, ctr), slate_auc, entropy, ctr.mean() / clicked.mean()]


def undo_calibration(ctr, models):
    calibration, logits = ModelRegistry(models).open_live().manifest.summary.calibration, logit(ctr)
    raw_ctr = expit((logits - calibration.intercept) / calibration.slope)
    shift = brentq(lambda shift: expit(logit(raw_ctr) + shift).mean() - ctr.mean(), -10, 10)
    return {"without the slope": expit(logit(raw_ctr) + shift), "without the slope and the intercept": raw_ctr}


def format_metrics(values):
    return ", ".join(f"{name} {x:.4f}" for name, x in zip(METRIC_NAMES, values, strict=True) if not np.isnan(x))


def train_timed(*options):
    """Run `dien train`, and print its CPU and wall-clock time."""
    before = os.times()
    run_cli("train", *options)
    *_, user_s, system_s, wall_s = np.subtract(os.times(), before)
    print(f"Trained and exported in {user_s + system_s:.0f} CPU seconds, {wall_s:.0f} s elapsed", flush=True)


def run_benchmark(log, task, seeds, options):
    impressions, events = (pd.read_parquet(log / f"{name}.parquet") for name in ("impressions", "events"))
    later = impressions[impressions["later"]]
    later.to_parquet(task / "pairs.parquet")
    for name, rows in ("impressions", impressions), ("events", events):
        rows[rows["timestamp"] < later["timestamp"].min()].to_parquet(task / f"{name}.parquet")
    tables = [f"--{name}={path}" for name in ("items", "users") if (path := log / f"{name}.parquet").exists()]
    past = [f"--{name}={task / name}.parquet" for name in ("events", "impressions")]
    files = ["--events", log / "events.parquet", "--pairs", task / "pairs.parquet", "--out", task / "scores.parquet"]
    feeds = {"with counts": ["--impressions", log / "impressions.parquet"], "without counts": []}
    results = defaultdict(list)
    for seed in seeds:
        train_timed(*past, *tables, *options, "--seed", seed, "--out", models := task / f"models-{seed}")
        for name, feed in feeds.items():
            run_cli("score", "--model", models, *tables, *files, *feed)
            rows = pd.read_parquet(task / "scores.parquet")
            variants = {name: rows["ctr"]} | (undo_calibration(rows["ctr"], models) if feed else {})
            for title, ctr in variants.items():
                results[title].append(compute_metrics(rows.assign(ctr=ctr)))
                print(f"Seed {seed}, {title}: {format_metrics(results[title][-1])}", flush=True)
    for name, rows in results.items():
        print(f"Mean, {name}: {format_metrics(np.mean(rows, axis=0))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options, such as --device, go to `dien train`.")
    parser.add_argument("log", type=Path, help="a directory with events.parquet, impressions.parquet and other tables")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments, options = parser.parse_known_args()
    with TemporaryDirectory() as directory:
        run_benchmark(arguments.log, Path(directory), arguments.seeds, options)
