"""Encoding of ids, features and timestamps as the network's inputs."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dien_core.arrays import Codes, Floats, Ints, Mask
from dien_core.limits import WEEK_MS
from dien_model.features.catalogue import Catalogue, build_catalogue, find_rows
from dien_model.features.fields import FRACTION_UNIT, PADDING, Field, compute_oov_code
from dien_model.features.schema import CALENDAR, Schema
from dien_model.features.text import Features, unpack_features

# Marks a slot that a patch leaves unchanged. No code has this value.
_KEEP = -(2**31)
_MAX_CACHED_PATCHES, _MAX_CACHED_LENGTH = 20_000, 300
_HOUR_MS = 3_600_000


class Query(NamedTuple):
    """One user's encoded history and the ads to score for them."""

    history_TS: Codes
    times_T: Ints | list[int]
    now: int
    user_context_P: Codes | list[int]  # profile and context
    ads_CS: Codes  # live counts are optional


class Inputs(NamedTuple):
    """The inputs of the network, and of model.onnx under the same names. Padding is on the right."""

    history: Codes  # [U, T, S]
    clock: Codes  # [U, T, 3]
    situation: Codes  # [U, P]
    ads: Codes  # [U, C, S]


def encode_fields(fields: Iterable[Field], features: Features) -> list[int]:
    return [code for field in fields for code in field.encode(features.get(field.name))]


def _migrate_format_1(schema: Schema, codes_NS: Codes) -> tuple[Schema, Catalogue, list[str]]:
    id_field, *others = schema.fields
    item_ids = id_field.values + schema.untrained_items
    id_field = Field(name=id_field.name, group="item", unknown=id_field.unknown, catalogued=id_field.size)
    schema = Schema(**dict(schema) | {"fields": [id_field, *others], "untrained_items": []})
    return schema, build_catalogue(item_ids, codes_NS), item_ids


