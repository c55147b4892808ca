"""Several models and seeds, all evaluated on the latest period of one log."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from typing import Any

from scipy.stats import t as student

from dien_core.errors import Parameter, UserError
from dien_core.limits import END_OF_TIME
from dien_core.progress import console
from dien_ctr.errors import translate_errors
from dien_ctr.options import Location, split_settings
from dien_engine.engine import Engine
from dien_export.publish import publish_version
from dien_model.config import Config, Device
from dien_model.data.logs import Sources
from dien_model.data.prepare import prepare_datasets
from dien_model.data.split import find_tail_start
from dien_model.evaluation.eval_set import EvalSet
from dien_model.evaluation.metrics import compute_rela_impr
from dien_model.summary import Epoch
from dien_model.training.distributed import init_distributed
from dien_model.training.trainer import Trainer
from dien_tables import ReadOptions, Source

_TEST_SHARE = 0.1
_TEST_EVENTS = 20_000
_TEST_IMPRESSIONS = 1_000_000


@dataclass(frozen=True)
class Result:
    model: str
    aucs: list[float]
    auc: float
    interval: float | None  # half the width of the mean's 95% interval over seeds
    gauc: float | None
    rela_impr: float | None  # over the first model
    serving_ms: float

    def format_row(self) -> list[str]:
        values = self.auc, self.interval, self.gauc, self.rela_impr, self.serving_ms
        formats = "{:.4f}", "±{:.4f}", "{:.4f}", "{:+.1%}", "{:.2f}"
        cells = zip(values, formats, strict=True)
        return [
            self.model,
            *("-" if value is None else template.format(value) for value, template in cells),
        ]


@translate_errors
def compare(
    *,
    events: Source | None = None,
    items: Source | None = None,
    users: Source | None = None,
    impressions: Source | None = None,
    models: Sequence[str] = ("sum", "din", "dien"),
    seeds: int = 3,
    device: Device = "auto",
    config: Location | None = None,
    on_result: Callable[[list[Result]], None] = lambda _: None,
    **settings: Any,
) -> list[Result]:
    """The first of `models` is the baseline. Each may have its own settings, as in "dien:time_gaps=false".

    A comparison can take hours, so `on_result` gets the results so far after each model.
    """
    if seeds < 1:
        raise UserError(Parameter("seeds"), " must be at least 1.")
    configs = {name: split_settings(config, settings | _parse_model_settings(name))[0] for name in models}
    sources, results = Sources(events, items, users, impressions), []
    for result in _iter_results(sources, split_settings(config, settings)[1], configs, seeds, device):
        results.append(result)
        on_result(results)
    return results


def _parse_model_settings(name: str) -> dict[str, Any]:
    model, *settings = name.strip().split(":")
    if not all("=" in setting for setting in settings):
        raise UserError(f"Model {name!r}: write each setting as NAME=VALUE, as in dien:time_gaps=false.")
    return {"model": model} | dict(setting.split("=", 1) for setting in settings)


def _iter_results(
    sources: Sources, options: ReadOptions, configs: Mapping[str, Config], seeds: int, device: Device
) -> Iterator[Result]:
    base_auc = None
    with init_distributed(device) as group, TemporaryDirectory(prefix="dien-compare-") as temp_directory:
        for name, config in configs.items():
            [data] = prepare_datasets(sources, options, config)
            end = find_tail_start(_TEST_SHARE, data.targets.time, END_OF_TIME)
            max_targets = _TEST_EVENTS if data.targets.clicked is None else _TEST_IMPRESSIONS
            eval_set, metrics = EvalSet.draw(data, data.targets.time >= end, max_targets), []
            search: list[Epoch] = []
            for seed in range(config.seed, config.seed + seeds):
                console.print(f"Training {name} with seed {seed}")
                trainer = Trainer(data, config.model_copy(update={"seed": seed}), group, end=end)
                if trainer.has_search:
                    trainer.state.summary.epochs = search  # shared, so only the first seed searches
                checkpoint = trainer.run()
                metrics.append(eval_set.evaluate(data, checkpoint.build_network().predict))
            aucs = [each["auc"] for each in metrics if each["auc"] is not None]
            if not aucs:
                raise UserError("The latest tenth of the log, on which models are compared, has only one class.")
            gaucs = [each["gauc"] for each in metrics if each["gauc"] is not None]
            base_auc = base_auc or fmean(aucs)
            yield Result(
                model=name,
                aucs=aucs,
                auc=fmean(aucs),
                interval=float(student.ppf(0.975, seeds - 1)) * stdev(aucs) / seeds**0.5 if seeds > 1 else None,
                gauc=fmean(gaucs) if gaucs else None,
                rela_impr=compute_rela_impr(fmean(aucs), base_auc),
                serving_ms=Engine(publish_version(checkpoint, Path(temp_directory)), device).measure_latency_ms(
                    100, 500
                ),
            )
