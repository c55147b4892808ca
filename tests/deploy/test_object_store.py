"""Models and tables at s3:// URLs, against MinIO."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from random import Random
from tempfile import mkdtemp
from threading import Barrier

import pytest

import dien_ctr
from dien_core import lease, object_store
from dien_core.errors import UserError
from dien_engine.registry import DEPLOYMENT_FILE, ModelRegistry
from harness.processes import ServiceProcess, run_cli, wait_until
from tests.deploy.minio import ThrottlingProxy

pytestmark = pytest.mark.deploy

MODELS, LOGS = "s3://dien/models", "s3://dien/logs"
LOCK = f"{MODELS}/.lock"
SETTINGS = {"logs": LOGS, "out": MODELS, "model": "mean", "epochs": 1}
KILL_DURING_UPLOAD = f"""
import os, dien_ctr
from dien_core import object_store
upload_file = object_store.upload_file
object_store.upload_file = lambda file, url: os.kill(os.getpid(), 9) if "schema.json" in url else upload_file(file, url)
dien_ctr.train(**{SETTINGS})
"""


def put_object(url, text):
    with object_store.open_for_write(url) as temp_path:
        temp_path.write_text(text)


def set_client_env(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    object_store.create_client.cache_clear()


def test_registry_survives_killed_upload_and_outage(minio, shop, redis_server, monkeypatch, capsys):
    for name in ("events", "items"):
        object_store.upload_file(shop / f"{name}.csv", f"{LOGS}/{name}/initial.csv")
    first = dien_ctr.train(**SETTINGS).version
    dien_ctr.load(logs=LOGS, redis_url=redis_server.url)
    with ServiceProcess(MODELS, redis_server.url) as service:

        def get_served_version():
            return service.rank("shopper-1", ["basic tent"], timeout_ms=30_000)["model_version"]

        assert subprocess.run([sys.executable, "-c", KILL_DURING_UPLOAD], capture_output=True).returncode == -9
        [incomplete] = set(object_store.list_names(MODELS)) - {first, DEPLOYMENT_FILE, ".lock"}
        assert ModelRegistry(MODELS).list_versions() == [first] and get_served_version() == first
        with pytest.raises(dien_ctr.Error, match="has no version"):
            dien_ctr.promote(incomplete, MODELS)

        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1)
        second = dien_ctr.train(**SETTINGS).version
        assert "Resuming" in capsys.readouterr().err and object_store.list_names(MODELS) == [
            first,
            second,
            DEPLOYMENT_FILE,
        ]
        wait_until(lambda: get_served_version() == second)

        minio.__exit__()
        wait_until(lambda: service.get_metric("dien_model_loads_total", outcome="rejected"), 60)
        assert get_served_version() == second and service.http.get("/readyz").is_success
        assert f"Cannot use {MODELS}" in run_cli("rollback", "--model", MODELS, check=False).stderr
        minio.start()
        assert dien_ctr.rollback(MODELS) == first
        wait_until(lambda: get_served_version() == first)

    dien_ctr.promote(second, MODELS)
    assert dien_ctr.prune(MODELS, keep=1) == [first] and object_store.list_names(MODELS) == [second, DEPLOYMENT_FILE]
    assert [version.verdict.compared_with for version in dien_ctr.versions(f"{MODELS}/{second}")] == [first]


def test_report_reads_collected_logs_from_bucket(minio, shop, redis_server, tmp_path):
    dien_ctr.load(redis_url=redis_server.url)
    dien_ctr.collect(out=LOGS, redis_url=redis_server.url)
    now_ms = int(time.time() * 1000)
    with ServiceProcess(shop / "models", redis_server.url) as service:
        for version in ("v1", "v2"):
            fields = {"item_id": "basic tent", "timestamp": now_ms, "model_version": version, "ctr": 0.25}
            rows = [fields | {"user_id": f"{version}-{index}", "clicked": index < 50} for index in range(200)]
            service.http.post("/v1/impressions", json={"impressions": rows}).raise_for_status()
            dien_ctr.collect(out=LOGS, redis_url=redis_server.url)
    run_cli("report", "--impressions", f"{LOGS}/impressions", "--json", path := tmp_path / "report.json")
    report = json.loads(path.read_text())
    totals = {(name, version["impressions"], version["clicks"]) for name, version in report["versions"].items()}
    assert totals == {("v1", 200, 50), ("v2", 200, 50)}


def test_throttled_upload_of_100_mb_outlasts_read_timeout(minio, monkeypatch, tmp_path):
    (file := tmp_path / "model.onnx").write_bytes(content := Random(0).randbytes(100_000_000))
    # A part takes at least twice the read timeout, as four of 5 MiB share the link.
    with ThrottlingProxy(minio.port, bytes_per_second=20e6) as proxy, monkeypatch.context() as patch:
        set_client_env(patch, AWS_ENDPOINT_URL=proxy.url, AWS_READ_TIMEOUT="500ms")
        object_store.upload_file(file, f"{MODELS}/model.onnx")
        assert proxy.uploaded_bytes < 1.01 * len(content)  # no part was retried
    object_store.create_client.cache_clear()
    assert object_store.read_bytes(f"{MODELS}/model.onnx") == content


def test_client_uses_proxy_from_environment(minio, monkeypatch):
    with ThrottlingProxy(minio.port) as proxy:
        set_client_env(monkeypatch, AWS_PROXY_URL=proxy.url)
        put_object(f"{LOGS}/file.txt", "x" * 10_000)
        assert proxy.uploaded_bytes > 10_000 and object_store.list_names(LOGS) == ["file.txt"]


@pytest.mark.parametrize("expired_lease", [False, True])
def test_exactly_one_of_ten_concurrent_runs_acquires_lease(minio, monkeypatch, expired_lease):
    if expired_lease:
        put_object(LOCK, "token of a killed run")
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 5)
    barrier = Barrier(10, timeout=90)

    def try_acquire(_):
        with ExitStack() as stack:
            barrier.wait()
            try:
                return bool(stack.enter_context(lease.Lease(LOCK)))
            except BlockingIOError:
                return False
            finally:
                barrier.wait()  # the winner holds the lease until all ten have tried

    delays_s = cycle([0.7, 0.05, 0.3, 0.05, 1.2, 0.05])
    with ThrottlingProxy(minio.port, put_delays_s=delays_s) as proxy, ThreadPoolExecutor(10) as pool:
        set_client_env(monkeypatch, AWS_ENDPOINT_URL=proxy.url)
        assert sum(pool.map(try_acquire, range(10))) == 1
        assert object_store.list_names(MODELS) == []


def test_run_on_another_machine_is_rejected_while_lease_is_renewed(minio, monkeypatch, tmp_path):
    with ModelRegistry(MODELS).lock_for_write():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other-machine"))
        with pytest.raises(UserError, match="Another run"), ModelRegistry(MODELS).lock_for_write():
            pass
    assert object_store.list_names(MODELS) == []


def test_run_that_lost_its_lease_neither_publishes_nor_overwrites_it(minio, shop):
    registry = ModelRegistry(MODELS)
    with registry.lock_for_write():
        put_object(LOCK, "token of the new owner")
        with pytest.raises(UserError, match="another run took it over"):
            registry.add_version(ModelRegistry(shop / "models").open_live())
    assert registry.list_versions() == [] and object_store.read_bytes(LOCK) == b"token of the new owner"


def test_fetch_downloads_file_prefix_or_glob(minio, tmp_path, monkeypatch):
    for key in ("e/day=1/a.csv", "e/day=2/b c.csv", "e/c.txt", "else.csv"):
        put_object(f"{LOGS}/{key}", "text")

    def fetch_names(key):
        object_store.fetch_to_local(f"{LOGS}/{key}", directory := Path(mkdtemp(dir=tmp_path)))
        return sorted(file.name for file in directory.rglob("*") if file.is_file())

    assert fetch_names("e") == fetch_names("e/") == ["a.csv", "b c.csv", "c.txt"]
    assert fetch_names("e/**/*.csv") == fetch_names("e/day=*") == ["a.csv", "b c.csv"]
    assert Path(object_store.fetch_to_local(f"{LOGS}/else.csv", tmp_path)).read_text() == "text"
    for url, cause in (
        (f"{LOGS}/el", "no such file"),
        ("s3://missing/e", "NoSuchBucket"),
        ("ftp://x/e", "s3://BUCKET"),
    ):
        with pytest.raises(UserError, match=cause):
            object_store.fetch_to_local(url, tmp_path)

    set_client_env(monkeypatch, AWS_SECRET_ACCESS_KEY="wrong")
    with pytest.raises(dien_ctr.Error, match=r"SignatureDoesNotMatch.*credentials"):
        dien_ctr.Model(MODELS)