class Encoder:
    def __init__(
        self, schema: Schema, catalogue: Catalogue, item_ids: Sequence[str] = (), last_used: Ints | int = 0
    ) -> None:
        """Only training needs `item_ids` and `last_used`. The ids that have an embedding row come first."""
        if not catalogue.dtype.names:
            schema, catalogue, item_ids = _migrate_format_1(schema, catalogue)
        self.schema, self.catalogue, self.item_ids = schema, catalogue, item_ids
        self.last_used: Ints = np.broadcast_to(last_used, len(item_ids))
        self._feature_fields = schema.item_fields[1:]
        self._patch_cache: dict[str, bytes] = {}
        self._vector_slots = [(f, schema.item_slot_ranges[f.name]) for f in schema.item_fields if f.codebook]
        self._missing_codes_S = np.array(encode_fields(schema.item_fields, {}), np.int32)
        *calendar, era = schema.get_fields("time")
        hours_N = np.arange(0, WEEK_MS, _HOUR_MS)
        self._calendar_codes_N2 = np.column_stack(  # by the hour of the week
            [
                np.array([field.encode(str(n))[0] for n in range(period)])[hours_N // length % period]
                for field, (period, length) in zip(calendar, CALENDAR.values(), strict=True)
            ]
        )
        self._eras, self._first_era_code = np.array(era.edges), era.unknown + bool(era.edges)

    def items(self, ids: Sequence[str]) -> Codes:
        """Return the codes [N, S] of `ids` from the training catalogue."""
        rows_N = find_rows(self.catalogue, ids)
        codes_NS = np.tile(self._missing_codes_S, (len(ids), 1))
        codes_NS[rows_N >= 0] = self.catalogue["codes"][rows_N[rows_N >= 0]]
        for n in np.flatnonzero(rows_N < 0).tolist():
            if ids[n]:
                codes_NS[n, 0] = compute_oov_code(ids[n])
        return codes_NS

    def knows(self, ids: Sequence[str]) -> Mask:
        return find_rows(self.catalogue, ids) >= 0

    def embed(self, ids: Sequence[str], table_ND: Floats) -> Floats:
        """Return each item's embedding, as `FieldEmbedding` computes it."""
        codes_NS, embeddings = self.items(ids), []
        for field in self.schema.get_fields("item"):
            codes_NW = codes_NS[:, self.schema.item_slot_ranges[field.name]]
            if field.interpolated:
                lower_ND, upper_ND = table_ND[codes_NW[:, 0]], table_ND[codes_NW[:, 0] + 1]
                embeddings.append(lower_ND + (lower_ND - upper_ND) * codes_NW[:, 1:].astype("f4") / FRACTION_UNIT)
            else:
                vectors_NWD = table_ND[codes_NW.clip(min=field.unknown)]
                embeddings.append(vectors_NWD.mean(1, where=codes_NW[..., None] != PADDING))
        return np.hstack(embeddings)

    def overlay(self, codes_NS: Codes, packed: Sequence[str]) -> Codes:
        """Replace the fields that each row's packed features name, and keep the others."""
        distinct = {text: n for n, text in enumerate(dict.fromkeys(packed))}
        encoded = bytearray().join([self._patch_cache.get(text) or self._encode_patch(text) for text in distinct])
        patches = np.frombuffer(encoded, np.int32).reshape(len(distinct), codes_NS.shape[1])
        rows = list(map(unpack_features, distinct)) if self._vector_slots else []
        for field, slots in self._vector_slots:  # batched for speed
            if indices := [n for n, row in enumerate(rows) if row.get(field.name)]:
                patches[indices, slots] = field.encode_vectors([rows[n][field.name] for n in indices])
        patches_NS = patches[[distinct[text] for text in packed]]
        return np.where(patches_NS == _KEEP, codes_NS, patches_NS)

    def _encode_patch(self, packed: str) -> bytes:
        """Return the codes of all fields but the vectors, and cache them, as ads repeat across requests."""
        features, codes = unpack_features(packed), [_KEEP]
        for field in self._feature_fields:
            is_given = field.name in features and not field.codebook
            codes += field.encode(features[field.name]) if is_given else [_KEEP] * field.width
        patch = np.array(codes, np.int32).tobytes()
        if len(self._patch_cache) >= _MAX_CACHED_PATCHES:
            self._patch_cache.clear()
        if len(packed) <= _MAX_CACHED_LENGTH:
            self._patch_cache[packed] = patch
        return patch

    def user_context(self, profile_context_UP: Codes, now_U: Ints) -> Codes:
        """Append the hour, the weekday and the era to the profile and context codes."""
        calendar_U2 = self._calendar_codes_N2.take(now_U // _HOUR_MS % len(self._calendar_codes_N2), axis=0)
        era_U1 = self._first_era_code + self._eras.searchsorted(now_U[:, None], "right")
        return np.concatenate([profile_context_UP, calendar_U2, era_U1], axis=1, dtype=np.int32)

    def batch(self, queries: Sequence[Query]) -> Inputs:
        """Pad queries to one shape. There is always a step, as ONNX's recurrent operators need one."""
        lengths = [len(query.times_T) for query in queries]
        users, steps, slots = len(queries), max(1, *lengths), len(self._missing_codes_S)
        history_UTS = np.zeros((users, steps, slots), np.int32)
        times_UT = np.zeros((users, steps), np.int64)
        ads_UCS = np.zeros((users, max(len(query.ads_CS) for query in queries), self.schema.ad_slots), np.int32)
        for u, query in enumerate(queries):
            history_UTS[u, : lengths[u]] = query.history_TS
            times_UT[u, : lengths[u]] = query.times_T
            ads_UCS[u, : len(query.ads_CS), : query.ads_CS.shape[1]] = query.ads_CS
        now_U = np.array([query.now for query in queries])
        clock_UT3 = self.schema.clock.encode(times_UT, np.array(lengths), now_U)
        user_context_UP = self.user_context(np.array([query.user_context_P for query in queries], np.int32), now_U)
        return Inputs(history_UTS, clock_UT3, user_context_UP, ads_UCS)
