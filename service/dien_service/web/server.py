"""One worker on uvicorn."""

import gc
import logging
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import uvicorn
from threadpoolctl import threadpool_limits

from dien_core.errors import UserError
from dien_engine.devices import Opener, open_verified_backend
from dien_service.scheduling.admission import Admission
from dien_service.service import Service, start_service
from dien_service.settings import Settings
from dien_service.web.app import create_app
from dien_service.web.connections import HttpProtocol
from dien_store.connection import connect
from dien_store.store import Store

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
GRACE_SECONDS = 15
LISTENER_COPIES = 16

log = logging.getLogger(__name__)


def bind_socket(settings: Settings, reuse_port: bool = False) -> socket.socket:
    """The socket accepts nothing until uvicorn listens on it, once the model is warm."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, reuse_port)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise UserError(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. Choose another --host or --port."
        ) from error
    return listener


def duplicate_listener(listener: socket.socket) -> list[socket.socket]:
    """Duplicate the socket, as the event loop accepts one connection per socket per iteration.

    With a single socket, a saturated worker leaves new connections in the backlog for seconds.
    """
    return [listener, *(listener.dup() for _ in range(LISTENER_COPIES - 1))]


def create_http_server(service: Service) -> uvicorn.Server:
    app = create_app(service)
    admission = Admission(service.batcher.has_capacity, service.settings.max_queue_ms / 1000)
    scope = {"type": "http", "asgi": {"version": "3.0", "spec_version": "2.4"}, "root_path": "", "app": app}
    config = uvicorn.Config(
        app,
        http=cast(Any, partial(HttpProtocol, app.middleware_stack or app, scope, admission)),
        lifespan="off",
        ws="none",
        log_config=None,
        server_header=False,
        timeout_lame_duck=service.settings.drain_seconds,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    server = uvicorn.Server(config)
    service.stopping = lambda: server.should_exit
    # Once it has drained, uvicorn raises the signal again, which would end the process before Redis is closed.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, server.handle_exit)
    gc.freeze()  # start-up objects are permanent, so collections need not scan them
    return server


async def run_worker(
    settings: Settings,
    listener: socket.socket,
    opener: Opener = open_verified_backend,
    on_started: Callable[[Service], None] = lambda _: None,
) -> None:
    threadpool_limits(1, "blas")  # idle BLAS threads would busy-wait on the other workers' cores
    async with (
        connect(settings.redis_url, settings.redis_timeout_ms / 1000) as connection,
        start_service(settings, Store(connection), opener) as service,
    ):
        server = create_http_server(service)
        log.info("Serving on http://%s:%d", *listener.getsockname()[:2])
        on_started(service)
        await server.serve(duplicate_listener(listener))
    log.info("Stopped.")
