"""Training batches.

A run of one user's consecutive targets shares one window of events, so the first GRU reads it once. Each target's
history is the prefix of the window that is strictly before its time. The windows are packed without padding.

Shape suffixes: M packed steps, Q (click target, step) pairs, A auxiliary targets, N ads, V clicked ads.
"""

from typing import NamedTuple

import numpy as np

from dien_core.arrays import Codes, Floats, Ints, Mask
from dien_model.config import Config
from dien_model.conversion_delay import build_conversion_labels
from dien_model.data.dataset import Dataset
from dien_model.data.negatives import NegativeSampler
from dien_model.data.split import get_weights
from dien_model.features.time_features import AGE, GAP, NO_GAP, POSITION

_MAX_RUN_STEPS = 16
_MAX_RUN_TARGETS = 64
_CLICK_LOSS_EVENTS, _MIN_CLICK_FRACTION = 1_500_000, 0.2


class Batch[Array](NamedTuple):
    """NumPy arrays, or tensors once on the device. Step 0 and the last pair are padding."""

    history_MS: Array
    gaps_M: Array
    window_bounds: Array
    max_window_length: int

    # The click targets, in order of window length, and then the auxiliary targets.
    first_step_U: Array
    length_U: Array
    last_age_U: Array
    user_context_UP: Array

    first_pair_U: Array  # of the click targets
    clock_Q3: Array
    length_buckets: list[tuple[int, int]]  # (click target count, maximum length), for models that need padding

    ads_NS: Array
    ad_index_UC: Array  # each click target's ads, padded by repeating its last
    cell_N: Array  # each ad's index in the flattened `ad_index_UC`
    label_N: Array
    weight_N: Array
    position_N: Array | None
    slate_N: Array | None  # equal for the impressions of one request

    clicked_index_V: Array  # the ads that train the conversion head
    converted_V: Array
    maturity_V: Array  # the probability that a conversion has arrived

    auxiliary_items_KS: Array  # each auxiliary target's next behaviour, and then the shared negatives
    negative_log_weights_AK: Array


type ArrayBatch = Batch[np.ndarray]


class _WindowTargets(NamedTuple):
    target_N: Ints
    next_item_N: Ints
    window_N: Ints
    length_N: Ints
    now_N: Ints

    def select_rows(self, rows_N: Mask | Ints) -> "_WindowTargets":
        return _WindowTargets(*(column[rows_N] for column in self))


def _expand_ranges(length_U: Ints) -> tuple[Ints, Ints]:
    """Return the range index and the offset within it, for each element of ranges of these lengths."""
    range_N = np.repeat(np.arange(len(length_U)), length_U)
    return range_N, np.arange(len(range_N)) - (length_U.cumsum() - length_U)[range_N]


