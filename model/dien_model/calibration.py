"""The parameters that map a network's logit to a click rate. Importing this module does not import torch."""

from collections.abc import Mapping
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from dien_core.arrays import Floats, Ints
from dien_model.features.schema import WEEKDAY, Schema

Doubles = NDArray[np.float64]

POSITION_COUNT = 32  # later positions share the last offset
POSITION_SCALE = 10  # multiplies the learning rate of position offsets, so that ad weights do not absorb the effect
WEEKDAY_ROWS = 8  # the weekday field's unknown row, and one row for each weekday


def sigmoid(logit_N: Doubles) -> Doubles:
    probability_N: Doubles = (1 + np.tanh(logit_N / 2)) / 2
    return probability_N


def logit(probability_N: Floats) -> Doubles:
    clipped_N = probability_N.astype(np.float64).clip(1e-9, 1 - 1e-7)
    logit_N: Doubles = np.log(clipped_N / (1 - clipped_N))
    return logit_N


class LogitCalibration(BaseModel):
    """probability = sigmoid(slope · logit + intercept)."""

    slope: float
    intercept: float
    without_counts: tuple[float, float]  # a slope and an intercept applied last, where live counts are unavailable


class Calibration(LogitCalibration):
    """ctr = sigmoid(slope · logit + intercept + weekday offset), in the first position."""

    weekday_offsets: list[float]  # by days since the Unix epoch modulo 7, so Thursday (UTC) is first
    position_offsets: list[float]  # logit offsets by 0-based position
    missing_position_offset: float
    # By weekday, the logit with live counts minus that without. Only a warm start without counts uses them.
    without_counts_residuals: list[float] = [0.0] * 7

    @classmethod
    def from_weights(cls, weights: Mapping[str, Floats], schema: Schema) -> Self:
        """Read the parameters from a network's state dict."""
        slope, intercept = weights["calibration"].tolist()
        field, scale = schema.fields[WEEKDAY], slope * POSITION_SCALE
        rows = [field.rows.get(str(weekday), field.unknown) - field.unknown for weekday in range(7)]
        return cls(
            slope=slope,
            intercept=intercept,
            weekday_offsets=weights["calibration_weekdays"][rows].tolist(),
            without_counts=weights.get("calibration_without_counts", np.array([1.0, 0.0])).tolist(),
            position_offsets=[0.0, *(scale * weights["position_bias.steps"].cumsum()).tolist()],
            missing_position_offset=scale * float(weights["position_bias.missing"][0]),
        )

    def get_position_offsets(self, position_N: Ints) -> Doubles:
        """`position_N` is 0-based, with -1 for a missing position."""
        offsets_P = np.array([*self.position_offsets, self.missing_position_offset])
        return offsets_P[np.minimum(position_N, len(self.position_offsets) - 1)]

    def apply_position(self, ctr_N: Floats, position_N: Ints) -> Doubles:
        """Convert first-position click rates to the rates at `position_N`."""
        return sigmoid(logit(ctr_N) + self.get_position_offsets(position_N))
