"""Builds training datasets from a user's tables."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dien_core.errors import Parameter, UserError
from dien_core.limits import DAY_MS
from dien_core.progress import print_note
from dien_core.timestamps import format_time
from dien_model.config import Config
from dien_model.counts.daily_cap import DAILY_CAPS, compute_cap_mask
from dien_model.counts.decay import CLICK, EVENT, IMPRESSION
from dien_model.data.dataset import GUEST_HASH, Dataset
from dien_model.data.fit import fit_encoder
from dien_model.data.fit_counts import fit_counts
from dien_model.data.index import build_index
from dien_model.data.leakage import reject_label_leaks
from dien_model.data.logs import Logs, Sources, drop_features
from dien_model.features.encoder import Encoder
from dien_model.features.schema import Schema
from dien_tables import ReadOptions, Table, Tables
from dien_tables.columns import is_outcome
from dien_tables.options import suggest_column

_MIN_MISSING_VALUES = 10  # expected since a column's last value, before it is reported as blank
_MAX_VARYING_ITEMS = 0.1  # the fraction of items in which a static ad field may vary


def prepare_datasets(
    sources: Sources,
    options: ReadOptions,
    config: Config,
    earlier: Encoder | None = None,
    also: Sequence[Encoder] = (),
) -> list[Dataset]:
    """Encode the log with a new encoder, which extends `earlier`, and then with each encoder of `also`."""
    if sources.impressions is None:
        if sources.events is None:
            raise UserError("Give ", Parameter("impressions"), ", ", Parameter("events"), " or both.")
        if name := next((name for name in ("context", "ad_fields", "position") if getattr(config, name)), None):
            raise UserError(Parameter(name), " names columns of the impressions. Give ", Parameter("impressions"))
    with Tables(options) as tables:
        clicks_are_events = bool(earlier and earlier.schema.clicks_are_events and sources.impressions is not None)
        logs = Logs.read(tables, sources, config, config.context, clicks_are_events=clicks_are_events)
        for log in filter(None, (logs.events, logs.impressions)):
            if log.outcomes:
                raise UserError(f"{log.source}: column {log.outcomes[0]!r} is an outcome, never a feature. Omit it.")
        if logs.impressions:
            print_note(*logs.impressions.unused_note)
            _report_blank_columns(logs)
        training_logs = replace(logs, items=_drop_outcomes(logs.items), users=_drop_outcomes(logs.users))
        if logs.impressions:
            reject_label_leaks(training_logs)
        index = build_index(logs)
        fitted_logs = replace(training_logs, items=training_logs.items or _derive_items(logs))
        encoder = fit_encoder(fitted_logs, index.timeline, index.targets, config, earlier)
        if not logs.targets and len(encoder.item_ids) < 2:
            raise UserError(f"{logs.events.source}: the events name fewer than two items, so there is nothing to rank.")
        _print_tables(training_logs, encoder.schema, is_warm_start=bool(earlier))
        counting = earlier.schema.counting if earlier else None
        data = fit_counts(_cap_daily_targets(Dataset.encode(logs, index, encoder, training=True)), counting)
        index = index._replace(targets=data.targets)
        _report_long_histories(data)
        return [data, *(Dataset.encode(logs, index, each, training=True) for each in also)]


def _drop_outcomes(catalogue: Table | None) -> Table | None:
    """A catalogue's click count includes the clicks that the model is to predict."""
    if not (catalogue and (outcomes := [name for name in catalogue.features if is_outcome(name)])):
        return catalogue
    fix = "If one was known before every impression, rename it with ", suggest_column(catalogue.name, "NAME")
    print_note(f"{catalogue.source}: an outcome is never a feature: {', '.join(outcomes)}. ", *fix)
    return drop_features(catalogue, outcomes)


def _derive_items(logs: Logs) -> Table | None:
    """Build the model's catalogue from the ad fields that are constant per item, with each item's earliest values."""
    static = {}
    for name, sql in logs.ads.features.items() if logs.ads else ():
        varies = f"SELECT count(DISTINCT coalesce({sql}, '')) > 1 AS varies FROM impressions GROUP BY item_id"
        [(fraction,)] = logs.db.execute(f"SELECT avg(varies::INTEGER) FROM ({varies} HAVING count(*) > 1)").fetchall()
        if name not in logs.events.features and (fraction or 0) <= _MAX_VARYING_ITEMS:
            static[name] = sql
    if not static:
        return None
    columns = ", ".join(f"arg_min_null({sql}, (timestamp, {sql})) AS {sql}" for sql in static.values())
    [(row_count,)] = logs.db.execute(
        f"CREATE TABLE items AS SELECT item_id, {columns} FROM impressions GROUP BY 1"
    ).fetchall()
    return Table("items", "the ad fields", row_count, static)


