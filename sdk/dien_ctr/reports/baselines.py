"""Model-free baseline scores, computed for the same pairs from the same earlier rows."""

import numpy as np

from dien_core.arrays import Floats
from dien_model.counts.decay import MINUTE_MS
from dien_model.data.dataset import Dataset
from dien_model.evaluation.eval_set import EvalSet


def compute_baseline_scores(data: Dataset, eval_set: EvalSet) -> dict[str, Floats]:
    scores = {"popularity": _compute_popularity(data, eval_set)}
    schema = data.encoder.schema
    fields = [field for field in schema.get_fields("item")[1:] if field.values]
    categories = {field.name: (schema.item_slot_ranges[field.name], field.unknown) for field in fields}
    if categories and len(data.timeline.time):
        name = "category" if "category" in categories else next(iter(categories))
        scores[f"the latest click's {name}"] = _match_latest_event(data, eval_set, *categories[name])
    return scores


def _compute_popularity(data: Dataset, eval_set: EvalSet) -> Floats:
    """Return each item's number of events and clicks before the target's minute."""
    key_N, targets = data.items_NS[:, 0].astype(np.int64) << 30, data.targets
    key_parts = [key_N[data.timeline.item] + data.timeline.time // MINUTE_MS]
    if targets.clicked is not None:
        key_parts.append(key_N[targets.item[targets.clicked]] + targets.time[targets.clicked] // MINUTE_MS)
    keys, first_UC = np.sort(np.concatenate(key_parts)), key_N[eval_set.item_UC]
    now_U1 = targets.time[eval_set.target_U, None] // MINUTE_MS
    return (keys.searchsorted(first_UC + now_U1) - keys.searchsorted(first_UC)).astype(np.float32)


def _match_latest_event(data: Dataset, eval_set: EvalSet, slots: slice, unknown: int) -> Floats:
    """Return 1 where the item shares a value in `slots` with the latest event of the history, and 0 elsewhere."""
    latest_UV = data.items_NS[data.timeline.item[data.targets.end[eval_set.target_U] - 1], slots]
    valid_mask_UV = (eval_set.get_history_lengths(data) > 0)[:, None] & (latest_UV != 0) & (latest_UV != unknown)
    equal_UCVV = data.items_NS[:, slots][eval_set.item_UC][..., None] == latest_UV[:, None, None]
    match_UC: Floats = (equal_UCVV & valid_mask_UV[:, None, None]).any((2, 3)).astype(np.float32)
    return match_UC
