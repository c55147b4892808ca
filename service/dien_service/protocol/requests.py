"""Request body schemas and limits."""

from functools import partial
from typing import Annotated, Any, NotRequired

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints, Tag, with_config
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from dien_core.ids import Digits, Id, Name, UserId, with_input_type
from dien_core.limits import MAX_ID_LENGTH, MAX_POSITION, MAX_VALUE_LENGTH
from dien_core.timestamps import Timestamp
from dien_model.features.text import Scalar, to_features

LIMITS = {
    "body_bytes": 4 << 20,
    "body_seconds": 10,
    "body_values": 200_000,
    "row_values": 10_000,
    "head_bytes": 64 << 10,
    "head_seconds": 5,
    "candidates": 10_000,
    "candidate_steps": 5_000_000,
    "explained_steps": 500_000,
    "effect_steps": 20_000_000,
    "events": 10_000,
    "impressions": 10_000,
    "items": 10_000,
    "features": 100,
    "what_if": 100,
    "id_length": MAX_ID_LENGTH,
    "value_length": MAX_VALUE_LENGTH,
    "timeout_ms": 60_000,
}

# Tags a union member that is only a fast path for common input. Its validation errors are ignored.
FAST_PATH_TAG = "[shortcut]"


_ScalarList = Annotated[list[Scalar], Field(fail_fast=True)]
_FeatureValues = Annotated[
    dict[Name, Scalar | _ScalarList | None], Field(max_length=LIMITS["features"], fail_fast=True)
]
Features = Annotated[
    dict[str, str], with_input_type(Annotated[_FeatureValues, AfterValidator(partial(to_features, vectors=False))])
]
_VectorFeatures = Annotated[
    dict[str, str], with_input_type(Annotated[_FeatureValues, AfterValidator(partial(to_features, vectors=True))])
]


_Bid = Annotated[float, Field(ge=0, le=1e30)]  # `value` is a float32
_Milliseconds = SkipJsonSchema[Annotated[int, Field(ge=10**12, lt=2 * 10**12), Tag(FAST_PATH_TAG)]]
_Probability = Annotated[float, Field(ge=0, le=1)]


def _make_example_config(**body: Any) -> ConfigDict:
    """Attach `body` as the OpenAPI example. Every example is valid against the demo's model."""
    return ConfigDict(json_schema_extra={"examples": [body]})


class Body(BaseModel):
    # A lookup in pydantic's string cache costs more than allocating the id.
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, cache_strings="keys")


@with_config(Body.model_config)
class Candidate(TypedDict):  # a TypedDict without Python validators, as a request may have thousands
    ad_id: Id
    features: NotRequired[_FeatureValues]
    bid: NotRequired[_Bid | None]
    cpa_bid: NotRequired[_Bid | None]


def _require_printable(ids: list[str]) -> list[str]:
    """Rule out control characters in one pass, which is faster than matching `Name`'s pattern against each id."""
    if not "".join(ids).isprintable():
        raise ValueError("not printable")
    return ids


_CANDIDATE_COUNT = Field(min_length=1, max_length=LIMITS["candidates"], fail_fast=True)
_Candidates = Annotated[list[Annotated[Name | Digits | Candidate, Field(union_mode="left_to_right")]], _CANDIDATE_COUNT]
_UncheckedName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_ID_LENGTH)]
_IdList = SkipJsonSchema[
    Annotated[list[_UncheckedName], _CANDIDATE_COUNT, AfterValidator(_require_printable), Tag(FAST_PATH_TAG)]
]
_ObjectList = SkipJsonSchema[Annotated[list[Candidate], _CANDIDATE_COUNT, Tag(FAST_PATH_TAG)]]


class RankRequest(Body):
    model_config = _make_example_config(
        user_id="shopper-1", candidates=["classic tent", "classic moka pot", "basic helmet"]
    )

    user_id: UserId | None = Field(None, description="Omitted for a guest, who has no history.")
    candidates: _IdList | _ObjectList | _Candidates = Field(union_mode="left_to_right")
    context: Features | None = None
    timestamp: Timestamp | None = None
    top_k: int | None = Field(None, ge=1)
    timeout_ms: float | None = Field(None, gt=0, le=LIMITS["timeout_ms"])
    explain: bool = Field(False, description="Adds the history, and the weights of each ad's attention over it.")
    effects: bool = Field(False, description="Adds the history, and what each event adds to each ad's `ctr`.")
    what_if: list[Id] | None = Field(None, max_length=LIMITS["what_if"], description="Hypothetical clicks. Not stored.")


@with_config(Body.model_config)
class Event(TypedDict):
    """`item_id` may be omitted only where `features` describe the item."""

    user_id: UserId
    item_id: NotRequired[Id | None]
    timestamp: NotRequired[Timestamp | None]
    action: NotRequired[Id | None]
    features: NotRequired[Features | None]


@with_config(Body.model_config)
class Impression(TypedDict):
    """`impression_id` and `item_id` identify the row, or else user, item and time. An outcome repeats the row."""

    impression_id: NotRequired[Id | None]
    user_id: NotRequired[UserId | None]
    item_id: Id
    timestamp: Annotated[_Milliseconds | Timestamp, Field(union_mode="left_to_right")]
    clicked: NotRequired[bool]
    click_timestamp: NotRequired[Timestamp | None]
    converted: NotRequired[bool]
    conversion_timestamp: NotRequired[Timestamp | None]
    context: NotRequired[Features | None]
    features: NotRequired[_VectorFeatures | None]
    position: NotRequired[Annotated[int, Field(ge=0, le=MAX_POSITION)] | None]
    model_version: NotRequired[Name | None]
    ctr: NotRequired[_Probability | None]
    cvr: NotRequired[_Probability | None]
    bid: NotRequired[_Bid | None]
    cpa_bid: NotRequired[_Bid | None]


class Impressions(Body):
    model_config = _make_example_config(
        impressions=[
            {"user_id": "shopper-1", "item_id": "classic tent", "timestamp": "2026-01-31T09:30:00Z", "clicked": True}
        ]
    )

    impressions: list[Impression] = Field(max_length=LIMITS["impressions"], fail_fast=True)


class Events(Body):
    model_config = _make_example_config(events=[{"user_id": "shopper-1", "item_id": "classic tent"}])

    events: list[Event] = Field(max_length=LIMITS["events"], fail_fast=True)


class Item(Body):
    item_id: Id
    features: _VectorFeatures = {}


class Items(Body):
    model_config = _make_example_config(
        items=[{"item_id": "camping chair", "features": {"category": "camping", "price": 24.5}}]
    )

    items: list[Item] = Field(max_length=LIMITS["items"], fail_fast=True)


class Profile(Body):
    model_config = _make_example_config(features={"country": "NZ"})

    features: _VectorFeatures
