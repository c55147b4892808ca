"""A trained model that scores and evaluates tables."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from os import fspath
from typing import Any, get_args

import numpy as np

from dien_core.arrays import Floats
from dien_core.errors import Parameter, UserError
from dien_ctr.errors import translate_errors
from dien_ctr.options import Location, parse_read_options
from dien_ctr.reports.evaluate import Evaluation, evaluate_model
from dien_ctr.reports.slices import fetch_slicing, parse_column_names, select_untyped
from dien_ctr.score_output import check_output, write_scores
from dien_ctr.scoring import score_targets
from dien_engine.devices import prefer_faster_device
from dien_engine.engine import Engine
from dien_engine.registry import ModelRegistry
from dien_model.config import Device
from dien_model.data.dataset import Dataset
from dien_model.data.index import build_index
from dien_model.data.logs import Logs, Sources
from dien_tables import Source, Tables


class Model:
    """The live version of a model directory, or one version. It runs on the same engine as `dien serve`.

    A table is a path, or a pandas, Polars or Arrow table. `reading` takes the options of docs/tables.md.
    """

    @translate_errors
    def __init__(self, models: Location, device: Device = "auto") -> None:
        if device not in get_args(Device):
            raise UserError(Parameter("device"), f" must be one of {', '.join(get_args(Device))}, not {device!r}.")
        self._version, self._device = ModelRegistry(models).open_live(), device
        self._location = fspath(models)
        self.path, self.version = self._version.path, self._version.name  # for a URL, `path` is the local cache
        self.config, self.summary = self._version.manifest.config, self._version.manifest.summary

    def __repr__(self) -> str:
        return f"Model({self._location!r})"

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self._version, prefer_faster_device(self._device, self.config))

    @property
    @translate_errors
    def device(self) -> str:
        return self._engine.device

    @translate_errors
    def score(
        self,
        *,
        pairs: Source,
        events: Source | None = None,
        items: Source | None = None,
        users: Source | None = None,
        impressions: Source | None = None,
        out: Location | None = None,
        with_cvr: bool = False,
        **reading: Any,
    ) -> Floats:
        """Return each pair's CTR in input order. With `out`, also write the pairs and scores as CSV or Parquet.

        `with_cvr` returns (ctr, cvr) as [N, 2]. `out` gets a `cvr` column whenever the model predicts conversions.
        """
        has_conversions = self._engine.encoder.schema.has_conversions
        if with_cvr and not has_conversions:
            raise UserError(Parameter("with_cvr"), " needs a model trained on impressions with a `converted` column.")
        if out:
            check_output(out, [pairs, events, items, users, impressions])
        with Tables(parse_read_options(reading)) as tables:
            logs, data = self._read_dataset(tables, Sources(events, items, users, impressions, pairs))
            assert logs.targets
            rates = np.empty((logs.targets.rows, 2) if has_conversions else logs.targets.rows, np.float32)
            rates[data.targets.row] = score_targets(self._engine, data)
            if out:
                write_scores(tables.db, logs.targets, rates, out)
        return rates[:, 0] if has_conversions and not with_cvr else rates

    @translate_errors
    def evaluate(
        self,
        *,
        events: Source | None = None,
        items: Source | None = None,
        users: Source | None = None,
        impressions: Source | None = None,
        by: str | Sequence[str] = (),
        **reading: Any,
    ) -> Evaluation:
        """Evaluate on the impressions, or else the events, that the model never trained on.

        `by` names columns of `impressions` or `items`, or "day".
        """
        columns = parse_column_names(by)
        with Tables(parse_read_options(reading)) as tables:
            logs, data = self._read_dataset(tables, Sources(events, items, users, impressions), select_untyped(columns))
            table = logs.impressions and replace(logs.impressions, features=logs.extra_columns)
            row_N, time_N = data.targets.item if data.targets.row is None else data.targets.row, data.targets.time
            slicings = {name: fetch_slicing(tables.db, name, table, logs.items, row_N, time_N) for name in columns}
        read = filter(None, (logs.events, logs.impressions, logs.items, logs.users))
        files = {"model": self._location} | {table.name: table.source for table in read}
        summary = self.summary.model_copy(update={"calibration": self._version.load_calibration()})
        return evaluate_model(data, self._engine.backend.predict, self.version, self.config, summary, files, slicings)

    @translate_errors
    def item_embeddings(self) -> tuple[list[str], Floats]:
        """Return the item ids seen in training, and for each the concatenation of its fields' embeddings."""
        encoder = self._version.load_encoder()
        ids = self._version.load_item_ids()
        return ids, encoder.embed(ids, self._version.load_embedding_table())

    def _read_dataset(self, tables: Tables, sources: Sources, extra: Sequence[str] = ()) -> tuple[Logs, Dataset]:
        encoder = self._engine.encoder
        context = [field.name for field in encoder.schema.get_fields("context")]
        required = "impressions" if encoder.schema.clicks_are_events else "events"
        if getattr(sources, required) is None:
            raise UserError(f"The model's histories come from the {required}. Give ", Parameter(required))
        logs = Logs.read(tables, sources, self.config, context, extra, encoder.schema.clicks_are_events)
        user_columns = (logs.users.features | logs.users.vectors) if logs.users else {}
        if missing := [field.name for field in encoder.schema.get_fields("profile") if field.name not in user_columns]:
            raise UserError(f"The model reads the users' {', '.join(missing)}. Give them in ", Parameter("users"))
        return logs, Dataset.encode(logs, build_index(logs), encoder)
