"""The engine over shapes, model kinds and sizes, beside each model's own graph with one row for each candidate."""

from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dien_engine.backends import OnnxBackend
from dien_engine.engine import Engine
from dien_engine.registry import ModelRegistry
from dien_model.features.encoder import Inputs
from dien_model.features.samples import make_synthetic_queries
from dien_model.network.interests import INTERESTS
from harness.traffic import print_table, time_interleaved
from harness.variants import publish_variant

STEPS, ADS = (0, 1, 10, 100, 1000), (1, 5, 50, 500, 5000)
MAX_TILED_COST = 50_000  # candidates × steps, past which a tiled graph takes too long to time
SIZES = {
    "embeddings of 8": {"embedding_size": 8},
    "embeddings of 64": {"embedding_size": 64},
    "hidden size 64": {"hidden_size": 64},
    "8 item fields": {"fields": 8},
}


def sweep_shapes(version, seconds):
    """Return the engine's and the tiled graph's times in ms, by shape. Both include the encoder."""
    engine, graph = Engine(version, "cpu"), OnnxBackend(version, "cpu")

    def score_with_engine(query):
        return [engine.score([part]) for part in engine.budget.split_query(query)]

    def score_tiled(query):
        *user, ads_1CS = engine.encoder.batch([query])
        rows = (np.repeat(codes, len(query.ads_CS), axis=0) for codes in user)
        return graph.predict(Inputs(*rows, ads_1CS[0, :, None]))

    calls = {
        (method, (steps, ads)): partial(method, *make_synthetic_queries(engine.encoder, [steps], ads))
        for steps, ads, method in product(STEPS, ADS, (score_with_engine, score_tiled))
        if method is score_with_engine or steps * ads <= MAX_TILED_COST
    }
    times = dict(zip(calls, time_interleaved(calls.values(), seconds), strict=True))
    return [
        {shape: ms for (timed, shape), ms in times.items() if timed is method}
        for method in (score_with_engine, score_tiled)
    ]


def summarize_times(name, engine_times, tiled):
    gains = {shape: ms / engine_times[shape] for shape, ms in tiled.items()}
    tenfold = max(
        engine_times.get(larger, 0) / engine_times[steps, ads]
        for steps, ads in engine_times
        for larger in ((10 * steps, ads), (steps, 10 * ads))
    )
    min_gain = min(gain for (_, ads), gain in gains.items() if ads > 1)
    single_ad_gain = min(gain for (_, ads), gain in gains.items() if ads == 1)
    return [
        name,
        f"{engine_times[100, 500]:.2f}",
        f"{gains[100, 500]:.1f}×",
        f"{min_gain:.2f}×",
        f"{single_ad_gain:.2f}×",
        f"{tenfold:.1f}×",
    ]


def run_benchmark(models, seconds):
    live = ModelRegistry(models).open_live()
    engine_times, tiled = sweep_shapes(live, 8 * seconds)
    rows = [[f"{steps:,}", *(f"{engine_times[steps, ads]:.2f}" for ads in ADS)] for steps in STEPS]
    print_table(["History", "1 ad, ms", *(f"{ads:,}" for ads in ADS[1:])], rows)
    rows = [summarize_times("default", engine_times, tiled)]
    variants = SIZES | {f"`{kind}`": {"model": kind} for kind in INTERESTS if kind != live.manifest.config.model}
    with TemporaryDirectory() as directory:
        for name, settings in variants.items():
            rows.append(
                summarize_times(name, *sweep_shapes(publish_variant(live, Path(directory), **settings), 3 * seconds))
            )
    gains = ["Gain over its tiled graph there", "Least gain with 5 ads or more", "With 1 ad"]
    print_table(["Model", "ms at 100 × 500", *gains, "Largest cost of 10× the size"], rows)
