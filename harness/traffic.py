"""Synthetic users and requests for a model, and time-limited load generators on loopback."""

import asyncio
import gc
import json
import os
import platform
import re
import time
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from math import ceil
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from timeit import repeat

import numpy as np
import uvloop

from dien_engine.registry import ModelRegistry
from dien_model.counts.user import MAX_USER_IMPRESSIONS
from harness.processes import DIEN, RedisServer, ServiceProcess, run_cli
from harness.simulate import write_csv

SERVER_CORE, CLIENT_CORE = 0, 1
KEY = "benchmark-key-0123456789"
USERS = 1000
MAX_EVENTS = 200_000  # per history length, so longer histories have fewer users
FEED_MINUTES = 240  # future-dated rows keep the live counts fresh for this long
INITIAL_CONNECTIONS = 32  # an open loop starts with these, and opens more as it needs them
SHAPES = [(20, 50), (50, 200), (100, 500)]  # history × ads


def prepare_machine():
    """Pin this process, and so Redis and the load generator, to `CLIENT_CORE`."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    os.sched_setaffinity(0, {CLIENT_CORE})
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{cpu[1] if cpu else platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")


def print_table(headings, rows):
    print()
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def time_interleaved(calls, seconds):
    """Return each call's median time in ms, over interleaved rounds of about 10 ms that last `seconds` in total."""
    repeats = [ceil(0.01 / min(repeat(call, number=1, repeat=2))) for call in calls]
    rounds, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end or len(rounds) < 3:
        rounds.append([median(repeat(call, number=1, repeat=n)) for call, n in zip(calls, repeats, strict=True)])
    return (1000 * np.median(rounds, axis=0)).tolist()