def _report_blank_columns(logs: Logs) -> None:
    assert logs.impressions and logs.ads
    for name, sql in (logs.impressions.features | logs.ads.features).items():
        [(last_time, fill_rate, later_count)] = logs.db.execute(f"""
            SELECT min(last_time), count({sql}) / count_if(timestamp <= last_time), count_if(timestamp > last_time)
            FROM impressions, (SELECT max(timestamp) AS last_time FROM impressions WHERE {sql} NOTNULL)
        """).fetchall()
        if last_time is None or fill_rate * later_count >= _MIN_MISSING_VALUES:
            rows = f"the {later_count:,} rows after {format_time(last_time)}" if last_time else "all rows"
            print_note(f"{logs.impressions.source}: column {name!r} is blank in {rows}. Check that it is logged.")


def _cap_daily_targets(data: Dataset) -> Dataset:
    """Apply the live counts' daily cap per user and item to the training targets."""
    targets, cap = data.targets, DAILY_CAPS[EVENT if data.targets.clicked is None else IMPRESSION]
    guest_count = targets.user.searchsorted(data.user_hashes[0] == GUEST_HASH)
    columns = targets.user, targets.time, targets.item, data.id_N, guest_count
    mask_N = compute_cap_mask(np.ones(len(targets.user), bool), *columns, cap)
    if targets.clicked is not None:
        # A user's day with an item ends at the last click that counts. Dropping only later clicks would bias the CTR.
        last_L = np.flatnonzero(targets.clicked & ~compute_cap_mask(targets.clicked, *columns, DAILY_CAPS[CLICK] - 1))
        for n in last_L[mask_N[last_L]].tolist():
            end = targets.user.searchsorted(targets.user[n], "right")
            later = slice(n + 1, n + targets.time[n:end].searchsorted((targets.time[n] // DAY_MS + 1) * DAY_MS))
            mask_N[later] &= data.id_N[targets.item[later]] != data.id_N[targets.item[n]]
    if mask_N.all():
        return data
    print_note(f"Skipped {np.count_nonzero(~mask_N):,} targets over the daily cap per user and item")
    return replace(data, targets=targets.select_rows(mask_N))


def _print_tables(logs: Logs, schema: Schema, is_warm_start: bool) -> None:
    used = {field.name for field in schema.fields}
    type_options = Parameter("numeric"), " or ", Parameter("categorical")
    for table in filter(None, (logs.events, logs.targets, logs.items, logs.users)):
        time_range = ""
        if table.dated or table in (logs.events, logs.targets):
            [times] = logs.db.execute(
                f"SELECT min(timestamp), max(timestamp) FROM {table.dated or table.name}"
            ).fetchall()
            time_range = f", {' to '.join(map(format_time, times))} UTC"
        print_note(f"Read {table.rows:,} {table.name} from {table.source}{time_range}")
        features = table.features | (logs.ads.features if logs.ads and table is logs.targets else {})
        vectors, others = ([name for name in names if name not in used] for names in (table.vectors, features))
        if is_warm_start and (new := ", ".join(vectors + others)):
            print_note(f"  not used, as the earlier version lacks them: {new}. To add one, omit ", Parameter("start"))
            continue
        if vectors:
            print_note(f"  not used, as their vectors are all the same: {', '.join(vectors)}. Check their export.")
        if others:
            print_note(f"  not used, as their values rarely repeat: {', '.join(others)}. Name one in ", *type_options)
    print_note("Features")
    for group, fields in schema.describe().items():
        for name, description in fields.items():
            print_note(f"  {group:8} {name}: {description}")
    columns = schema.get_fields("item", "profile", "context")[1:]
    if any(field.edges or "".join(field.values[:1]).isdecimal() for field in columns):
        print_note("  To change how a column of numbers is read, name it in ", *type_options)


def _report_long_histories(data: Dataset) -> None:
    """The user with the most targets is excluded, as it may be a placeholder."""
    sample = slice(None, None, 1 + len(data.targets.time) // 100_000)
    user_N, max_history = data.targets.user[sample], data.encoder.schema.max_history
    length_N = (data.targets.end[sample] - data.get_history_start(sample))[user_N != np.bincount(user_N).argmax()]
    if len(length_N) and (fraction := np.mean(length_N > max_history)) >= 0.25:
        median = np.median(length_N[length_N > max_history])
        summary = f"{fraction:.0%} of the targets have over {max_history:,} events, with a median of {median:,.0f}"
        print_note(f"{summary}. The model may rank better with a larger ", Parameter("max_history"))
