"""AUC on a behaviour log, through `dien train` and `dien score`.

A log with test_pairs.parquet and test_events.parquet, such as the DIEN authors' Amazon Books, keeps that split.
Any other is split by `harness.holdout`, and is also scored against uniformly drawn negatives.
"""

import argparse
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.impressions import train_timed
from harness.holdout import compute_auc, score_pairs, write_task


def prepare_task(log, task, last_count):
    """Return the names of the training events, of the events for scoring, and of the pairs files."""
    if (log / "test_pairs.parquet").exists():
        pd.concat(pd.read_parquet(log / f"{x}events.parquet") for x in ("", "test_")).to_parquet(task / "all.parquet")
        pairs = pd.read_parquet(log / "test_pairs.parquet")
        pairs.assign(label=pairs.pop("clicked").astype(int)).to_csv(task / "pairs.csv", index=False)
        return log / "events.parquet", "all.parquet", ["pairs.csv"]
    write_task(log, task, last_count)
    pairs, items = pd.read_csv(task / "pairs.csv"), pd.read_parquet(log / "items.parquet")["item_id"]
    negatives = np.random.default_rng(0).choice(items, len(pairs))
    pairs.assign(item_id=pairs.item_id.where(pairs.label == 1, negatives)).to_csv(task / "uniform.csv", index=False)
    return task / "events.csv", "events.csv", ["pairs.csv", "uniform.csv"]


def run_benchmark(log, task, last_count, seeds, options):
    training_events, events, pair_files = prepare_task(log, task, last_count)
    aucs = {name: [] for name in pair_files}
    for seed in seeds:
        tables, models = ["--events", training_events, "--items", log / "items.parquet"], f"models-{seed}"
        train_timed(*tables, *options, "--seed", seed, "--out", task / models)
        for name, values in aucs.items():
            values.append(compute_auc(score_pairs(log, task, name, events, models)))
            print(f"Seed {seed}, {name}: AUC {values[-1]:.4f}, mean so far {fmean(values):.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options, such as --device, go to `dien train`.")
    parser.add_argument("log", type=Path, help="a directory with events.parquet and items.parquet")
    parser.add_argument("--last", type=int, default=1, help="the number of each user's last timestamps to hold out")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments, options = parser.parse_known_args()
    with TemporaryDirectory() as directory:
        run_benchmark(arguments.log.resolve(), Path(directory), arguments.last, arguments.seeds, options)
