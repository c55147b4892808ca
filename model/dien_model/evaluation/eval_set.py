"""Labelled candidates for a subset of the targets, scored with the same inputs that the service would build."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from dien_core.arrays import Floats, Ints, Mask
from dien_core.limits import END_OF_TIME
from dien_model.data.dataset import Dataset
from dien_model.data.negatives import NegativeSampler
from dien_model.evaluation.metrics import Metrics, compute_metrics
from dien_model.features.encoder import Inputs

Predict = Callable[[Inputs], Floats]  # returns CTRs [U, C], or (ctr, cvr) [U, C, 2]

_NEGATIVE_COUNT = 4
_BATCH_COST = 100_000  # candidates × history steps


@dataclass(frozen=True)
class EvalSet:
    target_U: Ints
    item_UC: Ints
    label_UC: Mask

    @classmethod
    def draw(cls, data: Dataset, mask_N: Mask, max_targets: int) -> Self:
        """Sample up to `max_targets` of the targets in `mask_N`, with a fixed seed. Events get sampled negatives."""
        rng = np.random.default_rng(0)
        targets, target_U = data.targets, np.flatnonzero(mask_N)
        if len(target_U) > max_targets:
            target_U = np.sort(rng.choice(target_U, max_targets, replace=False))
        item_U1 = targets.item[target_U, None]
        if targets.clicked is not None:
            return cls(target_U, item_U1, targets.clicked[target_U, None])
        negatives = NegativeSampler(data, END_OF_TIME)
        item_UC = np.hstack([item_U1, negatives.draw(targets.time[target_U], _NEGATIVE_COUNT, rng)])
        return cls(target_U, item_UC, data.items_NS[item_UC, 0] == data.items_NS[item_U1, 0])

    def get_history_lengths(self, data: Dataset) -> Ints:
        length_U: Ints = data.targets.end[self.target_U] - data.get_history_start(self.target_U)
        return length_U.clip(max=data.encoder.schema.max_history)

    def get_users(self, data: Dataset) -> Ints:
        return data.targets.user[self.target_U].repeat(self.item_UC.shape[1])

    def get_weights(self, data: Dataset) -> Floats | None:
        return None if data.targets.weight is None else data.targets.weight[self.target_U]

    def iter_batches(self, data: Dataset, counted: bool = True) -> Iterator[tuple[Ints, Inputs]]:
        """Yield (row indices, inputs), grouped by history length to minimise padding."""
        length_U = self.get_history_lengths(data)
        order = np.argsort(length_U)
        batch_U = np.cumsum((length_U[order] + 10) * (self.item_UC.shape[1] + 1)) // _BATCH_COST
        for rows in np.split(order, np.flatnonzero(np.diff(batch_U)) + 1) if len(order) else ():
            yield rows, data.build_inputs(self.target_U[rows], self.item_UC[rows], counted)

    def predict_outputs(self, data: Dataset, predict: Predict, counted: bool = True) -> Floats:
        """Return (ctr, cvr) as [U, C, 2]. For a model with one output, both are its CTR."""
        outputs_UC2 = np.empty((*self.item_UC.shape, 2), np.float32)
        if self.item_UC.shape[1] == 1 < (index_UC := data.targets.group_into_slates(self.target_U)).shape[1]:
            slates = EvalSet(self.target_U[index_UC[:, 0]], self.item_UC[index_UC, 0], self.label_UC[index_UC, 0])
            outputs_UC2[index_UC, 0] = slates.predict_outputs(data, predict, counted)
            return outputs_UC2
        for rows, inputs in self.iter_batches(data, counted):
            outputs_UC2[rows] = np.atleast_3d(predict(inputs))
        return outputs_UC2

    def predict(self, data: Dataset, predict: Predict, counted: bool = True) -> Floats:
        """Return CTRs as [U, C]."""
        return self.predict_outputs(data, predict, counted)[..., 0]

    def evaluate(self, data: Dataset, predict: Predict) -> Metrics:
        if not len(self.target_U):
            return {"pairs": 0, "clicks": 0, "auc": None}
        ctr_N = self.predict(data, predict).ravel()
        return compute_metrics(self.label_UC.ravel(), ctr_N, self.get_users(data), self.get_weights(data))
