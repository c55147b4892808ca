"""Headless Chromium, `dien demo` and two services."""

import shutil
import subprocess

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from harness.processes import DIEN, RedisServer, ServiceProcess, find_free_port, run_cli
from tests.deploy.playground.page import ADMIN, DESKTOP, RANKER

expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def browser():
    # Playwright turns off Chromium's own background traffic. DNS is disabled too, in case any remains.
    arguments = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)


@pytest.fixture
def size():
    return DESKTOP


@pytest.fixture
def page(browser, size):
    """Fails the test if the page throws, violates its CSP, executes user input or requests another host."""
    page, violations = browser.new_page(viewport=size, device_scale_factor=1.5), []
    page.on("pageerror", violations.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and violations.append(message.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or violations.append(request.url))
    page.expose_function("alert", violations.append)
    yield page
    page.close()
    assert violations == []


@pytest.fixture(scope="package")
def demo():
    """An HTTP client for `dien demo`. Its attribute `output` is the demo's standard output."""
    url = f"http://127.0.0.1:{(port := find_free_port())}"
    with subprocess.Popen([*DIEN, "demo", "--port", str(port)], stdout=subprocess.PIPE, text=True) as process:
        try:
            with httpx.Client(base_url=url, timeout=30, trust_env=False) as http:
                http.output = ""
                while "Serving on" not in http.output:
                    http.output += next(process.stdout)
                yield http
        finally:
            process.terminate()


@pytest.fixture(scope="package")
def service(ads):
    with RedisServer() as redis:
        run_cli("load", *ads.get_table_options(), "--event-fields", "action", "--redis-url", redis.url)
        with ServiceProcess(
            ads.directory / "models", redis.url, "--admin-keys", ADMIN, "--rank-keys", RANKER
        ) as service:
            service.http.headers["X-API-Key"] = ADMIN
            yield service


@pytest.fixture(scope="package")
def behaviour_service(shop):
    with RedisServer() as redis, ServiceProcess(shop / "models", redis.url) as service:
        yield service
