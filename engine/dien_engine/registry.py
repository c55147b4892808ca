"""A directory of model versions, on disk or in an object store, and its deployment state."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from dien_core import object_store
from dien_core.errors import Command, Parameter, UserError
from dien_core.filesystem import acquire_file_lock, remove_path, remove_temp_files, write_atomically
from dien_core.lease import Lease
from dien_engine import remote_cache
from dien_engine.version import MANIFEST, MODEL, Version

DEPLOYMENT_FILE = "live.json"
_LOCK = ".lock"
_MAX_PREVIOUS_VERSIONS = 20

Name = Annotated[str, Field(pattern=r"^[^/\\]+$")]


class DeploymentState(BaseModel, frozen=True):
    format: Literal[1] = 1
    live: Name
    canary: Name | None = None
    canary_share: float = Field(0, ge=0, le=1)
    rolled_back: bool = False
    earlier: tuple[Name, ...] = ()  # the versions that were live before, oldest first


class ModelRegistry:
    """`location` may also be a single version, which is then always live."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.remote = object_store.is_url(text := os.fspath(location))
        self.location = text.rstrip("/") if self.remote else str(Path(text))
        # The local directory for a run's checkpoint and temporary files.
        self.path = remote_cache.get_cache_path("runs", self.location.encode()) if self.remote else Path(text)
        self.poll_seconds = 2.0 if self.remote else 0.25
        self._lease: Lease | None = None

    def __str__(self) -> str:
        return self.location

    def read_file(self, *parts: str) -> bytes | None:
        return object_store.read_bytes("/".join([self.location, *parts]))

    def list_versions(self) -> list[str]:
        """Return the version names, oldest first."""
        return [name for name in object_store.list_names(self.location) if name[0] != "." and self._is_version(name)]

    def _is_version(self, name: str) -> bool:
        return bool(self.read_file(name, MANIFEST)) if self.remote else (self.path / name / MANIFEST).exists()

    def require_deployment(self) -> DeploymentState:
        if deployment := self.get_deployment():
            return deployment
        if {MANIFEST, MODEL} & set(object_store.list_names(self.location)):
            return DeploymentState(live=".")
        if not (names := self.list_versions()):
            raise UserError(f"{self} holds no model. Give the output directory of ", Command("train", out=...), ".")
        raise UserError(
            f"{self}/{DEPLOYMENT_FILE} is missing or damaged. Name the live version with ",
            Command("promote", names[-1], models=self),
            ".",
        )

    def get_deployment(self) -> DeploymentState | None:
        """Return None if live.json is missing or invalid."""
        with suppress(ValidationError):
            return DeploymentState.model_validate_json(self.read_file(DEPLOYMENT_FILE) or b"")
        return None

    def open_version(self, name: str) -> Version:
        if self.remote:
            return remote_cache.download_version(self.location if name == "." else f"{self}/{name}")
        return Version.open(self.path / name)

    def open_live(self) -> Version:
        return self.open_version(self.require_deployment().live)

    def promote(self, name: str, canary_share: float | None = None, *, back: bool = False) -> None:
        """Make a version live, or a canary for `canary_share` of the users. An older version is a rollback."""
        if name not in (names := self.list_versions()):
            raise UserError(f"{self} has no version {name}. It has: {', '.join(names) or 'none'}.")
        self.open_version(name)
        if canary_share is not None:
            if name == (previous := self.require_deployment()).live:
                raise UserError(f"Version {name} is live, so it cannot be its own canary. Name another.")
            deployment = DeploymentState(**dict(previous) | {"canary": name, "canary_share": canary_share})
        else:
            previous = self.get_deployment() or DeploymentState(live=name)
            back = back or (name < previous.live and name != previous.canary)
            earlier = [version for version in (*previous.earlier, previous.live) if version in names and version < name]
            deployment = DeploymentState(live=name, rolled_back=back, earlier=tuple(earlier[-_MAX_PREVIOUS_VERSIONS:]))
        with object_store.open_for_write(f"{self}/{DEPLOYMENT_FILE}") as temp_path:
            temp_path.write_text(deployment.model_dump_json(exclude_none=True) + "\n")

    @contextmanager
    def lock_for_write(self) -> Iterator[Path]:
        """Lock the registry for one run, and yield a temporary path in which to build a version."""
        if self.read_file(MANIFEST):
            raise UserError(f"{self} is one version, and versions never change. Give its parent directory.")
        ancestor = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
            raise UserError(f"{ancestor} is not a writable directory. Choose another ", Parameter("out"), ".")
        with ExitStack() as stack:
            if ancestor != self.path:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, self.path)
            try:
                stack.enter_context(acquire_file_lock(self.path / _LOCK, wait=False))
                if self.remote:
                    self._lease = stack.enter_context(Lease(f"{self}/{_LOCK}"))
            except BlockingIOError:
                raise UserError(
                    f"Another run is writing to {self}. Wait for it, or choose another ", Parameter("out"), "."
                ) from None
            remove_temp_files(self.path)
            for name in object_store.list_names(self.location) if self.remote else ():
                if re.fullmatch(r"\d{8}-\d{6}-\w{4}", name) and not self._is_version(name):
                    object_store.delete_objects(f"{self}/{name}")
            stack.callback(remove_path, temp_path := self.path / f".{os.getpid()}-version")
            yield temp_path

    def add_version(self, version: Version) -> None:
        """Move `version` into the registry. In an object store, uploading the manifest commits it."""
        if not self.remote:
            with write_atomically(self.path / version.name) as temp_path:
                version.path.rename(temp_path)
            return
        for name in version.manifest.sha256:
            object_store.upload_file(version.path / name, f"{self}/{version.name}/{name}")
        if self._lease and not self._lease.try_renew():
            raise UserError(f"This run's lease on {self} expired and another run took it over. Nothing was published.")
        object_store.upload_file(version.path / MANIFEST, f"{self}/{version.name}/{MANIFEST}")

    def remove_version(self, name: str) -> None:
        if self.remote:
            object_store.delete_objects(f"{self}/{name}/{MANIFEST}")
            object_store.delete_objects(f"{self}/{name}")
        else:
            remove_path((self.path / name).rename(self.path / f".{os.getpid()}-{name}"))


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
