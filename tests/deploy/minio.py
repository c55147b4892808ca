"""A real S3 server on loopback, and a proxy that slows requests to it."""

import socket
import subprocess
import time
from contextlib import suppress
from secrets import token_hex
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Lock, Thread

import httpx

from harness.processes import find_free_port, wait_until
from tests.deploy.tools import TOOLS


class Minio:
    def __init__(self, directory):
        self.directory, self.port = directory, find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        (directory / "data/dien").mkdir(parents=True)
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": token_hex(),
            # With keys set, the client does not query a metadata service. If it ever does, it reaches only MinIO.
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": f"http://{self.address}",
        }

    def start(self):
        env = {
            "HOME": str(self.directory),
            "MINIO_ROOT_USER": self.env["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"],
            **dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off"),
        }
        command = [TOOLS / "bin/minio", "server", "--quiet", "--address", self.address, self.directory / "data"]
        self.process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
        wait_until(lambda: httpx.get(f"http://{self.address}/minio/health/cluster", trust_env=False).is_success, 90)
        return self

    __enter__ = start

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class ThrottlingProxy(ThreadingTCPServer):
    """Limits the total upload bandwidth to `bytes_per_second`, and delays each PUT by the next of `put_delays_s`."""

    daemon_threads, request_queue_size = True, 64

    def __init__(self, target_port, bytes_per_second=float("inf"), put_delays_s=()):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.target_port, self.bytes_per_second, self.put_delays_s = target_port, bytes_per_second, iter(put_delays_s)
        self.link_lock, self.uploaded_bytes = Lock(), 0
        Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _ProxyHandler(BaseRequestHandler):
    def handle(self):
        proxy = self.server
        with suppress(OSError), socket.create_connection(("127.0.0.1", proxy.target_port)) as upstream:
            Thread(target=self._relay_responses, args=[upstream], daemon=True).start()
            while data := self.request.recv(1 << 18):
                if data.startswith(b"PUT "):
                    time.sleep(next(proxy.put_delays_s, 0))
                with proxy.link_lock:
                    proxy.uploaded_bytes += len(data)
                    time.sleep(len(data) / proxy.bytes_per_second)
                upstream.sendall(data)

    def _relay_responses(self, upstream):
        with suppress(OSError):
            while data := upstream.recv(1 << 18):
                self.request.sendall(data)
        # Also after a reset, which MinIO sends when it rejects a PUT before reading its body.
        with suppress(OSError):
            self.request.shutdown(socket.SHUT_RDWR)
