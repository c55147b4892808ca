"""Each feature through the interface that users call, on one core."""

import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from itertools import count, cycle, repeat
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import scale
from dien_engine.engine import Engine
from dien_engine.registry import ModelRegistry
from dien_model.features.samples import make_synthetic_queries
from harness.processes import DIEN, RedisServer, ServiceProcess, run_cli, wait_until
from harness.simulate import write_csv
from harness.traffic import (
    KEY,
    SERVER_CORE,
    USERS,
    SyntheticTraffic,
    build_http_request,
    get_resident_mb,
    measure_capacity,
    print_table,
    time_interleaved,
)

LENGTHS = (0, 5, 20, 50, 100)


def make_request_variants(traffic, users, field, steps, ads):
    """Return request bodies of one shape, by variant name."""

    def add_inline_features(body):
        values = traffic.rng.choice(field.values, ads).tolist()
        pairs = zip(body["candidates"], values, strict=True)
        return body | {"candidates": [{"ad_id": ad, "features": {field.name: value}} for ad, value in pairs]}

    def add_bids(body):
        return body | {"candidates": [{"ad_id": ad, "bid": traffic.rng.random()} for ad in body["candidates"]]}

    plain = traffic.make_bodies(users[steps], ads)
    return {
        "ids alone": plain,
        "`top_k` 10": [body | {"top_k": 10} for body in plain],
        "a `timestamp`": [body | {"timestamp": time.time()} for body in plain],
        "inline features on every ad": list(map(add_inline_features, plain)),
        **({"a `bid` on every ad": list(map(add_bids, plain))} if traffic.calibrated else {}),
        "`explain`, `top_k` 10": [body | {"explain": True, "top_k": 10} for body in plain],
        "`explain`": [body | {"explain": True} for body in plain],
    }


def generate_cold_requests(traffic, users, ads):
    """Yield requests for ads drawn from a million, which mostly miss a cache of the default size."""
    while True:
        for user in users:
            ids = traffic.rng.integers(scale.ITEMS, size=ads).tolist()
            yield build_http_request({"user_id": user, "candidates": [f"i{n}" for n in ids]})


def make_mixed_bodies(traffic, users):
    """Return bodies with any history length and a log-uniform 1 to 2,000 ads."""
    user_ids = [user for group in users.values() for user in group]
    chosen, sizes = traffic.rng.choice(user_ids, USERS).tolist(), 2000 ** traffic.rng.random(USERS)
    return [traffic.make_bodies([user], round(size))[0] for user, size in zip(chosen, sizes, strict=True)]


def generate_write_batches(traffic, kind, size=500):
    """Yield prebuilt batches of rows of mostly distinct users, with the current time substituted."""

    def make_batch():
        users, items = traffic.rng.integers(5000, size=size).tolist(), traffic.rng.choice(traffic.items, size)
        rows = [
            {"user_id": f"e{user}", "item_id": item, "timestamp": 10**12}
            for user, item in zip(users, items.tolist(), strict=True)
        ]
        if kind == "impressions":
            for n, row in enumerate(rows):
                row |= {"clicked": n % 25 == 0, "position": 1 + n % 10, "model_version": "v", "ctr": 0.031}
        return build_http_request({kind: rows}, f"/v1/{kind}")

    for content in cycle([make_batch() for _ in range(200)]):
        yield content.replace(b"%d" % 10**12, b"%d" % (time.time() * 1000))


def measure_rates(loads, seconds):
    """Return the median rate of each named (port, messages), over interleaved rounds."""
    rounds = [[measure_capacity(*load, seconds / 4) for load in loads.values()] for _ in range(6)]
    return dict(zip(loads, map(median, zip(*rounds[1:], strict=True)), strict=True))


