"""Predicted / true conversion rate at the end of a simulated log, with and without the delay correction."""

import argparse

from dien_core.progress import console
from dien_model.config import Config
from harness.conversions import simulate_conversions
from harness.traffic import print_table
from harness.training import predict_pairs, train_checkpoint


def measure_bias(log, impressions, **settings):
    tables = log.tables | {"impressions": impressions}
    checkpoint = train_checkpoint(tables, Config(context=["slot"], **settings))
    return f"{predict_pairs(checkpoint, tables, log.pairs, output=1).sum() / log.true_cvr.sum():.3f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--days", type=int, default=14)
    parser.add_argument("--seed", type=int, default=0)
    arguments, console.quiet, rows = parser.parse_args(), True, []
    for hours in (6, 72):
        log = simulate_conversions(arguments.rows, hours, arguments.days, arguments.seed)
        impressions = log.tables["impressions"]
        uncorrected = measure_bias(log, impressions.drop(columns="conversion_timestamp"), conversion_window_hours=0)
        rows.append([hours, measure_bias(log, impressions), uncorrected])
    print_table(["Mean delay, hours", "Predicted / true", "Without the correction"], rows)
