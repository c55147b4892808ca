"""A generated log of many events: the time and memory to start training on it, and the rate of `dien load`."""

import argparse
import os
import pty
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from dien_store import keys
from harness.processes import DIEN, RedisServer, run_cli
from harness.traffic import get_resident_mb

ITEMS = 1_000_000


def generate_events(directory, events, suffix):
    """Write a time-ordered log with 50 events a user and a long tail of items."""
    item = f"(pow(hash(n, 1) / pow(2, 64), 2) * {ITEMS})::INTEGER % {ITEMS}"
    duckdb.execute(f"""
        SET enable_progress_bar = false;
        COPY (SELECT 'u' || hash(n) % {events // 50} AS user_id, 'i' || {item} AS item_id,
                     1700000000 + n * 7776000 // {events} AS timestamp FROM range({events}) t(n))
            TO '{directory}/events.{suffix}';
        COPY (SELECT 'i' || n AS item_id, 'c' || hash(n) % 2000 AS category FROM range({ITEMS}) t(n))
            TO '{directory}/items.{suffix}'
    """)
    return ["--events", f"{directory}/events.{suffix}", "--items", f"{directory}/items.{suffix}"]


def generate_impressions(directory, impressions, events, suffix):
    """Write slates of ten out of 50,000 ads."""
    duckdb.execute(f"""
        COPY (SELECT 'u' || hash(n // 10) % {events // 50} AS user_id, 'i' || hash(n, 2) % 50000 AS item_id,
                     1700000000 + n // 10 * 77760000 // {impressions} AS timestamp, hash(n, 3) % 20 = 0 AS clicked
              FROM range({impressions}) t(n)) TO '{directory}/impressions.{suffix}'
    """)
    return ["--impressions", f"{directory}/impressions.{suffix}"]


def measure_training_startup(tables, directory):
    """Return the seconds until the first epoch starts, and the peak memory ten seconds later."""
    screen, terminal = pty.openpty()
    started, output = time.monotonic(), b""
    command = [*DIEN, "train", *tables, "--out", f"{directory}/models"]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as training:
        os.close(terminal)
        try:
            while b"Epoch 1" not in output:
                output += os.read(screen, 4096)
            seconds = time.monotonic() - started
            while time.monotonic() < started + seconds + 10:
                os.read(screen, 4096)
            return seconds, get_resident_mb(training.pid, "VmHWM")
        finally:
            training.kill()


def measure_load_rate(tables, events):
    with RedisServer() as redis:
        started = time.monotonic()
        run_cli("load", *tables[:2], "--redis-url", redis.url)
        seconds = time.monotonic() - started
        history = keys.get_user_key("u1", "events")
        return events / seconds, redis.client.memory_usage(history), redis.client.zcard(history)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", type=int, help="of events")
    parser.add_argument("--impressions", type=int, help="millions of them, to train on")
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    parser.add_argument("--load", action="store_true", help="also time `dien load`")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        files = generate_events(Path(directory), arguments.millions * 10**6, arguments.format)
        if millions := arguments.impressions:
            files += generate_impressions(directory, millions * 10**6, arguments.millions * 10**6, arguments.format)
        print(
            "Training after {:.0f} s, with a peak of {:,.0f} MB".format(*measure_training_startup(files, directory)),
            flush=True,
        )
        if arguments.load:
            results = measure_load_rate(files, arguments.millions * 10**6)
            print("Loaded {:,.0f} events a second. A user takes {:,} bytes for {} events".format(*results))
