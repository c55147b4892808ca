"""The partition of the targets into those that train, validate and calibrate."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dien_core.arrays import SLICE, Ints, Mask, hash_columns
from dien_core.errors import UserError
from dien_model.calibration import Doubles
from dien_model.config import Config
from dien_model.data.dataset import Dataset
from dien_model.data.timeline import Targets

_HOLDOUT_FRACTION = 1 / 64
_TAIL_HOLDOUT_FRACTION = 1 / 3  # the rest of the tail must train: the newest rows matter most
_MAX_TAIL_CLICKS = 10_000
_MAX_IMMATURE_FRACTION = 1 / 3
_MAX_ID_DROPOUT_RATE = 0.9


def get_weights(data: Dataset, target_N: Ints) -> Doubles:
    """Return the number of impressions that each target represents."""
    weight_N = data.targets.weight
    return np.ones(len(target_N)) if weight_N is None else weight_N[target_N].astype(np.float64)


def compute_holdout_mask(data: Dataset, tail_start: int | None = None) -> Mask:
    """Hash user and time, so that no version trains on the sample. It is denser from `tail_start` on."""

    def compute_slice(rows: slice) -> Mask:
        time_N = data.targets.time[rows]
        key_N = data.user_hashes[data.targets.user[rows]] ^ time_N.astype(np.uint64)
        uniform_N = hash_columns(key_N) / 2.0**64
        in_tail_N = tail_start is not None and time_N >= tail_start
        return uniform_N < np.where(in_tail_N, _TAIL_HOLDOUT_FRACTION, _HOLDOUT_FRACTION)

    starts = range(0, len(data.targets.time), SLICE)
    return np.concatenate([compute_slice(slice(start, start + SLICE)) for start in starts])


def find_tail_start(fraction: float, time_N: Ints, end: int) -> int:
    """Return the start of the last `fraction` of the times before `end`. At least one time precedes it."""
    times = time_N[:: 1 + len(time_N) // SLICE]
    times = times[times < end]
    return max(int(np.quantile(times, 1 - fraction, method="higher")), int(times.min()) + 1)


def get_label_cutoff(targets: Targets, config: Config) -> int:
    """Return the time from which impressions may still lack their clicks, by `click_window_minutes`."""
    end = targets.last_time + 1
    cutoff = end - round(config.click_window_minutes * 60_000)
    if targets.clicked is None or not ((targets.time >= cutoff) & (targets.time < targets.last_time)).any():
        return end  # timestamps that are coarser than the window do not identify the immature rows
    return max(cutoff, min(find_tail_start(_MAX_IMMATURE_FRACTION, targets.time, end) + 1, end))


def estimate_new_ad_rate(data: Dataset, fraction: float, end: int) -> float:
    """Return the rate of ads that first appear in the last `fraction` of the targets before `end`."""
    time_N, item_N = data.targets.time, data.id_N[data.targets.item]
    start = find_tail_start(fraction, time_N, end)
    seen_N = np.zeros(len(data.items_NS), bool)
    seen_N[item_N[time_N < start]] = True
    new_N = ~seen_N[item_N[(time_N >= start) & (time_N < end)]]
    return min(float(new_N.sum() / max(len(new_N), 1)), _MAX_ID_DROPOUT_RATE)


@dataclass(frozen=True)
class Split:
    """The epoch search validates on [validation_start, end). No target from `end` on is used."""

    validation_start: int
    tail_start: int | None  # of the dense holdout; None without impressions
    end: int
    train_mask_N: Mask  # the targets of the final fit
    holdout_mask_N: Mask
    calibration_mask_N: Mask  # the recent part of the holdout

    @classmethod
    def from_dataset(cls, data: Dataset, config: Config, end: int, selected_N: Mask | None = None) -> Self:
        """`selected_N` limits an incremental run to some of the targets."""
        time_N, clicked_N = data.targets.time, data.targets.clicked
        if clicked_N is not None:
            end = min(end, get_label_cutoff(data.targets, config))
        usable_N = time_N < end if selected_N is None else (time_N < end) & selected_N
        validation_start = find_tail_start(config.validation_share, time_N[usable_N], end) if usable_N.any() else end
        validation_N = (time_N >= validation_start) & (time_N < end)
        holdout_N = compute_holdout_mask(data)
        if np.count_nonzero(usable_N & ~validation_N & ~holdout_N) < 2 or not validation_N.any():
            raise UserError(
                f"The log is too short to train on: its {len(time_N):,} distinct rows cannot be split into an earlier "
                "part to learn from and a later one to validate on. Give a log that spans more time."
            )
        if clicked_N is None:
            return cls(validation_start, None, end, usable_N & ~holdout_N, usable_N & holdout_N, holdout_N)
        if clicked_N[validation_N].all() or not clicked_N[validation_N].any():
            raise UserError(
                f"The latest {config.validation_share:.0%} of the impressions, which validate and calibrate, have "
                "only one class. Check that their clicks have been joined, or raise "
                "the setting validation_share or click_window_minutes.",
            )
        click_times = np.sort(time_N[validation_N & clicked_N])
        tail_start = int(click_times[-_MAX_TAIL_CLICKS]) if len(click_times) > _MAX_TAIL_CLICKS else validation_start
        holdout_N = compute_holdout_mask(data, tail_start)
        calibration_N = holdout_N & (time_N >= tail_start) & (time_N < end)
        return cls(validation_start, tail_start, end, usable_N & ~holdout_N, usable_N & holdout_N, calibration_N)
