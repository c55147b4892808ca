"""Writers that retry until acknowledged, while the service and Redis fail."""

import socket
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from tempfile import TemporaryDirectory
from threading import Event

import duckdb
import httpx
import numpy as np

import dien_ctr
from harness.feedback import read_counts
from harness.processes import (
    NO_TIMEOUTS,
    RedisServer,
    ServiceProcess,
    start_redis_cluster,
    start_replicated_redis,
    wait_until,
)
from harness.simulate import START
from harness.traffic import build_http_request

BATCH_SIZE = 10
KINDS = "events", "impressions"


class Writers:
    def __init__(self, service, name):
        self.service, self.name = service, name
        self.acknowledged, self.retries, self.longest_wait, self._numbers = [], 0, 0, count()

    def _write_batches(self, stop):
        with httpx.Client(base_url=self.service.url, timeout=5, trust_env=False) as http:
            while not stop.is_set():
                n = next(self._numbers)
                # Five batches a user keep each under the cap.
                rows = [
                    {"user_id": f"{self.name}-{n // 5}", "item_id": f"{self.name}-{n}-{k}", "timestamp": START + k}
                    for k in range(BATCH_SIZE)
                ]
                kind = KINDS[n % 2]
                if n % 7 == 0:  # the reply is lost, so the same batch comes again
                    with suppress(OSError), socket.create_connection(("127.0.0.1", self.service.port)) as connection:
                        connection.sendall(build_http_request({kind: rows}, f"/v1/{kind}"))
                        connection.recv(1)
                    self.retries += 1
                started = time.monotonic()
                wait_until(partial(self._send_batch, http, kind, rows), 60)
                self.longest_wait = max(self.longest_wait, time.monotonic() - started)
                self.acknowledged += rows

    def _send_batch(self, http, kind, rows):
        self.retries += 1
        acknowledged = http.post(f"/v1/{kind}", json={kind: rows}).status_code == 200
        self.retries -= acknowledged
        return acknowledged

    def wait_for_progress(self):
        before = len(self.acknowledged)
        wait_until(lambda: len(self.acknowledged) > before + 40 * BATCH_SIZE, 60)

    @contextmanager
    def write_in_background(self):
        stop = Event()
        with ThreadPoolExecutor() as pool:
            writers = [pool.submit(self._write_batches, stop) for _ in range(3)]
            try:
                self.wait_for_progress()
                yield
                self.wait_for_progress()
            finally:
                stop.set()
            for writer in writers:
                writer.result()

    def audit(self, redis_url):
        """Compare the acknowledged rows with the users' keys, the counts and the journal. Each row has its own item."""
        stored = Counter()
        for user in {row["user_id"] for row in self.acknowledged}:
            reply = wait_until(
                lambda user=user: (reply := self.service.http.get(f"/v1/users/{user}")).is_success and reply
            )
            stored.update(row["item_id"] for kind in KINDS for row in reply.json().get(kind, ()))
        item_ids = [row["item_id"] for row in self.acknowledged]
        counts = read_counts(redis_url, item_ids, START * 1000).sum(1).round()
        with TemporaryDirectory() as logs:
            dien_ctr.collect(out=logs, redis_url=redis_url)
            query = f"SELECT item_id FROM read_parquet('{logs}/*/*.parquet', union_by_name = true)"
            collected = Counter(item_id for (item_id,) in duckdb.connect().sql(query).fetchall())
        copies = np.column_stack([counts, *([each[item_id] for item_id in item_ids] for each in (stored, collected))])
        return {
            "acknowledged": len(item_ids),
            "retried batches": self.retries,
            "longest wait of a batch, s": self.longest_wait,
            "lost": int((copies < 1).any(1).sum()),
            "doubled": int((copies > 1).any(1).sum()),
        }


def run_crashes(models):
    """kill -9 of the service, connections to Redis cut in mid-call, and kill -9 of Redis."""
    with (
        RedisServer("--appendonly", "yes", "--appendfsync", "always") as redis,
        ServiceProcess(models, redis.url) as service,
    ):
        writers = Writers(service, "crash")
        with writers.write_in_background():
            service.process.kill()
            service.process.wait()
            service.start()
            writers.wait_for_progress()
            for _ in range(30):
                redis.client.client_kill_filter(_type="normal", skipme=True)
                time.sleep(0.01)
            writers.wait_for_progress()
            redis.kill()
            redis.start()
        return writers.audit(redis.url)


def run_failovers(models):
    """In a cluster: a replica is told to take over, then a primary is killed."""

    def is_primary(node):
        return node.client.info()["role"] == "master"

    cluster = start_redis_cluster("--cluster-node-timeout", 1000, with_replicas=True)
    with cluster as nodes, ServiceProcess(models, nodes[0].url) as service:
        planned, unplanned = Writers(service, "planned"), Writers(service, "unplanned")
        with planned.write_in_background():
            nodes[3].client.execute_command("CLUSTER FAILOVER")
            wait_until(lambda: is_primary(nodes[3]))
        audits = {"planned": planned.audit(nodes[0].url)}
        wait_until(lambda: all(is_primary(node) or node.client.info()["master_link_status"] == "up" for node in nodes))
        with unplanned.write_in_background():
            next(filter(is_primary, nodes[:-1])).kill()
        return audits | {"unplanned": unplanned.audit(nodes[-1].url)}


def run_reshard(models, slot_count=1500):
    """`redis-cli --cluster reshard` moves slots, with partitions among them, while another replica is killed."""
    with (
        start_redis_cluster() as nodes,
        ServiceProcess(models, nodes[0].url, *NO_TIMEOUTS) as service,
        ServiceProcess(models, nodes[0].url, *NO_TIMEOUTS) as replica,
    ):
        writers = Writers(service, "reshard")
        source, target = (node.client.execute_command("CLUSTER MYID") for node in nodes[:2])
        options = "--cluster-from", source, "--cluster-to", target, "--cluster-slots", str(slot_count), "--cluster-yes"
        with writers.write_in_background():
            replica.process.kill()
            command = "redis-cli", "--cluster", "reshard", f"127.0.0.1:{nodes[0].port}", *options
            subprocess.run(command, check=True, capture_output=True, timeout=900)
        return writers.audit(nodes[0].url)


def run_proxied_failover(models):
    """The primary hands over to its replica, and the service's connections to it stay open."""
    with start_replicated_redis() as (address, replica), ServiceProcess(models, address.url) as service:
        writers = Writers(service, "moved")
        with writers.write_in_background():
            address.fail_over(replica)
        return writers.audit(address.url)
