"""Invalid input gives one error message that names the cause, and leaves no partial output."""

import pytest

from dien_engine.registry import ModelRegistry
from dien_engine.runtime import has_cuda
from dien_engine.version import MODEL
from dien_store import keys
from harness.processes import ServiceProcess, find_free_port
from tests.support.cli import run_cli

HEADER = "user_id,item_id,timestamp\n"


def run_cli_expecting_error(*arguments):
    result = run_cli(*arguments, check=False, timeout=120)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    [message] = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    return message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("user_id,item_id\nu,a\n", "timestamp"),
        (HEADER, "no rows"),
        ("", "no rows"),
        (HEADER + "u,a,1700000000\nv,b,1700000000\n", "too short"),
        (HEADER + "u,a,1700000000\nv,a,1700000001\n", "fewer than two items"),
    ],
)
def test_train_rejects_an_unusable_log(tmp_path, text, cause):
    (tmp_path / "events.csv").write_text(text)
    assert cause in run_cli_expecting_error("train", "--events", tmp_path / "events.csv", "--out", tmp_path / "models")
    assert not (tmp_path / "models").exists()


def test_train_rejects_invalid_settings(shop, tmp_path):
    train = ["train", "--events", shop / "events.csv", "--out", tmp_path / "models"]
    (tmp_path / "c.toml").write_text("hiden_size = 4")
    assert "hiden_size = 4: there is no such setting" in run_cli_expecting_error(
        *train, "--config", tmp_path / "c.toml"
    )
    assert "epochs = 0" in run_cli_expecting_error(*train, "--epochs", 0)
    assert "--impressions" in run_cli_expecting_error(*train, "--context", "slot")
    assert "not a writable directory" in run_cli_expecting_error(*train, "--out", tmp_path / "c.toml" / "models")
    assert "not a checkpoint" in run_cli_expecting_error("export", tmp_path / "c.toml", "--out", tmp_path / "models")
    assert not (tmp_path / "models").exists()


def test_commands_reject_a_corrupt_or_missing_model(shop, models, redis_server, tmp_path):
    version = ModelRegistry(models).open_live()
    (version.path / MODEL).write_bytes(b"half")
    score = ["--events", shop / "events.csv", "--pairs", shop / "events.csv", "--out", tmp_path / "scores.csv"]
    serve = ["--redis-url", redis_server.url, "--port", find_free_port()]
    for command in (["score", *score], ["serve", *serve], ["serve", *serve, "--workers", 2], ["promote", version.name]):
        assert "model.onnx does not match its checksum" in run_cli_expecting_error(*command, "--model", models)
    assert "holds no model" in run_cli_expecting_error("serve", *serve, "--model", tmp_path / "nothing")
    assert version.name in run_cli_expecting_error("promote", "v9", "--model", models)
    assert not (tmp_path / "scores.csv").exists() and redis_server.client.dbsize() == 0


def test_redis_connection_error_omits_the_password(shop):
    port = find_free_port()
    for command in (["load", "--events", shop / "events.csv"], ["serve", "--model", shop / "models", "--port", 0]):
        message = run_cli_expecting_error(*command, "--redis-url", f"redis://:hunter2@127.0.0.1:{port}")
        assert f"Cannot reach Redis at 127.0.0.1:{port}" in message and "hunter2" not in message
        assert "not a Redis URL" in run_cli_expecting_error(*command, "--redis-url", "localhost:6379")


def test_load_writes_nothing_when_any_table_is_invalid(shop, redis_server, tmp_path):
    load = ["load", "--redis-url", redis_server.url, "--items", shop / "items.csv", "--events", tmp_path / "e.csv"]
    (tmp_path / "e.csv").write_text(HEADER + "u,basic tent,1700000000\nv,basic tent,soon\n")
    assert "soon" in run_cli_expecting_error(*load)
    (tmp_path / "e.csv").write_text(HEADER + "u,basic tent,1700000000\nv,basic tent,2200-01-01\n")
    assert "future" in run_cli_expecting_error(*load)
    assert redis_server.client.dbsize() == 0


def test_serve_rejects_a_model_whose_max_history_exceeds_the_history_cap(shop, redis_server):
    load = ["load", "--events", shop / "events.csv", "--redis-url", redis_server.url, "--history-cap"]
    run_cli(*load, 10)
    message = run_cli_expecting_error("serve", "--model", shop / "models", "--redis-url", redis_server.url, "--port", 0)
    assert "keeps only 10" in message and "--history-cap 100" in message
    run_cli(*load, 100)
    assert keys.CAP in run_cli_expecting_error(*load, 10)
    with ServiceProcess(shop / "models", redis_server.url) as served:
        assert "in use" in run_cli_expecting_error("serve", "--model", shop / "models", "--port", served.port)
        bid = served.http.post("/v1/rank", json={"user_id": "u", "candidates": [{"ad_id": "a", "bid": 1}]})
        assert bid.status_code == 422 and "calibrated" in bid.json()["detail"]


def test_serve_rejects_events_loaded_without_the_event_fields(ads, redis_server):
    load = ["load", *ads.get_table_options(), "--redis-url", redis_server.url]
    run_cli(*load)
    serve = ["serve", "--model", ads.directory / "models", "--redis-url", redis_server.url, "--port", 0]
    assert "--event-fields action" in run_cli_expecting_error(*serve)
    assert "--change-fields" in run_cli_expecting_error(*load, "--event-fields", "action")


def test_load_rejects_a_redis_eviction_policy(shop, redis_server):
    redis_server.client.config_set("maxmemory", "1gb", "maxmemory-policy", "volatile-lru")
    assert "noeviction" in run_cli_expecting_error(
        "load", "--events", shop / "events.csv", "--redis-url", redis_server.url
    )


@pytest.mark.skipif(has_cuda(), reason="this machine may have a GPU")
def test_device_cuda_fails_without_a_gpu(shop, redis_server, tmp_path):
    serve = ["serve", "--model", shop / "models", "--redis-url", redis_server.url, "--port", 0]
    assert "no CUDA provider" in run_cli_expecting_error(*serve, "--device", "cuda")


def test_serve_on_a_public_host_requires_valid_keys(shop):
    assert "--open" in run_cli_expecting_error("serve", "--model", shop / "models", "--host", "0.0.0.0")
    message = run_cli_expecting_error("serve", "--model", shop / "models", "--admin-keys", "short")
    assert "16 characters" in message and "short" not in message
