"""Every connection that the rendered manifests imply, checked against their NetworkPolicies."""

import re
import shutil
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
import yaml

from tests.deploy.tools import REPO, find_doc_block, run_tool

pytestmark = pytest.mark.deploy


class Pod(NamedTuple):
    labels: dict
    namespace_labels: dict
    containers: tuple = ()


# A caller or a Prometheus in another namespace, which the docs tell the operator to label.
CLIENT = Pod({"app": "client"}, dict(re.findall(r"`(dien-client)=(\w+)`", (REPO / "docs/operations.md").read_text())))


def match_selector(selector, labels):
    operators = {
        "In": lambda rule: labels.get(rule["key"]) in rule["values"],
        "NotIn": lambda rule: labels.get(rule["key"]) not in rule["values"],
    }
    rules = selector.get("matchExpressions", [])
    return selector.get("matchLabels", {}).items() <= labels.items() and all(operators[r["operator"]](r) for r in rules)


class Manifests:
    def __init__(self, overlay):
        self.resources = list(yaml.safe_load_all(run_tool("kubectl", "kustomize", overlay).stdout))
        [namespace] = self.get_resources("Namespace").values()
        self.namespace_labels = namespace["metadata"]["labels"]
        self.pods = {}
        for resource in self.resources:
            spec = resource.get("spec", {})
            if template := spec.get("jobTemplate", {"spec": spec})["spec"].get("template"):
                pod = Pod(template["metadata"]["labels"], self.namespace_labels, template["spec"]["containers"])
                self.pods[resource["metadata"]["name"]] = pod

    def get_resources(self, kind):
        return {resource["metadata"]["name"]: resource for resource in self.resources if resource["kind"] == kind}

    def list_settings(self, container):
        """Yield the container's arguments and environment values. Secrets have the values that the docs give."""
        secret_command = find_doc_block("operations.md", "create secret generic dien \\")
        secrets = {"dien": dict(re.findall(r'--from-literal (\w+)="(.*)"', secret_command)), "dien-store": {}}
        yield from container.get("command", []) + container.get("args", [])
        for source in container.get("envFrom", []):
            if "secretRef" in source:
                yield from secrets[source["secretRef"]["name"]].values()
            else:
                yield from self.get_resources("ConfigMap")[source["configMapRef"]["name"]]["data"].values()
        for variable in container.get("env", []):
            reference = variable.get("valueFrom", {}).get("secretKeyRef")
            yield secrets[reference["name"]][reference["key"]] if reference else variable.get("value", "")

    def list_connections(self):
        """Return (source name, destination name, container port) for each URL of a Service, and each scrape."""
        services, service_calls = self.get_resources("Service"), []
        for name, pod in self.pods.items():
            settings = " ".join(value for container in pod.containers for value in self.list_settings(container))
            for url in map(urlsplit, re.findall(r"(?:redis|http)s?://\S+", settings)):
                service_calls.append((name, services[url.hostname.partition(".")[0]], url.port))
        for monitor in self.get_resources("ServiceMonitor").values():
            for service in services.values():
                if match_selector(monitor["spec"]["selector"], service["metadata"].get("labels", {})):
                    service_calls += [
                        ("client", service, endpoint["port"]) for endpoint in monitor["spec"]["endpoints"]
                    ]

        connections = set()
        for source, service, port in service_calls:
            [entry] = [entry for entry in service["spec"]["ports"] if port in (entry["name"], entry["port"])]
            for name, pod in self.pods.items():
                if service["spec"]["selector"].items() <= pod.labels.items():
                    connections.add((source, name, resolve_port(pod, entry.get("targetPort", entry["port"]))))
        return connections

    def is_allowed(self, source_name, destination_name, port):
        source, destination = self.pods.get(source_name, CLIENT), self.pods[destination_name]
        policies = [policy["spec"] for policy in self.get_resources("NetworkPolicy").values()]
        assert all(policy["policyTypes"] == ["Ingress"] for policy in policies), "egress rules are not evaluated"
        applicable = [policy for policy in policies if match_selector(policy["podSelector"], destination.labels)]
        return not applicable or any(
            port in [resolve_port(destination, entry["port"]) for entry in rule["ports"]]
            and any(self.match_peer(peer, source) for peer in rule["from"])
            for policy in applicable
            for rule in policy.get("ingress", [])
        )

    def match_peer(self, peer, pod):
        assert peer.keys() <= {"podSelector", "namespaceSelector"}
        if "namespaceSelector" in peer:
            in_namespace = match_selector(peer["namespaceSelector"], pod.namespace_labels)
        else:
            in_namespace = pod.namespace_labels == self.namespace_labels
        return in_namespace and match_selector(peer.get("podSelector", {}), pod.labels)

    def list_blocked_connections(self):
        return sorted(connection for connection in self.list_connections() if not self.is_allowed(*connection))


def resolve_port(pod, port):
    ports = {entry["name"]: entry["containerPort"] for container in pod.containers for entry in container["ports"]}
    return ports[port] if isinstance(port, str) else port


@pytest.fixture(params=["cpu", "gpu"])
def overlay(request, tmp_path):
    """A copy of an overlay, with every optional component enabled."""
    for directory in ("k8s", "monitoring"):
        shutil.copytree(REPO / directory, tmp_path / directory)
    path = tmp_path / "k8s" / request.param / "kustomization.yaml"
    path.write_text(path.read_text().replace("# - ../", "- ../"))
    return path.parent


def test_policies_allow_every_connection(overlay):
    manifests = Manifests(overlay)
    assert manifests.list_blocked_connections() == []
    redis_connections = {(name, "redis", 6379) for name in ("dien", "dien-collect", "dien-load")}
    assert manifests.list_connections() == redis_connections | {("client", "dien", 8000)}


def test_redis_policy_blocks_all_other_pods(overlay):
    manifests = Manifests(overlay)
    allowed = {name for name in [*manifests.pods, "client"] if manifests.is_allowed(name, "redis", 6379)}
    assert allowed == {source for source, destination, _ in manifests.list_connections() if destination == "redis"}


def test_pod_missing_from_policy_is_detected(overlay):
    path = overlay.parent / "redis/redis.yaml"
    path.write_text(path.read_text().replace("dien-collect, ", ""))
    assert Manifests(overlay).list_blocked_connections() == [("dien-collect", "redis", 6379)]
