"""Permutation importance: the AUC lost when one feature's values are shuffled across rows."""

from collections.abc import Iterator

import numpy as np

from dien_core.arrays import Floats
from dien_model.data.dataset import Dataset
from dien_model.evaluation.confidence_intervals import Interval
from dien_model.evaluation.eval_set import EvalSet, Predict
from dien_model.evaluation.holdout import build_sample
from dien_model.features.encoder import Inputs
from dien_model.features.fields import get_slot_ranges
from dien_model.features.schema import Schema

_MAX_TARGETS_PER_CLASS = 3000
_MAX_TOTAL_STEPS = 1_000_000
_BATCH_SIZE = 256


def _get_feature_slots(schema: Schema) -> Iterator[tuple[str, tuple[str, ...], slice]]:
    """Yield (feature name, names of the `Inputs` that hold it, its slots)."""
    for tensor, fields in (("ads", schema.get_fields("item")), ("situation", schema.user_context_fields)):
        for field, slots in zip(fields, get_slot_ranges(fields), strict=True):
            yield f"{field.group}.{field.name}", (tensor,), slots
    yield "history", ("history", "clock"), slice(None)
    if schema.ad_slots > schema.item_slots:
        yield "live counts", ("ads",), slice(schema.item_slots, None)


def compute_importances(data: Dataset, eval_set: EvalSet, predict: Predict) -> dict[str, Interval]:
    """Return each feature's AUC loss in descending order, on a sample stratified by label."""
    rng, schema = np.random.default_rng(0), data.encoder.schema
    max_count, label_U = min(_MAX_TARGETS_PER_CLASS, _MAX_TOTAL_STEPS // schema.max_history), eval_set.label_UC[:, 0]
    rows = np.concatenate([rng.permutation(np.flatnonzero(mask_U))[:max_count] for mask_U in (label_U, ~label_U)])
    subset = EvalSet(*(array[np.sort(rows)] for array in (eval_set.target_U, eval_set.item_UC, eval_set.label_UC)))
    # Sampling the classes at different rates leaves the AUC unchanged.
    sample, inputs = build_sample(data, subset), data.build_inputs(subset.target_U, subset.item_UC)

    def predict_ctrs(inputs: Inputs) -> Floats:
        batches = (slice(start, start + _BATCH_SIZE) for start in range(0, len(rows), _BATCH_SIZE))
        outputs = [predict(Inputs(*(tensor[batch] for tensor in inputs))) for batch in batches]
        return np.atleast_3d(np.concatenate(outputs))[..., 0].ravel()

    auc, losses = sample.estimate_auc(predict_ctrs(inputs)), {}
    user_order, ad_order = rng.permutation(len(rows)), rng.permutation(subset.item_UC.size)
    for name, tensor_names, slots in _get_feature_slots(schema):
        permuted = {tensor_name: getattr(inputs, tensor_name).copy() for tensor_name in tensor_names}
        for tensor_name, tensor in permuted.items():
            view, order = (
                (tensor.reshape(len(ad_order), -1), ad_order) if tensor_name == "ads" else (tensor, user_order)
            )
            view[..., slots] = view[..., slots][order]
        losses[name] = (auc - sample.estimate_auc(predict_ctrs(inputs._replace(**permuted)))).to_interval()
    return dict(sorted(losses.items(), key=lambda item: -item[1].value))
