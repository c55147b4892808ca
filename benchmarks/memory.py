"""Peak memory and latency of two workers with a million items, through changes of model under load."""

import argparse
import re
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import scale
from dien_engine.registry import ModelRegistry
from dien_export.publish import publish_version
from dien_model.checkpoint_io import TABLE
from dien_model.config import Config
from dien_model.data.logs import Sources
from dien_model.data.prepare import prepare_datasets
from dien_model.network.model import CtrModel
from dien_model.summary import Summary
from dien_model.training.checkpoint import Checkpoint
from dien_tables import ReadOptions
from harness.faults import run_in_background
from harness.processes import wait_until
from harness.traffic import build_http_request, generate_load, print_table, start_loaded_service

RATE = 50  # requests a second. Their ads are drawn evenly from the million, so few are in a worker's cache
SWAP_INTERVAL_SECONDS = 4


def publish_two_versions(directory, embedding_size):
    """Untrained, as the weights' values do not change their size. Every item has a row."""
    config = Config(min_count=1, embedding_size=embedding_size)
    scale.generate_events(directory, 10**6, "parquet")
    events = directory / "every-item.csv"
    events.write_text(
        "user_id,item_id,timestamp\n" + "".join(f"u{n % 9999},i{n},{10**9 + n}\n" for n in range(scale.ITEMS))
    )
    [data] = prepare_datasets(Sources(events, directory / "items.parquet"), ReadOptions(), config)
    weights, summary = CtrModel(data.encoder.schema, config).state_dict(), Summary(events=0, targets=0, last_time=0)
    return [
        publish_version(Checkpoint(config, data.encoder, summary, weights), directory / "models").name for _ in range(2)
    ]


def measure_peak_mb(pids, seconds):
    """The largest sums of PSS, which counts a shared page once, and of RSS, which counts it for each process."""
    sums, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        text = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
        sums.append([sum(map(int, re.findall(rf"^{name}: +(\d+)", text, re.MULTILINE))) for name in ("Pss", "Rss")])
        time.sleep(0.1)
    return np.max(sums, axis=0) / 1024


def measure_swaps(models, names, changes):
    with start_loaded_service(models.path, 100, 500, "--workers", 2) as (_, service, bodies):
        wait_until(lambda: service.get_metric("dien_model_workers") == 2)
        pids, seconds = (
            {service.process.pid, *(entry["pid"] for entry in service.read_log())},
            SWAP_INTERVAL_SECONDS * (changes + 1),
        )
        messages = [build_http_request(body) for body in bodies]

        def swap_models():
            for n in range(1, changes + 1):
                due, name = time.monotonic() + SWAP_INTERVAL_SECONDS, names[n % 2]
                models.promote(name)
                wait_until(lambda name=name: service.get_metric("dien_model_workers", version=name) == 2)
                time.sleep(max(due - time.monotonic(), 0))

        def measure_scenario(title, action):
            with run_in_background(action), run_in_background(lambda: measure_peak_mb(pids, seconds)) as peak:
                result = generate_load(service.port, messages, seconds, rate=RATE)
            return [
                title,
                *(f"{mb:,.0f}" for mb in peak.result()),
                result.count_statuses(),
                result.get_percentile_ms(99),
            ]

        return [measure_scenario("Normal", lambda: None), measure_scenario(f"{changes} changes", swap_models)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--embedding-size", type=int, default=32, help="544 gives a table of over 2 GB")
    parser.add_argument("--changes", type=int, default=6)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        names = publish_two_versions(Path(scratch), arguments.embedding_size)
        models = ModelRegistry(Path(scratch, "models"))
        models.promote(names[0])
        print(f"A table of {Path(scratch, 'models', names[0], TABLE).stat().st_size / 2**20:,.0f} MB")
        headings = ["Supervisor and workers", "Peak PSS, MB", "Peak RSS, MB", "Statuses", "p99, ms"]
        print_table(headings, measure_swaps(models, names, arguments.changes))
