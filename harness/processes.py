"""Real processes on loopback, for the tests and the benchmarks."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from select import select
from threading import Thread

import httpx
import redis
from prometheus_client.parser import text_string_to_metric_families

DIEN = [sys.executable, "-m", "dien_cli"]
# Options of `dien serve` that keep a slow machine from causing 503s and 504s.
NO_TIMEOUTS = "--timeout-ms", 60_000, "--max-queue-ms", 60_000, "--redis-timeout-ms", 60_000


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(predicate, timeout_s=120):
    """Poll `predicate` until its result is truthy, and return that result."""
    deadline, error = time.monotonic() + timeout_s, None
    while time.monotonic() < deadline:
        try:
            if result := predicate():
                return result
        except (httpx.TransportError, redis.RedisError) as caught:
            error = caught
        time.sleep(0.02)
    raise TimeoutError(f"predicate still false after timeout_s={timeout_s}") from error


def build_taskset_prefix(core):
    return [] if core is None else ["taskset", "--cpu-list", str(core)]


def run_cli(*arguments, check=True, command=DIEN, **options):
    result = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, **options)
    assert not (check and result.returncode), result.stderr
    return result


class RedisServer:
    def __init__(self, *arguments, core=None):
        self.port, self._directory = find_free_port(), tempfile.TemporaryDirectory()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, decode_responses=True, socket_timeout=5)
        base_arguments = ["--port", self.port, "--bind", "127.0.0.1", "--save", "", "--dir", self._directory.name]
        self._command = [*build_taskset_prefix(core), "redis-server", *map(str, [*base_arguments, *arguments])]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._is_responsive)
        return self

    def _is_responsive(self):
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True

    def kill(self):
        self.process.kill()
        self.process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.client.close()
        self.kill()
        self._directory.cleanup()


@contextmanager
def start_redis_cluster(*arguments, with_replicas=False):
    """Yield three primaries, followed by any replicas. Unless `arguments` say so, a slow node causes no failover."""
    options = "--cluster-enabled", "yes", "--cluster-node-timeout", 60_000, "--repl-diskless-sync-delay", 0, *arguments
    with ExitStack() as stack:
        ports = (find_free_port() for _ in range(6 if with_replicas else 3))
        nodes = [stack.enter_context(RedisServer(*options, "--cluster-port", port)) for port in ports]
        addresses = [f"127.0.0.1:{node.port}" for node in nodes]
        create = ["--cluster", "create", *addresses, "--cluster-replicas", f"{with_replicas:d}", "--cluster-yes"]
        subprocess.run(["redis-cli", *create], check=True, capture_output=True)
        wait_until(lambda: all(node.client.cluster("info")["cluster_state"] == "ok" for node in nodes))
        wait_until(lambda: all(node.client.info().get("master_link_status") == "up" for node in nodes[3:]))
        yield nodes


class TcpProxy:
    """A stable endpoint for `server`, as in a managed Redis. Open connections are not moved on failover."""

    def __init__(self, server):
        self.server, self._listener = server, socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"

    def _accept_connections(self):
        with suppress(OSError):
            while client_socket := self._listener.accept()[0]:
                server_socket = socket.create_connection(("127.0.0.1", self.server.port))
                Thread(target=self._relay_bytes, args=[client_socket, server_socket], daemon=True).start()

    @staticmethod
    def _relay_bytes(client_socket, server_socket):
        with client_socket, server_socket, suppress(OSError):
            for end in (client_socket, server_socket):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while data := (source := select([client_socket, server_socket], [], [])[0][0]).recv(1 << 16):
                (server_socket if source is client_socket else client_socket).sendall(data)

    def fail_over(self, replica):
        wait_until(lambda: replica.client.info()["master_link_status"] == "up")
        self.server.client.execute_command("FAILOVER")
        wait_until(lambda: replica.client.info()["role"] == "master")
        self.server = replica

    def __enter__(self):
        Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


@contextmanager
def start_replicated_redis():
    """Yield a proxy to a primary, and the primary's replica."""
    with (
        RedisServer("--repl-diskless-sync-delay", 0) as primary,
        RedisServer("--replicaof", "127.0.0.1", primary.port) as replica,
        TcpProxy(primary) as proxy,
    ):
        yield proxy, replica


class ServiceProcess:
    """`dien serve`, with an HTTP client for it."""

    def __init__(self, models, redis_url, *arguments, core=None, env=None, command=DIEN):
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        base_arguments = ["serve", "--model", models, "--redis-url", redis_url, "--port", self.port]
        self._command = [*build_taskset_prefix(core), *command, *map(str, [*base_arguments, *arguments])]
        self._env = os.environ | {"DIEN_DRAIN_SECONDS": "0"} | (env or {})
        self._directory = tempfile.TemporaryDirectory()
        self._log = Path(self._directory.name, "log")

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._command, stderr=log, env=self._env)

        def is_ready():
            assert self.process.poll() is None, self._log.read_text()
            return self.http.get("/readyz").is_success

        wait_until(is_ready, 600)  # a cold start compiles the kernels
        return self

    def read_log(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]

    def rank(self, user_id, candidates, **fields):
        response = self.http.post("/v1/rank", json={"user_id": user_id, "candidates": candidates, **fields})
        assert response.status_code == 200, response.text
        return response.json()

    def get_ctrs(self, user_id, candidates, **fields):
        return {score["ad_id"]: score["ctr"] for score in self.rank(user_id, candidates, **fields)["scores"]}

    def get_metric(self, name, **labels):
        """Sum the samples of `name` that match `labels`."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    __enter__ = start

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self._directory.cleanup()
