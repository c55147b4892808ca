"""`dien serve`: one worker, or several that share the port and optionally an engine process."""

import logging
import multiprocessing
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Listener, wait
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Event
from tempfile import TemporaryDirectory
from threading import Thread

import uvloop

from dien_core.errors import UserError
from dien_engine.cost_model import BATCH_LIMITS
from dien_engine.devices import open_verified_backend, prefer_faster_device, resolve_device
from dien_engine.registry import ModelRegistry
from dien_engine.remote import EngineClient, EngineServer
from dien_model.config import Config
from dien_service.monitoring import metrics
from dien_service.monitoring.logs import configure_json_logging
from dien_service.service import Service
from dien_service.settings import Settings
from dien_service.web.server import STOP_SIGNALS, bind_socket, run_worker
from dien_store.connection import connect
from dien_store.store import Store

_spawn = multiprocessing.get_context("spawn")

log = logging.getLogger(__name__)


def _start_daemon_thread(task: Callable[[], object]) -> None:
    Thread(target=task, daemon=True).start()


def _signal_on_parent_exit(signal_number: signal.Signals) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal_number)


def _exit_when_unhealthy(service: Service) -> None:
    """A liveness probe reaches only one of several workers, so an unhealthy one stops the whole service."""
    while service.batcher.healthy or service.stopping():
        time.sleep(1)
    log.error("The engine is dead or hung.")
    os._exit(1)


def _run_worker_process(settings: Settings, engine_address: str | None) -> None:
    def start_watchdog(service: Service) -> None:
        _start_daemon_thread(partial(_exit_when_unhealthy, service))

    _start_daemon_thread(partial(_signal_on_parent_exit, signal.SIGTERM))
    configure_json_logging()
    opener = partial(EngineClient, engine_address) if engine_address else open_verified_backend
    try:
        uvloop.run(run_worker(settings, bind_socket(settings, reuse_port=True), opener, start_watchdog))
    except UserError as error:
        log.error("%s", error)
        sys.exit(1)


def _run_engine_process(address: str, device: str, listening: Event) -> None:
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)  # the workers need it while they drain
    _start_daemon_thread(partial(_signal_on_parent_exit, signal.SIGKILL))
    configure_json_logging()
    server = EngineServer(Listener(address, backlog=1024), BATCH_LIMITS[device])
    listening.set()
    try:
        server.serve()
    except Exception:
        log.exception("The engine failed.")
        sys.exit(1)


def _start_engine(address: str, device: str) -> BaseProcess:
    engine = _spawn.Process(target=_run_engine_process, args=[address, device, listening := _spawn.Event()])
    engine.start()
    while engine.is_alive() and not listening.wait(0.1):
        pass
    return engine


async def _check_redis(settings: Settings, config: Config) -> None:
    async with connect(settings.redis_url, settings.redis_timeout_ms / 1000) as connection:
        await Store(connection).contents.require(config.max_history, config.event_fields)


def _supervise_workers(settings: Settings, config: Config) -> None:
    """SO_REUSEPORT distributes connections over the workers. When one process exits, all are stopped."""
    # Report configuration errors once here, not once per worker.
    uvloop.run(_check_redis(settings, config))
    device = resolve_device(settings.device)
    shared = settings.engine == "shared" or (settings.engine, device) == ("auto", "cuda")
    with TemporaryDirectory(prefix="dien-") as directory:
        address = f"{directory}/engine" if shared else None
        engines = [_start_engine(address, device)] if address else []
        os.environ[metrics.MULTIPROCESS_DIRECTORY] = directory  # after the engine starts, to exclude its gauges
        workers = [
            _spawn.Process(target=_run_worker_process, args=[settings, address]) for _ in range(settings.workers)
        ]

        def stop_workers(*_: object) -> None:
            for worker in workers:
                worker.terminate()

        for worker in workers:
            worker.start()
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, stop_workers)
        wait([process.sentinel for process in (*workers, *engines)])
        failed = any(wait([engine.sentinel], 0) for engine in engines)
        stop_workers()
        for worker in workers:
            worker.join()
        for engine in engines:
            engine.kill()
            engine.join()
    if failed or any(worker.exitcode not in (0, -signal.SIGTERM) for worker in workers):
        raise UserError("A process of the service failed, so all have stopped. Its log is above.")


def serve(settings: Settings) -> None:
    configure_json_logging()
    with suppress(ValueError):  # idle sockets alone can exhaust the usual soft limit of 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with bind_socket(settings) as listener:
        config = ModelRegistry(settings.model).open_live().manifest.config
        settings = settings.model_copy(update={"device": prefer_faster_device(settings.device, config)})
        if settings.workers == 1:
            return uvloop.run(run_worker(settings, listener))
        port = listener.getsockname()[1]
    return _supervise_workers(settings.model_copy(update={"port": port}), config)
