"""The service's lifecycle: faults, API keys, workers and model swaps. Timings belong to benchmarks/faults.py."""

import asyncio
import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from operator import itemgetter
from pathlib import Path

import httpx
import numpy as np
import pytest
import uvloop

from dien_engine.registry import DEPLOYMENT_FILE, DeploymentState, ModelRegistry
from dien_engine.version import MODEL
from dien_service.web.server import duplicate_listener
from dien_store.connection import CONNECTIONS
from harness import faults, head_of_line_blocking, traffic, writers
from harness.processes import ServiceProcess, wait_until
from harness.traffic import start_loaded_service
from tests.support.cli import run_cli

ADS = ["basic tent", "basic easel"]


@pytest.fixture(scope="module")
def two_versions(shop, tmp_path_factory):
    models = shutil.copytree(shop / "models", tmp_path_factory.mktemp("two") / "models")
    faults.publish_second_version(models)
    return models


@pytest.fixture
def models(two_versions, tmp_path):
    return shutil.copytree(two_versions, tmp_path / "models")


@pytest.fixture(autouse=True)
def disable_timeouts(monkeypatch):
    """So that a slow machine causes no 503 or 504. Fewer users also load faster."""
    monkeypatch.setenv("DIEN_TIMEOUT_MS", "60000")
    monkeypatch.setenv("DIEN_MAX_QUEUE_MS", "60000")
    monkeypatch.setenv("DIEN_REDIS_TIMEOUT_MS", "60000")
    monkeypatch.setattr(traffic, "USERS", 200)


def test_overload_is_shed_while_probes_answer(models, redis_server):
    with ServiceProcess(models, redis_server.url, "--max-queue-ms", 1) as service:
        messages = [traffic.build_http_request({"user_id": "u", "candidates": ADS * 1000})]
        with faults.run_in_background(lambda: faults.monitor_service(service, 1)) as monitored:
            statuses = traffic.generate_load(service.port, messages, 1, connections=128).count_statuses()
        assert set(statuses) == {200, 503} and monitored.result()["probe statuses"] == {200}
        assert service.get_metric("dien_problems_total", reason="overloaded") == statuses[503]
        assert service.rank("u", ADS)["scores"]


def test_connection_burst_is_accepted_within_ten_loop_iterations():
    async def connect_burst(stack):
        accepted, listener = [], socket.create_server(("127.0.0.1", 0))

        class ClosingProtocol(asyncio.Protocol):
            def connection_made(self, transport):
                accepted.append(transport.close())

        for copy in duplicate_listener(listener):
            stack.callback((await asyncio.get_running_loop().create_server(ClosingProtocol, sock=copy)).close)
        for _ in range(80):
            stack.enter_context(socket.create_connection(listener.getsockname()))
        for _ in range(10):
            await asyncio.sleep(0)
        stack.close()
        return len(accepted)

    with ExitStack() as stack:
        assert uvloop.run(connect_burst(stack)) == 80


def test_model_swaps_and_sigterm_fail_no_request(models):
    result = faults.run_model_swaps(models, changes=3, steps=5, ads=20)
    assert set(result["statuses"]) == {200} and result["versions seen"] == 2
    assert result["largest score error"] < 1e-6 and result["exit code"] == 0


def test_crashes_and_planned_failover_lose_and_duplicate_no_acknowledged_row(models):
    for audit in (writers.run_crashes(models), writers.run_failovers(models)["planned"]):
        assert audit["retried batches"] > 0 and (audit["lost"], audit["doubled"]) == (0, 0)


def test_idle_sockets_are_closed_without_blocking_requests(models):
    result = head_of_line_blocking.measure_idle_sockets(models)
    assert result["statuses"] == {200} and result["left open"] == 0


