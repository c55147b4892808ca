"""Training samples a second on one core, beside torch-rechub's DIEN, in alternating rounds.

A sample is one (history, candidate) pair in the click loss. Ours is timed over whole epochs, sampling
included. The peer gets ready-made batches of prefixes from the same log, and only its steps are timed.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks import peers
from dien_core.progress import console
from dien_model.config import Config
from dien_model.data.logs import Sources
from dien_model.data.prepare import prepare_datasets
from dien_model.training.distributed import ProcessGroup
from dien_model.training.learner import Learner
from dien_model.training.trainer import Trainer
from dien_tables import ReadOptions
from harness.traffic import prepare_machine

PEER_BATCH = 512


def iter_peer_rates(data, steps, batches=30):
    model, call = peers.build_rechub([data.encoder.schema.table_rows] * 2)
    optimiser, rng = torch.optim.Adam(model.parameters(), 0.003), np.random.default_rng(0)
    while True:
        seconds = 0
        for _ in range(batches):
            targets = rng.integers(len(data.targets.time), size=PEER_BATCH)
            inputs = data.build_inputs(targets, data.targets.item[targets, None])
            slots = data.encoder.schema.item_slots
            history, ads = (
                torch.from_numpy(np.abs(codes[..., [0, slots - 1]]) % data.encoder.schema.table_rows).long()
                for codes in (inputs.history, inputs.ads)
            )
            history = torch.nn.functional.pad(history, (0, 0, 0, steps - history.shape[1]))
            negatives, labels = history.roll(1, 0).clamp(min=1) * (history > 0), (torch.rand(PEER_BATCH) < 0.2).float()
            started = time.perf_counter()
            ctr, auxiliary = call(history, negatives, ads[:, 0])
            optimiser.zero_grad()
            (torch.nn.functional.binary_cross_entropy(ctr, labels) + auxiliary).backward()
            optimiser.step()
            seconds += time.perf_counter() - started
        yield batches * PEER_BATCH / seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="a directory with events.parquet, and items or impressions beside it")
    parser.add_argument("--max-history", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    prepare_machine()
    torch.set_num_threads(1)
    console.quiet = True
    config = Config(max_history=arguments.max_history)
    paths = {name: arguments.log / f"{name}.parquet" for name in ("events", "items", "users", "impressions")}
    [data] = prepare_datasets(
        Sources(**{name: path for name, path in paths.items() if path.exists()}), ReadOptions(), config
    )
    group = ProcessGroup(torch.device("cpu"))
    learner, peer = (
        Learner(data, Trainer(data, config, group).config, group, np.ones(len(data.targets.time), bool)),
        iter_peer_rates(data, config.max_history),
    )
    rates = [(learner.run_epoch("", 1, 1)[1], next(peer)) for _ in range(arguments.rounds)]
    rate, peer_rate = map(median, zip(*rates, strict=True))
    print(f"dien train {rate:,.0f}, torch-rechub {peer_rate:,.0f} samples a second: {rate / peer_rate:.1f}×")
