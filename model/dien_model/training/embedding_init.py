"""Usage counts and initial values of the embedding table's rows."""

import numpy as np
import torch
from torch import Tensor

from dien_core.arrays import SLICE, Codes, Ints
from dien_model.data.dataset import Dataset
from dien_model.features.schema import Schema
from dien_model.network.model import CtrModel

_HIGH_CARDINALITY = 100
_NUMERIC_STD = 0.3


def count_row_uses(data: Dataset) -> Tensor:
    """Return each embedding row's number of occurrences in the log."""
    schema, targets = data.encoder.schema, data.targets
    uses_N = np.zeros(schema.table_rows)

    def add_uses(codes_NS: Codes, index_N: Ints) -> None:
        parts = (index_N[first : first + SLICE] for first in range(0, len(index_N), SLICE))
        counts_N = sum(np.bincount(part, minlength=len(codes_NS)) for part in parts)
        np.add.at(uses_N, codes_NS.clip(min=0), np.reshape(counts_N, (-1, 1)))

    add_uses(data.items_NS, data.timeline.item)
    if targets.clicked is not None:
        add_uses(data.items_NS, targets.item)
    add_uses(data.profiles_NP, targets.user)
    add_uses(data.contexts_NP, targets.context)
    sample_U = np.arange(0, len(targets.time), stride := 1 + len(targets.time) // 200_000)
    if (
        data.dated_items or data.event_derived_rows or data.dated_profiles
    ):  # superseded values are not in the arrays above
        ads_US = data.get_ad_codes(sample_U, targets.item[sample_U, None])[:, 0]
        codes_N = np.hstack([ads_US, data.get_user_context(sample_U)]).clip(min=0).ravel()
        uses_N = np.maximum(uses_N, stride * np.bincount(codes_N, minlength=len(uses_N)))
    for field in schema.fields:  # any target may use these rows
        is_shared = field.group == "time" or field.interpolated
        uses_N[field.unknown : field.end if is_shared else field.unknown + 1] = len(targets.time)
    return torch.from_numpy(uses_N).float()


@torch.no_grad()
def init_numeric_rows(network: CtrModel, schema: Schema) -> None:
    """Put each numeric field's knots on a line, so that a trend in the common values extends to the rare ones."""
    for field in schema.fields:
        if field.interpolated:
            direction_D = torch.randn(network.table.embedding_dim) * _NUMERIC_STD
            network.table.weight[field.unknown + 1 : field.end] = torch.outer(
                torch.linspace(-3, 3, len(field.edges)), direction_D
            )


@torch.no_grad()
def reset_large_fields(network: CtrModel, schema: Schema, trained_mask_N: Tensor) -> None:
    """Zero the high-cardinality embeddings, which would overfit in a second epoch (Fan et al., MEDA)."""
    for field in schema.fields:
        if field.size > _HIGH_CARDINALITY:
            rows = slice(field.unknown + 1, field.end)
            network.table.weight[rows], trained_mask_N[rows] = 0, False


@torch.no_grad()
def fill_untrained_rows(network: CtrModel, schema: Schema, trained_mask_N: Tensor) -> None:
    """Copy the unknown row to untrained values, and the nearest lower row to untrained buckets and knots."""
    table_ND = network.table.weight
    for field in schema.fields:
        rows = torch.arange(field.unknown, field.end, device=table_ND.device)
        sources = torch.where(trained_mask_N[rows], rows, field.unknown)
        table_ND[rows] = table_ND[sources.cummax(0).values if field.edges else sources]
