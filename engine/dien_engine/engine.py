"""One model version, loaded, warmed up and verified on one device."""

import logging
from collections.abc import Callable, Sequence
from statistics import median
from timeit import repeat

import numpy as np

from dien_core.arrays import Floats
from dien_engine.backends import DeviceError
from dien_engine.cost_model import BATCH_LIMITS
from dien_engine.devices import Opener, open_verified_backend, select_backend
from dien_engine.version import Version
from dien_model.config import Device
from dien_model.features.encoder import Inputs, Query
from dien_model.features.samples import make_synthetic_queries

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, version: Version, device: Device, opener: Opener = open_verified_backend) -> None:
        self.version = version
        self.device, self.backend = select_backend(version, device, opener)
        self.encoder, self.budget = version.load_encoder(), BATCH_LIMITS[self.device]
        if self.budget.on_host and version.fusable:
            self.budget = self.budget._replace(top_steps=version.manifest.config.top_steps)
        chosen = " (chosen by --device auto)" if device == "auto" else ""
        log.info("Model %s runs on %s%s, with %s.", version.name, self.device, chosen, self.backend.description)

    def score(self, queries: Sequence[Query]) -> list[Floats]:
        """Return each query's CTRs, which do not depend on the other queries."""
        return self._run_grouped(self.backend.predict, queries)

    def compute_attention(self, queries: Sequence[Query]) -> list[Floats]:
        """Return each query's attention weights [C, T]."""
        results = zip(self._run_grouped(self.backend.compute_attention, queries), queries, strict=True)
        return [weights_CT[:, : len(query.times_T)] for weights_CT, query in results]

    def _run_grouped(self, run: Callable[[Inputs], Floats], queries: Sequence[Query]) -> list[Floats]:
        if len(queries) == 1:
            return self._run_batch(run, queries)
        results: dict[int, Floats] = {}
        for group in self.budget.group_by_shape([(len(query.ads_CS), len(query.times_T), 1) for query in queries]):
            results.update(zip(group, self._run_batch(run, [queries[n] for n in group]), strict=True))
        return [results[n] for n in range(len(queries))]

    def _run_batch(self, run: Callable[[Inputs], Floats], queries: Sequence[Query]) -> list[Floats]:
        inputs = self.encoder.batch(queries)
        try:
            results_UC = run(inputs)
        except Exception as error:
            if self.budget.on_host:
                raise
            raise DeviceError(error) from error  # after most errors, CUDA fails every later call
        if np.count_nonzero(np.isfinite(results_UC)) < results_UC.size:
            raise FloatingPointError(f"model {self.version.name} returned a non-finite score")
        return [results_UC[u, : len(query.ads_CS)] for u, query in enumerate(queries)]

    def measure_latency_ms(self, steps: int, candidates: int) -> float:
        """Return the median latency of one query."""
        queries = make_synthetic_queries(self.encoder, [min(steps, self.encoder.schema.max_history)], candidates)
        return 1000 * median(repeat(lambda: self.score(queries), number=1, repeat=21))
