"""A request's candidate ids, features and bids, validated against one model."""

from contextlib import suppress
from math import nan
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import to_json

from dien_core.arrays import Floats, Mask
from dien_core.ids import JoinedIds, join_ids
from dien_core.vectors import MARK
from dien_model.features.fields import Field
from dien_model.features.text import Features, pack_features, to_features
from dien_service.protocol.errors import make_validation_error
from dien_service.protocol.impressions import BOTH_BIDS

# Inline features repeat across requests, so their packed form is cached, in about 10 MB at most.
_MAX_CACHE_ENTRIES = 20_000
_MAX_CACHE_KEY_LENGTH = 300


class Candidates(NamedTuple):
    ids: list[str]
    joined_ids: JoinedIds
    features: list[str] | None = None  # packed, if any candidate has some
    bids_C: Floats | None = None
    is_cpa_C: Mask | None = None  # if any bid is a `cpa_bid`

    def append_values(self, rates_CK: Floats) -> tuple[tuple[str, ...], Floats]:
        """Return the names and columns of the response: `rates_CK`, then the expected value if there are bids."""
        names = ("ctr", "cvr")[: rates_CK.shape[1]]
        if self.bids_C is None:
            return names, rates_CK
        values_C = rates_CK[:, 0] * self.bids_C
        if self.is_cpa_C is not None:
            np.multiply(values_C, rates_CK[:, 1], out=values_C, where=self.is_cpa_C)
        return (*names, "value"), np.concatenate([rates_CK, values_C[:, None]], axis=1)


def check_features(features: Features, fields: dict[str, Field], field_path: str) -> None:
    for name, text in features.items():
        if name not in fields:
            raise make_validation_error(
                f"{field_path}.{name}", f"the model has no such field. It has: {', '.join(fields) or 'none'}."
            )
        if text and (error_message := fields[name].get_value_error(text)):
            raise make_validation_error(f"{field_path}.{name}", error_message)


def check_vectors(features: Features, fields: dict[str, Field], field_path: str) -> None:
    """Validate only the vectors, as stored `features` may include fields for a later model."""
    model_features = {name: text for name, text in features.items() if name in fields}
    vectors = {name: text for name, text in model_features.items() if fields[name].codebook or text.startswith(MARK)}
    check_features(vectors, fields, field_path)


class CandidateReader:
    def __init__(self, fields: dict[str, Field], calibrated: bool, has_conversions: bool) -> None:
        self._fields, self._calibrated, self._has_conversions = fields, calibrated, has_conversions
        self._packed_cache: dict[bytes, str] = {}

    def read(self, candidates: list[Any]) -> Candidates:
        with suppress(TypeError):  # some candidate is an object
            return Candidates(candidates, join_ids(candidates))
        objects = [each if type(each) is dict else {"ad_id": each} for each in candidates]
        ids, names, features = [each["ad_id"] for each in objects], set[str]().union(*objects), []
        if "features" in names:
            features = [self._pack_features(each.get("features"), index) for index, each in enumerate(objects)]
        absent_C = np.full(len(ids), nan, np.float32)
        cpc_C, cpa_C = (
            np.array([each.get(name) for each in objects], np.float32) if name in names else absent_C
            for name in ("bid", "cpa_bid")
        )
        return Candidates(ids, join_ids(ids), features if any(features) else None, *self._check_bids(cpc_C, cpa_C))

    def _check_bids(self, cpc_C: Floats, cpa_C: Floats) -> tuple[Floats | None, Mask | None]:
        is_cpc_C, is_cpa_C = cpc_C >= 0, cpa_C >= 0  # false for NaN, which None also becomes
        has_cpa = is_cpa_C.any()
        if not (has_cpa or is_cpc_C.any()):
            return None, None
        if (invalid_C := is_cpc_C == is_cpa_C).any():
            if is_cpa_C[index := invalid_C.argmax()]:
                raise make_validation_error(f"candidates[{index}].cpa_bid", BOTH_BIDS)
            raise make_validation_error(f"candidates[{index}].bid", "give a bid for every candidate, or for none.")
        if has_cpa and not self._has_conversions:
            raise make_validation_error(
                f"candidates[{is_cpa_C.argmax()}].cpa_bid",
                "the model predicts no conversions. Train one on impressions with a `converted` column.",
            )
        if not self._calibrated:
            raise make_validation_error("candidates[0].bid", "bids need a calibrated model. Train one on impressions.")
        return np.fmax(cpc_C, cpa_C), is_cpa_C if has_cpa else None

    def _pack_features(self, values: dict[str, Any] | None, index: int) -> str:
        if not values:
            return ""
        if (cache_key := to_json(values)) in self._packed_cache:
            return self._packed_cache[cache_key]
        field_path = f"candidates[{index}].features"
        try:
            features = to_features(values, vectors=True)
        except ValueError as error:
            raise make_validation_error(field_path, f"{error}.") from None
        if packed := pack_features(features):
            check_features(features, self._fields, field_path)
        if len(self._packed_cache) >= _MAX_CACHE_ENTRIES:
            self._packed_cache.clear()
        if len(cache_key) <= _MAX_CACHE_KEY_LENGTH:
            self._packed_cache[cache_key] = packed
        return packed
