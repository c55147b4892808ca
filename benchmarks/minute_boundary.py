"""p99 latency around the start of a minute, when live counts expire, with 100,000 active ads at half capacity."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from harness.processes import RedisServer, ServiceProcess, run_cli
from harness.simulate import write_csv
from harness.traffic import (
    SERVER_CORE,
    SyntheticTraffic,
    build_http_request,
    generate_load,
    prepare_machine,
    print_table,
)
from harness.wrk import run_wrk

AD_COUNT, STEPS, ADS = 100_000, 100, 500
# Seconds from the start of a minute. The background prefetch runs from about -19 to -7.
WINDOWS = {"Steady": (-32, -22), "Prefetch": (-20, -5), "Start of the minute": (-1, 4)}


def measure_windows(models, directory):
    traffic = SyntheticTraffic(models)
    histories, ad_ids = traffic.make_histories(STEPS), np.array([f"ad-{n}" for n in range(AD_COUNT)])
    events = ((f"viewer-{n % 2000}", ad, int(time.time()) - 600 - n % 3000) for n, ad in enumerate(ad_ids))
    events_path = write_csv(directory / "ad-events.csv", "user_id,item_id,timestamp", events)
    with RedisServer() as redis:
        run_cli("load", "--events", events_path, "--redis-url", redis.url)
        traffic.load(histories, redis.url, directory)
        traffic.items = ad_ids
        messages = [build_http_request(body) for body in traffic.make_bodies(histories, ADS)]
        with ServiceProcess(models, redis.url, core=SERVER_CORE) as service:
            traffic.require_counts(service)
            capacity = [run_wrk(service.port, service.process.pid, messages, seconds).rate for seconds in (10, 3)][-1]
            boundary = 35 + -(time.time() + 35) % 60
            result = generate_load(service.port, messages, boundary + 5, capacity / 2)
    for name, (start, end) in WINDOWS.items():
        window = result.select_interval(boundary + start, boundary + end)
        yield (
            name,
            f"{capacity / 2:.0f}",
            window.get_percentile_ms(50),
            window.get_percentile_ms(99),
            window.count_statuses(),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    models = parser.parse_args().models
    prepare_machine()
    with TemporaryDirectory() as directory:
        rows = list(measure_windows(models, Path(directory)))
    print_table(["Window", "Requests/s", "Median, ms", "p99, ms", "Statuses"], rows)
