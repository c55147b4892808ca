"""Fits an encoder to the training tables."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from dien_core.errors import Parameter, UserError
from dien_core.limits import DAY_MS
from dien_core.progress import console
from dien_model.config import Config
from dien_model.conversion_delay import MIN_CONVERSION_COUNT, build_conversion_labels
from dien_model.data.entity_encoding import add_vectors, build_join_sql
from dien_model.data.fit_counts import build_initial_stats
from dien_model.data.fit_vectors import fit_codebook
from dien_model.data.inheritance import copy_item_features, get_expiry_cutoff, get_retained_fields, list_earlier_ids
from dien_model.data.logs import Logs, build_pack_sql
from dien_model.data.time_buckets import extend_era_edges, fit_era_edges
from dien_model.data.timeline import Targets, Timeline
from dien_model.data.type_inference import is_numeric_column
from dien_model.features.catalogue import build_catalogue
from dien_model.features.encoder import Encoder, encode_fields
from dien_model.features.fields import Field, Group, compute_oov_code
from dien_model.features.schema import CALENDAR, ERA, Schema
from dien_model.features.text import ACTION, unpack_features
from dien_model.features.time_features import TimeBucketizer
from dien_tables import Table

_SAMPLED_STEPS = 2_000_000


def fit_encoder(logs: Logs, timeline: Timeline, targets: Targets, config: Config, parent: Encoder | None) -> Encoder:
    """The fields of a `parent` encoder are kept, with their edges and values, however rare those are now."""
    catalogue = _create_catalogue_table(logs, parent, config.min_count, targets.last_time)
    ids = logs.db.execute("SELECT item_id, uses, last_used, listed, is_active FROM catalogue").fetchnumpy()
    item_ids, trained = ids["item_id"].tolist(), int(np.count_nonzero(ids["uses"] >= config.min_count))
    fields = [Field(name="item_id", group="item", unknown=1, catalogued=trained)]
    inherited = get_retained_fields(parent, ids["item_id"][ids["is_active"]].tolist()) if parent else []
    kept = {(field.group, field.name): field for field in inherited}

    def order_fields(group: Group, names: Collection[str]) -> list[str]:
        """Return inherited fields first. A warm start ignores new columns of the items and users tables."""
        inherited_names = [field.name for field in inherited if field.group == group and field.name in names]
        requested = (*config.context, *config.ad_fields, *config.event_fields)
        return [
            *inherited_names,
            *(name for name in names if name not in inherited_names and (name in requested or not parent)),
        ]

    def add_field(group: Group, name: str, rows: Counter[str], uses: Counter[str] | None = None) -> None:
        """`rows` counts each value in its table, and `uses` in the log, if those differ."""
        counts, unknown = rows if uses is None else uses, fields[-1].end
        if old := kept.get((group, name)):
            fields.append(old.extend_vocabulary(unknown, counts, config.min_count))
            return
        numeric = name in config.numeric or (name not in config.categorical and is_numeric_column(name, rows or counts))
        if (
            group != "context"
            and name not in config.categorical
            and _is_unique_per_row(rows)
            and (parent or not numeric)
        ):
            return
        field = Field.fit(name, group, unknown, counts, config.min_count, numeric and group != "action")
        if name in config.numeric and not field.edges:
            raise UserError(Parameter("numeric", name), ": that column does not hold two different numbers.")
        if field.edges or field.values:
            fields.append(field)

    def add_codebooks(group: Group, table: Table | None) -> None:
        for name in order_fields(group, table.vectors if table else ()):
            assert table
            old = kept.get((group, name))
            if codebook := fit_codebook(logs.db, table, name, old.codebook if old else None):
                fields.append(
                    Field(name=name, group=group, unknown=fields[-1].end, codebook=codebook, width=len(codebook.levels))
                )

    def count_values(table: Table | None, name: str, uses: str = "1") -> Counter[str]:
        """Count the values of a column. With dated rows, each distinct value of an id counts once."""
        if not table or name not in table.features:
            return Counter()
        column, rows = table.features[name], table.name
        if table.dated:
            key = "item_id" if table is logs.items else "user_id"
            rows = f"(SELECT DISTINCT {key}, {column} FROM {table.dated})"
            rows += " JOIN (SELECT item_id, uses FROM catalogue) USING (item_id)" * (table is logs.items)
        query = f"SELECT {column} AS text, sum({uses}) FROM {rows} WHERE text <> '' GROUP BY text"
        return Counter(dict(logs.db.execute(query).fetchall()))

    columns = {name for table in (catalogue, logs.ads, logs.users, logs.targets) if table for name in table.features}
    for option, names in (("numeric", config.numeric), ("categorical", config.categorical)):
        if unknown := set(names) - columns:
            raise UserError(
                Parameter(option, min(unknown)), f": no such feature. There are: {', '.join(sorted(columns))}."
            )
    dated = logs.items if logs.items and logs.items.dated else None
    described = catalogue.features | (logs.ads.features if logs.ads else {})
    if conflicts := described.keys() & (logs.items.vectors if logs.items else ()):
        raise UserError(
            f"{min(conflicts)!r} is a vector of the items, which a log cannot give. Leave it out of the fields."
        )
    for name in order_fields("item", described):
        logged = count_values(logs.ads, name)
        uses = (
            count_values(catalogue, name, "uses")
            | count_values(dated, name, "uses")
            | count_values(logs.events, name)
            | logged
        )
        add_field("item", name, count_values(catalogue, name) | count_values(dated, name) | logged, uses)
    add_codebooks("item", logs.items)
    add_field("action", ACTION, count_values(logs.events, ACTION))
    for name in order_fields("profile", logs.users.features if logs.users else ()):
        add_field("profile", name, count_values(logs.users, name))
    add_codebooks("profile", logs.users)
    for name in order_fields("context", logs.targets.features if logs.targets else ()):
        add_field("context", name, count_values(logs.targets, name))

    sample = np.random.default_rng(0).integers(len(targets.time), size=_SAMPLED_STEPS // config.max_history)
    now_U = targets.time[sample]
    for name, (period, length) in CALENDAR.items():
        counts = Counter(map(str, (now_U // length % period).tolist()))
        calendar = kept.get(("time", name), Field(name=name, group="time", unknown=0))
        fields.append(calendar.extend_vocabulary(fields[-1].end, counts, len(now_U) // 1000))
    eras = extend_era_edges(parent, targets.last_time) if parent else fit_era_edges(now_U, targets)
    fields.append(Field(name=ERA, group="time", unknown=fields[-1].end, edges=eras))

    max_age_ms = round(config.max_age_days * DAY_MS) if config.max_age_days else None
    floor_U = timeline.get_history_start(targets.user[sample], now_U, max_age_ms)
    index_UT, length_U = timeline.get_windows(floor_U, targets.end[sample], config.max_history)
    clock = TimeBucketizer.fit(timeline.time[index_UT], length_U, now_U, config.time_gaps)
    schema = Schema(
        fields=fields,
        clock=clock.merge(parent.schema.clock) if parent and config.time_gaps else clock,
        max_history=config.max_history,
        max_age_ms=max_age_ms,
        clicks_are_events=logs.clicks_are_events,
        counting=build_initial_stats(targets, config),
        has_conversions=_can_learn_conversions(targets, config),
    )
    latest = logs.db.execute(f"SELECT {build_pack_sql(catalogue)} FROM catalogue").fetchall()
    id_codes = [*range(2, fields[0].end), *map(compute_oov_code, item_ids[trained:])]
    catalogue_NS = np.empty((len(id_codes), schema.item_slots), np.int32)
    for row, code, (features,) in zip(catalogue_NS, id_codes, latest, strict=True):
        row[:] = code, *encode_fields(schema.item_fields[1:], unpack_features(features))
    if logs.items:
        rowids = build_join_sql("catalogue", logs.items, "item_id", "items.rowid")
        add_vectors(logs.db, logs.items, schema.item_fields, rowids, catalogue_NS)
    if parent:
        copy_item_features(parent, schema, item_ids, ~np.asarray(ids["listed"]), catalogue_NS)
    return Encoder(schema, build_catalogue(item_ids, catalogue_NS), item_ids, np.asarray(ids["last_used"]))


def _is_unique_per_row(counts: Counter[str]) -> bool:
    """Return whether nearly every row has a distinct value, as with titles, which adds nothing to the id."""
    return len(counts) > max(100, 0.9 * counts.total())


def _create_catalogue_table(logs: Logs, parent: Encoder | None, min_count: int, end: int) -> Table:
    """Create the table of all items, most used first. Values missing from the items table come from the latest event.

    It includes the items of `parent`. An expired one loses its embedding row, and remains only while it is listed.
    """
    listed = logs.items.features if logs.items else {}
    logged = {name: column for name, column in logs.events.features.items() if name != ACTION}
    features = {name: f"f{n}" for n, name in enumerate(listed | logged)}
    latest = "".join(f", arg_max({column}, (timestamp, {column})) AS {column}" for column in logged.values())
    columns = "".join(
        f", coalesce({f'items.{listed[name]}' if name in listed else 'NULL'},"
        f" {f'used.{logged[name]}' if name in logged else 'NULL'}) AS {column}"
        for name, column in features.items()
    )
    log = f"(FROM events {'UNION ALL BY NAME SELECT item_id, timestamp FROM impressions' if logs.targets else ''})"
    list_earlier_ids(logs.db, parent, min_count)
    [(rows,)] = logs.db.execute(f"""
        CREATE TABLE catalogue AS
        WITH used AS (SELECT item_id, count(*) AS log_uses, max(timestamp) AS used {latest} FROM {log} GROUP BY item_id)
        SELECT item_id, least(greatest(used.used, used_before), {end}) AS last_used,
               last_used >= {get_expiry_cutoff(logs.db, log, end)} AS is_active,
               {"items.rowid NOTNULL" if logs.items else "false"} AS listed,
               if(is_active, greatest(log_uses, least_uses, 0), 0) AS uses {columns}
        FROM used {"FULL JOIN items USING (item_id)" if logs.items else ""} FULL JOIN earlier_ids USING (item_id)
        WHERE item_id <> '' AND (is_active OR listed) ORDER BY uses DESC, item_id
    """).fetchall()
    return Table("catalogue", "", rows, features, ())


def _can_learn_conversions(targets: Targets, config: Config) -> bool:
    if targets.converted is None:
        return False
    count = build_conversion_labels(targets, targets.last_time, config.conversion_window_hours).label_N.sum()
    if count < MIN_CONVERSION_COUNT:
        console.print(
            f"Training without conversions: it takes {MIN_CONVERSION_COUNT}, and the log has {count} that are usable "
            "under the setting conversion_window_hours."
        )
    return bool(count >= MIN_CONVERSION_COUNT)
