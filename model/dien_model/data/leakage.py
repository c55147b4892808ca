"""Rejects a feature that predicts the label almost perfectly, as only a record of the outcome can."""

from collections.abc import Iterator

import numpy as np

from dien_core.arrays import Floats, Ints, Mask
from dien_core.errors import UserError
from dien_model.data.logs import Logs
from dien_tables import Table
from dien_tables.options import suggest_column

_SAMPLE_ROWS = 200_000
_MIN_CLASS_ROWS = 30
_MIN_VALUE_ROWS = 5  # rarer values share one bin
_MAX_EXPLAINED_ENTROPY = 0.7  # a whole model explains under 0.2 on the real logs


def reject_label_leaks(logs: Logs) -> None:
    """Check each feature of the impressions, items and users separately, on a sample of the impressions."""
    assert logs.impressions
    stride = 1 + logs.impressions.rows // _SAMPLE_ROWS
    logs.db.execute(f"CREATE TEMP TABLE leak_sample AS FROM impressions WHERE hash(rowid) % {stride} = 0")
    for table, rows, features in _list_features(logs):
        for name, sql in features.items():
            columns = f"clicked, hash({sql}) AS value, coalesce(TRY_CAST({sql} AS DOUBLE), 'nan') AS number"
            clicked_N, hash_N, number_N = map(
                np.asarray, logs.db.sql(f"SELECT {columns} FROM {rows}").fetchnumpy().values()
            )
            if min(clicked_N.sum(), (~clicked_N).sum()) < _MIN_CLASS_ROWS:
                return
            _, value_N, count_V = np.unique(hash_N, return_inverse=True, return_counts=True)
            binnings = np.where(count_V[value_N] < _MIN_VALUE_ROWS, 0, value_N + 1), _bin_numbers(number_N, clicked_N)
            if (
                fraction := max(_compute_explained_entropy(each, clicked_N) for each in binnings)
            ) > _MAX_EXPLAINED_ENTROPY:
                cause = f"column {name!r} alone explains {fraction:.0%} of the label's entropy, so it leaks the outcome"
                if table is logs.impressions and name != "position":
                    raise UserError(f"{table.source}: {cause}. Train without it.")
                raise UserError(f"{table.source}: {cause}. Ignore it with ", suggest_column(table.name, name, ""))


def _list_features(logs: Logs) -> Iterator[tuple[Table, str, dict[str, str]]]:
    """Yield each table, SQL for the sampled impressions joined with it, and its features' SQL by name."""
    assert logs.impressions and logs.ads
    position = {"position": "position"} if "position" in logs.impressions.present else {}
    yield logs.impressions, "leak_sample", logs.impressions.features | logs.ads.features | position
    for table, key in ((logs.items, "item_id"), (logs.users, "user_id")):
        if table:
            join = f"ASOF LEFT JOIN {table.dated} t USING ({key}, timestamp)"
            rows = f"leak_sample {join if table.dated else f'LEFT JOIN {table.name} t USING ({key})'}"
            yield table, rows, {name: f"t.{sql}" for name, sql in table.features.items()}


def _bin_numbers(number_N: Floats, clicked_N: Mask) -> Ints:
    """Bin by the quantiles of each class, so that rare clicks get bins of their own. NaN sorts into the last."""
    edges = np.unique(
        [np.sort(own)[np.arange(9) * (len(own) - 1) // 8] for own in (number_N[clicked_N], number_N[~clicked_N])]
    )
    return edges.searchsorted(number_N) + edges.searchsorted(number_N, "right")


def _compute_explained_entropy(bin_N: Ints, clicked_N: Mask) -> float:
    """Return 1 - normalized entropy of predicting each row by the CTR of the other rows in its bin."""
    prior = clicked_N.mean()
    ctr_N = (np.bincount(bin_N, clicked_N)[bin_N] - clicked_N + prior) / np.bincount(bin_N)[bin_N]
    loss, prior_loss = (np.log(np.where(clicked_N, ctr, 1 - ctr)).mean() for ctr in (ctr_N, prior))
    return float(1 - loss / prior_loss)
