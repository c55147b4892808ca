"""The training loop of one network on one set of targets."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dien_core.arrays import Ints, Mask
from dien_core.errors import UserError
from dien_core.progress import track_progress
from dien_model.calibration import POSITION_COUNT, POSITION_SCALE, logit
from dien_model.config import Config
from dien_model.data.batches import ArrayBatch, Batch, Sampler
from dien_model.data.dataset import Dataset
from dien_model.data.split import estimate_new_ad_rate, get_weights
from dien_model.network.model import CtrModel
from dien_model.training.checkpoint import Checkpoint
from dien_model.training.distributed import ProcessGroup
from dien_model.training.embedding_init import (
    count_row_uses,
    fill_untrained_rows,
    init_numeric_rows,
    reset_large_fields,
)
from dien_model.training.losses import compute_batch_loss
from dien_model.training.optimiser import Optimiser
from dien_model.training.warm_start import inherit_weights, lacks_parent_counts

_LOSS_CHECK_STEPS = 100  # reading the loss synchronises with the device
_POSITION_PRIOR_CLICKS = 3


def move_batch(batch: ArrayBatch, device: torch.device) -> Batch[Tensor]:
    def move_field(value: Any) -> Any:
        return torch.from_numpy(value).to(device, non_blocking=True) if isinstance(value, np.ndarray) else value

    return Batch(*map(move_field, batch))


class Learner(nn.Module):
    """A module, so that its whole state is saved and loaded together."""

    epochs: Tensor

    def __init__(
        self, data: Dataset, config: Config, group: ProcessGroup, mask_N: Mask, parent: Checkpoint | None = None
    ) -> None:
        """`mask_N` selects the training targets."""
        super().__init__()
        self.config, self.group, self.schema, self.mask_N = config, group, data.encoder.schema, mask_N
        end = int(data.targets.time.max(where=mask_N, initial=0)) + 1
        self.sampler, has_clicks = Sampler(data, config, end), data.targets.clicked is not None
        self.resets_embeddings = has_clicks and not parent
        self.id_dropout_rate = estimate_new_ad_rate(data, config.validation_share, end) if has_clicks else 0
        torch.manual_seed(config.seed)
        self.network = CtrModel(self.schema, config)
        init_numeric_rows(self.network, self.schema)
        if has_clicks:
            self._init_click_priors(data)
        inherited_N = inherit_weights(self.network, data.encoder, parent) if parent else torch.tensor(False)
        self.inherited_mask_N = inherited_N.to(group.device)
        # Rows without counts would train the weights to duplicate the counts' effect. So they train only embeddings,
        # and in a calibrated model only those of new values.
        self.freezes_parent = bool(parent and lacks_parent_counts(data, mask_N, parent))
        if parent and self.freezes_parent:
            inherited = {name: weight for name, weight in parent.weights.items() if name.endswith("_without_counts")}
            self.network.load_state_dict(inherited, strict=False)
        self.network.to(group.device)
        self.optimiser = Optimiser(self.network, count_row_uses(data), config)
        if self.freezes_parent and has_clicks:
            self.optimiser.frozen_mask_N = self.inherited_mask_N.clone()
            self.optimiser.frozen_mask_N[self.schema.fields[-1].unknown :] = True  # a new era keeps the last one's row
        self.register_buffer("epochs", torch.tensor(0))

    @torch.no_grad()
    def _init_click_priors(self, data: Dataset) -> None:
        """Initialise the base rates, the position offsets and the recency curves, which sparse clicks train slowly."""
        assert data.targets.clicked is not None
        target_N = np.flatnonzero(self.mask_N)
        weight_N, clicked_N = get_weights(data, target_N), data.targets.clicked[target_N]
        position_N = np.zeros_like(clicked_N) if data.targets.position is None else data.get_positions(target_N)
        index_N = np.minimum(position_N, POSITION_COUNT - 1) + 1
        impressions_P, clicks_P = (
            np.bincount(index_N, w, POSITION_COUNT + 1) for w in (weight_N, weight_N * clicked_N)
        )
        ctr_P = np.full(len(clicks_P), (clicks_P.sum() + 1) / (impressions_P.sum() + 2))
        for index in range(len(ctr_P)):  # a rare position is smoothed towards the previous one
            prior_impressions = _POSITION_PRIOR_CLICKS / ctr_P[index - 1 if index > 1 else index]
            ctr_P[index] = (clicks_P[index] + _POSITION_PRIOR_CLICKS) / (impressions_P[index] + prior_impressions)
        logit_P = torch.from_numpy(logit(ctr_P))
        *_, last_bias = self.network.head.parameters()
        last_bias.fill_(logit_P[1])
        self.network.position_bias.steps.copy_(logit_P[1:].diff() / POSITION_SCALE)
        self.network.position_bias.missing.fill_((logit_P[0] - logit_P[1]) / POSITION_SCALE * bool(impressions_P[0]))
        if (head := self.network.conversion_head) and (labels := self.sampler.conversions):
            *_, last_bias = head.parameters()
            last_bias.fill_(
                float(logit(np.array((labels.label_N.sum() + 1) / (labels.maturity_N.sum() + 2)).clip(max=0.9)))
            )
        if self.config.time_gaps:  # otherwise click rates would grow with the histories after the log ends
            self.network.repeats.init_decay(self.schema.clock)

    def _prefetch_batches(self, plan: Sequence[Ints], mask_N: Mask, rng: np.random.Generator) -> Iterator[ArrayBatch]:
        """Build the next batch in a thread while the current one trains."""
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(self.sampler.build_batch, plan[0], mask_N, rng)
            for runs in plan[1:]:
                current, future = future, executor.submit(self.sampler.build_batch, runs, mask_N, rng)
                yield current.result()
            yield future.result()

    def run_epoch(self, title: str, first_factor: float, last_factor: float) -> tuple[float, float]:
        """Return the mean loss and the samples per second. The learning rate's factor changes linearly."""
        config, group = self.config, self.group
        # Seeded by the epoch, so that a resumed run is identical to an uninterrupted one.
        plan, mask_N = self.sampler.plan_epoch(self.mask_N, np.random.default_rng([config.seed, int(self.epochs)]))
        rng = np.random.default_rng([config.seed, int(self.epochs), group.rank + 1])
        torch.manual_seed(int(rng.integers(2**63)))
        step_count = -(-len(plan) // group.size)
        plan = [plan[(step * group.size + group.rank) % len(plan)] for step in range(step_count)]
        if self.resets_embeddings and self.epochs:
            reset_large_fields(self.network, self.schema, self.optimiser.updated_mask_N)
        total_loss, sample_count, start_time = torch.zeros((), device=group.device), 0, perf_counter()
        for module in self.network.modules():
            module.training = not (self.freezes_parent and isinstance(module, nn.BatchNorm1d))
        with track_progress(title, step_count) as advance:
            for step, batch in enumerate(self._prefetch_batches(plan, mask_N, rng)):
                loss = compute_batch_loss(self.network, move_batch(batch, group.device), config, self.id_dropout_rate)
                loss.backward()
                total_loss += loss.detach()
                if (step + 1) % _LOSS_CHECK_STEPS == 0 or step + 1 == step_count:
                    mean_loss = group.average(total_loss.clone()).item() / (step + 1)
                    if not np.isfinite(mean_loss):
                        raise UserError(
                            f"The loss is not finite by step {step + 1} of {title.lower()}, so nothing was published. "
                            "Lower learning_rate."
                        )
                group.average_gradients(self.network)
                factor = first_factor + (last_factor - first_factor) * step / step_count
                table_factor = 1 - step / step_count if self.resets_embeddings else factor
                self.optimiser.step(0 if self.freezes_parent else factor, table_factor)
                sample_count += len(batch.label_N) * group.size
                advance(1)
        samples_per_second = sample_count / (perf_counter() - start_time)
        group.average_statistics(self.network)
        fill_untrained_rows(self.network, self.schema, self.optimiser.updated_mask_N | self.inherited_mask_N)
        self.epochs += 1
        return mean_loss, samples_per_second
