"""The statistics of the live counts that training fits. `dien_model.counts` computes the counts."""

from pydantic import BaseModel, ConfigDict

COUNT_UNIT = 2**20  # counts follow an ad's codes as fixed-point integers with this denominator


class CountFeatureStats(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    click_rate: float  # of the training log; 0 for a log of events alone
    conversion_rate: float = 0  # per click; 0 for a log without conversions
    positions: bool
    pair_recency: bool = False  # whether the ages of a user's impressions of an ad are inputs; format 2 lacks them
    sampling_rate: float = 1  # the fraction of a user's non-clicks that a weighted training log has
    # The minutes without a row after which a stream is stale; 0 for one that the model does not need.
    impressions_silence: int = 0
    events_silence: int = 0
    most_traffic: list[float] = []  # the largest sums of all rows, by kind and half-life
    scales: list[tuple[float, float, float, float]] = []  # of each value: minimum, maximum, mean and deviation

    @property
    def impressions(self) -> bool:
        return self.click_rate > 0

    @property
    def conversions(self) -> bool:
        return self.conversion_rate > 0

    def is_compatible(self, other: "CountFeatureStats") -> bool:
        """Whether both give the same input columns."""
        return all(getattr(self, name) == getattr(other, name) for name in ("impressions", "conversions", "positions"))

    @property
    def width(self) -> int:
        return len(self.scales)
