"""The package as users install it: in a fresh environment, outside the checkout."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from zlib import crc32

import httpx
import pytest

from harness.processes import ServiceProcess, find_free_port, run_cli, wait_until
from harness.simulate import read_csv, write_csv
from harness.torch_files import copy_torch
from tests.support.python_docs import run_python_docs

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[2]


def run_pip(environment, *arguments):
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", environment / "bin/python"]
    subprocess.run([*command, *arguments], check=True, cwd=environment)
    # Numba's cache is keyed by mtime. Deriving that from the content keeps the kernels valid after a reinstall.
    for path in environment.glob("lib/*/site-packages/dien_*/**/*.py"):
        os.utime(path, (0, crc32(path.read_bytes()) % 10**9))


def create_environment(directory, *requirements, torch=False):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    if torch:
        copy_torch(next(directory.glob("lib/*/site-packages")))
    run_pip(directory, "install", "--no-compile", *requirements)
    return directory


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", directory, ROOT], check=True)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def train_environment(wheel, tmp_path_factory):
    directory = create_environment(tmp_path_factory.mktemp("train"), f"{wheel}[cpu,train]", "pandas", torch=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_CACHE_DIR", str(directory / "numba"))
        yield directory
    shutil.rmtree(directory)


@contextmanager
def run_demo(environment, directory, **variables):
    """Yield the demo's port and output once it is serving."""
    port, env = find_free_port(), os.environ | {"TMPDIR": str(directory)} | variables
    command, log_path = [environment / "bin/dien", "demo", "--port", str(port)], directory / "demo.log"
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, cwd=directory, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(lambda: process.poll() is not None or "curl" in log_path.read_text(), 600)
            output = log_path.read_text()
            assert "curl" in output
            first, second = (re.findall(r"\d\. (.*?) +0\.", part) for part in output.split("POST /v1/events"))
            assert "simulated" in output and first != second and sorted(first) == sorted(second)
            position_before, position_after = map(int, re.findall(r"is number (\d+) of", output))
            assert position_after < position_before
            assert re.findall(r"new offer (wins|loses)", output) == ["loses", "wins"]
            yield port, output
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0 and not list(directory.glob("dien-*"))


def test_wheel_runs_demo_and_readme_requests(train_environment, tmp_path):
    examples = re.findall(r"^curl (?:.*\\\n)*.*", (ROOT / "README.md").read_text(), re.MULTILINE)
    with run_demo(train_environment, tmp_path) as (port, output):
        assert "private redis-server" in output and len(examples) >= 2
        for example in examples:
            subprocess.run(["sh", "-c", example.replace(":8000", f":{port}") + " --fail"], check=True)


def test_wheel_runs_python_docs(train_environment, shop, redis_server, tmp_path):
    run_python_docs(train_environment / "bin/python", shop, redis_server, tmp_path)


def test_git_url_install_runs_demo_on_fakeredis_and_enforces_keys(train_environment, tmp_path):
    run_pip(train_environment, "uninstall", "--yes", "dien-ctr")
    run_pip(train_environment, "install", f"dien-ctr[cpu,train] @ git+file://localhost{ROOT}")  # old pips need a host
    with run_demo(train_environment, tmp_path, PATH="", DIEN_ADMIN_KEYS=(key := "admin-key-for-the-tests")) as (
        port,
        output,
    ):
        assert "fakeredis" in output
        url = f"http://127.0.0.1:{port}/v1/users/shopper-1"
        assert httpx.get(url, trust_env=False).status_code == 401
        assert httpx.get(url, headers={"X-API-Key": key}, trust_env=False).json()["events"]


def test_git_url_install_runs_python_docs(train_environment, shop, redis_server, tmp_path):
    run_python_docs(train_environment / "bin/python", shop, redis_server, tmp_path)


def test_readme_commands_run_verbatim(train_environment, shop, redis_server, tmp_path):
    for name in ("events.csv", "items.csv"):
        shutil.copy(shop / name, tmp_path)
    shutil.copy(shop / "events.csv", tmp_path / "pairs.csv")
    lines = re.findall(r"^dien (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    commands = {words[0]: words for words in (shlex.split(line, comments=True) for line in lines)}
    env, program = os.environ | {"DIEN_REDIS_URL": redis_server.url}, [train_environment / "bin/dien"]
    for name in ("train", "load", "score"):
        run_cli(*commands.pop(name), command=program, cwd=tmp_path, env=env)
    *_, models = commands.pop("serve")
    with ServiceProcess(tmp_path / models, redis_server.url, command=program) as service:
        assert service.rank("shopper-1", ["basic tent"])["history_length"] > 0
    assert set(commands) <= {"demo"}


def test_cpu_extra_loads_serves_and_scores_without_torch(wheel, shop, redis_server, tmp_path):
    environment = create_environment(tmp_path / "cpu", f"{wheel}[cpu]")
    assert not list(environment.glob("lib/*/site-packages/torch"))
    program, tables = [environment / "bin/dien"], ["--events", shop / "events.csv", "--items", shop / "items.csv"]
    run_cli("load", *tables, "--redis-url", redis_server.url, command=program)
    latest = max(read_csv(shop / "events.csv"), key=lambda row: int(row["timestamp"]))
    pair = latest["user_id"], latest["item_id"], int(latest["timestamp"]) + 600  # Redis has the counts of this time
    write_csv(tmp_path / "pairs.csv", "user_id,item_id,timestamp", [pair])
    pairs = ["--pairs", tmp_path / "pairs.csv", "--out", tmp_path / "scores.csv"]
    run_cli("score", "--model", shop / "models", *tables, *pairs, command=program)
    [row] = read_csv(tmp_path / "scores.csv")
    with ServiceProcess(shop / "models", redis_server.url, command=program) as service:
        ctrs = service.get_ctrs(row["user_id"], [row["item_id"]], timestamp=int(row["timestamp"]))
    assert ctrs[row["item_id"]] == pytest.approx(float(row["ctr"]), abs=1e-5)
    result = run_cli("train", *tables, "--out", tmp_path / "models", command=program, check=False)
    assert "`train` extra" in result.stderr and "Traceback" not in result.stderr
