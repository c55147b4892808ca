"""DIEN on a GPU: ONNX Runtime around the fused kernels, captured as one CUDA graph for each of a few shapes.

A batch is padded and split to fit those shapes, so serving only replays graphs and allocates no device memory.
"""

from collections.abc import Callable, Iterator
from itertools import product
from math import ceil
from threading import Lock

import numpy as np

from dien_core.arrays import Codes, Floats
from dien_core.limits import MAX_HISTORY
from dien_engine.cost_model import BATCH_LIMITS, estimate_cost
from dien_engine.cuda.graph import CudaGraph, StagedModel
from dien_engine.version import TOLERANCE, Version
from dien_model.features.encoder import Encoder, Inputs
from dien_model.features.samples import make_synthetic_queries

USER_BUCKETS = (1, 2, 4, 8, 16, 32, 64)
STEP_BUCKETS = (32, 128, 512, 2048, MAX_HISTORY)
AD_BUCKETS = (64, 512)


def _pad_ads(ads_UCS: Codes, ad_count: int) -> Codes:
    return np.pad(ads_UCS, ((0, 0), (0, ad_count - ads_UCS.shape[1]), (0, 0)))


def _iterate_examples(probe: Inputs) -> Iterator[Inputs]:
    """Yield `probe` at each shape, largest first, so that later graphs reuse the memory of the first."""
    step_counts = {min(steps, probe.history.shape[1]) for steps in STEP_BUCKETS}  # the probe has max_history steps
    for steps, ads, users in sorted(product(step_counts, AD_BUCKETS, USER_BUCKETS), reverse=True):
        if users // 2 * estimate_cost(steps, ads) < BATCH_LIMITS["cuda"].batch:
            history, clock, situation, ads_UCS = (codes[np.arange(users) % len(codes)] for codes in probe)
            yield Inputs(history[:, :steps], clock[:, :steps], situation, _pad_ads(ads_UCS[:, :ads], ads))


def _verify_graph(graph: CudaGraph, encoder: Encoder, reference: Callable[[Inputs], Floats]) -> None:
    """Compare `graph` with `reference` on new inputs of its full shape."""
    inputs = encoder.batch(make_synthetic_queries(encoder, [graph.steps] * graph.users, graph.ads))
    if not (error := np.abs(graph.predict(inputs) - reference(inputs)).max()) <= TOLERANCE["cuda"]:
        shape = f"users={graph.users}, steps={graph.steps}, ads={graph.ads}"
        raise ArithmeticError(f"the CUDA graph for {shape} differs from the CPU by {error:.1e}")


class FusedCudaBackend:
    description = "ONNX Runtime and the fused CUDA kernels"
    attends = True

    def __init__(self, version: Version, reference: Callable[[Inputs], Floats], device: str = "cuda") -> None:
        """`reference` returns the expected scores."""
        model, encoder, self._lock = StagedModel(version, device), version.load_encoder(), Lock()
        graphs = [CudaGraph(model, example) for example in _iterate_examples(version.load_probe()[0])]
        self._graphs: dict[tuple[int, int], list[CudaGraph]] = {}  # by (steps, ads), in ascending order of size
        # Verified after the last capture, which has overwritten any temporary that a graph wrongly reads.
        for graph in reversed(graphs):
            _verify_graph(graph, encoder, reference)
            self._graphs.setdefault((graph.steps, graph.ads), []).append(graph)

    def predict(self, inputs: Inputs) -> Floats:
        return self._run_graphs(CudaGraph.predict, inputs)

    def compute_attention(self, inputs: Inputs) -> Floats:
        return self._run_graphs(CudaGraph.compute_attention, inputs)[..., : inputs.history.shape[1]]

    def _run_graphs(self, method: Callable[[CudaGraph, Inputs], Floats], inputs: Inputs) -> Floats:
        (users, candidates, slots), steps = inputs.ads.shape, inputs.history.shape[1]
        shape = next(key for key in self._graphs if key[0] >= steps and key[1] >= min(candidates, AD_BUCKETS[-1]))
        graphs, rows_per_user = self._graphs[shape], ceil(candidates / shape[1])
        if rows_per_user > 1:
            history, clock, situation = (codes.repeat(rows_per_user, axis=0) for codes in inputs[:-1])
            ads_UCS = _pad_ads(inputs.ads, rows_per_user * shape[1]).reshape(-1, shape[1], slots)
            inputs = Inputs(history, clock, situation, ads_UCS)
        results, max_rows = [], graphs[-1].users
        for start in range(0, users * rows_per_user, max_rows):
            chunk = Inputs(*(codes[start : start + max_rows] for codes in inputs))
            with self._lock:
                results.append(method(next(graph for graph in graphs if graph.users >= len(chunk.ads)), chunk))
        return np.concatenate(results).reshape(users, -1, *results[0].shape[2:])[:, :candidates]
