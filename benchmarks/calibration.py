"""Predicted over true clicks on simulated days of warm-start training, and without each calibration term.

The log has a weekly cycle, a trend, and three new ads a day. Each version is evaluated on the day after its log.
"""

import argparse
from dataclasses import replace

import numpy as np
import torch

from dien_core.progress import console
from dien_model.config import Config
from harness.synthetic_ad_log import DAY_MS, START_MS, SyntheticAdLog
from harness.training import encode_pairs, predict_targets, train_checkpoint

FIRST_DAYS, DAILY_IMPRESSIONS = 14, 15_000
NO_WEEKDAYS, IDENTITY = {"calibration_weekdays": torch.zeros(8)}, torch.tensor([1.0, 0.0])
ABLATIONS = {  # the weights to replace, and whether to use live counts
    "calibrated": ({}, True),
    "without weekday offsets": (NO_WEEKDAYS, True),
    "uncalibrated": (NO_WEEKDAYS | {"calibration": IDENTITY}, True),
    "no counts": ({}, False),
    "no counts, without their calibration": ({"calibration_without_counts": IDENTITY}, False),
}


def simulate_days(log, config, checkpoint, day_count, one_day):
    """Yield each day's ratios for `ABLATIONS`. With `one_day`, training gets only the last day's impressions."""
    for day in range(FIRST_DAYS + 1, FIRST_DAYS + 1 + day_count):
        tables, rows = log.build_tables(day), np.flatnonzero(log.day == day)[::10]
        if one_day:
            tables["impressions"] = tables["impressions"].query(f"timestamp >= {START_MS + (day - 1) * DAY_MS}")
        checkpoint = train_checkpoint(tables, config, checkpoint)
        data = encode_pairs(checkpoint, log.build_tables(day + 1), log.shown.iloc[rows])
        ctrs = (
            predict_targets(replace(checkpoint, weights=checkpoint.weights | weights), data, with_counts)
            for weights, with_counts in ABLATIONS.values()
        )
        yield [ctr.sum() / log.rates[rows].sum() for ctr in ctrs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=14)
    parser.add_argument("--seed", type=int, default=0, help="of the simulated log")
    arguments, console.quiet, config = parser.parse_args(), True, Config(context=["slot"])
    log = SyntheticAdLog(FIRST_DAYS + arguments.days + 1, DAILY_IMPRESSIONS, 500, arguments.seed, jitter=0)
    first = train_checkpoint(log.build_tables(FIRST_DAYS), config)
    for title, one_day in (("One day's impressions", True), ("The whole log", False)):
        ratios = []
        for row in simulate_days(log, config, first, arguments.days, one_day):
            print(f"{title}, day {len(ratios) + 1}:", *(f"{ratio:.3f}" for ratio in row), flush=True)
            ratios.append(row)
        for name, errors in zip(ABLATIONS, np.abs(np.transpose(ratios) - 1), strict=True):
            print(f"{title}, {name}: mean error {errors.mean():.1%}, largest {errors.max():.1%}")
