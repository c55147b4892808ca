"""Selection and evaluation of the targets that a version did not train on."""

import numpy as np

from dien_core.arrays import Floats, Mask
from dien_model.calibration import Calibration
from dien_model.conversion_delay import build_conversion_labels
from dien_model.data.dataset import GUEST_HASH, Dataset
from dien_model.data.split import compute_holdout_mask
from dien_model.evaluation.confidence_intervals import Estimate, Sample, assign_cluster_ids
from dien_model.evaluation.eval_set import EvalSet
from dien_model.summary import Summary


def get_holdout_start(summary: Summary) -> int:
    """Return the start of the latest period, from which a version's holdout is dense or complete."""
    return summary.tail_start or summary.trained_until or summary.last_time + 1


def find_unseen_targets(data: Dataset, *summaries: Summary) -> Mask:
    """Return the mask of the targets that none of the versions with `summaries` trained on."""
    masks = [
        compute_holdout_mask(data, each.tail_start) | (data.targets.time >= (each.trained_until or each.last_time + 1))
        for each in summaries
    ]
    unseen_N: Mask = np.all(masks, axis=0)
    return unseen_N


def build_sample(data: Dataset, eval_set: EvalSet) -> Sample:
    user_U, time_U = data.targets.user[eval_set.target_U], data.targets.time[eval_set.target_U]
    cluster_U = assign_cluster_ids(user_U, data.user_hashes[user_U] == GUEST_HASH, time_U, eval_set.item_UC[:, 0])
    return Sample(eval_set.label_UC.ravel(), cluster_U.repeat(eval_set.label_UC.shape[1]), eval_set.get_weights(data))


def apply_logged_positions(data: Dataset, eval_set: EvalSet, calibration: Calibration | None, ctr_N: Floats) -> Floats:
    """Convert first-position CTRs to the CTRs at the positions of `eval_set`, if the log has positions."""
    if calibration is None or data.targets.position is None:
        return ctr_N
    return calibration.apply_position(ctr_N, data.get_positions(eval_set.target_U))


def estimate_conversion_metrics(
    data: Dataset, eval_set: EvalSet, cvr_U: Floats, window_hours: float | None
) -> dict[str, Estimate]:
    """Evaluate `cvr_U` on the clicks of `eval_set`, with the delay correction. Return {} if there are too few."""
    if data.targets.converted is None or not data.encoder.schema.has_conversions:
        return {}
    labels = build_conversion_labels(data.targets, data.targets.last_time, window_hours)
    label_U, maturity_U = labels.label_N[eval_set.target_U], labels.maturity_N[eval_set.target_U]
    clicks, mask_U = build_sample(data, eval_set), maturity_U > 0
    sample = Sample(label_U[mask_U], clicks.cluster_N[mask_U], clicks.weight_N[mask_U])
    if not sample.is_sufficient:
        return {}
    expected_N = (cvr_U * maturity_U)[mask_U]
    return {
        "auc": sample.estimate_auc(cvr_U[mask_U]),
        "log_loss": sample.estimate_log_loss(expected_N),
        "predicted_over_observed": sample.estimate_ratio(expected_N, sample.label_N),
    }
