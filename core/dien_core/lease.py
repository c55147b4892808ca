"""A lock in an object store. Every write to it is conditional, so two processes never both acquire it."""

import time
from contextlib import suppress
from secrets import token_hex
from threading import Event, Lock, Thread
from typing import Self

from dien_core import object_store

RENEW_SECONDS = 2.0  # Google Cloud Storage allows one write a second to an object
EXPIRY_SECONDS = 30.0


class Lease:
    """The owner rewrites the object periodically. One that is unchanged for EXPIRY_SECONDS may be taken over.

    Entering raises BlockingIOError if another process holds the lease.
    """

    def __init__(self, url: str) -> None:
        self._url, self._owner = url, token_hex(8).encode()
        self._released, self._renewal_lock = Event(), Lock()
        self._renewal_thread = Thread(target=self._renew_until_released, daemon=True)

    def __enter__(self) -> Self:
        first = current = object_store.read_versioned(self._url)
        deadline = time.monotonic() + EXPIRY_SECONDS
        while current and current == first and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            current = object_store.read_versioned(self._url)
        if current not in (first, None) or not self._write_token(current):
            raise BlockingIOError
        self._renewal_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewal_thread.join()
        with suppress(object_store.ObjectStoreError):
            if self.try_renew():  # there is no conditional delete, but a lease that was just renewed cannot expire
                object_store.delete_objects(self._url)

    def try_renew(self) -> bool:
        """Return False if another process has taken the lease over."""
        with self._renewal_lock:
            current = object_store.read_versioned(self._url)
            return current is not None and current.content.startswith(self._owner) and self._write_token(current)

    def _write_token(self, expected: object_store.VersionedObject | None) -> bool:
        return object_store.compare_and_swap(self._url, expected, self._owner + token_hex(8).encode())

    def _renew_until_released(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(object_store.ObjectStoreError):  # training continues through an outage
                self.try_renew()
