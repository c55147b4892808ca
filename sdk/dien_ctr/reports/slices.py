"""Results by the values of a column, for `by`. V is the axis of the column's values."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, log
from typing import NamedTuple

import numpy as np
from duckdb import DuckDBPyConnection

from dien_core.arrays import Floats, Ints, Mask
from dien_core.errors import Parameter, UserError
from dien_core.limits import DAY_MS
from dien_ctr.reports.page import Section, tabulate
from dien_model.evaluation.confidence_intervals import Interval, Sample
from dien_model.evaluation.metrics import compute_group_aucs
from dien_tables import Table
from dien_tables.options import FIXED_COLUMNS, OPTIONAL_COLUMNS, SERVED_COLUMNS

_MAX_DISPLAYED_ROWS = 20
_MAX_NUMERIC_VALUES = 50  # a fractional column with more distinct values is grouped into deciles
_COLUMNS = {
    "version": ("Version", ""),
    "impressions": ("Impressions", ""),
    "clicks": ("Clicks", ""),
    "predicted_over_observed": ("Predicted / observed", ".2f"),
    "auc": ("AUC", ".3f"),
    "revenue_per_impression": ("Revenue per impression", ".4g"),
    "lift": ("Canary lift", "+.1%"),
}


class Slicing(NamedTuple):
    values: list[str]
    index_N: Ints  # each row's index in `values`

    def select_rows(self, rows: Ints | Mask) -> "Slicing":
        return Slicing(self.values, self.index_N[rows])


@dataclass
class SliceResult:
    value: str
    impressions: int
    clicks: int
    deviation: float  # the sort key: a lower confidence bound on the slice's error
    predicted_clicks: float | None = None
    predicted_over_observed: Interval | None = None
    auc: float | None = None
    version: str | None = None
    revenue_per_impression: float | None = None
    lift: Interval | None = None


def parse_column_names(by: str | Sequence[str]) -> list[str]:
    names = by.split(",") if isinstance(by, str) else by
    return list(dict.fromkeys(name.strip().lower() for name in names if name.strip()))


def select_untyped(names: Sequence[str], served: bool = False) -> list[str]:
    """Return the `names` that the reader must be asked for, as they are not among its typed impression columns."""
    typed = {*FIXED_COLUMNS["impressions"], *OPTIONAL_COLUMNS} - (set() if served else {*SERVED_COLUMNS})
    return [name for name in names if name not in typed]


def fetch_slicing(
    db: DuckDBPyConnection, name: str, impressions: Table | None, items: Table | None, row_N: Ints, time_N: Ints
) -> Slicing:
    """Look up column `name` at `row_N`, which are rowids of `impressions`, or of `item_index` if that is None."""
    columns = {"item_id": "item_id"}
    if items:
        columns |= {feature: f"items.{column}" for feature, column in items.features.items()}
    if impressions:
        columns |= {
            column: f"impressions.{column}" for column in (*FIXED_COLUMNS["impressions"], *sorted(impressions.present))
        }
        columns |= {feature: f"impressions.{column}" for feature, column in impressions.features.items()}
    if name == "day" and name not in columns:
        day_V, index_N = np.unique(time_N // DAY_MS, return_inverse=True)
        return Slicing(day_V.astype("datetime64[D]").astype(str).tolist(), index_N)
    if name not in columns:
        hint = () if items else (" For a column of the items, give ", Parameter("items"), ".")
        raise UserError(Parameter("by", name), ": there is no such column. Name a column of the inputs, or day.", *hint)

    table = "impressions" if impressions else "item_index"
    db.execute(f"""
        CREATE OR REPLACE TABLE slice_rows AS
        SELECT {table}.rowid AS n, nullif({columns[name]}::VARCHAR, '') AS value, TRY_CAST(value AS DOUBLE) AS number
        FROM {table} {"LEFT JOIN items USING (item_id)" if items else ""}
    """)
    [(is_continuous,)] = db.execute(f"""
        SELECT count(number) = count(value) AND bool_or(number % 1 <> 0)
            AND count(DISTINCT number) > {_MAX_NUMERIC_VALUES} FROM slice_rows
    """).fetchall()
    if is_continuous:
        db.execute("""
            CREATE OR REPLACE TABLE slice_rows AS
            SELECT n, format('{:g} to {:g}', min(number) OVER decile, max(number) OVER decile) AS value
            FROM (SELECT *, if(number NOTNULL, floor(9.999 * percent_rank() OVER (PARTITION BY number ISNULL
                  ORDER BY number)), -1) AS bucket FROM slice_rows) WINDOW decile AS (PARTITION BY bucket)
        """)
    values = db.execute("SELECT coalesce(value, '(missing)') FROM slice_rows GROUP BY value ORDER BY value").fetchall()
    indices = db.execute("SELECT dense_rank() OVER (ORDER BY value) - 1 AS i FROM slice_rows ORDER BY n").fetchnumpy()
    return Slicing([value for (value,) in values], np.asarray(indices["i"])[row_N])


def compute_slices(sample: Sample, score_N: Floats, slicing: Slicing, is_calibrated: bool) -> dict[int, SliceResult]:
    """Return the result of each non-empty slice by its index. `score_N` is NaN for rows without a prediction."""
    index_N, scored_N = slicing.index_N, ~np.isnan(score_N)
    label_N, predicted_N = sample.label_N & scored_N, np.nan_to_num(score_N)
    size_V, all_clicks_V, clicks_V, predicted_V = (
        np.bincount(index_N, sample.weight_N * x_N) for x_N in (1, sample.label_N, label_N, predicted_N)
    )
    residual_N = sample.weight_N * (label_N - predicted_N * (clicks_V / predicted_V.clip(min=1e-12))[index_N])
    cells, cell_N = np.unique(index_N * sample.cluster_count + sample.cluster_N, return_inverse=True)
    clustered_V = np.bincount(cells // sample.cluster_count, np.bincount(cell_N, residual_N) ** 2)
    # The Poisson variance is a lower bound, as a slice with few clusters fits its own ratio almost exactly.
    radius_V = 1.96 * np.sqrt(np.maximum(clustered_V, clicks_V) + 1) / (clicks_V + 1)
    columns = sample.label_N, score_N, index_N, sample.weight_N
    aucs = dict(zip(*compute_group_aucs(*(x_N[scored_N] for x_N in columns))[:2], strict=True))  # type: ignore[arg-type]

    results = {}
    for v in np.flatnonzero(size_V).tolist():
        auc, radius = float(aucs[v]) if v in aucs else None, float(radius_V[v])
        result = SliceResult(slicing.values[v], round(size_V[v]), round(all_clicks_V[v]), -radius, auc=auc)
        if not is_calibrated:
            result.deviation = 1 - (auc or 1) - radius / 12**0.5
        elif predicted := float(predicted_V[v]):
            result.predicted_clicks = predicted
            result.deviation += abs(log((predicted + 1) / (clicks_V[v] + 1)))
            if ratio := float(clicks_V[v] and predicted / clicks_V[v]):
                result.predicted_over_observed = Interval(ratio, ratio / exp(radius), ratio * exp(radius))
        results[v] = result
    return results


def build_slice_section(name: str, results: Sequence[SliceResult]) -> Section:
    displayed = results[:_MAX_DISPLAYED_ROWS]
    note = "The slices that are furthest off come first, allowing for sampling noise."
    note += f" The JSON has all {len(results):,}." if len(results) > len(displayed) else ""
    return Section(f"By {name}", [note], *tabulate(name, [(row.value, row) for row in displayed], _COLUMNS))
