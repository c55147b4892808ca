"""The feedback path: posting and loading impressions, a cluster's balance, and a backfill."""

import argparse
import resource
import shlex
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import dien_ctr
from dien_core.limits import DAY_MS
from dien_core.timestamps import get_now_ms
from harness.feedback import build_requests, post_requests, simulate_slates, wait_until_counted
from harness.processes import DIEN, NO_TIMEOUTS, RedisServer, ServiceProcess, run_cli, start_redis_cluster, wait_until
from harness.traffic import get_cpu_seconds, get_resident_mb, print_table

SLOWLOG = "--slowlog-log-slower-than", 1000, "--slowlog-max-len", 100_000
ITEMS = pd.DataFrame({"item_id": range(3000)}).assign(category=lambda items: items.item_id % 20)


def get_slowest_ms(*servers):
    return max((entry["duration"] / 1000 for each in servers for entry in each.client.slowlog_get(100_000)), default=0)


def measure_posting(command, models, servers, directory, row_count):
    """Return the seconds, and the CPU seconds of the service and of each server, until all rows are counted."""
    ITEMS.to_parquet(items := directory / "items.parquet")
    run_cli("load", "--items", items, "--redis-url", servers[0].url, command=command)
    run_cli("collect", "--out", directory / "logs", "--redis-url", servers[0].url, command=command)
    requests = build_requests(simulate_slates(row_count + 10_000, get_now_ms(), row_count))
    with ServiceProcess(models, servers[0].url, *NO_TIMEOUTS, "--workers", 2, command=command) as service:
        wait_until(lambda: service.get_metric("dien_model_workers") == 2)
        workers = subprocess.check_output(["pgrep", "-P", str(service.process.pid)], text=True).split()
        pids = [*workers, *(server.process.pid for server in servers)]
        for batch in (requests[:20], requests[20:]):  # the first warms up
            started, cpu_before = time.monotonic(), [get_cpu_seconds(pid) for pid in pids]
            post_requests(service.port, batch, connection_count=16)
            if command == DIEN:
                wait_until_counted(servers[0].url)
        cpu_seconds = np.subtract([get_cpu_seconds(pid) for pid in pids], cpu_before)
        return time.monotonic() - started, np.append(cpu_seconds[: len(workers)].sum(), cpu_seconds[len(workers) :])


def run_posting(variants, directory, row_count):
    rows = []
    for name, (command, models) in variants.items():
        with RedisServer(*SLOWLOG) as redis:
            seconds, cpu_seconds = measure_posting(command, models, [redis], directory, row_count)
            microseconds = (f"{1e6 * each / row_count:.1f}" for each in cpu_seconds)
            rows.append([name, f"{row_count / seconds:,.0f}", *microseconds, f"{get_slowest_ms(redis):.0f}"])
    print_table(["Posting", "Rows/s", "Service µs/row", "Redis µs/row", "Slowest command, ms"], rows)


def run_cluster(variants, directory, row_count):
    rows = []
    for name, (command, models) in variants.items():
        with start_redis_cluster(*SLOWLOG, with_replicas=True) as nodes:
            redis_seconds = measure_posting(command, models, nodes[:3], directory, row_count)[1][1:]
            share, microseconds = redis_seconds.max() / redis_seconds.sum(), 1e6 * redis_seconds.sum() / row_count
            rows.append([name, f"{share:.0%}", f"{microseconds:.1f}", f"{get_slowest_ms(*nodes):.0f}"])
    print_table(["Three primaries", "Largest share of CPU time", "Redis µs/row", "Slowest command, ms"], rows)