def get_resident_mb(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def get_cpu_seconds(pid):
    """Return the CPU time of all live threads of process `pid`."""
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


class SyntheticTraffic:
    """Up to `USERS` users per history length, with the profiles and impressions that the model reads."""

    def __init__(self, models):
        version = ModelRegistry(Path(models)).open_live()
        self.items, self.schema = np.array(version.load_item_ids()), version.load_encoder().schema
        self.event_fields, self.calibrated = version.manifest.config.event_fields, version.manifest.summary.calibrated
        self.rng = np.random.default_rng(0)

    def make_histories(self, steps):
        users = range(min(USERS, MAX_EVENTS // max(steps, 1)))
        return {f"u{steps}-{user}": self.rng.choice(self.items, steps).tolist() for user in users}

    def make_features(self, fields):
        return {field.name: str(self.rng.choice(field.values or field.edges or [""])) for field in fields}

    def load(self, histories, redis_url, directory, command=DIEN):
        """Load `histories` with recent timestamps, so that rankings have live counts."""
        now, item = int(time.time()), self.items[0]
        feed = [("feed", item, now + 60 * minute) for minute in (-3000, *range(-5, FEED_MINUTES))]

        def make_rows(items_by_user):
            return feed + [
                (user, item, now - 600 * (len(items) - n))
                for user, items in items_by_user.items()
                for n, item in enumerate(items)
            ]

        def write_table(name, columns, rows):
            return f"--{name}", write_csv(Path(directory, f"{name}.csv"), ",".join(columns), rows)

        log = "user_id", "item_id", "timestamp"
        event_features = self.make_features(field for field in self.schema.fields if field.name in self.event_fields)
        options = [
            *write_table(
                "events", [*log, *event_features], ((*row, *event_features.values()) for row in make_rows(histories))
            )
        ]
        options += "--event-fields", ",".join(event_features)
        options += "--history-cap", max(100, self.schema.max_history, *map(len, histories.values()))
        if profile := self.schema.get_fields("profile"):
            profiles = ((user, *self.make_features(profile).values()) for user in histories)
            options += write_table("users", ["user_id", *(field.name for field in profile)], profiles)
        if self.schema.counting and self.schema.counting.impressions:
            impressions = make_rows(
                {user: self.rng.choice(self.items, MAX_USER_IMPRESSIONS).tolist() for user in histories}
            )
            labelled = ((*row, int(n % 20 == 0), 1 + n % 7) for n, row in enumerate(impressions))
            options += write_table("impressions", [*log, "clicked", "position"], labelled)
        run_cli("load", *options, "--redis-url", redis_url, command=command)

    def make_bodies(self, users, ads, **fields):
        context = self.schema.get_fields("context")
        return [
            {"user_id": user, "candidates": self.rng.choice(self.items, ads).tolist(), **fields}
            | ({"context": self.make_features(context)} if context else {})
            for user in users
        ]

    def require_counts(self, service):
        """Assert that rankings have live counts, as those without are cheaper."""
        body, key = {"candidates": [self.items[0]], "timeout_ms": 30_000}, {"x-api-key": KEY}
        assert service.http.post("/v1/rank", json=body, headers=key).json()["live_counts"] == bool(self.schema.counting)


@contextmanager
def start_loaded_service(models, steps, ads, *options, core=None, command=DIEN, **fields):
    """Yield Redis, the service and one request body per user."""
    traffic = SyntheticTraffic(models)
    histories = traffic.make_histories(steps)
    with TemporaryDirectory() as directory, RedisServer("--appendonly", "yes") as redis:
        traffic.load(histories, redis.url, directory)
        with ServiceProcess(models, redis.url, *options, core=core, command=command) as service:
            traffic.require_counts(service)
            yield redis, service, traffic.make_bodies(histories, ads, **fields)


def build_http_request(body, path="/v1/rank"):
    content = json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json\r\n"
    )
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content


@dataclass
class LoadTestResult:
    """Latency is measured from each request's scheduled time `due`, to avoid coordinated omission."""

    due: np.ndarray
    latency: np.ndarray
    status: np.ndarray  # 0 where the connection failed

    def select_interval(self, start, end):
        mask = (self.due >= start) & (self.due < end)
        return LoadTestResult(self.due[mask], self.latency[mask], self.status[mask])

    def count_served(self, max_latency=np.inf):
        return int(np.sum((self.status == 200) & (self.latency <= max_latency)))

    def get_rate(self):
        return self.count_served() / (self.due + self.latency).max()

    def get_percentile_ms(self, percentile):
        return round(1000 * float(np.percentile(self.latency[self.status == 200], percentile)), 2)

    def count_statuses(self):
        return dict(
            zip(*(each.tolist() for each in np.unique(self.status.astype(int), return_counts=True)), strict=True)
        )


class _Connection(asyncio.Protocol):
    """One request at a time. `on_response` receives the status and the body."""

    def __init__(self):
        self.buffer, self.on_response, self.open = b"", None, True

    def connection_made(self, transport):
        self.transport = transport

    def send(self, content, on_response):
        self.on_response = on_response
        self.transport.write(content)

    def data_received(self, data):
        self.buffer += data
        head, separator, body = self.buffer.partition(b"\r\n\r\n")
        if separator and len(body) >= int(re.search(rb"content-length: (\d+)", head)[1]):
            on_response, self.on_response, self.buffer = self.on_response, None, b""
            self.open = b"connection: close" not in head.lower()
            if not self.open:
                self.transport.close()
            on_response(int(head[9:12]), body)

    def connection_lost(self, _):
        self.open = False
        if self.on_response:
            self.on_response(0, b"")


async def _run_load(port, messages, seconds, rate, connections, inspect, even):
    loop, records, idle, tasks = asyncio.get_running_loop(), [], deque(), set()

    async def open_connection():
        return (await loop.create_connection(_Connection, "127.0.0.1", port))[1]

    messages = cycle(enumerate(messages)) if isinstance(messages, list) else enumerate(messages)
    idle += [await open_connection() for _ in range(INITIAL_CONNECTIONS if rate else 0)]
    start, sent = time.perf_counter(), 0

    def get_elapsed():
        return time.perf_counter() - start

    def send_request(due):
        nonlocal sent
        sent += 1
        number, content = next(messages)

        def send_on(connection):
            def on_response(status, body):
                records.append((due, get_elapsed() - due, status))
                if inspect:
                    inspect(number, status, body)
                idle.append(connection)
                if not rate and get_elapsed() < seconds:
                    send_request(get_elapsed())

            connection.send(content, on_response)

        async def connect_and_send():
            try:
                send_on(await open_connection())
            except ConnectionRefusedError:
                records.append((due, get_elapsed() - due, -1))  # never accepted
            except OSError:
                records.append((due, get_elapsed() - due, 0))

        while idle:
            if (connection := idle.pop()).open:
                return send_on(connection)
        tasks.add(task := loop.create_task(connect_and_send()))
        return task.add_done_callback(tasks.discard)

    if rate:
        rng, due = np.random.default_rng(0), 0
        while (due := due + (1 if even else rng.exponential()) / (rate(due) if callable(rate) else rate)) < seconds:
            while (delay := due - get_elapsed()) > 0:
                # Timers have millisecond resolution, so spin, yielding the core to Redis.
                await asyncio.sleep(delay - 0.001 if delay > 0.002 else 0)
                os.sched_yield()
            send_request(due)
            if sent % 16 == 0:
                await asyncio.sleep(0)
    else:
        for _ in range(connections):
            send_request(0)
        await asyncio.sleep(seconds)
    while len(records) < sent and get_elapsed() < seconds + 30:
        await asyncio.sleep(0.01)
    for connection in idle:
        connection.transport.close()
    records += [(seconds, np.inf, 0)] * (sent - len(records))
    return LoadTestResult(*np.array(records).T)


def generate_load(port, messages, seconds, rate=None, connections=8, inspect=None, even=False):
    """Send Poisson or `even` arrivals at `rate` (a number or a function of time), or use `connections` closed loops."""
    gc.disable()  # a full collection stalls the generator for tens of milliseconds
    try:
        return uvloop.run(_run_load(port, messages, seconds, rate, connections, inspect, even))
    finally:
        gc.enable()


def measure_capacity(port, messages, seconds):
    result = generate_load(port, messages, seconds)
    assert set(result.count_statuses()) == {200}, result.count_statuses()
    return result.get_rate()