def measure_http(models, seconds, directory):
    traffic, field = SyntheticTraffic(models), ModelRegistry(models).open_live().load_encoder().schema.item_fields[1]
    users, columns = {steps: traffic.make_histories(steps) for steps in LENGTHS}, []
    with RedisServer() as redis, ExitStack() as stack:
        traffic.load({user: items for group in users.values() for user, items in group.items()}, redis.url, directory)
        run_cli("load", *scale.generate_events(directory, 1000, "parquet")[2:], "--redis-url", redis.url)
        two_workers = stack.enter_context(
            ServiceProcess(models, redis.url, "--admin-keys", KEY, "--workers", 2, core="0,1")
        )
        wait_until(lambda: two_workers.get_metric("dien_model_workers") == 2)
        # Cold traffic gets its own server, or it would evict the other requests' items.
        cold_service = stack.enter_context(ServiceProcess(models, redis.url, "--admin-keys", KEY, core=SERVER_CORE))
        started = time.perf_counter()
        service = stack.enter_context(ServiceProcess(models, redis.url, "--admin-keys", KEY, core=SERVER_CORE))
        ready = time.perf_counter() - started
        for each in (two_workers, cold_service, service):
            traffic.require_counts(each)
        for steps, ads in ((20, 50), (100, 500)):
            kinds = make_request_variants(traffic, users, field, steps, ads)
            loads = {name: (service.port, list(map(build_http_request, bodies))) for name, bodies in kinds.items()}
            loads["a cold cache, over a million items"] = (
                cold_service.port,
                generate_cold_requests(traffic, users[steps], ads),
            )
            loads["two workers, on cores shared with the load"] = two_workers.port, loads["ids alone"][1]
            columns.append(measure_rates(loads, seconds))
        small_bodies = traffic.make_bodies(users[100], 16)
        kinds = {"plain": small_bodies, "effects": [body | {"effects": True} for body in small_bodies]}
        effect_rates = measure_rates(
            {name: (service.port, list(map(build_http_request, each))) for name, each in kinds.items()}, seconds
        )
        mixed_messages = list(map(build_http_request, make_mixed_bodies(traffic, users)))
        other_rates = measure_rates({"mixed": (service.port, mixed_messages)}, 2 * seconds)
        other_rates |= measure_rates(
            {kind: (service.port, generate_write_batches(traffic, kind)) for kind in ("events", "impressions")},
            2 * seconds,
        )
        memory = max(get_resident_mb(each.process.pid, "VmHWM") for each in (service, cold_service))
    rows = [[name, *(f"{column[name]:,.0f}" for column in columns)] for name in columns[0]]
    print_table(["Request", "20 × 50, requests/s", "100 × 500"], rows)
    return {
        "Mixed traffic: histories of 0 to 100, 1 to 2,000 ads": f"{other_rates['mixed']:,.0f} requests a second",
        "`/v1/events`, in batches of 500": f"{500 * other_rates['events']:,.0f} events a second",
        "`/v1/impressions`, likewise": f"{500 * other_rates['impressions']:,.0f} impressions a second",
        "`effects` of 100 events on 16 ads": (
            f"{effect_rates['effects']:,.0f} a second, "
            f"each worth {effect_rates['plain'] / effect_rates['effects']:.0f} plain rankings"
        ),
        "From start to ready, with a warm kernel cache": f"{ready:.1f} s",
        "A worker's peak memory through all of these": f"{memory:,.0f} MB",
    }


def measure_offline_scoring(models, directory, steps=100, ads=500, users=10_000):
    """`dien score` from start to exit, CSV to CSV. It is paused twice a second, to time the engine beside it."""
    engine, rng = Engine(ModelRegistry(models).open_live(), "cpu"), np.random.default_rng(0)
    items, queries = np.array(engine.version.load_item_ids()), make_synthetic_queries(engine.encoder, [steps], ads)

    def write_table(name, each, times):
        rows = zip(np.arange(users).repeat(each).tolist(), rng.choice(items, users * each), times, strict=False)
        return f"--{name}", write_csv(directory / f"{name}.csv", "user_id,item_id,timestamp", rows)

    tables = *write_table("events", steps, count(10**9)), *write_table("pairs", ads, repeat(11 * 10**8))
    command, seconds, engine_rates = (
        [*DIEN, "score", "--model", models, *tables, "--out", directory / "scores.csv"],
        0,
        [],
    )
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.returncode is None:
            started = time.perf_counter()
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(signal.SIGSTOP)
            seconds += time.perf_counter() - started
            engine_rates.append(1000 * ads / time_interleaved([lambda: engine.score(queries)], 0.05)[0])
            process.send_signal(signal.SIGCONT)
    assert process.returncode == 0
    rate = users * ads / seconds
    result = f"{rate:,.0f} pairs a second, {rate / np.mean(engine_rates):.0%} of the engine's rate"
    return {f"`dien score`: {users:,} users at {steps} × {ads}": result}


def run_benchmark(models, seconds):
    with TemporaryDirectory() as directory:
        results = measure_http(models, seconds, Path(directory)) | measure_offline_scoring(models, Path(directory))
    print_table(["What", "Result"], results.items())
