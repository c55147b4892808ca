"""Reads a log of served impressions and builds its report."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection

from dien_core.arrays import Ints
from dien_core.errors import Parameter, UserError
from dien_core.limits import GUEST
from dien_ctr.errors import translate_errors
from dien_ctr.options import parse_read_options
from dien_ctr.reports.report import Report, build_report
from dien_ctr.reports.served_log import ServedLog
from dien_ctr.reports.slices import fetch_slicing, parse_column_names, select_untyped
from dien_model.conversion_delay import build_conversion_labels
from dien_model.evaluation.confidence_intervals import assign_cluster_ids
from dien_tables import Source, Tables

_MIN_MATURITY = 0.05  # limits the weight of a very recent click's conversion


@translate_errors
def report(
    impressions: Source,
    *,
    items: Source | None = None,
    by: str | Sequence[str] = (),
    baseline: str | None = None,
    **reading: Any,
) -> Report:
    """Evaluate each `model_version` on the impressions that it served, and compare canaries with the live version.

    `by` names columns of `impressions` or `items`, or "day". `baseline` names the version to treat as live.
    """
    columns = parse_column_names(by)
    with Tables(parse_read_options(reading)) as tables:
        table = tables.read("impressions", impressions, optional=select_untyped(columns, served=True), served=True)
        item_table = None if items is None else tables.read("items", items)
        query = "SELECT DISTINCT model_version FROM impressions WHERE model_version NOTNULL ORDER BY 1"
        if not (names := [name for (name,) in tables.db.execute(query).fetchall()]):
            raise UserError(
                f"{table.source}: no impression has a model_version. Send each ranking's `model_version` and `ctr` "
                "with its impressions, or name the column with ",
                Parameter("column", "impressions.model_version=COLUMN"),
                ".",
            )
        if baseline is not None and baseline not in names:
            choices = ", ".join(names[-30:])
            raise UserError(Parameter("baseline", baseline), f" served none of these rows. Choose from {choices}.")
        log, row_N = _fetch_served_log(tables.db)
        slicings = {name: fetch_slicing(tables.db, name, table, item_table, row_N, log.time) for name in columns}
    basis = f"{round(log.weight.sum()):,} impressions from {table.source}."
    if unnamed_count := table.rows - len(row_N):
        basis += f" {unnamed_count:,} more name no version, and are left out."
    if "position" in table.present:
        basis += " Clicks are compared with the prediction at the logged position."
    return build_report(log, names, basis, slicings, baseline)


def _fetch_served_log(db: DuckDBPyConnection) -> tuple[ServedLog, Ints]:
    """Return the impressions that name a version, and their rowids."""
    columns = db.execute(f"""
        SELECT rowid AS row, (dense_rank() OVER (ORDER BY model_version) - 1)::INTEGER AS version, timestamp AS time,
            (hash(user_id) >> 1)::BIGINT AS user, user_id = '{GUEST}' AS guest, (hash(item_id) >> 48)::INTEGER AS item,
            coalesce(weight, 1) AS weight, clicked, coalesce(position, -1)::INTEGER AS position,
            coalesce(converted, false) AS converted, coalesce(conversion_timestamp, -1) AS conversion_time,
            coalesce(COLUMNS('^(ctr|cvr|bid|cpa_bid)$'), 'nan')::FLOAT AS '\\1'
        FROM impressions WHERE model_version NOTNULL ORDER BY timestamp, user, hash(rowid)
    """).fetchnumpy()
    rows = SimpleNamespace(**{name: np.asarray(values) for name, values in columns.items()})
    # Without conversion timestamps, a window of 0 treats every click as mature.
    converted_N, maturity_N = build_conversion_labels(rows, int(rows.time[-1]), window_hours=0)
    # Dividing by the maturity accounts for the conversions that have not arrived yet.
    conversion_revenue_N = converted_N * rows.cpa_bid / maturity_N.clip(min=_MIN_MATURITY)
    log = ServedLog(
        version=rows.version,
        cluster=assign_cluster_ids(rows.user, rows.guest, rows.time, rows.item),
        time=rows.time,
        weight=rows.weight,
        clicked=rows.clicked,
        position=rows.position,
        ctr=rows.ctr,
        converted=converted_N,
        expected_conversions=np.where(rows.clicked, rows.cvr * maturity_N, np.nan),
        revenue=np.where(np.isnan(rows.cpa_bid) | ~converted_N.any(), rows.clicked * rows.bid, conversion_revenue_N),
    )
    return log, rows.row
