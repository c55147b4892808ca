"""The options of `dien serve`. The command line and the DIEN_* variables are both generated from this class."""

import os
from ipaddress import ip_address
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from dien_core.errors import UserError
from dien_model.config import Device

DEFAULT_REDIS_URL = "redis://127.0.0.1:6379"
MIN_KEY_LENGTH = 16


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _parse_keys(text: str) -> list[bytes]:
    return [key.strip().encode() for key in text.split(",") if key.strip()]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Annotated[str, BeforeValidator(os.fspath)] = Field(
        description="A directory or URL of versions, or one version."
    )
    redis_url: str = Field(DEFAULT_REDIS_URL, repr=False, description="A Redis server, or any node of a cluster.")
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on.")
    device: Device = Field("auto", description="The inference device.")
    workers: int = Field(1, ge=1, description="Processes that share the port.")
    threads: int | None = Field(None, ge=1, description="Engine threads per worker. By default, its usable cores.")
    engine: Literal["auto", "own", "shared"] = Field(
        "auto", description="Whether several workers each run the model, or share one process that does, as on a GPU."
    )

    rank_keys: str = Field("", repr=False, description="Comma-separated keys that may rank.")
    admin_keys: str = Field("", repr=False, description="Keys that may also write, read histories and explain.")
    open: bool = Field(False, description="Serve without keys on a non-loopback address.")

    timeout_ms: int = Field(1000, ge=1, description="The default request timeout, in milliseconds.")
    max_queue_ms: int = Field(100, ge=1, description="Queueing delay above which rankings get a 503, in ms.")
    redis_timeout_ms: int = Field(500, ge=1, description="The timeout of Redis calls, in milliseconds.")
    serve_without_redis: bool = Field(False, description="When Redis fails, rank without history, as degraded.")
    cached_items: int = Field(200_000, ge=1, description="The item cache's capacity, per worker and version.")
    drain_seconds: int = Field(1, ge=0, description="How long to keep serving after SIGTERM, with readiness failing.")
    access_log: bool = Field(False, description="Log every API call, not only server errors.")

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if any(len(key) < MIN_KEY_LENGTH for key in self.keys):
            raise UserError(f"A key needs {MIN_KEY_LENGTH} characters or more. `openssl rand -hex 24` makes one.")
        if not (self.keys or self.open or is_loopback(self.host)):
            raise UserError(
                f"--host {self.host} exposes users' histories to other machines. "
                "Set DIEN_RANK_KEYS and DIEN_ADMIN_KEYS, or pass --open to serve without keys."
            )
        return self

    @property
    def keys(self) -> dict[bytes, bool]:
        """A map from each API key to whether it has the admin role."""
        return dict.fromkeys(_parse_keys(self.rank_keys), False) | dict.fromkeys(_parse_keys(self.admin_keys), True)
