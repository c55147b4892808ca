"""Point metrics of predicted probabilities. `weight_N` is the number of impressions per row, 1 by default."""

import numpy as np
from numpy.typing import NDArray

from dien_core.arrays import Floats, Ints, Mask

Doubles = NDArray[np.float64]
Metrics = dict[str, float | None]

_CALIBRATION_BIN_COUNT = 10


def resolve_weights(weight_N: Floats | None, row_count: int) -> Doubles:
    return np.ones(row_count) if weight_N is None else weight_N.astype(np.float64)


def compute_group_aucs(
    label_N: Mask, score_N: Floats, group_N: Ints, weight_N: Floats | None = None
) -> tuple[Ints, Floats, Floats]:
    """Return (group id, AUC, total weight) of each group that has both classes."""
    order = np.lexsort((score_N, group_N))
    label_N, weight_N = label_N[order], resolve_weights(weight_N, len(order))[order]
    id_G, group_N = np.unique(group_N[order], return_inverse=True)
    # L is the axis of the distinct scores within each group. A tied pair counts as half.
    is_new_N = (np.diff(score_N[order], prepend=np.nan) != 0) | (np.diff(group_N, prepend=-1) != 0)
    tie_N, group_L = is_new_N.cumsum() - 1, group_N[is_new_N]
    positives_L, negatives_L = np.bincount(tie_N, weight_N * label_N), np.bincount(tie_N, weight_N * ~label_N)
    positives_G, negatives_G = np.bincount(group_L, positives_L), np.bincount(group_L, negatives_L)
    lower_L = negatives_L.cumsum() - negatives_L / 2 - (negatives_G.cumsum() - negatives_G)[group_L]
    concordant_G, pairs_G = np.bincount(group_L, positives_L * lower_L), positives_G * negatives_G
    mask_G = pairs_G > 0
    return id_G[mask_G], concordant_G[mask_G] / pairs_G[mask_G], (positives_G + negatives_G)[mask_G].astype(np.float64)


def compute_gauc(label_N: Mask, score_N: Floats, user_N: Ints, weight_N: Floats | None = None) -> float | None:
    _, auc_U, weight_U = compute_group_aucs(label_N, score_N, user_N, weight_N)
    return float(np.average(auc_U, weights=weight_U)) if len(auc_U) else None


def compute_auc(label_N: Mask, score_N: Floats, weight_N: Floats | None = None) -> float | None:
    return compute_gauc(label_N, score_N, np.zeros(len(label_N), np.int32), weight_N)


def compute_rela_impr(model_auc: float, base_auc: float) -> float | None:
    return (model_auc - 0.5) / (base_auc - 0.5) - 1 if base_auc > 0.5 else None


def _assign_bins(ctr_N: Floats, weight_N: Doubles) -> Ints:
    """Return quantile bin indices of about equal weight. Rows with equal `ctr_N` share a bin."""
    _, tie_N = np.unique(ctr_N, return_inverse=True)
    weight_L = np.bincount(tie_N, weight_N)
    bin_L = ((weight_L.cumsum() - weight_L / 2) / weight_L.sum() * _CALIBRATION_BIN_COUNT).astype(np.int64)
    return np.unique(bin_L, return_inverse=True)[1][tie_N]


def compute_calibration_gaps(label_N: Mask, ctr_N: Floats, weight_N: Doubles) -> Doubles:
    """Return each row's residual times the sign of its bin's residual. Their weighted mean is the calibration error."""
    residual_N, bin_N = ctr_N.astype(np.float64) - label_N, _assign_bins(ctr_N, weight_N)
    gap_N: Doubles = residual_N * np.sign(np.bincount(bin_N, residual_N * weight_N))[bin_N]
    return gap_N


def compute_calibration_curve(label_N: Mask, ctr_N: Floats, weight_N: Doubles) -> list[tuple[float, float]]:
    """Return the (predicted, observed) rate of each quantile bin."""
    bin_N = _assign_bins(ctr_N, weight_N)
    rates = ((np.bincount(bin_N, x_N * weight_N) / np.bincount(bin_N, weight_N)).tolist() for x_N in (ctr_N, label_N))
    return list(zip(*rates, strict=True))


def compute_log_losses(label_N: Mask, ctr_N: Floats) -> Doubles:
    loss_N: Doubles = -np.log(np.where(label_N, ctr_N, 1 - ctr_N).astype(np.float64).clip(min=1e-7))
    return loss_N


def compute_metrics(label_N: Mask, ctr_N: Floats, user_N: Ints, weight_N: Floats | None = None) -> Metrics:
    weight_N = resolve_weights(weight_N, len(label_N))
    click_count = float(weight_N @ label_N)
    return {
        "pairs": round(weight_N.sum()),
        "clicks": round(click_count),
        "auc": compute_auc(label_N, ctr_N, weight_N),
        "gauc": compute_gauc(label_N, ctr_N, user_N, weight_N),
        "log_loss": float(np.average(compute_log_losses(label_N, ctr_N), weights=weight_N)),
        "predicted_over_observed": float(weight_N @ ctr_N) / click_count if click_count else None,
        "calibration_error": float(np.average(compute_calibration_gaps(label_N, ctr_N, weight_N), weights=weight_N)),
    }
