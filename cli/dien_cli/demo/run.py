"""Train, load and serve the simulated shop, and run the tour against it."""

import asyncio
import os
import signal
import socket
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from typing import cast

import uvloop
from fastapi import FastAPI

import dien_ctr
from dien_cli.demo.private_redis import start_private_redis
from dien_cli.demo.shop import PRODUCTS, write_shop
from dien_cli.demo.tour import run_tour
from dien_core.errors import validate_options
from dien_core.progress import console
from dien_ctr.loading import load_tables
from dien_model.data.logs import Sources
from dien_service.service import start_service
from dien_service.settings import Settings
from dien_service.web.playground import Demo
from dien_service.web.server import bind_socket, create_http_server
from dien_store.store import Store
from dien_tables import ReadOptions

PLAYGROUND = Demo(
    users=[f"shopper-{n}" for n in range(1, 21)],
    ads=[f"classic {name}" for names in PRODUCTS.values() for name in names[:2]],
)


def run_demo(port: int) -> None:
    rank_keys, admin_keys = os.environ.get("DIEN_RANK_KEYS", ""), os.environ.get("DIEN_ADMIN_KEYS", "")
    # Keys that are set are enforced, and then the tour needs an admin key.
    tour_key = token_hex() if f"{rank_keys}{admin_keys}".strip(", ") else ""
    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # clean up as on Ctrl-C
        signal.signal(signal_number, signal.default_int_handler)
    with TemporaryDirectory(prefix="dien-demo-") as temp_directory:
        directory = Path(temp_directory)
        keys = {"rank_keys": rank_keys, "admin_keys": f"{admin_keys},{tour_key}"}
        settings = validate_options(Settings, {"model": directory / "models", "port": port, "drain_seconds": 0} | keys)
        with bind_socket(settings) as listener:
            console.print("This shop, its shoppers and their clicks are simulated.")
            shop = write_shop(directory, with_ads=True)
            dien_ctr.train(
                events=shop.events, items=shop.items, impressions=shop.impressions, out=settings.model, epochs=1
            )
            uvloop.run(_serve_shop(settings, shop, directory, listener, tour_key))


async def _serve_shop(settings: Settings, shop: Sources, directory: Path, listener: socket.socket, key: str) -> None:
    async with start_private_redis(directory) as connection:
        store = Store(connection)
        await load_tables(store, shop, ReadOptions())
        async with start_service(settings, store) as service:
            server = create_http_server(service)
            cast(FastAPI, server.config.app).state.demo = PLAYGROUND
            listener.listen()
            await asyncio.gather(
                server.serve([listener]), asyncio.to_thread(run_tour, settings.host, listener.getsockname()[1], key)
            )
