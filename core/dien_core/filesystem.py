"""Atomic writes and file locks. After a crash, a path has its old or its new content."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary sibling path for a file or a directory, then fsync it and rename it to `path`."""
    temp_path = path.with_name(f".{os.getpid()}-{path.name}")
    try:
        yield temp_path
        for written in (*temp_path.glob("*"), temp_path):
            _fsync_path(written)
        temp_path.replace(path)
        _fsync_path(path.parent)
    finally:
        remove_path(temp_path)


def remove_path(path: Path) -> None:
    if path.is_dir():
        rmtree(path)
    path.unlink(missing_ok=True)


def remove_temp_files(directory: Path) -> None:
    """Remove the temporary files of killed processes. The caller must hold the lock of `directory`."""
    for path in directory.glob(".*"):
        if re.fullmatch(r"\.\d+-.+", path.name):
            remove_path(path)


@contextmanager
def acquire_file_lock(path: Path, wait: bool) -> Iterator[None]:
    """Hold an exclusive flock. If `wait` is False and the lock is held, raise BlockingIOError."""
    while True:
        with path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if os.fstat(file.fileno()).st_nlink:  # otherwise the previous holder has just unlinked the file
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
