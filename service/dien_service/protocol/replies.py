"""Response types, from which the OpenAPI schema is generated. Handlers return plain dictionaries."""

from typing import Any, NotRequired

from typing_extensions import TypedDict

from dien_store.keys import StoredEvent


class StoredImpression(TypedDict):
    item_id: str
    timestamp: int
    clicked: bool


class Score(TypedDict):
    ad_id: str
    ctr: float
    cvr: NotRequired[float]
    value: NotRequired[float]
    attention: NotRequired[list[float]]
    effects: NotRequired[list[float]]
    counts_effect: NotRequired[float]


class Ranking(TypedDict):
    model_version: str
    timestamp: int
    calibrated: bool
    live_counts: bool
    history_length: int
    degraded: bool
    unknown_ads: list[str]
    scores: list[Score]
    unknown_context: NotRequired[list[str]]
    history: NotRequired[list[StoredEvent]]


class User(TypedDict):
    features: dict[str, str | list[float]]
    events: list[StoredEvent]
    impressions: NotRequired[list[StoredImpression]]
    conversions: NotRequired[list[StoredImpression]]  # each at the conversion's own time


class StoredItem(TypedDict):
    features: dict[str, str | list[float]]
    counts: dict[str, float]


class Stored(TypedDict):
    stored: int
    unread: NotRequired[list[str]]


class Deleted(TypedDict):
    deleted: bool


class Status(TypedDict):
    status: str


class Canary(TypedDict):
    version: str
    share: float


class ModelInfo(TypedDict):
    version: str
    created: str
    kind: str
    calibrated: bool
    conversions: bool
    live_counts: bool
    device: str
    features: dict[str, dict[str, str]]
    validation: dict[str, Any]
    limits: dict[str, int]
    canary: Canary | None


class ProblemDetails(TypedDict):
    """RFC 9457."""

    type: str
    title: str
    status: int
    detail: str
    field: NotRequired[str]
