"""Head-of-line blocking by one client: the most expensive body within the limits, and idle sockets."""

import json
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple

import httpx
from hypothesis import HealthCheck, Phase, example, given, settings, target
from hypothesis import strategies as st

from dien_service.protocol.requests import LIMITS
from harness.processes import DIEN
from harness.traffic import get_resident_mb, start_loaded_service


class BodyShape(NamedTuple):
    """Up to `rows` rows, as the limits allow, each with `features` lists of `width` copies of `value`."""

    kind: str
    rows: int
    features: int
    width: int
    value: str  # JSON, in which # becomes the row's number
    misplaced: bool = False  # the features are unknown keys of the row
    timestamp: str = "1700000000"

    def build_body(self, field_names):
        names = [*field_names, *(f"f{n}" for n in range(self.features))][: self.features]
        cell = self.value if self.width == 1 else f"[{','.join([self.value] * self.width)}]"
        features = ",".join(f"{json.dumps(name)}:{cell}" for name in names)
        logged = f'"user_id":"w#","item_id":"w#","timestamp":{self.timestamp}'
        identity = {"candidates": '"ad_id":"w#"', "items": '"item_id":"w#"'}.get(self.kind, logged)
        group = "context" if self.kind == "impressions" else "features"
        row = (
            f"{{{identity},{features}}}" if self.misplaced and features else f'{{{identity},"{group}":{{{features}}}}}'
        )
        longest_row = row.replace("#", "0000")
        max_rows = min(
            LIMITS["body_bytes"] // (len(longest_row) + 2), LIMITS["body_values"] // (sum(map(row.count, ",[{")) + 2)
        )
        rows = ",".join(row.replace("#", str(n)) for n in range(max(min(self.rows, max_rows - 1), 1)))
        return f'{{"{self.kind}":[{rows}]}}'.encode()


SHAPES = st.builds(
    BodyShape,
    st.sampled_from(["candidates", "events", "impressions", "items"]),
    st.sampled_from([10_000, 1600, 100, 1]),
    st.sampled_from([1, 0, 2, 40, 100, 4900, 9900]),
    st.sampled_from([1, 8, 45, 500]),
    st.sampled_from(['"v#"', "1", "null", "[]", "{}", "0.123456789", json.dumps("a|" * 500)]),
    st.booleans(),
    st.sampled_from(["1700000000", '"Tue, 14 Nov 2023 22:13:20 GMT"']),
)
# A worker that maps more than 1 GB of private memory, even untouched, fails to allocate.
MEMORY_LIMITED_COMMAND = ["prlimit", f"--data={10**9}", *DIEN]
KNOWN_WORST_CASES = [
    BodyShape("candidates", 1, 1, 199_000, "null"),
    BodyShape("candidates", 1, 199_000, 1, "1", misplaced=True),
    BodyShape("candidates", 1, 9900, 1, "1", misplaced=True),
    BodyShape("candidates", 10_000, 1, 45, '"v#"'),
    BodyShape("items", 10_000, 40, 1, "1"),
    BodyShape("items", 2000, 100, 1, json.dumps("x" * 1000)),
    BodyShape("candidates", 10_000, 0, 1, "1"),
    BodyShape("events", 1200, 0, 1, "1", timestamp='"Tue, 14 Nov 2023 22:13:20 GMT"'),
    BodyShape("impressions", 10_000, 40, 1, "1"),
    # Each row counts for a hundred fields of its own, and then all those counts move.
    BodyShape("items", 1600, 100, 1, '"v#"'),
    BodyShape("events", 10_000, 0, 1, "1", timestamp="1700000060"),
    BodyShape("items", 1600, 100, 1, '"w#"'),
    BodyShape("items", 10_000, 1, 1, json.dumps("a|" * 500)),
    BodyShape("candidates", 10_000, 0, 1, "null"),
]


def _probe_service(service, body):
    """Send a probe and a small ranking. Return their statuses and the larger latency in ms."""
    responses = service.http.get("/healthz"), service.http.post("/v1/rank", json=body)
    return {response.status_code for response in responses}, 1000 * max(
        response.elapsed.total_seconds() for response in responses
    )


def find_worst_body(models, seconds=35, core=None):
    """Search with Hypothesis for the body that delays other requests most."""
    with (
        start_loaded_service(models, 20, 10, core=core, command=MEMORY_LIMITED_COMMAND) as (_, service, bodies),
        ThreadPoolExecutor(1) as pool,
    ):
        field_names = list(service.http.get("/v1/model").json()["features"]["item"])[1:]
        delays, statuses, body_statuses, end = {}, set(), set(), time.monotonic() + seconds

        def send_body(shape):
            if shape not in delays and time.monotonic() < end:
                url = f"{service.url}/v1/{'rank' if shape.kind == 'candidates' else shape.kind}"
                sent, delays[shape] = pool.submit(sender.post, url, content=shape.build_body(field_names)), 0
                while not sent.done():
                    probe_statuses, ms = _probe_service(service, bodies[0])
                    statuses.update(probe_statuses)
                    delays[shape] = max(delays[shape], ms)
                body_statuses.add(sent.result().status_code)
            target(float(delays.get(shape, 0)))

        search = given(SHAPES)(send_body)
        for shape in reversed(KNOWN_WORST_CASES):
            search = example(shape)(search)
        phases = Phase.explicit, Phase.generate, Phase.target
        options = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
        with httpx.Client(timeout=60, trust_env=False) as sender:
            settings(max_examples=120, phases=phases, **options)(search)()
        worst = sorted(delays, key=delays.get, reverse=True)[:5]
        return {
            "bodies": len(delays),
            "their statuses": body_statuses,
            "others' statuses": statuses,
            "others' max latency ms": {str(shape._replace(value=shape.value[:12])): delays[shape] for shape in worst},
            "peak MB": get_resident_mb(service.process.pid, "VmHWM"),
        }


def measure_idle_sockets(models, count=2000, core=None):
    """Open `count` sockets, of which half send nothing and half an incomplete request head."""
    with (
        start_loaded_service(models, 20, 10, core=core, command=MEMORY_LIMITED_COMMAND) as (_, service, bodies),
        ExitStack() as stack,
    ):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        idle = [stack.enter_context(socket.create_connection(("127.0.0.1", service.port))) for _ in range(count)]
        for connection in idle[::2]:
            connection.sendall(b"POST /v1/rank HTTP/1.1\r\n")

        def is_open(connection):
            with suppress(BlockingIOError):
                return bool(connection.recv(1, socket.MSG_DONTWAIT))
            return True

        statuses, max_latency_ms, opened = set(), 0, time.monotonic()
        while idle and time.monotonic() < opened + 30:
            probe_statuses, ms = _probe_service(service, bodies[0])
            statuses, max_latency_ms, idle = (
                statuses | probe_statuses,
                max(max_latency_ms, ms),
                list(filter(is_open, idle)),
            )
            time.sleep(0.1)
        return {
            "statuses": statuses,
            "max latency ms": max_latency_ms,
            "left open": len(idle),
            "seconds until all were closed": time.monotonic() - opened,
            "peak MB": get_resident_mb(service.process.pid, "VmHWM"),
        }
