"""Quantisation of vector features, such as text embeddings, to a few codes."""

from base64 import b64decode
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from dien_core.arrays import Codes, Floats
from dien_core.vectors import Rounded, to_float32


def _decode_matrix(text: str, columns: int) -> Floats:
    return to_float32(np.frombuffer(b64decode(text[1:]), "<u2")).reshape(-1, columns).astype(np.float64)


class Codebook(BaseModel):
    """Residual k-means along the principal axes: each level's code is the centroid nearest to the residual."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    length: int
    axes: str  # [A, length], encoded by `encode_vector`
    mean: list[float]  # [A], along the axes
    levels: list[str]  # each level's centroids, [K, A]

    @cached_property
    def _axes_AD(self) -> Floats:
        return _decode_matrix(self.axes, self.length)

    @cached_property
    def _levels(self) -> list[tuple[Floats, Any]]:
        levels = [_decode_matrix(text, len(self.mean)) for text in self.levels]
        return [(centroids_KA, (centroids_KA**2).sum(1) / 2) for centroids_KA in levels]

    @cached_property
    def size(self) -> int:
        return sum(len(centroids_KA) for centroids_KA, _ in self._levels)

    def quantize(self, vectors_ND: Rounded) -> Codes:
        """Return codes [N, levels], unique across levels. Double precision makes them independent of the batch size."""
        residual_NA = to_float32(vectors_ND).astype(np.float64) @ self._axes_AD.T - self.mean
        codes_NL, first = np.empty((len(residual_NA), len(self.levels)), np.int32), 0
        for level, (centroids_KA, half_norms_K) in enumerate(self._levels):
            nearest_N = (residual_NA @ centroids_KA.T - half_norms_K).argmax(1)
            residual_NA -= centroids_KA[nearest_N]
            codes_NL[:, level], first = first + nearest_N, first + len(centroids_KA)
        return codes_NL
