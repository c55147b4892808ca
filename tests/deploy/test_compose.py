"""docker-compose.yml, replayed: from the demo job to a ranking, with Prometheus scraping the service under load."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import httpx
import pytest
import yaml

import dien_ctr
from harness.processes import wait_until
from tests.deploy.containers import Container, create_volume
from tests.deploy.images import Image, parse_stages
from tests.deploy.tools import REPO, run_tool

pytestmark = pytest.mark.deploy

DASHBOARD = json.loads((REPO / "monitoring/grafana/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
RANK = {"user_id": "shopper-1", "candidates": ["classic tent", "classic helmet"]}


@pytest.fixture(scope="module")
def services():
    no_keys = {"DIEN_RANK_KEYS": "", "DIEN_ADMIN_KEYS": ""}
    config = run_tool("docker-compose", "--profile", "gpu", "config", "--format", "json", env=no_keys)
    assert config.stderr == ""
    return json.loads(config.stdout)["services"]


class Stack(ExitStack):
    def __init__(self, services, images, directory):
        super().__init__()
        self.services, self.images, self.directory, self.running = services, images, directory, {}

    def start_service(self, name, **env):
        service = self.services[name]
        image = self.images[service["build"]["target"]] if "build" in service else Image()
        user = service.get("user", image.user)
        mounts = [
            (create_volume(self.directory / name / "tmp", 0, 0, 0o1777), target_path.partition(":")[0], False)
            for target_path in service["tmpfs"]
        ]
        for mount in service["volumes"]:
            source, target_path = mount["source"], mount["target"]
            if mount["type"] == "volume":  # a new volume inherits the owner of the image's directory
                owner = int(user.partition(":")[0])
                if image.root:
                    owner = path.stat().st_uid if (path := image.root / target_path[1:]).exists() else 0
                source = create_volume(self.directory / "volumes" / source, owner, owner)
            mounts.append((source, target_path, mount.get("read_only", False)))
        command = (service.get("entrypoint") or image.entrypoint) + (service.get("command") or image.cmd)
        command, env = [word.replace("$$", "$") for word in command], service.get("environment", {}) | env
        container = Container(self.directory / name, image, command, env, user, mounts)
        self.running[name] = self.enter_context(container)
        if "healthcheck" in service:
            container.wait_until(lambda: container.exec_succeeds(*service["healthcheck"]["test"][1:]))
        return container

    def start_with_dependencies(self, name):
        for dependency, options in self.services[name].get("depends_on", {}).items():
            container = self.running.get(dependency) or self.start_with_dependencies(dependency)
            if options["condition"] == "service_completed_successfully":
                container.wait_for_success()
        return self.start_service(name)

    def create_client(self, name):
        [port] = self.services[name]["ports"]
        return self.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port['target']}", trust_env=False))


@pytest.fixture(scope="module")
def stack(services, images, network, tmp_path_factory):
    with Stack(services, images, tmp_path_factory.mktemp("compose")) as stack:
        stack.start_with_dependencies("prometheus")
        stack.start_with_dependencies("dien")
        yield stack


@pytest.fixture(scope="module")
def prometheus(stack):
    """A function that queries Prometheus's API, after several scrapes of the service under a mixed load."""
    service, client, stop_event = stack.create_client("dien"), stack.create_client("prometheus"), Event()

    def query_api(path, **parameters):
        reply = client.get(f"/api/v1/{path}", params=parameters)
        assert reply.is_success, (parameters, reply.text)
        return reply.json()["data"]

    def generate_load(shopper):
        user = {"user_id": f"shopper-{shopper}"}
        calls = [
            ("rank", RANK | user, 200),
            ("rank", {"user_id": "nobody", "candidates": ["no such ad"]}, 200),
            ("rank", RANK | {"candidates": RANK["candidates"] * 500, "timeout_ms": 0.001}, 504),
            ("events", {"events": [user | {"item_id": "basic easel"}]}, 200),
        ]
        while not stop_event.wait(0.01):
            ranking = service.post("/v1/rank", json=RANK | user).json()
            impression_fields = (
                user | {name: ranking[name] for name in ("timestamp", "model_version")} | {"cvr": 0.5, "bid": 0.2}
            )
            rows = [
                impression_fields | {"item_id": score["ad_id"], "ctr": score["ctr"], "clicked": top, "converted": top}
                for top, score in zip((True, False), ranking["scores"], strict=True)
            ]
            assert service.post("/v1/impressions", json={"impressions": rows}).is_success
            for path, body, status in calls:
                assert service.post(f"/v1/{path}", json=body).status_code == status

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(generate_load, shopper) for shopper in range(2, 6)]
        try:
            scraped = "changes(dien_conversions_total[1m]) >= 2"
            wait_until(lambda: query_api("query", query=scraped)["result"] or time.sleep(0.5), 60)
        finally:
            stop_event.set()
        for future in loads:
            future.result()
    return query_api


