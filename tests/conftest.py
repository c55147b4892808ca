"""Two small trained models, shared by all tests: a shop's from behaviours, and an ad log's with every feature."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from dien_cli.demo.shop import write_shop
from dien_core.filesystem import acquire_file_lock, remove_path
from harness.processes import RedisServer
from harness.simulate import simulate_ads
from tests.support.cli import run_cli

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """`build_once(name, build)` returns `build(directory)`, computed once for all xdist workers.

    DIEN_TEST_CACHE names a directory that keeps the results between runs.
    """
    base = tmp_path_factory.getbasetemp()
    root = Path(os.environ.get("DIEN_TEST_CACHE") or (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base))
    root.mkdir(parents=True, exist_ok=True)

    def get_or_build(name, build):
        result_path, directory = root / f"{name}.pickle", root / name
        with acquire_file_lock(root / f"{name}.lock", wait=True):
            if not result_path.exists():
                remove_path(directory)
                directory.mkdir()
                result_path.write_bytes(pickle.dumps(build(directory)))
        return pickle.loads(result_path.read_bytes())

    return get_or_build


@pytest.fixture(scope="session")
def shop(build_once):
    """A read-only directory with events.csv, items.csv and models/."""

    def train(directory):
        sources = write_shop(directory)
        tables = "--events", sources.events, "--items", sources.items
        run_cli("train", *tables, "--epochs", 1, "--out", directory / "models")
        return directory

    return build_once("shop", train)


@pytest.fixture(scope="session")
def ads(build_once):
    """An `AdLog`, with a calibrated model in its directory's models/."""

    def train(directory):
        log = simulate_ads(directory, users=1500, items=150, impressions=60_000, base_logit=-2.5)
        run_cli("train", *log.get_training_options(), "--max-history", 20, "--epochs", 2, "--out", directory / "models")
        return log

    return build_once("ads", train)


@pytest.fixture
def models(shop, tmp_path):
    """A writable copy of the shop's model registry."""
    return shutil.copytree(shop / "models", tmp_path / "models")


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server
