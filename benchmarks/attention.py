"""How often an ad's most attended step has the ad's category, among histories that hold that category and others."""

import argparse
from pathlib import Path

import numpy as np

from dien_engine.engine import Engine
from dien_engine.registry import ModelRegistry
from dien_model.data.dataset import Dataset
from dien_model.data.index import build_index
from dien_model.data.logs import Logs, Sources
from dien_model.evaluation.eval_set import EvalSet
from dien_tables import Tables

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("models", "events", "items"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    engine = Engine(ModelRegistry(arguments.models).open_live(), "cpu")
    with Tables() as tables:
        logs = Logs.read(tables, Sources(arguments.events, arguments.items), engine.version.manifest.config, ())
        data = Dataset.encode(logs, build_index(logs), engine.encoder)
    found, chance = [], []
    for _, inputs in EvalSet.draw(data, data.targets.time >= 0, 2000).iter_batches(data):
        same_UCT = inputs.ads[:, :, None, 1] == inputs.history[:, None, :, 1]
        share_UC = same_UCT.sum(-1) / np.count_nonzero(inputs.history[..., 0], axis=1, keepdims=True).clip(min=1)
        top_UC1, mixed_UC = (
            engine.backend.compute_attention(inputs).argmax(-1, keepdims=True),
            (share_UC > 0) & (share_UC < 1),
        )
        found += np.take_along_axis(same_UCT, top_UC1, -1)[mixed_UC, 0].tolist()
        chance += share_UC[mixed_UC].tolist()
    print(f"{np.mean(found):.0%} of {len(found):,} cases, where chance gives {np.mean(chance):.0%}")
