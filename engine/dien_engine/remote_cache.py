"""The local cache of model versions that are in an object store."""

import os
import time
from hashlib import sha256
from pathlib import Path

from dien_core import object_store
from dien_core.errors import Command, UserError
from dien_core.filesystem import acquire_file_lock, remove_path, remove_temp_files, write_atomically
from dien_engine.version import MANIFEST, Version

_RETAINED_VERSIONS = 4  # any other version is evicted once it has not been opened for a day


def get_cache_path(kind: str, key: bytes) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dien", kind, sha256(key).hexdigest()[:16])


def download_version(url: str) -> Version:
    """The engine memory-maps a version's files, so they must be on disk. Workers share one copy."""
    if not (manifest := object_store.read_bytes(f"{url}/{MANIFEST}")):
        raise UserError(
            f"{url} is an incomplete version: it has no {MANIFEST}. Select another with ", Command("promote"), "."
        )
    path = get_cache_path("versions", manifest)
    path.parent.mkdir(parents=True, exist_ok=True)
    with acquire_file_lock(path.parent / ".lock", wait=True):
        if not path.exists():
            remove_temp_files(path.parent)
            for old_path in sorted(path.parent.glob("[!.]*"), key=os.path.getmtime)[:-_RETAINED_VERSIONS]:
                if old_path.stat().st_mtime < time.time() - 86_400:
                    remove_path(old_path)
            with write_atomically(path) as temp_path:
                object_store.download_objects(url, temp_path)
        os.utime(path)
        try:
            return Version.open(path)
        except UserError as error:
            remove_path(path)
            parts = (part.replace(str(path), url) if isinstance(part, str) else part for part in error.parts)
            raise UserError(*parts) from error
