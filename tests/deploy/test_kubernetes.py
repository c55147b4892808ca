"""The overlays, applied to a real API server, and a replay of their pods."""

import json
import re
import shutil
import sys
from base64 import b64decode
from contextlib import ExitStack

import httpx
import pytest

from harness.processes import run_cli, wait_until
from harness.synthetic_ad_log import SyntheticAdLog
from tests.deploy.cluster import start_api_server
from tests.deploy.containers import Container, create_volume
from tests.deploy.images import Image
from tests.deploy.tools import REPO, find_doc_block, run_tool

pytestmark = pytest.mark.deploy

# Run in a subprocess: obstore's worker threads would stay in this module's network namespace, and fail later tests.
UPLOAD_SCRIPT = """
import pathlib, sys
from dien_core.object_store import upload_file
upload_file(pathlib.Path(sys.argv[1]), sys.argv[2])
"""

WORKLOADS = "deployments,statefulsets,cronjobs"


@pytest.fixture(scope="module")
def cluster(network, tmp_path_factory):
    with start_api_server(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.create_crds("monitoring.coreos.com", "ServiceMonitor", "PrometheusRule")
        run_tool("sh", "-ec", find_doc_block("operations.md", "create secret generic dien \\"), env=cluster.env)
        yield cluster


def get_pod_templates(cluster):
    specs = {item["metadata"]["name"]: item["spec"] for item in cluster.get_resource(WORKLOADS)["items"]}
    return {name: spec.get("jobTemplate", {"spec": spec})["spec"]["template"] for name, spec in specs.items()}


def dry_run_pod(cluster, template):
    """Pod Security admission validates pods, not the workloads that create them."""
    spec, [container] = template["spec"], template["spec"]["containers"]
    unclaimed = {mount["name"] for mount in container["volumeMounts"]} - {v["name"] for v in spec.get("volumes", [])}
    # A StatefulSet's controller adds these, from its volumeClaimTemplates.
    claims = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in unclaimed]
    spec = spec | {"volumes": spec.get("volumes", []) + claims}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial", "namespace": "dien"}, "spec": spec}
    return cluster.run_kubectl("create", "--dry-run=server", "--filename", "-", stdin_json=pod, check=False)


@pytest.mark.parametrize("overlay", ["gpu", "cpu"])
def test_overlay_is_accepted_and_passes_restricted_pod_security(cluster, overlay):
    cluster.run_kubectl("apply", "--kustomize", f"k8s/{overlay}", "--validate=strict", "--warnings-as-errors")
    pods = get_pod_templates(cluster)
    assert pods.keys() == {"dien", "dien-collect", "dien-load", "dien-train", "redis"}
    for template in pods.values():
        assert dry_run_pod(cluster, template).stdout.startswith("pod/trial created")
    [serving] = pods["dien"]["spec"]["containers"]
    assert f"/dien-{overlay}:" in serving["image"]
    assert ("nvidia.com/gpu" in serving["resources"]["limits"]) == (overlay == "gpu")

    del serving["securityContext"]["capabilities"]
    assert 'violates PodSecurity "restricted' in dry_run_pod(cluster, pods["dien"]).stderr


def test_overlay_supports_monitoring_and_external_redis(cluster, tmp_path):
    for directory in ("k8s", "monitoring"):
        shutil.copytree(REPO / directory, tmp_path / directory)
    overlay = tmp_path / "k8s/cpu/kustomization.yaml"
    overlay.write_text(overlay.read_text().replace("  - ../redis\n  # ", "  "))
    applied = cluster.run_kubectl("apply", "--kustomize", overlay.parent, "--warnings-as-errors").stdout
    assert "prometheusrule" in applied and "redis" not in applied

    monitor, service = cluster.get_resource("servicemonitor/dien")["spec"], cluster.get_resource("service/dien")
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["metadata"]["labels"][monitor["jobLabel"]] == "dien"
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    assert json.loads(cluster.get_resource("configmap/dien-dashboard")["data"]["dien.json"])["uid"] == "dien"


def test_volumes_can_replace_object_store(cluster, tmp_path):
    overlay = shutil.copytree(REPO / "k8s", tmp_path / "k8s") / "cpu/kustomization.yaml"
    overlay.write_text(overlay.read_text().replace("# - ../volumes", "- ../volumes"))
    cluster.run_kubectl("apply", "--kustomize", overlay.parent, "--warnings-as-errors")
    models, logs = (cluster.get_resource("configmap/dien")["data"][name] for name in ("DIEN_MODEL", "DIEN_LOGS"))
    required_mounts = {"dien": {models}, "dien-collect": {logs}, "dien-load": {logs}, "dien-train": {models, logs}}
    for name, template in get_pod_templates(cluster).items():
        mounted = {mount["mountPath"] for mount in template["spec"]["containers"][0]["volumeMounts"]}
        assert required_mounts.get(name, set()) <= mounted and dry_run_pod(cluster, template).stdout.startswith(
            "pod/trial created"
        )


def test_documented_jobs_are_accepted(cluster):
    for block in ("create job first-load", "create job rollback"):
        run_tool("sh", "-ec", find_doc_block("operations.md", block), env=cluster.env)
    jobs = [job["spec"]["template"]["spec"]["containers"][0] for job in cluster.get_resource("jobs")["items"]]
    assert sorted(re.search("load|rollback|train", job["args"][0])[0] for job in jobs) == ["load", "rollback", "train"]


