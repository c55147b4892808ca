"""Clients of the HTTP API. `base_client` has their shared logic."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from typing import Any, Self, cast

import httpx

from dien_ctr.base_client import BaseClient, Call, Id, Json, Ranking, Row, Timestamp, build_resource_path
from dien_ctr.errors import Error

__all__ = ["AsyncClient", "Client", "Ranking"]


def _build_http_options(url: str, key: str | None, timeout: float) -> Json:
    if not url.startswith(("http://", "https://")):
        raise Error("`url` must start with http:// or https://, as in http://127.0.0.1:8000.")
    is_loopback = httpx.URL(url).host in ("localhost", "127.0.0.1", "::1")  # bypasses HTTP proxies
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
    return {"base_url": url, "headers": headers, "timeout": timeout, "trust_env": not is_loopback}


class Client(BaseClient[httpx.Client]):
    """A transport error, 503 or 504 is retried `retries` times with backoff, and then raises `ServiceError`."""

    def __init__(self, url: str, key: str | None = None, *, timeout: float = 10, retries: int = 3) -> None:
        self._http, self._retries = httpx.Client(**_build_http_options(url, key, timeout)), max(retries, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def rank(
        self, user_id: Id | None, candidates: Iterable[Id | Row], *, context: Row | None = None, **options: Any
    ) -> Ranking:
        """`user_id` is None for a guest. `options` are other request fields, such as `effects`."""
        return self._run_call(self._rank(user_id, candidates, context, options))

    def shown(self, ranking: Ranking, ad_ids: Sequence[Id] | None = None) -> int:
        """Report impressions of `ad_ids`, in order of position. The default is every ad of `ranking`."""
        return self._run_call(self._report_impressions(ranking, ad_ids))

    def clicked(self, ranking: Ranking, ad_id: Id, timestamp: Timestamp | None = None) -> int:
        """Report a click at `timestamp`, by default now."""
        return self._run_call(self._report_outcome(ranking, ad_id, timestamp, converted=False))

    def converted(self, ranking: Ranking, ad_id: Id, timestamp: Timestamp | None = None) -> int:
        """Report a conversion at `timestamp`, by default now. It implies a click."""
        return self._run_call(self._report_outcome(ranking, ad_id, timestamp, converted=True))

    def add_impressions(self, impressions: Iterable[Row]) -> int:
        return self._run_call(self._post_rows("impressions", impressions))

    def add_events(self, events: Iterable[Row]) -> int:
        return self._run_call(self._post_rows("events", events))

    def put_items(self, items: Iterable[Row]) -> int:
        return self._run_call(self._post_rows("items", items))

    def get_item(self, item_id: Id) -> Json:
        return self._run_call(self._request("GET", build_resource_path("items", item_id)))

    def delete_item(self, item_id: Id) -> None:
        self._run_call(self._request("DELETE", build_resource_path("items", item_id)))

    def put_user(self, user_id: Id, features: Row) -> None:
        self._run_call(self._request("PUT", build_resource_path("users", user_id), {"features": features}))

    def get_user(self, user_id: Id) -> Json:
        return self._run_call(self._request("GET", build_resource_path("users", user_id)))

    def delete_user(self, user_id: Id) -> None:
        self._run_call(self._request("DELETE", build_resource_path("users", user_id)))

    def model(self) -> Json:
        return self._run_call(self._request("GET", "/v1/model"))

    def _run_call[T](self, call: Call[T]) -> T:
        response: httpx.Response | httpx.TransportError | None = None
        while True:
            try:
                if isinstance(step := call.send(response), httpx.Request):
                    response = self._http.send(step)
                else:
                    time.sleep(step)
            except httpx.TransportError as error:
                response = error
            except StopIteration as end:
                return cast(T, end.value)


class AsyncClient(BaseClient[httpx.AsyncClient]):
    """`Client`, for asyncio."""

    def __init__(self, url: str, key: str | None = None, *, timeout: float = 10, retries: int = 3) -> None:
        self._http, self._retries = httpx.AsyncClient(**_build_http_options(url, key, timeout)), max(retries, 0)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._http.aclose()

    async def rank(
        self, user_id: Id | None, candidates: Iterable[Id | Row], *, context: Row | None = None, **options: Any
    ) -> Ranking:
        return await self._run_call(self._rank(user_id, candidates, context, options))

    async def shown(self, ranking: Ranking, ad_ids: Sequence[Id] | None = None) -> int:
        return await self._run_call(self._report_impressions(ranking, ad_ids))

    async def clicked(self, ranking: Ranking, ad_id: Id, timestamp: Timestamp | None = None) -> int:
        return await self._run_call(self._report_outcome(ranking, ad_id, timestamp, converted=False))

    async def converted(self, ranking: Ranking, ad_id: Id, timestamp: Timestamp | None = None) -> int:
        return await self._run_call(self._report_outcome(ranking, ad_id, timestamp, converted=True))

    async def add_impressions(self, impressions: Iterable[Row]) -> int:
        return await self._run_call(self._post_rows("impressions", impressions))

    async def add_events(self, events: Iterable[Row]) -> int:
        return await self._run_call(self._post_rows("events", events))

    async def put_items(self, items: Iterable[Row]) -> int:
        return await self._run_call(self._post_rows("items", items))

    async def get_item(self, item_id: Id) -> Json:
        return await self._run_call(self._request("GET", build_resource_path("items", item_id)))

    async def delete_item(self, item_id: Id) -> None:
        await self._run_call(self._request("DELETE", build_resource_path("items", item_id)))

    async def put_user(self, user_id: Id, features: Row) -> None:
        await self._run_call(self._request("PUT", build_resource_path("users", user_id), {"features": features}))

    async def get_user(self, user_id: Id) -> Json:
        return await self._run_call(self._request("GET", build_resource_path("users", user_id)))

    async def delete_user(self, user_id: Id) -> None:
        await self._run_call(self._request("DELETE", build_resource_path("users", user_id)))

    async def model(self) -> Json:
        return await self._run_call(self._request("GET", "/v1/model"))

    async def _run_call[T](self, call: Call[T]) -> T:
        response: httpx.Response | httpx.TransportError | None = None
        while True:
            try:
                if isinstance(step := call.send(response), httpx.Request):
                    response = await self._http.send(step)
                else:
                    await asyncio.sleep(step)
            except httpx.TransportError as error:
                response = error
            except StopIteration as end:
                return cast(T, end.value)
