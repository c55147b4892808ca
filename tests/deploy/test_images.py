"""The Dockerfile and its locks."""

import tomllib

import pytest
from packaging.requirements import Requirement

from tests.deploy.containers import Container, create_volume
from tests.deploy.tools import REPO, run_tool

pytestmark = pytest.mark.deploy


def test_dockerfile_passes_hadolint():
    assert run_tool("hadolint", "--failure-threshold", "style", "Dockerfile").stdout == ""


@pytest.mark.parametrize(("lock", "extras"), [("cpu", ["cpu"]), ("gpu", ["gpu"]), ("train", ["cpu", "train"])])
def test_lock_satisfies_pyproject_and_has_torch_only_for_training(lock, extras):
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    pins = dict(line.split("==") for line in (REPO / "locks" / f"{lock}.txt").read_text().splitlines())
    requirements = project["dependencies"] + [
        line for extra in (*extras, "store") for line in project["optional-dependencies"][extra]
    ]
    for requirement in map(Requirement, requirements):
        pin = pins.get(requirement.name)
        assert pin and pin in requirement.specifier, f"run `make locks` for {requirement}"
    assert len(pins.keys() & {"onnxruntime", "onnxruntime-gpu"}) == 1
    assert pins["torch"].endswith("+cpu") if lock == "train" else "torch" not in pins


def test_only_training_image_has_torch(images, tmp_path):
    for target, image in images.items():
        container = Container(tmp_path, image, [], {}, image.user, [])
        assert container.exec_succeeds("pip", "show", "dien-ctr")
        assert container.exec_succeeds("pip", "show", "torch") == (target == "train")


def test_images_resolve_legacy_time_zones_without_system_database(images, tmp_path):
    for image in images.values():
        container = Container(tmp_path, image, [], {"PYTHONTZPATH": ""}, image.user, [])
        assert container.exec_succeeds("python", "-c", "import zoneinfo; zoneinfo.ZoneInfo('US/Eastern')")


def test_serving_image_does_not_start_without_keys(images, network, tmp_path):
    image, mounts = images["cpu"], [(create_volume(tmp_path / "tmp", 0, 0, 0o1777), "/tmp", False)]
    with (
        Container(tmp_path, image, image.entrypoint + image.cmd, {}, image.user, mounts) as container,
        pytest.raises(AssertionError, match="Set DIEN_RANK_KEYS"),
    ):
        container.wait_for_success()
