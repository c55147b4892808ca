"""Metrics with confidence intervals, by the delta method with one cluster per user. G is the cluster axis."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from dien_core.arrays import Floats, Ints, Mask
from dien_model.evaluation.metrics import Doubles, compute_group_aucs, compute_log_losses, resolve_weights

MIN_SAMPLE_COUNT = 10  # of positives, negatives and clusters, for the normal approximation

_MINUTE_MS = 60_000


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        bounds = f" ({self.low:{spec}} to {self.high:{spec}})" if self.low < self.high else ""
        return f"{self.value:{spec}}{bounds}"

    def clip(self, low: float = 0, high: float = 1) -> "Interval":
        return Interval(self.value, max(self.low, low), min(self.high, high))


@dataclass(frozen=True)
class Estimate:
    value: float
    error_G: Doubles  # each cluster's contribution to the sampling error of `value`

    def __sub__(self, other: Self) -> "Estimate":
        """Return the paired difference. Both estimates must be from the same `Sample`."""
        return Estimate(self.value - other.value, self.error_G - other.error_G)

    def to_interval(self, confidence: float = 0.95) -> Interval:
        """Use Student's t with Satterthwaite's degrees of freedom, which are few when a few clusters dominate."""
        square_G, z = self.error_G**2, NormalDist().inv_cdf((1 + confidence) / 2)
        variance = float(square_G.sum())
        degrees = variance**2 / float(square_G @ square_G) if variance > 1e-30 else 1
        t = z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
        return Interval(self.value, self.value - t * variance**0.5, self.value + t * variance**0.5)


class Sample:
    """Labelled rows with their cluster ids and weights."""

    def __init__(self, label_N: Mask, cluster_N: Ints, weight_N: Floats | None = None) -> None:
        self.label_N, self.weight_N = label_N, resolve_weights(weight_N, len(label_N))
        self.size, self.positive_count = round(self.weight_N.sum()), round(float(self.weight_N @ label_N))
        clusters, self.cluster_N = np.unique(cluster_N, return_inverse=True)
        self.cluster_count = len(clusters)
        counts = self.positive_count, self.size - self.positive_count, self.cluster_count
        self.is_sufficient = min(counts) >= MIN_SAMPLE_COUNT

    def select_rows(self, mask_N: Mask) -> "Sample":
        return self if mask_N.all() else Sample(self.label_N[mask_N], self.cluster_N[mask_N], self.weight_N[mask_N])

    def build_estimate(self, value: float, error_N: Floats) -> Estimate:
        """`error_N` is the contribution of one impression of each row to the sampling error of `value`."""
        error_G = np.bincount(self.cluster_N, error_N * self.weight_N, self.cluster_count)
        return Estimate(float(value), error_G.astype(np.float64))

    def estimate_ratio(self, numerator_N: Floats | Mask, denominator_N: Floats | Mask) -> Estimate:
        total = self.weight_N @ denominator_N
        value = float(self.weight_N @ numerator_N / total)
        return self.build_estimate(value, (numerator_N - value * denominator_N) / total)

    def estimate_mean(self, value_N: Floats | Mask) -> Estimate:
        return self.estimate_ratio(value_N, np.ones(len(value_N)))

    def estimate_log_loss(self, probability_N: Floats) -> Estimate:
        return self.estimate_mean(compute_log_losses(self.label_N, probability_N))

    def estimate_constant_log_loss(self) -> Estimate:
        return self.estimate_log_loss(np.full(len(self.label_N), np.average(self.label_N, weights=self.weight_N)))

    def estimate_auc(self, score_N: Floats) -> Estimate:
        """Use each row's fraction of concordant pairs (DeLong et al., 1988). L is the axis of distinct scores."""
        _, tie_N = np.unique(score_N, return_inverse=True)
        positives_L, negatives_L = (np.bincount(tie_N, self.weight_N * y_N) for y_N in (self.label_N, ~self.label_N))
        positives, negatives = positives_L.sum(), negatives_L.sum()
        lower_L = (negatives_L.cumsum() - negatives_L / 2) / negatives
        higher_L = 1 - (positives_L.cumsum() - positives_L / 2) / positives
        value = positives_L @ lower_L / positives
        errors = ((lower_L - value) / positives)[tie_N], ((higher_L - value) / negatives)[tie_N]
        return self.build_estimate(value, np.where(self.label_N, *errors))

    def estimate_gauc(self, score_N: Floats, user_N: Ints) -> Estimate | None:
        """In `user_N`, all guests are one user, as in `compute_gauc`."""
        _, auc_U, weight_U = compute_group_aucs(self.label_N, score_N, user_N, self.weight_N)
        if len(auc_U) < MIN_SAMPLE_COUNT:
            return None
        value = float(np.average(auc_U, weights=weight_U))
        return Estimate(value, ((auc_U - value) * weight_U / weight_U.sum()).astype(np.float64))

    def compute_rate_interval(self) -> Interval:
        """Return the positive rate, with Wilson's 95% interval if the sample is too small for the delta method."""
        if self.is_sufficient:
            return self.estimate_mean(self.label_N).to_interval().clip()
        size, z = float(self.weight_N.sum()), 1.96
        rate = float(self.weight_N @ self.label_N) / size
        centre, radius = rate * size + z**2 / 2, z * (size * abs(rate * (1 - rate)) + z**2 / 4) ** 0.5
        return Interval(rate, (centre - radius) / (size + z**2), (centre + radius) / (size + z**2)).clip()


def assign_cluster_ids(user_N: Ints, guest_N: Mask, time_N: Ints, item_N: Ints) -> Ints:
    """Cluster by user. Guests cluster by request time, and also by item if the time is rounded to the minute."""
    request_N = time_N.astype(np.int64) + (time_N % _MINUTE_MS == 0) * (item_N % _MINUTE_MS)
    return np.where(guest_N, -1 - request_N, user_N)