def run_loading(variants, directory, row_count):
    simulate_slates(row_count, get_now_ms(), 7 * DAY_MS).to_parquet(log := directory / "impressions.parquet")
    ITEMS.to_parquet(items := directory / "items.parquet")
    rows = []
    for name, (command, _) in variants.items():
        with RedisServer(*SLOWLOG) as redis:
            started, cpu_before = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            run_cli("load", "--impressions", log, "--items", items, "--redis-url", redis.url, command=command)
            seconds, cpu_seconds = time.monotonic() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            times = seconds, cpu_seconds - cpu_before, get_cpu_seconds(redis.process.pid)
            sizes = redis.client.info()["used_memory"] / 1e6, get_slowest_ms(redis)
            rows.append([name, *(f"{each:.1f}" for each in times), *(f"{each:.0f}" for each in sizes)])
    print_table(["Loading", "Seconds", "CPU seconds", "Redis CPU seconds", "Redis MB", "Slowest command, ms"], rows)


def run_backfill(variants, directory, row_count):
    """Load the newer half and then the older, and compare rankings with `dien score`."""
    models, now = variants["This version"][1], get_now_ms()
    log = simulate_slates(row_count, now - 120_000, 7 * DAY_MS)
    tables = {"events": log[log.clicked].drop(columns=["clicked", "position"]), "items": ITEMS}
    model = dien_ctr.Model(models)
    with RedisServer(*SLOWLOG) as redis:
        for half in (log[row_count // 2 :], log[: row_count // 2]):
            dien_ctr.load(impressions=half, **tables, redis_url=redis.url)
        with ServiceProcess(models, redis.url, *NO_TIMEOUTS) as service:
            rankings = {user: service.rank(user, list(range(0, 3000, 30)), timestamp=now) for user in range(20)}
            resident_mb = get_resident_mb(service.process.pid)
        sizes = redis.client.info()["used_memory"] / 1e6, resident_mb, get_slowest_ms(redis)
    pairs = pd.DataFrame(
        {"user_id": user, "item_id": score["ad_id"], "timestamp": now, "served": score["ctr"]}
        for user, ranking in rankings.items()
        for score in ranking["scores"]
    )
    difference = np.abs(model.score(pairs=pairs.drop(columns="served"), impressions=log, **tables) - pairs.served).max()
    has_counts = all(ranking["live_counts"] for ranking in rankings.values())
    headings = ["Backfill", "Live counts", "Largest difference", "Redis MB", "Service MB", "Slowest command, ms"]
    print_table(headings, [[f"{row_count:,}", has_counts, f"{difference:.1e}", *(f"{each:.0f}" for each in sizes)]])


def run_days(variants, directory, row_count):
    """Post and collect thirty days of `row_count` impressions each, by 500 users."""
    sizes, start = [], get_now_ms() - 31 * DAY_MS
    with (
        RedisServer(*SLOWLOG) as redis,
        ServiceProcess(variants["This version"][1], redis.url, *NO_TIMEOUTS) as service,
    ):
        for day in range(1, 31):
            post_requests(
                service.port, build_requests(simulate_slates(row_count, start + day * DAY_MS, DAY_MS, 500, 300, day))
            )
            wait_until_counted(redis.url)
            dien_ctr.collect(out=directory, redis_url=redis.url)
            sizes.append(sum(redis.client.memory_usage(key, samples=0) for key in redis.client.scan_iter(count=10_000)))
        row = [*(f"{size / 1e6:.1f}" for size in sizes[4::5]), f"{get_slowest_ms(redis):.0f}"]
    print_table([*(f"MB on day {day}" for day in range(5, 31, 5)), "Slowest command, ms"], [row])


PARTS = {
    "days": (run_days, 20_000),
    "posting": (run_posting, 1_500_000),
    "cluster": (run_cluster, 200_000),
    "loading": (run_loading, 2_000_000),
    "backfill": (run_backfill, 10_000_000),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", help="a model of impressions with an item field `category`, and no context")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rows", type=int, help="in place of each part's default")
    parser.add_argument("--release", nargs=2, metavar=("COMMAND", "MODELS"), help="another installation to compare")
    arguments = parser.parse_args()
    installations = {"This version": (DIEN, arguments.models)}
    if arguments.release:
        installations["Earlier release"] = shlex.split(arguments.release[0]), arguments.release[1]
    for run, default_row_count in map(PARTS.get, arguments.only):
        with TemporaryDirectory() as scratch:
            run(installations, Path(scratch), arguments.rows or default_row_count)
