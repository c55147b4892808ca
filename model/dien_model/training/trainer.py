"""A training run: a search for the number of epochs, a final fit and calibration.

The search holds out the latest period and stops early on it. The final fit starts from scratch and includes that
period, so that the newest items are trained. Without a search, the final fit is validated on its holdout.
"""

import zlib
from copy import deepcopy
from pathlib import Path

import numpy as np

from dien_core.arrays import Mask
from dien_core.limits import END_OF_TIME
from dien_core.progress import console
from dien_model.config import MAX_LARGE_LOG_EPOCHS, Config
from dien_model.data.dataset import Dataset
from dien_model.data.increment import select_increment
from dien_model.data.split import Split
from dien_model.evaluation.eval_set import EvalSet
from dien_model.summary import Epoch, Summary
from dien_model.training.calibrator import calibrate_conversions, calibrate_network, update_intercept
from dien_model.training.checkpoint import Checkpoint
from dien_model.training.distributed import ProcessGroup, can_fork, run_forked
from dien_model.training.learner import Learner
from dien_model.training.warm_start import apply_incremental_defaults

_VALIDATION_EVENTS = 10_000
_VALIDATION_IMPRESSIONS = 50_000
_MIN_AUC_GAIN = 0.001
_MIN_STEPS_PER_PROCESS = 300
_FINAL_EPOCH_RATIO = 2  # final epochs per search epoch, as the final fit's learning rate decays to zero
_MIN_FINAL_EVENT_EPOCHS = 6  # on behaviours, validation AUC may stall for a few epochs before it rises


