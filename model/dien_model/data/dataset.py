"""A log, encoded with one encoder."""

from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import md5
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dien_core.arrays import Codes, Ints, Mask
from dien_core.limits import GUEST, MAX_POSITION
from dien_model.counts.features import CountFeatures
from dien_model.counts.offline import LogCounts
from dien_model.data.entity_encoding import (
    add_vectors,
    build_join_sql,
    check_lengths,
    encode_packed,
    fetch_columns,
    fetch_strings,
)
from dien_model.data.index import Index
from dien_model.data.logs import Logs, build_pack_sql
from dien_model.data.point_in_time import (
    MISSING_CODE,
    FeatureHistory,
    build_item_history,
    derive_features_from_events,
    encode_patches,
    fetch_dated_rows,
)
from dien_model.data.timeline import Targets, Timeline
from dien_model.features.encoder import Encoder, Inputs
from dien_model.features.text import ACTION
from dien_tables import Table

GUEST_HASH = int.from_bytes(md5(GUEST.encode(), usedforsecurity=False).digest()[8:], "little")


@dataclass(frozen=True)
class Dataset:
    encoder: Encoder
    timeline: Timeline
    targets: Targets
    items_NS: Codes  # the latest values, as in `profiles_NP`
    id_N: Codes  # for each item row, the first row with the same item id, or -1 without an id
    profiles_NP: Codes
    contexts_NP: Codes
    user_hashes: NDArray[np.uint64]  # stable across logs
    counts: LogCounts | None
    dated_items: FeatureHistory | None
    dated_profiles: FeatureHistory | None
    event_derived_rows: (
        FeatureHistory | None
    )  # an ad's row of `items_NS` after an event has supplied its missing fields

    @classmethod
    def encode(cls, logs: Logs, index: Index, encoder: Encoder, training: bool = False) -> Self:
        """With `training`, catalogue values that come from this log's events apply only after those events."""
        (timeline, impressions, targets), db, schema = index, logs.db, encoder.schema
        for table, fields in ((logs.items, schema.item_fields), (logs.users, schema.get_fields("profile"))):
            if table and not training:  # in training, the live version may be given its successor's vectors
                check_lengths(db, table, fields)

        listed_NS = encode_patches(encoder, _fetch_packed_features(logs, "item_index", logs.items, "item_id"))
        if logs.items:
            add_vectors(
                db,
                logs.items,
                schema.item_fields,
                build_join_sql("item_index", logs.items, "item_id", "items.rowid"),
                listed_NS,
            )
        row_codes_NS = encode_patches(encoder, fetch_strings(db, "SELECT features FROM item_index"))
        items_NS = np.where(row_codes_NS == MISSING_CODE, listed_NS, row_codes_NS)
        missing_NS, ids = items_NS == MISSING_CODE, fetch_strings(db, "SELECT item_id FROM item_index")
        event_fields = {name for name in logs.events.features if name != ACTION and training}
        is_event_field_S = np.array(
            [field.name in event_fields for field in schema.item_fields for _ in range(field.width)]
        )
        unlisted_NS = missing_NS & is_event_field_S
        catalogue_NS = encoder.items(ids)
        np.copyto(items_NS, catalogue_NS, where=missing_NS)
        if training:  # Redis still counts the fields of an item that only an earlier items table listed
            from_log = event_fields | {*logs.ads.features} if logs.ads and not logs.items else event_fields
            is_listed_S = [field.name not in from_log for field in schema.item_fields for _ in range(field.width)]
            np.copyto(listed_NS, catalogue_NS, where=(listed_NS == MISSING_CODE).all(1, keepdims=True) & is_listed_S)
        np.copyto(items_NS, encoder.items([""]), where=unlisted_NS)

        ranks = "if(item_id = '', -1, min(rowid) OVER (PARTITION BY item_id))::INTEGER"
        [id_N] = fetch_columns(db, f"SELECT {ranks} FROM item_index ORDER BY rowid")
        dated = (
            build_item_history(logs, encoder, listed_NS, row_codes_NS != MISSING_CODE)
            if logs.items and logs.items.dated
            else None
        )
        derived_rows = None
        if logs.ads and unlisted_NS.any():
            row_N, time_N, derived_NS = derive_features_from_events(logs, encoder, items_NS, unlisted_NS)
            derived_rows = FeatureHistory.from_arrays(
                row_N, time_N, len(ids) + np.arange(len(row_N), dtype=np.int32), len(ids)
            )
            items_NS, id_N = np.vstack([items_NS, derived_NS]), np.append(id_N, id_N[row_N])
            listed_NS = np.vstack([listed_NS, listed_NS[row_N]])

        counts = None
        if schema.counting:
            listed_NS[listed_NS == MISSING_CODE] = 0
            counts = LogCounts.build(CountFeatures(schema), timeline, impressions, id_N, items_NS, listed_NS)
        profiles_NP, dated_profiles = _encode_profiles(logs, encoder)
        contexts_NP = encode_packed(schema.get_fields("context"), fetch_strings(db, "FROM context_index"))
        hashes = np.asarray(db.execute("SELECT md5_number_lower(user_id) AS hash FROM user_index").fetchnumpy()["hash"])
        return cls(
            encoder, timeline, targets, items_NS, id_N, profiles_NP, contexts_NP, hashes, counts,
            dated, dated_profiles, derived_rows,
        )  # fmt: skip

    def get_history_start(self, target_N: Ints | slice) -> Ints:
        user_N, time_N = self.targets.user[target_N], self.targets.time[target_N]
        return self.timeline.get_history_start(user_N, time_N, self.encoder.schema.max_age_ms)

    def get_windows(self, target_U: Ints) -> tuple[Ints, Ints]:
        """Return the event indices [U, T] of each target's history, and its length."""
        return self.timeline.get_windows(
            self.get_history_start(target_U), self.targets.end[target_U], self.encoder.schema.max_history
        )

    def encode_history(self, index_UT: Ints, length_U: Ints, now_U: Ints | None = None) -> Codes:
        """Items have their values at `now_U`, as in the service, or at their own event if that is later."""
        item_UT = self.timeline.item[index_UT]
        history_UTS: Codes = self.items_NS.take(item_UT, axis=0)
        if self.dated_items and now_U is not None:
            self.dated_items.apply(history_UTS, item_UT, np.maximum(self.timeline.time[index_UT], now_U[:, None]))
        history_UTS *= (np.arange(index_UT.shape[1]) < length_U[:, None])[..., None]
        return history_UTS

    def get_user_context(self, target_U: Ints) -> Codes:
        """Return each target's profile and context codes."""
        user_U, context_U = self.targets.user[target_U], self.targets.context[target_U]
        profiles_UP = self.profiles_NP[user_U]
        if self.dated_profiles:
            self.dated_profiles.apply(profiles_UP, user_U, self.targets.time[target_U])
        return np.concatenate([profiles_UP, self.contexts_NP[context_U]], axis=1)

    def get_positions(self, target_U: Ints) -> Ints:
        """Return 0-based positions, whether the log counts from 0 or from 1, and -1 for a missing one."""
        assert self.targets.position is not None
        return np.maximum(self.targets.position[target_U].astype(np.int32) - self._first_position, -1)

    @cached_property
    def _first_position(self) -> int:
        assert self.targets.position is not None
        return int(self.targets.position.min(where=self.targets.position >= 0, initial=MAX_POSITION))

    def compute_count_values(self, target_U: Ints, item_UC: Ints, quantize: bool = False) -> tuple[Any, Mask]:
        assert self.counts
        end_U = self.targets.end[target_U]
        first_U = np.maximum(self.get_history_start(target_U), end_U - self.encoder.schema.max_history)
        user_U, now_U = self.targets.user[target_U], self.targets.time[target_U]
        row_UC = self._resolve_item_rows(target_U, item_UC)
        return self.counts.compute_values(user_U, now_U, first_U, end_U, row_UC, quantize)

    def _resolve_item_rows(self, target_U: Ints, item_UC: Ints) -> Ints:
        if not self.event_derived_rows:
            return item_UC
        return self.event_derived_rows.apply(item_UC.astype(np.int32), item_UC, self.targets.time[target_U, None])

    def get_ad_codes(self, target_U: Ints, item_UC: Ints) -> Codes:
        """Return the ads' codes as of each target's time."""
        ads_UCS = self.items_NS[self._resolve_item_rows(target_U, item_UC)]
        return (
            self.dated_items.apply(ads_UCS, item_UC, self.targets.time[target_U, None]) if self.dated_items else ads_UCS
        )

    def encode_ads(self, target_U: Ints, item_UC: Ints, counted_U: Mask | bool = True) -> Codes:
        """Return the ads' codes and live counts. The counts are zero unless `counted_U` is set and they are live."""
        ads_UCS = self.get_ad_codes(target_U, item_UC)
        if not self.counts:
            return ads_UCS
        slots_UCK, live_U = self.compute_count_values(target_U, item_UC, quantize=True)
        slots_UCK[~(live_U & counted_U)] = 0
        return np.concatenate([ads_UCS, slots_UCK], axis=-1)

    def build_inputs(self, target_U: Ints, item_UC: Ints, counted: bool = True) -> Inputs:
        """Return the network inputs that the service would build for these targets and items."""
        index_UT, length_U = self.get_windows(target_U)
        now_U = self.targets.time[target_U]
        return Inputs(
            self.encode_history(index_UT, length_U, now_U),
            self.encoder.schema.clock.encode(self.timeline.time[index_UT], length_U, now_U),
            self.encoder.user_context(self.get_user_context(target_U), now_U),
            self.encode_ads(target_U, item_UC, counted),
        )


def _fetch_packed_features(logs: Logs, rows: str, table: Table | None, key: str) -> list[str]:
    """Return the packed features that `table` has for each row of the index table `rows`."""
    return fetch_strings(
        logs.db, build_join_sql(rows, table, key, build_pack_sql(table)) if table else f"SELECT '' FROM {rows}"
    )


def _encode_profiles(logs: Logs, encoder: Encoder) -> tuple[Codes, FeatureHistory | None]:
    users, fields = logs.users, encoder.schema.get_fields("profile")
    profiles_NP = encode_packed(fields, _fetch_packed_features(logs, "user_index", users, "user_id"))
    if users:
        add_vectors(logs.db, users, fields, build_join_sql("user_index", users, "user_id", "users.rowid"), profiles_NP)
    if not (users and users.dated):
        return profiles_NP, None
    changes = fetch_dated_rows(logs.db, users, "user_id", fields, partial(encode_packed, fields))
    return profiles_NP, FeatureHistory.from_arrays(*changes, len(profiles_NP))