class Sampler:
    def __init__(self, data: Dataset, config: Config, end: int) -> None:
        """Negatives are drawn from the events before `end`."""
        self.data, self.config, targets = data, config, data.targets
        self.negatives = NegativeSampler(data, end, config.catalogue_negatives)
        self.mean_weight = 1.0 if targets.weight is None else float(targets.weight.mean(dtype=np.float64))
        self.conversions = None
        if data.encoder.schema.has_conversions:
            self.conversions = build_conversion_labels(targets, targets.last_time, config.conversion_window_hours)
        start_N = data.get_history_start(slice(None))
        length_N = targets.end - start_N
        mean_length = length_N[:: 1 + len(length_N) // 100_000].clip(max=config.max_history).mean()
        # The click loss is the expensive one, so with long histories or many events it uses a fraction of them.
        max_fraction = max(_MIN_CLICK_FRACTION, _CLICK_LOSS_EVENTS / len(length_N))
        self.click_fraction = min(config.click_steps / max(mean_length, 1), max_fraction)

        length_N //= np.clip(config.max_history // 6, 1, _MAX_RUN_STEPS)
        starts_run_N = np.append(True, (length_N[1:] != length_N[:-1]) | (start_N[1:] != start_N[:-1]))
        starts_run_N[1:] |= targets.user[1:] != targets.user[:-1]
        starts_run_N[::_MAX_RUN_TARGETS] = True
        self.run_bounds = np.append(np.flatnonzero(starts_run_N), len(starts_run_N))

    def plan_epoch(self, mask_N: Mask, rng: np.random.Generator) -> tuple[list[Ints], Mask]:
        """Return each batch's runs, and `mask_N` after the down-sampling by `keep_non_clicks`."""
        if (clicked_N := self.data.targets.clicked) is not None and self.config.keep_non_clicks < 1:
            mask_N = mask_N & (clicked_N | (rng.random(len(mask_N), np.float32) < self.config.keep_non_clicks))
        sizes = np.add.reduceat(mask_N, self.run_bounds[:-1], dtype=np.uint8)
        runs = rng.permutation(np.flatnonzero(sizes))
        totals = sizes[runs].cumsum(dtype=np.int64)
        # A small log gets small batches, or an epoch would have too few steps.
        size = np.clip(totals[-1] // 50, min(2 * _MAX_RUN_TARGETS, self.config.batch_size), self.config.batch_size)
        cuts = np.unique(totals.searchsorted(np.linspace(0, totals[-1], totals[-1] // size + 1)[1:-1]) + 1)
        return [part for part in np.split(runs, cuts) if len(part)], mask_N

    def build_batch(self, runs: Ints, mask_N: Mask, rng: np.random.Generator) -> ArrayBatch:
        data, targets, clock = self.data, self.data.targets, self.data.encoder.schema.clock
        last_W = self.run_bounds[runs + 1] - 1
        length_W = np.minimum(targets.end[last_W] - data.get_history_start(last_W), data.encoder.schema.max_history)
        order_W = length_W.argsort(kind="stable")
        first_W, last_W, length_W = self.run_bounds[runs[order_W]], last_W[order_W], length_W[order_W]
        first_event_W, window_bounds = targets.end[last_W] - length_W, np.cumsum([0, 1, *length_W.tolist()])

        window_M, offset_M = _expand_ranges(length_W)
        event_M = first_event_W[window_M] + offset_M
        # Item features are those at the run's first target, so that no target sees a later value.
        history_M1S = data.encode_history(event_M[:, None], np.ones_like(event_M), targets.time[first_W][window_M])
        time_M = np.append(0, data.timeline.time[event_M])
        gaps_M = np.where(offset_M, clock.encode_spans(GAP, np.diff(time_M) // 1000), NO_GAP)

        window_N, offset_N = _expand_ranges(last_W - first_W + 1)
        target_N = first_W[window_N] + offset_N
        length_N = targets.end[target_N] - first_event_W[window_N]
        rows = _WindowTargets(target_N, targets.item[target_N], window_N, length_N, targets.time[target_N])
        click, auxiliary, target_UC = self._select_targets(rows.select_rows(mask_N[target_N]), rng)
        both = _WindowTargets(*map(np.concatenate, zip(click, auxiliary, strict=True)))
        first_step_U = window_bounds[1 + both.window_N]
        last_age_U = clock.encode_spans(AGE, (both.now_N - time_M[first_step_U + both.length_N - 1]) // 1000)

        row_Q, step_Q = _expand_ranges(click.length_N)
        clock_Q3 = np.zeros((len(row_Q) + 1, 3), np.int32)
        clock_Q3[:-1, AGE] = clock.encode_spans(
            AGE, (click.now_N[row_Q] - time_M[first_step_U[row_Q] + step_Q]) // 1000
        )
        clock_Q3[:-1, POSITION] = clock.encode_spans(POSITION, click.length_N[row_Q] - 1 - step_Q)
        window_length_U = length_W[click.window_N].clip(min=1)
        sizes = np.unique(np.frexp(window_length_U.clip(min=7))[1], return_counts=True)[1]  # within a factor of two
        return Batch(
            np.pad(history_M1S[:, 0], [(1, 0), (0, 0)]),
            np.append(0, gaps_M),
            window_bounds,
            int(length_W.max(initial=1)),
            first_step_U,
            both.length_N.astype(np.int64),
            last_age_U * (both.length_N > 0),
            data.encoder.user_context(data.get_user_context(both.target_N), both.now_N),
            click.length_N.cumsum() - click.length_N,
            clock_Q3,
            list(zip(sizes.tolist(), window_length_U[sizes.cumsum() - 1].tolist(), strict=True)),
            *self._build_ads(target_UC, rng),
            *self._build_auxiliary_items(auxiliary, rng),
        )

    def _select_targets(
        self, rows: _WindowTargets, rng: np.random.Generator
    ) -> tuple[_WindowTargets, _WindowTargets, Ints]:
        """Return the click targets, the auxiliary targets, and the targets [U, C] that share each click target."""
        timeline, targets, count = self.data.timeline, self.data.targets, len(rows.target_N)
        has_auxiliary = self.config.auxiliary != "none" and self.config.auxiliary_weight > 0
        if targets.clicked is None:
            click = rows.select_rows(rng.permutation(count) < max(2, self.click_fraction * count))
            return click, rows.select_rows(np.full(count, has_auxiliary)), click.target_N[:, None]
        index_UC = targets.group_into_slates(rows.target_N)
        click = rows.select_rows(index_UC[:, 0])
        # An impression is not a behaviour, so the auxiliary loss predicts a random event of its history.
        auxiliary = click.select_rows((click.length_N > 0) & has_auxiliary)
        start_N = targets.end[auxiliary.target_N] - auxiliary.length_N
        event_N = start_N + rng.integers(auxiliary.length_N)
        end_N = timeline.seek(targets.user[auxiliary.target_N], timeline.time[event_N])
        auxiliary = auxiliary._replace(
            next_item_N=timeline.item[event_N], length_N=(end_N - start_N).clip(min=0), now_N=timeline.time[event_N]
        )
        return click, auxiliary, rows.target_N[index_UC]

    def _build_auxiliary_items(self, auxiliary: _WindowTargets, rng: np.random.Generator) -> tuple[Codes, Floats]:
        item_A = auxiliary.next_item_N
        if not len(item_A):
            return self.data.items_NS[:0], np.empty((0, 0), np.float32)
        negative_K, log_weights_AK = self.negatives.draw_shared(auxiliary.now_N, self.config.auxiliary_negatives, rng)
        log_weights_AK[item_A[:, None] == negative_K] = -1e4
        return self.data.items_NS[np.append(item_A, negative_K)], log_weights_AK

    def _build_ads(
        self, target_UC: Ints, rng: np.random.Generator
    ) -> tuple[Codes, Ints, Ints, Floats, Floats, Ints | None, Ints | None, Ints, Mask, Floats]:
        """Return the fields of `Batch` from `ads_NS` to `maturity_V`."""
        data, targets, config, target_U = self.data, self.data.targets, self.config, target_UC[:, 0]
        item_UC, with_counts_U = targets.item[target_UC], rng.random(len(target_U)) >= config.without_counts
        position_N = slate_N = None
        conversions: tuple[Ints, Mask, Floats] = np.empty(0, np.int64), np.empty(0, bool), np.empty(0, np.float32)
        if targets.clicked is None:
            item_UC = np.hstack([item_UC, self.negatives.draw(targets.time[target_U], config.negatives, rng)])
            ads_UCS, valid_mask_UC = data.encode_ads(target_U, item_UC, with_counts_U), np.ones(item_UC.shape, bool)
            label_N, weight_N = (ads_UCS[..., 0] == ads_UCS[:, :1, 0]).ravel(), np.ones(item_UC.size)
        else:
            slate_U = targets.find_slate_starts(target_U).cumsum() - 1
            ads_UCS = data.encode_ads(target_U, item_UC, with_counts_U[slate_U])
            valid_mask_UC = np.diff(target_UC, prepend=-1) != 0
            target_N, slate_N = target_UC[valid_mask_UC], slate_U.repeat(valid_mask_UC.sum(1))
            label_N = targets.clicked[target_N]
            # Importance weights undo the down-sampling.
            weight_N = get_weights(data, target_N) / self.mean_weight * np.where(label_N, config.keep_non_clicks, 1)
            position_N = None if targets.position is None else data.get_positions(target_N).astype(np.int64)
            if labels := self.conversions:
                index_V = np.flatnonzero(labels.maturity_N[target_N])
                conversions = index_V, labels.label_N[target_N[index_V]], labels.maturity_N[target_N[index_V]]
        ad_index_UC, cell_N = valid_mask_UC.cumsum().reshape(item_UC.shape) - 1, np.flatnonzero(valid_mask_UC)
        label_N, weight_N = label_N.astype(np.float32), weight_N.astype(np.float32)
        return ads_UCS[valid_mask_UC], ad_index_UC, cell_N, label_N, weight_N, position_N, slate_N, *conversions
