"""The service under overload, model changes, Redis faults and a soak. The tests run shortened scenarios."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dien_engine.registry import ModelRegistry
from dien_engine.version import CHECKPOINT
from harness.processes import RedisServer, ServiceProcess, wait_until
from harness.traffic import (
    build_http_request,
    generate_load,
    get_resident_mb,
    measure_capacity,
    start_loaded_service,
)
from harness.wrk import run_wrk


@contextmanager
def run_in_background(action):
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(action)
        yield result
        result.result()


def monitor_service(service, seconds):
    """Probe and scrape once per second. Return the statuses, the maximum latency in ms and the RSS in MB."""
    statuses, max_latency, memory, end = set(), 0, [], time.monotonic() + seconds
    while time.monotonic() < end:
        for path in ("/healthz", "/readyz", "/metrics"):
            response = service.http.get(path)
            statuses, max_latency = (
                statuses | {response.status_code},
                max(max_latency, response.elapsed.total_seconds()),
            )
        memory.append(get_resident_mb(service.process.pid))
        time.sleep(1)
    quarters = [round(memory[(len(memory) - 1) * n // 4]) for n in range(1, 5)]
    return {"probe statuses": statuses, "max probe latency ms": 1000 * max_latency, "MB by quarter": quarters}


def run_overload(models, seconds=20, steps=100, ads=500, core=None):
    """Flood from 512 connections. Then send 3× the capacity in an open loop for `seconds`, and then a third of it."""
    with start_loaded_service(models, steps, ads, core=core) as (_, service, bodies):
        messages = [build_http_request(body) for body in bodies]
        run_closed_loop = partial(run_wrk, service.port, service.process.pid, messages, 3)
        capacity = [run_closed_loop().rate for _ in range(2)][-1]
        with run_in_background(lambda: monitor_service(service, 3)) as flood_probes:
            flood_rate = run_closed_loop(connections=512).rate
        normal = generate_load(service.port, messages, 2, capacity / 3)
        with run_in_background(lambda: monitor_service(service, seconds)) as monitored:
            result = generate_load(
                service.port, messages, seconds + 3, lambda t: 3 * capacity if t < seconds else capacity / 3
            )
        after = result.select_interval(seconds + 1, np.inf)
        return monitored.result() | {
            "capacity": capacity,
            "share of capacity served from 512 connections": flood_rate / capacity,
            "max probe latency ms from 512 connections": flood_probes.result()["max probe latency ms"],
            "share of capacity served in time": result.select_interval(0, seconds).count_served(max_latency=1)
            / seconds
            / capacity,
            "statuses": result.count_statuses(),
            "max latency ms": 1000 * result.latency.max(),
            "normal median and p99 ms": (normal.get_percentile_ms(50), normal.get_percentile_ms(99)),
            "median and p99 ms from 1 s after": (after.get_percentile_ms(50), after.get_percentile_ms(99)),
            "statuses after": after.count_statuses(),
        }


def publish_second_version(models):
    """Publish the live model with a logit shift, so that a score identifies its version."""
    from dien_export.publish import publish_version
    from dien_model.training.checkpoint import Checkpoint

    checkpoint = Checkpoint.load(ModelRegistry(models).open_live().path / CHECKPOINT)
    shifted = {
        name: weight + weight.new_tensor([0, 0.5]) if name == "calibration" else weight
        for name, weight in checkpoint.weights.items()
    }
    return publish_version(replace(checkpoint, weights=shifted), models).name


def run_model_swaps(models, changes=20, steps=50, ads=200, core=None):
    """At half capacity, swap models once per second and then send SIGTERM. `models` needs two versions."""
    registry, names = ModelRegistry(models), ModelRegistry(models).list_versions()[:2]
    with start_loaded_service(models, steps, ads, "--drain-seconds", 2, core=core, timestamp=time.time() + 60) as (
        _,
        service,
        bodies,
    ):

        def promote_and_wait(name):
            registry.promote(name)
            wait_until(lambda: service.http.get("/v1/model").json()["version"] == name)

        bodies, expected, responses = bodies[:200], {}, []
        for name in names:
            promote_and_wait(name)
            expected[name] = [service.http.post("/v1/rank", json=body).json()["scores"] for body in bodies]
        messages = [build_http_request(body) for body in bodies]
        rate = measure_capacity(service.port, messages, 1) / 2
        normal = generate_load(service.port, messages, max(1, changes / 2), rate)

        def change_and_stop():
            start = time.monotonic()
            for n in range(changes):
                promote_and_wait(names[n % 2])
                time.sleep(max(0, start + n + 1 - time.monotonic()))
            service.process.terminate()
            return wait_until(lambda: service.http.get("/readyz").status_code == 503)

        with run_in_background(change_and_stop):
            result = generate_load(
                service.port, messages, changes + 1, rate, inspect=lambda *response: responses.append(response)
            )
        exit_code = service.process.wait(30)

    rankings = [(number, json.loads(body)) for number, status, body in responses if status == 200]
    errors = [
        abs(score["ctr"] - reference["ctr"])
        for number, ranking in rankings
        for score, reference in zip(ranking["scores"], expected[ranking["model_version"]][number], strict=True)
    ]
    return {
        "statuses": result.count_statuses(),
        "versions seen": len({ranking["model_version"] for _, ranking in rankings}),
        "largest score error": max(errors),
        "normal p99 ms": normal.get_percentile_ms(99),
        "p99 ms during changes": result.get_percentile_ms(99),
        "exit code": exit_code,
    }


def run_frozen_redis(models, *options, seconds=3, timeout_ms=200, core=None):
    """Redis is stopped, then killed, then started again, `seconds` apart."""
    with start_loaded_service(models, 20, 50, *options, core=core, timeout_ms=timeout_ms) as (redis, service, bodies):
        responses = []

        def stop_kill_and_restart():
            start = time.monotonic()
            for step in (lambda: redis.process.send_signal(signal.SIGSTOP), redis.kill, redis.start):
                time.sleep(seconds)
                step()
            return time.monotonic() - start

        with (
            run_in_background(stop_kill_and_restart) as restart_time,
            run_in_background(lambda: monitor_service(service, 3 * seconds)) as monitored,
        ):
            messages = [build_http_request(body) for body in bodies]
            result = generate_load(service.port, messages, 3 * seconds + 2, 200, inspect=lambda *r: responses.append(r))
        wait_until(lambda: service.http.post("/v1/rank", json=bodies[0]).json().get("degraded") is False)
        rankings = [json.loads(body) for _, status, body in responses if status == 200]
        healthy_mask = np.array([status == 200 and not json.loads(body)["degraded"] for _, status, body in responses])
        return {
            "statuses": result.count_statuses(),
            "max latency ms": 1000 * result.latency.max(),
            "degraded": sum(ranking["degraded"] for ranking in rankings),
            "scored as new users": sum(not (ranking["history_length"] or ranking["degraded"]) for ranking in rankings),
            "seconds to recover": max(0, result.due[~healthy_mask].max() - restart_time.result()),
            "connections to the new Redis": redis.client.info()["total_connections_received"],
            "probe statuses": monitored.result()["probe statuses"],
        }


def run_soak(models, seconds=600, rate=300, core=None):
    """Send requests in which every user id and ad id is new."""
    messages = (
        build_http_request({"user_id": f"unique-{n}", "candidates": [f"unique-{n}-{c}" for c in range(50)]})
        for n in count()
    )
    with RedisServer() as redis, ServiceProcess(models, redis.url, core=core) as service:
        with run_in_background(lambda: monitor_service(service, seconds)) as monitored:
            result = generate_load(service.port, messages, seconds, rate)
        return monitored.result() | {
            "statuses": result.count_statuses(),
            "keys with a requested id": redis.client.keys("*unique-*"),
        }


def run_fuzzer(models, examples=2500, seed=0, core=None):
    """Run schemathesis with `examples` cases per endpoint."""
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with (
        RedisServer() as redis,
        ServiceProcess(models, redis.url, core=core) as service,
        TemporaryDirectory() as directory,
    ):
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{service.url}/openapi.json",
            "--seed",
            str(seed),
        ]
        options = ["--checks", checks, "--max-examples", str(examples), "--phases", "coverage,fuzzing"]
        options += ["--include-path-regex", "^/v1/", "--suppress-health-check", "all"]
        # A 504 is the expected response to a tiny timeout_ms.
        Path(directory, "schemathesis.toml").write_text(
            'checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "504"]'
        )
        result = subprocess.run([*command, *options], capture_output=True, text=True, cwd=directory)
        return {
            "exit code": result.returncode,
            "cases": service.get_metric("dien_request_duration_seconds_count"),
            "accepted": service.get_metric("dien_request_duration_seconds_count", status="200"),
            "report": result.stdout if result.returncode else "",
        }