def read_secret(cluster, reference):
    return {
        key: b64decode(value).decode()
        for key, value in cluster.get_resource(f"secret/{reference['name']}")["data"].items()
    }


def create_container(name, template, cluster, images, directory):
    """Resolve the pod's command, environment, user and mounts as a kubelet would."""
    spec, [container] = template["spec"], template["spec"]["containers"]
    assert spec["enableServiceLinks"] is False and container["securityContext"]["readOnlyRootFilesystem"]
    target = re.search(r"/dien-(\w+):", container["image"])
    image, context = images[target[1]] if target else Image(), spec["securityContext"]
    user = f"{context['runAsUser']}:{context['runAsGroup']}" if "runAsUser" in context else image.user

    env = {}
    for part in container.get("envFrom", []):
        named = part.get("configMapRef")
        env |= (
            cluster.get_resource(f"configmap/{named['name']}")["data"]
            if named
            else read_secret(cluster, part["secretRef"])
        )
    for variable in container.get("env", []):
        match variable:
            case {"name": key, "valueFrom": {"secretKeyRef": reference}}:
                env[key] = read_secret(cluster, reference)[reference["key"]]
            case {"name": key, "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}}:
                env[key] = container["resources"]["limits"]["cpu"]
            case _:
                env[variable["name"]] = variable["value"]
    words = container.get("command", image.entrypoint) + container["args"]
    command = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word) for word in words]

    claims = {v["name"]: v.get("persistentVolumeClaim", {}).get("claimName") for v in spec.get("volumes", [])}
    mounts = []
    for mount in container["volumeMounts"]:
        source = create_volume(
            directory / (claims.get(mount["name"]) or f"{name}-{mount['name']}"), 0, context["fsGroup"], 0o2775
        )
        mounts.append((source, mount["mountPath"], mount.get("readOnly", False)))
    return Container(directory / name, image, command, env, user, mounts, context["fsGroup"])


def test_pods_load_train_rank_collect_retrain_and_drain(cluster, images, minio, tmp_path):
    cluster.run_kubectl("apply", "--kustomize", "k8s/cpu")
    (tmp_path / "store.env").write_text("".join(f"{name}={value}\n" for name, value in minio.env.items()))
    run_tool("sh", "-ec", find_doc_block("operations.md", "generic dien-store"), env=cluster.env, cwd=tmp_path)
    templates, ad_log = get_pod_templates(cluster), SyntheticAdLog(days=4, daily=4000)
    for name in ("events", "items"):
        ad_log.build_tables(2)[name].to_csv(path := tmp_path / f"{name}.csv", index=False)
        run_cli("-c", UPLOAD_SCRIPT, path, f"s3://dien/logs/{name}/initial.csv", command=[sys.executable])

    pods = {name: create_container(name, template, cluster, images, tmp_path) for name, template in templates.items()}
    [serving], [store] = templates["dien"]["spec"]["containers"], templates["redis"]["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in serving["ports"]}
    address = f"http://127.0.0.1:{ports[cluster.get_resource('service/dien')['spec']['ports'][0]['targetPort']]}"

    def run_probe(kind):
        call = serving[f"{kind}Probe"]["httpGet"]
        return httpx.get(f"http://127.0.0.1:{ports[call['port']]}{call['path']}", trust_env=False).is_success

    def post_rank(key):
        body = {"user_id": str(ad_log.build_tables(1)["events"].user_id.iloc[0]), "candidates": ["10", "11"]}
        return httpx.post(f"{address}/v1/rank", json=body, headers={"X-API-Key": key}, trust_env=False)

    with ExitStack() as running:
        redis, train = running.enter_context(pods["redis"]), running.enter_context(pods["dien-train"])
        redis.wait_until(lambda: redis.exec_succeeds(*store["readinessProbe"]["exec"]["command"]))
        assert not redis.exec_succeeds("env", "--unset=REDISCLI_AUTH", "redis-cli", "-e", "ping")
        for job in ("dien-collect", "dien-load"):
            running.enter_context(pods[job]).wait_for_success()
        published = train.wait_for_success()

        service = running.enter_context(pods["dien"])
        service.wait_until(lambda: run_probe("startup"))
        assert run_probe("readiness") and run_probe("liveness")
        assert post_rank("not-a-key").status_code == 401
        reply = post_rank(key := read_secret(cluster, {"name": "dien"})["DIEN_RANK_KEYS"]).json()
        assert reply["history_length"] > 0 and len(reply["scores"]) == 2 and reply["model_version"] in published

        with httpx.Client(
            headers={"X-API-Key": read_secret(cluster, {"name": "dien"})["DIEN_ADMIN_KEYS"]}, trust_env=False
        ) as admin:
            for name in ("events", "impressions"):
                rows = ad_log.build_tables(4)[name].drop(columns="slot", errors="ignore").to_dict("records")
                for first in range(0, len(rows), 2000):
                    admin.post(
                        f"{address}/v1/{name}", json={name: rows[first : first + 2000]}, timeout=60
                    ).raise_for_status()
        running.enter_context(pods["dien-collect"]).wait_for_success()
        retrained = running.enter_context(pods["dien-train"]).wait_for_success()
        assert "Read 16,000 impressions" in retrained and "Removed nothing" in retrained
        service.wait_until(lambda: post_rank(key).json()["calibrated"])

        service.terminate()
        wait_until(lambda: not run_probe("readiness"), 5)
        assert post_rank(key).is_success
        service.wait_for_success(templates["dien"]["spec"]["terminationGracePeriodSeconds"])
