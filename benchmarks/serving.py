"""Requests per second and CPU time per request over HTTP on one core, beside other servers, in interleaved rounds."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np

from benchmarks import baseline
from dien_engine.registry import ModelRegistry
from harness.processes import DIEN, RedisServer, ServiceProcess, build_taskset_prefix, find_free_port, wait_until
from harness.traffic import KEY, SERVER_CORE, SHAPES, SyntheticTraffic, build_http_request, print_table
from harness.variants import publish_variant
from harness.wrk import run_wrk

ROUNDS = 3
DEFAULT, PAPER, RELEASE, BASELINE = "dien serve", "dien serve, the paper's model", "Earlier release", "Baseline server"
PAPER_SETTINGS = {"top_steps": 0, "embedding_size": 18, "hidden_size": 36, "head_sizes": (200, 80)}
_UVICORN = "uvicorn --no-access-log --log-level error --factory benchmarks.{} --port"
# By name: the module that it needs, and the arguments of `python -m`, less the port.
GRAPH_PEERS = {
    BASELINE: ("uvicorn", _UVICORN.format("baseline:server")),
    "LitServe": ("litserve", "benchmarks.model_server"),
}
OTHER_PEERS = {
    "Baseline server, this model.onnx": ("uvicorn", _UVICORN.format("peer_servers:create_onnx_app")),
    "Baseline server, LightGBM": ("lightgbm", _UVICORN.format("peer_servers:create_lightgbm_app")),
}


@contextmanager
def start_peer(arguments, env):
    """Yield a function that measures the peer. It is suspended between measurements, as an idle server may poll."""
    port = find_free_port()
    command = [*build_taskset_prefix(SERVER_CORE), sys.executable, "-m", *arguments.split(), str(port)]
    with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.DEVNULL, start_new_session=True) as process:

        def wait_until_idle():
            wait_until(lambda: httpx.get(f"http://127.0.0.1:{port}/openapi.json", trust_env=False).is_success)
            os.killpg(process.pid, signal.SIGSTOP)

        def measure_throughput(messages, seconds):
            os.killpg(process.pid, signal.SIGCONT)
            result = run_wrk(port, process.pid, messages, seconds)
            wait_until_idle()
            return result

        try:
            wait_until_idle()
            yield measure_throughput
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def start_peers(stack, peers, env):
    installed = {name: arguments for name, (module, arguments) in peers.items() if find_spec(module)}
    return {name: stack.enter_context(start_peer(arguments, env)) for name, arguments in installed.items()}


def start_services(stack, traffic, histories, directory, command, models_by_name):
    """Load a new Redis with `command`, and serve each of `models_by_name` from it."""
    redis, servers = stack.enter_context(RedisServer()), {}
    traffic.load(histories, redis.url, directory, command)
    for name, models in models_by_name.items():
        service = ServiceProcess(models, redis.url, "--admin-keys", KEY, core=SERVER_CORE, command=command)
        traffic.require_counts(stack.enter_context(service))
        servers[name] = partial(run_wrk, service.port, service.process.pid)
    return servers


def measure_servers(servers, messages, seconds):
    """Return each server's median (rate, CPU µs per request), after a warm-up of the servers with caches."""
    for name in servers.keys() & {DEFAULT, PAPER, RELEASE}:
        servers[name](messages, 1)
    rounds = np.array([[measure(messages, seconds) for measure in servers.values()] for _ in range(ROUNDS)])
    assert not rounds[..., 2].any(), "a server responded with errors"
    return dict(zip(servers, np.median(rounds[..., :2], axis=0), strict=True))


def run_benchmark(models, seconds, release=None):
    """Return each server's rates by shape. `release` is another installation's (command, models)."""
    traffic, results, started = SyntheticTraffic(models), [], time.monotonic()
    histories = {steps: traffic.make_histories(steps) for steps, _ in SHAPES}
    all_histories = {user: items for group in histories.values() for user, items in group.items()}
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        paper = publish_variant(ModelRegistry(models).open_live(), directory / "paper", **PAPER_SETTINGS).path
        start = partial(start_services, stack, traffic, all_histories, directory)
        servers = start(DIEN, {DEFAULT: models, PAPER: paper})
        servers |= start(shlex.split(release[0]), {RELEASE: release[1]}) if release else {}
        redis = stack.enter_context(RedisServer())
        for user, items in all_histories.items():
            redis.client.rpush(f"history:{user}", *items)
        env = {"BASELINE_REDIS": redis.url, "BASELINE_MODELS": str(models), "BASELINE_GRAPH": f"{directory}/graph.onnx"}
        servers |= start_peers(stack, OTHER_PEERS, env)
        for steps, ads in SHAPES:
            messages = [build_http_request(body) for body in traffic.make_bodies(histories[steps], ads)]
            baseline.export(steps, Path(env["BASELINE_GRAPH"]))
            with ExitStack() as shape_stack:
                results.append(measure_servers(servers | start_peers(shape_stack, GRAPH_PEERS, env), messages, seconds))

    headings = [f"{steps} × {ads}" for steps, ads in SHAPES]
    rates = {name: [result[name][0] for result in results] for name in results[0]}
    rows = [
        [name, *(f"{rate:,.0f} ({rate / base:.1f}×)" for rate, base in zip(row, rates[BASELINE], strict=True))]
        for name, row in rates.items()
    ]
    print_table(["Requests/s (over the baseline server)", *headings], rows)
    rows = [
        [name, *(f"{each[name][1]:,.0f} ({each[name][1] / each[DEFAULT][1]:.2f}×)" for each in results)]
        for name in rates
        if name != "LitServe"  # its workers are child processes
    ]
    print_table(["CPU µs per request (over `dien serve`)", *headings], rows)
    if release:
        ratios = (f"{rate / base:.2f}×" for rate, base in zip(rates[DEFAULT], rates[RELEASE], strict=True))
        print_table(["Requests/s", *headings], [["`dien serve` over the earlier release", *ratios]])
    print(f"\nMeasured in {time.monotonic() - started:.0f} s")
    return rates
