import os
from importlib.util import find_spec

import pytest

from dien_core import object_store
from tests.deploy.containers import enter_network_namespace
from tests.deploy.images import build_image
from tests.deploy.minio import Minio

# `make test` has no `deploy` extra, so it cannot import these tests.
collect_ignore_glob = [] if find_spec("playwright") else ["test_*.py", "playground"]


@pytest.fixture(scope="session")
def images():
    if os.geteuid():
        pytest.skip("the replay needs root, to create namespaces and switch to the containers' user ids")
    return {target: build_image(target) for target in ("cpu", "train")}


@pytest.fixture(scope="module")
def network(images):
    """Depends on `images`, because their build needs the host network to reach the package index."""
    with enter_network_namespace():
        yield


@pytest.fixture
def minio(tmp_path, monkeypatch):
    """A server with the bucket `dien`. The AWS_* variables of this process and its children point to it."""
    with Minio(tmp_path / "minio") as server:
        for name, value in (server.env | {"XDG_CACHE_HOME": str(tmp_path / "cache")}).items():
            monkeypatch.setenv(name, value)
        object_store.create_client.cache_clear()
        yield server