@pytest.mark.parametrize("options", [[], ["--serve-without-redis"]], ids=["rejecting", "degraded"])
def test_redis_outage_is_flagged_and_recovers_without_restart(models, options):
    result = faults.run_frozen_redis(models, *options, "--redis-timeout-ms", 300, seconds=1, timeout_ms=60_000)
    assert set(result["statuses"]) == ({200} if options else {200, 503}) and bool(result["degraded"]) == bool(options)
    assert result["scored as new users"] == 0 and result["probe statuses"] == {200}
    # A reconnect per request would be hundreds. The scenario itself waits for recovery.
    assert result["connections to the new Redis"] < 3 * CONNECTIONS


def test_fuzzed_requests_get_only_documented_responses(ads):
    result = faults.run_fuzzer(ads.directory / "models", examples=15)
    assert result["exit code"] == 0, result["report"]
    assert result["accepted"] > 50


def test_unique_ids_are_evicted_from_the_cache_and_create_no_redis_keys(models, monkeypatch):
    monkeypatch.setenv("DIEN_CACHED_ITEMS", "70")
    result = faults.run_soak(models, seconds=1, rate=100)
    assert set(result["statuses"]) == {200} and result["keys with a requested id"] == []


def test_truncated_version_is_rejected_until_it_is_complete(models, redis_server):
    first, second = ModelRegistry(models).list_versions()
    content = (models / second / MODEL).read_bytes()
    with ServiceProcess(models, redis_server.url) as service:
        (models / second / MODEL).write_bytes(content[:1000])
        (models / DEPLOYMENT_FILE).write_text(DeploymentState(live=second).model_dump_json())
        wait_until(lambda: service.get_metric("dien_model_loads_total", outcome="rejected") == 1)
        assert service.rank("u", ADS)["model_version"] == first
        assert any("checksum" in entry["message"] for entry in service.read_log() if entry["level"] == "error")
        (models / second / MODEL).write_bytes(content)
        wait_until(lambda: service.rank("u", ADS)["model_version"] == second)


def test_canary_assignment_is_stable_until_rollback(models, redis_server):
    first, second = ModelRegistry(models).list_versions()
    with ServiceProcess(models, redis_server.url) as service:

        def get_versions():
            return [service.rank(f"u{n}", ADS)["model_version"] for n in range(200)]

        run_cli("promote", second, "--model", models, "--canary", 0.25)
        wait_until(lambda: service.http.get("/v1/model").json()["canary"] == {"version": second, "share": 0.25})
        seen = get_versions()
        assert seen == get_versions() and 25 < seen.count(second) < 75
        assert service.get_metric("dien_rankings_total", version=second) == 2 * seen.count(second)
        run_cli("promote", first, "--model", models)
        wait_until(lambda: set(get_versions()) == {first})


@pytest.mark.parametrize("engine", ["own", "shared"])
def test_workers_aggregate_metrics_swap_models_and_exit_together(models, redis_server, engine):
    first, second = ModelRegistry(models).list_versions()
    with ServiceProcess(models, redis_server.url, "--workers", 2, "--engine", engine) as service:

        def get_versions():  # on new connections, which either worker may accept
            body, headers = {"user_id": "u", "candidates": ADS}, {"connection": "close"}
            return {
                service.http.post("/v1/rank", json=body, headers=headers).json()["model_version"] for _ in range(30)
            }

        wait_until(lambda: len({entry["pid"] for entry in service.read_log() if "Serving" in entry["message"]}) == 2)
        assert get_versions() == {first}
        wait_until(lambda: service.get_metric("dien_rankings_total") == 30)  # each worker flushes periodically
        ModelRegistry(models).promote(second)
        wait_until(lambda: service.get_metric("dien_model_workers", version=second) == 2)
        assert get_versions() == {second} and service.get_metric("dien_model_workers") == 2
        assert service.get_metric("dien_model_created_timestamp_seconds") > 0
        workers = {entry["pid"] for entry in service.read_log()}
        os.kill(min(workers), signal.SIGKILL)
        assert service.process.wait(120) == 1
        with pytest.raises(httpx.TransportError):
            service.http.get("/healthz")


