"""Containers, replayed as plain processes: the same command, environment, user, mounts and ports."""

import ctypes
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.processes import wait_until
from tests.deploy.images import SYSTEM
from tests.deploy.tools import TOOLS

_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1
_HOSTS = "127.0.0.1 localhost dien redis prometheus\n"


@contextmanager
def enter_network_namespace():
    """Move this thread and its future children into a new network namespace with only a loopback interface."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as original_namespace:
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            with socket.socket() as handle:
                fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            yield
        finally:
            assert libc.setns(original_namespace.fileno(), _CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())


def create_volume(directory, uid, gid, mode=0o755):
    if not directory.exists():
        directory.mkdir(parents=True)
        os.chown(directory, uid, gid)
        directory.chmod(mode)
    return directory


class Container:
    """The root filesystem is read-only. `mounts` is a list of (host path, container path, is_read_only)."""

    def __init__(self, scratch, image, command, env, user, mounts, group=None):
        uid, gid = user.split(":")
        assert uid != "0", "the container would run as root"
        scratch.mkdir(parents=True, exist_ok=True)
        (scratch / "hosts").write_text(_HOSTS)
        if image.root:
            image_mounts = [(path, f"/{path.name}", True) for path in image.root.iterdir() if any(path.iterdir())]
            # An image's containers share their Numba cache, so that the suite compiles each kernel once.
            numba_cache = create_volume(image.root.with_suffix(".numba"), 0, 0, 0o777)
            mounts = [*image_mounts, *mounts]
            if any(target == "/tmp" for _, target, _ in mounts):
                mounts.append((numba_cache, image.env["NUMBA_CACHE_DIR"], False))
        self._log, self._info, self._command = scratch / "log", scratch / "info", command
        self._bwrap_arguments = [
            *(part for *paths, read_only in mounts for part in ("--ro-bind" if read_only else "--bind", *paths)),
            *(*SYSTEM, "--ro-bind", scratch / "hosts", "/etc/hosts", "--remount-ro", "/", "--chdir", "/", "--clearenv"),
            *(part for pair in (image.env | env).items() for part in ("--setenv", *pair)),
            *("--die-with-parent", "setpriv", "--reuid", uid, "--regid", gid, "--groups", str(group or gid)),
            *("--no-new-privs", "--inh-caps", "-all", "--bounding-set", "-all", "--pdeathsig", "keep"),
        ]

    def __enter__(self):
        with self._log.open("w") as log, self._info.open("w") as info:
            command = [TOOLS / "bin/bwrap", "--info-fd", str(info.fileno()), *self._bwrap_arguments, *self._command]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, pass_fds=[info.fileno()], process_group=0)
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def exec_succeeds(self, *command):
        """Run `command` as `docker exec` would, and return whether it exits with 0."""
        return not subprocess.run(
            [TOOLS / "bin/bwrap", *self._bwrap_arguments, *command], capture_output=True
        ).returncode

    def read_log(self):
        return self._log.read_text()

    def wait_until(self, predicate, timeout_s=300):
        def check_predicate():
            time.sleep(1)  # leaves the CPU to the starting container
            assert self.process.poll() is None, self.read_log()
            return predicate()

        wait_until(check_predicate, timeout_s)

    def terminate(self):
        os.kill(json.loads(self._info.read_text())["child-pid"], signal.SIGTERM)

    def wait_for_success(self, timeout_s=400):
        assert self.process.wait(timeout_s) == 0, self.read_log()
        return self.read_log()
