"""CPU time of one request in the engine, with its encoder, on synthetic models of up to 10,000 steps."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import repeat

from dien_core.limits import MAX_HISTORY
from dien_engine.engine import Engine
from dien_export.publish import publish_version
from dien_model.config import Config
from dien_model.features.samples import make_synthetic_queries
from dien_model.network.model import CtrModel
from dien_model.summary import Summary
from dien_model.training.checkpoint import Checkpoint
from harness.traffic import print_table
from harness.variants import build_synthetic_encoder

SHAPES = [(1, 20, 50), (8, 20, 50), (1, 50, 200), (1, 100, 500), (1, 1000, 500), (1, 10_000, 500)]  # batch, steps, ads
NARROW = {"counts": 30}
WIDE = {"item_widths": [1] * 8, "action": True, "profile_widths": [1] * 26, "counts": 110}
MODELS = {
    "2 item fields, 30 counts": (NARROW, {}),
    "the same with `top_steps = 0`": (NARROW, {"top_steps": 0}),
    "8 item fields, 26 profile fields, 110 counts": (WIDE, {}),
}


def measure_times_ms(features, settings, directory):
    encoder = build_synthetic_encoder(items=5000, max_history=MAX_HISTORY, **features)
    config, summary = Config(max_history=MAX_HISTORY, **settings), Summary(events=0, targets=0, last_time=0)
    weights = CtrModel(encoder.schema, config).state_dict()
    engine = Engine(publish_version(Checkpoint(config, encoder, summary, weights), directory), "cpu")
    for users, steps, ads in SHAPES:
        queries = make_synthetic_queries(encoder, [steps] * users, ads)
        parts = [part for query in queries for part in engine.budget.split_query(query)]
        best = min(repeat(lambda parts=parts: engine.score(parts), timer=time.thread_time, number=1, repeat=15))
        yield f"{1000 * best / users:.3f}"


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        rows = [[name, *measure_times_ms(*model, Path(scratch))] for name, model in MODELS.items()]
    shapes = (f"{steps:,} × {ads}" + f", {users} batched" * (users > 1) for users, steps, ads in SHAPES)
    print_table(["Minimum ms of 15", *shapes], rows)