def test_services_are_hardened_and_publish_ports_on_loopback_only(services):
    for service in services.values():
        assert service["read_only"] and service["cap_drop"] == ["ALL"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert "image" in service or service["build"]["target"] in parse_stages()


def test_grafana_provisions_dashboard_and_prometheus_datasource(services):
    files = {mount["target"]: REPO / mount["source"] for mount in services["grafana"]["volumes"]}
    [source] = yaml.safe_load(files["/etc/grafana/provisioning/datasources/dien.yaml"].read_text())["datasources"]
    [provider] = yaml.safe_load(files["/etc/grafana/provisioning/dashboards/dien.yaml"].read_text())["providers"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    assert json.loads(files[f"{provider['options']['path']}/dien.json"].read_text()) == DASHBOARD


def test_stack_ranks_with_loaded_history_and_serves_playground(stack):
    service = stack.create_client("dien")
    reply = service.post("/v1/rank", json=RANK).json()
    assert reply["history_length"] > 0 and reply["unknown_ads"] == [] and len(reply["scores"]) == 2
    assert service.get("/playground.js").is_success


def test_demo_job_does_not_retrain_on_second_start(stack):
    assert stack.start_service("demo").wait_for_success(10) == ""


def test_every_dashboard_query_returns_data(prometheus):
    assert QUERIES
    for query in QUERIES:
        results = prometheus("query", query=query.replace("$__rate_interval", "1m"))["result"]
        assert any(result["value"][1] != "NaN" for result in results), query


def test_alert_rules_load_and_select_exported_series(stack, prometheus):
    rules = [rule for group in prometheus("rules")["groups"] for rule in group["rules"]]
    assert len(rules) == (REPO / "monitoring/alerts.yaml").read_text().count("- alert:")
    text = " ".join(rule["query"] for rule in rules)
    source = "".join(file.read_text() for file in (REPO / "service").rglob("*.py"))
    exposition = stack.create_client("dien").get("/metrics").text
    for name, matchers in re.findall(r"(\w+)\{(.*?)\}", text):
        series = prometheus("series", **{"match[]": f'{name}{{job="dien"}}'})
        assert series or f"# TYPE {name} " in exposition, name  # a labelled counter starts with no series
        assert 'job="dien"' in matchers, name
        for label, value in re.findall(r'\b(?!job)(\w+)!?="(.*?)"', matchers):
            # A failure that this load did not cause has no series yet.
            assert value in {labels[label] for labels in series} or f'"{value}"' in source, (name, label)


def test_stack_collects_posted_rows_and_retrains_on_them(stack):
    service, logs = stack.create_client("dien"), stack.directory / "volumes/logs"
    first, now = service.post("/v1/rank", json=RANK).json()["model_version"], int(time.time() * 1000)
    events = [{"user_id": f"new-{n}", "item_id": "novelty", "timestamp": now - n * 3_600_000} for n in range(50)]
    impressions = [event | {"clicked": True} for event in events]
    assert service.post("/v1/events", json={"events": events}).is_success
    assert service.post("/v1/impressions", json={"impressions": impressions}).is_success
    collect = stack.start_service("collect", COLLECT_SECONDS="1")
    collect.wait_until(lambda: all(any(logs.glob(f"{kind}/[!.]*.parquet")) for kind in ("events", "impressions")))
    collect.__exit__()
    train = stack.start_service("train", TRAIN_SECONDS="1")
    train.wait_until(lambda: "Removed nothing" in train.read_log(), 600)
    train.__exit__()
    assert "is live" in train.read_log(), train.read_log()
    wait_until(lambda: service.post("/v1/rank", json=RANK).json()["model_version"] != first)
    assert "novelty" in dien_ctr.Model(stack.directory / "volumes/models").item_embeddings()[0]


def test_histories_persist_across_redis_restart(stack):
    service = stack.create_client("dien")
    assert service.post("/v1/events", json={"events": [{"user_id": "kept", "item_id": "basic tent"}]}).is_success
    stack.running["redis"].__exit__()
    stack.start_service("redis")
    wait_until(lambda: service.get("/v1/users/kept").is_success)
    assert [event["item_id"] for event in service.get("/v1/users/kept").json()["events"]] == ["basic tent"]