class Trainer:
    def __init__(
        self,
        data: Dataset,
        config: Config,
        group: ProcessGroup,
        path: Path | None = None,
        parent: Checkpoint | None = None,
        end: int = END_OF_TIME,
    ) -> None:
        """Save to `path` after each epoch, and resume from it. No target from `end` on is used."""
        targets, field_count = data.targets, len(data.encoder.schema.get_fields("item"))
        selected_N = select_increment(data, parent.summary) if parent else None
        if parent and selected_N is not None:
            config = apply_incremental_defaults(config, parent.config)
        slate_count = None if targets.clicked is None else int(targets.find_slate_starts(slice(None)).sum())
        self.max_epochs = config.get_max_epochs(len(targets.time), slate_count)
        slate_width = len(targets.time) / slate_count if slate_count else None
        config = config.with_dataset_defaults(
            field_count, slate_width, self.max_epochs, parent.config if parent else None
        )
        self.data, self.config, self.group, self.path, self.parent = data, config, group, path, parent
        self.split = Split.from_dataset(data, config, end, selected_N)
        self.has_search = self.max_epochs > (2 if config.epochs else MAX_LARGE_LOG_EPOCHS)
        summary = Summary(
            events=len(data.timeline.time),
            targets=len(targets.time),
            last_time=targets.last_time,
            trained_until=min(self.split.end, targets.last_time + 1),
            tail_start=self.split.tail_start,
        )
        self.state = Checkpoint(config, data.encoder, summary, {}, self._compute_fingerprint())
        if path and path.exists() and (saved := Checkpoint.load(path)).fingerprint == self.state.fingerprint:
            console.print(f"Resuming from {path}")
            self.state = saved

    def run(self, core_count: int = 1) -> Checkpoint:
        """Each process takes a whole batch, so the number of processes grows only with the square root of the steps."""
        step_count = self.max_epochs * np.count_nonzero(self.split.train_mask_N) / self.config.batch_size
        size = min(core_count, round((step_count / _MIN_STEPS_PER_PROCESS) ** 0.5))
        if size > 1 and not self.has_search and can_fork(self.group):
            console.print(f"Using {size} processes")
            run_forked(self._run_phases, size)
        else:
            self._run_phases(self.group)
        return self.state

    def _run_phases(self, group: ProcessGroup) -> None:
        self.group = group
        if self.has_search and not self._is_search_finished():
            self._run_search()
        if not self.state.summary.finished:
            self._run_final_fit()

    def _get_best_epoch(self) -> int:
        best, epochs = 0, self.state.summary.epochs
        for index, epoch in enumerate(epochs):
            if epoch.auc > epochs[best].auc + _MIN_AUC_GAIN:
                best = index
        return best + 1

    def _is_search_finished(self) -> bool:
        return len(self.state.summary.epochs) >= min(self.max_epochs, self._get_best_epoch() + self.config.patience)

    def _build_learner(self, mask_N: Mask) -> Learner:
        learner = Learner(self.data, self.config, self.group, mask_N, self.parent)
        if self.state.progress:
            learner.load_state_dict(self.state.progress)
        return learner

    def _draw_validation_set(self, mask_N: Mask) -> EvalSet:
        max_size = _VALIDATION_EVENTS if self.data.targets.clicked is None else _VALIDATION_IMPRESSIONS
        return EvalSet.draw(self.data, mask_N, max_size)

    def _run_validated_epoch(self, learner: Learner, eval_set: EvalSet, *factors: float) -> None:
        summary = self.state.summary
        title = f"Epoch {len(summary.epochs) + 1}"
        loss, speed = learner.run_epoch(title, *factors)
        metrics = eval_set.evaluate(self.data, learner.network.predict)
        summary.epochs.append(epoch := Epoch(loss=loss, auc=metrics["auc"] or 0.5, samples_per_second=speed))
        console.print(f"{title}: loss {loss:.4f}, validation AUC {epoch.auc:.4f}, {speed:,.0f} samples/s")
        if not self.has_search or self._get_best_epoch() == len(summary.epochs):
            summary.validation, self.state.weights = metrics, deepcopy(learner.network.state_dict())

    def _run_search(self) -> None:
        time_N, split = self.data.targets.time, self.split
        learner = self._build_learner(split.train_mask_N & (time_N < split.validation_start))
        eval_set = self._draw_validation_set((time_N >= split.validation_start) & (time_N < split.end))
        while not self._is_search_finished():
            self._run_validated_epoch(learner, eval_set, 1, 1)
            self.state.progress = {} if self._is_search_finished() else learner.state_dict()
            self._save_checkpoint()

    def _run_final_fit(self) -> None:
        learner, summary = self._build_learner(self.split.train_mask_N), self.state.summary
        epoch_count = self.max_epochs
        if self.has_search:
            min_count = _MIN_FINAL_EVENT_EPOCHS if self.data.targets.clicked is None else 1
            epoch_count = min(epoch_count, max(self._get_best_epoch() * _FINAL_EPOCH_RATIO, min_count))
        eval_set = None if self.has_search else self._draw_validation_set(self.split.holdout_mask_N)
        for epoch in range(int(learner.epochs), epoch_count):
            factors = 1 - epoch / epoch_count, 1 - (epoch + 1) / epoch_count
            if eval_set:
                self._run_validated_epoch(learner, eval_set, *factors)
            else:
                loss, speed = learner.run_epoch(title := f"Final fit {epoch + 1} of {epoch_count}", *factors)
                console.print(f"{title}: loss {loss:.4f}, {speed:,.0f} samples/s")
            self.state.progress = learner.state_dict()
            self._save_checkpoint()
        if not self.group.is_main:
            return
        if self.data.targets.clicked is not None:
            if self.parent and learner.freezes_parent:
                fitted = update_intercept(learner.network, self.data, self.split, self.parent.summary.calibration)
            else:
                fitted = calibrate_network(learner.network, self.data, self.split)
            summary.calibration, summary.calibrated = fitted, True
            console.print(f"Calibrated: slope {fitted.slope:.3f}, intercept {fitted.intercept:.3f}")
        if labels := learner.sampler.conversions:
            summary.conversion_calibration = calibrate_conversions(learner.network, self.data, self.split, labels)
        self.state.weights = {name: weight.cpu() for name, weight in learner.network.state_dict().items()}
        summary.finished, self.state.progress = True, {}
        self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        if self.path and self.group.is_main:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.state.save(self.path)

    def _compute_fingerprint(self) -> str:
        """Return a checksum of the data and the settings. A run resumes only if it is unchanged."""
        data = self.data
        checksum = zlib.crc32(f"{self.config!r} {self.group.size} {data.encoder.schema.model_dump_json()}".encode())
        arrays = [
            *vars(data.timeline).values(),
            *vars(data.targets).values(),
            data.encoder.catalogue.view(np.uint8),
            data.items_NS,
            data.profiles_NP,
            *(array for dated in (data.dated_items, data.dated_profiles) if dated for array in dated.arrays),
            *(weight.numpy() for weight in (self.parent.weights.values() if self.parent else ())),
        ]
        for array in arrays:
            if isinstance(array, np.ndarray):
                checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return f"{checksum:08x}"