def test_shared_engine_matches_a_single_worker_and_outlives_draining(models):
    with start_loaded_service(models, 7, 1) as (redis, single_worker, _):
        items, now = ModelRegistry(models).open_live().load_item_ids(), int(time.time())
        bodies = [
            {"user_id": f"u7-{n}" if n % 4 else "new", "candidates": items[: 1 + n % 40], "explain": n % 5 == 0}
            | {"what_if": items[: n % 9], "timestamp": now}
            for n in range(200)
        ]

        def get_scores(service, body):
            scores = service.http.post("/v1/rank", json=body, headers={"connection": "close"}).json()["scores"]
            return [[score["ctr"], *score.get("attention", ())] for score in sorted(scores, key=itemgetter("ad_id"))]

        with ServiceProcess(models, redis.url, "--workers", 2, "--engine", "shared", "--drain-seconds", 2) as shared:
            wait_until(lambda: shared.get_metric("dien_model_workers") == 2)
            with ThreadPoolExecutor(8) as pool:
                for body, result in zip(bodies, pool.map(partial(get_scores, shared), bodies), strict=True):
                    np.testing.assert_allclose(result, get_scores(single_worker, body), atol=1e-6)
            assert sum("in the engine process" in entry["message"] for entry in shared.read_log()) == 2
            shared.process.terminate()
            wait_until(lambda: shared.http.get("/readyz").status_code == 503)
            assert get_scores(shared, bodies[1]) and shared.process.wait(120) == 0


def test_service_exits_when_the_engine_process_dies(models, redis_server):
    with ServiceProcess(models, redis_server.url, "--workers", 2, "--engine", "shared") as service:
        wait_until(lambda: service.get_metric("dien_model_workers") == 2)
        children = Path(f"/proc/{service.process.pid}/task/{service.process.pid}/children").read_text().split()
        spawned = {int(pid) for pid in children if "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text()}
        [engine] = spawned - {entry["pid"] for entry in service.read_log()}
        os.kill(engine, signal.SIGKILL)
        assert service.process.wait(120) == 1


def test_each_key_role_authorizes_only_its_endpoints(models, redis_server):
    rank, admin = "rank-key-0123456789", "admin-key-0123456789"
    keys = {"DIEN_RANK_KEYS": f"old-key-0123456789,{rank}", "DIEN_ADMIN_KEYS": admin}
    body = {"user_id": "u", "candidates": ADS}
    calls = [
        ("POST", "/v1/rank", body, [401, 401, 200, 200]),
        ("GET", "/v1/model", None, [401, 401, 200, 200]),
        ("POST", "/v1/rank", body | {"explain": True}, [401, 401, 403, 200]),
        ("POST", "/v1/rank", body | {"effects": True}, [401, 401, 403, 200]),
        ("POST", "/v1/events", {"events": []}, [401, 401, 403, 200]),
        ("POST", "/v1/impressions", {"impressions": []}, [401, 401, 403, 200]),
        ("POST", "/v1/items", {"items": []}, [401, 401, 403, 200]),
        ("PUT", "/v1/users/u", {"features": {}}, [401, 401, 403, 200]),
        ("GET", "/v1/users/u", None, [401, 401, 403, 200]),
        ("DELETE", "/v1/users/u", None, [401, 401, 403, 200]),
        ("GET", "/metrics", None, [200] * 4),
    ]
    header_sets = [
        {},
        {"authorization": f"Bearer {admin[:-1]}"},
        {"authorization": f"Bearer {rank}"},
        {"x-api-key": admin},
    ]
    with ServiceProcess(models, redis_server.url, env=keys) as service:
        for method, path, content, expected in calls:
            result = [
                service.http.request(method, path, json=content, headers=headers).status_code for headers in header_sets
            ]
            assert result == expected, path
        assert "0123456789" not in str(service.read_log())
