"""Files on disk or in an object store. A location is a path, or a URL such as s3://bucket/models."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import TYPE_CHECKING, Any, NamedTuple

from dien_core.errors import UserError
from dien_core.filesystem import write_atomically

if TYPE_CHECKING:
    from obstore import UpdateVersion
    from obstore.store import ObjectStore

_ENV_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_URL = re.compile(r"(?P<scheme>\w+)://(?P<bucket>[^/]*)/*(?P<key>.*?)/*")
# allow_http only takes effect when the endpoint URL starts with http://.
_CLIENT_DEFAULTS = {"allow_http": "true", "connect_timeout": "5s", "read_timeout": "30s", "timeout": "1d"}
_CLIENT_OPTIONS = (
    *_CLIENT_DEFAULTS,
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "allow_invalid_certificates"),
    *("http1_only", "http2_only", "pool_idle_timeout", "pool_max_idle_per_host", "user_agent"),
)
_BULK_BYTES = 64 << 10
_CONCURRENT_PARTS = 4  # of 5 MiB each


class ObjectStoreError(UserError):
    """The object store is unreachable, or rejected a request."""


class VersionedObject(NamedTuple):
    content: bytes
    version: "UpdateVersion"


def is_url(location: str) -> bool:
    return bool(_URL.fullmatch(location))


@cache
def create_client(scheme: str, bucket: str, bulk_upload: bool) -> "ObjectStore":
    from obstore.store import from_url

    # Passing client_options discards those that obstore reads from the environment, so merge them here.
    variables = {name: os.environ.get(_ENV_PREFIXES[scheme] + name.upper()) for name in _CLIENT_OPTIONS}
    options: Any = _CLIENT_DEFAULTS | {name: value for name, value in variables.items() if value}
    if bulk_upload:  # read_timeout keeps running while a request body is sent, so it bounds the time for one part
        options["read_timeout"] = "1h"
    retry_timeout = timedelta(seconds=240 if bulk_upload else 20)
    return from_url(
        f"{scheme}://{bucket}", client_options=options, retry_config={"max_retries": 5, "retry_timeout": retry_timeout}
    )


@contextmanager
def _open_url(url: str, bulk_upload: bool = False) -> Iterator[tuple["ObjectStore", str]]:
    """Yield the bucket's client and the object key. obstore's exceptions become ObjectStoreError."""
    parts = _URL.fullmatch(url)
    if not parts or parts["scheme"] not in _ENV_PREFIXES or not re.fullmatch(r"[\w.-]+", parts["bucket"]):
        prefixes = ", ".join(f"{scheme}://BUCKET" for scheme in _ENV_PREFIXES)
        raise UserError(f"A URL must start with one of {prefixes}. Or give a path.")
    try:
        from obstore.exceptions import BaseError
    except ModuleNotFoundError:
        raise UserError(f'{url} needs the `store` extra: pip install ".[store]"') from None
    try:
        yield create_client(parts["scheme"], parts["bucket"], bulk_upload), re.sub("/+", "/", parts["key"])
    except (BaseError, ValueError) as error:
        # Omit durations and request ids, so that repeated errors of one outage can be deduplicated in the log.
        causes = re.findall(r"(?:<Code>|status code: |HTTP error: )([\w ]+)", line := str(error).split("\n\n")[0])
        cause = causes[-1] if causes else line
        raise ObjectStoreError(
            f"Cannot use {url}: {cause.strip()}. Check that the store is up and has this bucket, and the credentials "
            "and endpoint in the environment."
        ) from error


def read_bytes(location: str) -> bytes | None:
    """Return None if the file does not exist."""
    if is_url(location):
        return stored.content if (stored := read_versioned(location)) else None
    try:
        return Path(location).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_versioned(url: str) -> VersionedObject | None:
    """Return None if the object does not exist."""
    try:
        with _open_url(url) as (store, key):
            metadata = (response := store.get(key)).meta
            version: UpdateVersion = {"e_tag": metadata["e_tag"] or "", "version": metadata["version"] or ""}
            return VersionedObject(bytes(response.bytes()), version)
    except FileNotFoundError:
        return None


def compare_and_swap(url: str, expected: VersionedObject | None, content: bytes) -> bool:
    """Write `content` only if the object is still `expected`, or absent for None. Return whether it was written."""
    with _open_url(url) as (store, key):
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        try:
            store.put(key, content, mode=expected.version if expected else "create")
        except (AlreadyExistsError, PreconditionError, FileNotFoundError):
            return read_bytes(url) == content  # a retry after a lost response conflicts with its own write
    return True


def list_names(location: str) -> list[str]:
    """Return the names of a directory's direct children, or [] if it does not exist."""
    if not is_url(location):
        return sorted(child.name for child in Path(location).glob("*"))
    with _open_url(location) as (store, key):
        listing = store.list_with_delimiter(key)
    paths = [*listing["common_prefixes"], *(file["path"] for file in listing["objects"])]
    return sorted(path.rpartition("/")[2] for path in paths if path != key)


def upload_file(file: Path, url: str) -> None:
    with _open_url(url, bulk_upload=file.stat().st_size > _BULK_BYTES) as (store, key):
        store.put(key, file, max_concurrency=_CONCURRENT_PARTS)


@contextmanager
def open_for_write(location: str) -> Iterator[Path]:
    """Yield a temporary local path, and publish its file at `location` atomically."""
    if is_url(location):
        with TemporaryDirectory(prefix="dien-") as directory:
            yield (temp_path := Path(directory, location.rpartition("/")[2]))
            upload_file(temp_path, location)
    else:
        Path(location).parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(Path(location)) as temp_path:
            yield temp_path


def delete_objects(url: str) -> None:
    """Delete one object, or all objects under a prefix."""
    with _open_url(url) as (store, key):
        store.delete([file["path"] for file in store.list(key).collect()] or [key])


def download_objects(url: str, directory: Path) -> str:
    """Copy an object, a prefix or a glob's matches into `directory`. Return the equivalent local path or glob."""
    with _open_url(url) as (store, key):
        prefix = re.split(r"[*?\[]", key)[0].rpartition("/")[0] if re.search(r"[*?\[]", key) else key
        pattern, start = key.replace("**/", "*"), len(prefix) + bool(prefix)
        # Web consoles create an empty object as a directory marker.
        paths = [file["path"] for file in store.list(prefix).collect() if file["size"] and file["path"] != prefix]
        if prefix != key:
            paths = [path for path in paths if fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")]
        elif not paths:
            paths, start = [key], key.rfind("/") + 1
        for path in paths:
            (local_path := directory / path[start:]).parent.mkdir(parents=True, exist_ok=True)
            chunks = store.get(path).stream()
            with local_path.open("wb") as file:
                file.writelines(chunks)
    return str(directory / key[start:])


def fetch_to_local(source: str, scratch: Path) -> str:
    """Return a local path or glob for `source`. A URL is downloaded into a new directory under `scratch`."""
    if not is_url(source):
        return source
    try:
        return download_objects(source, Path(mkdtemp(dir=scratch)))
    except FileNotFoundError:
        raise UserError(f"{source}: no such file. Give a file, a directory of parts, or a glob in quotes.") from None
