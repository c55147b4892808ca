"""The settings of a training run. docs/training.md describes each."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationError,
)

from dien_core.errors import Parameter, UserError
from dien_core.limits import MAX_HISTORY

ModelKind = Literal["sum", "mean", "bi-interaction", "din", "gru-attention", "aigru", "agru", "dien"]
Device = Literal["auto", "cpu", "cuda"]
Name = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
NonNegative = Annotated[float, Field(ge=0)]

MAX_LARGE_LOG_EPOCHS = 4  # a log that is large enough to get so few does not overfit, and needs no search


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # Features
    max_history: int = Field(100, ge=1, le=MAX_HISTORY)
    max_age_days: PositiveFloat | None = None
    event_fields: tuple[Name, ...] = ()
    context: tuple[Name, ...] = ()
    ad_fields: tuple[Name, ...] = ()
    numeric: tuple[Name, ...] = ()
    categorical: tuple[Name, ...] = ()
    min_count: PositiveInt = 2
    time_gaps: bool = True
    live_counts: bool = True
    position: Name | None = None
    click_window_minutes: NonNegative = 30
    conversion_window_hours: NonNegative | None = None

    # Network
    model: ModelKind = "dien"
    embedding_size: PositiveInt = 32
    hidden_size: PositiveInt = 36
    top_steps: int = Field(2, ge=0)
    head_sizes: tuple[PositiveInt, ...] = Field((100, 40), min_length=1)
    conversion_head_sizes: tuple[PositiveInt, ...] = Field((16,), min_length=1)
    activation: Literal["dice", "prelu"] = "dice"

    # Losses
    auxiliary_loss: Literal["softmax", "binary", "none"] | None = None
    auxiliary_weight: NonNegative = 0.4
    listwise_weight: NonNegative = 0.3
    auxiliary_negatives: PositiveInt = 256
    mini_batch_aware: NonNegative = 0.005
    negatives: PositiveInt = 4
    catalogue_negatives: Fraction = 0.0
    keep_non_clicks: float = Field(1.0, gt=0, le=1)
    click_steps: PositiveInt = 24

    # Optimisation
    epochs: PositiveInt | None = None
    patience: PositiveInt = 2
    batch_size: int = Field(1024, ge=2)
    learning_rate: PositiveFloat = 0.003
    table_rate: PositiveFloat = 10.0
    weight_decay: NonNegative = 0.1
    dropout: Fraction = 0.0
    without_counts: Fraction = 0.2
    unknown_rate: Fraction = 0.03
    validation_share: float = Field(0.1, gt=0, le=0.5)
    seed: int = Field(0, ge=0)

    # Promotion gate
    margin: NonNegative = 0.02

    @property
    def auxiliary(self) -> str:
        """The effective `auxiliary_loss`. By default only DIEN has one."""
        return self.auxiliary_loss or ("softmax" if self.model == "dien" else "none")

    @property
    def conversion_head(self) -> Self:
        """The settings of the conversion head. A batch has too few clicks for the batch statistics of Dice."""
        return self.model_copy(update={"head_sizes": self.conversion_head_sizes, "activation": "prelu"})

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy with `defaults` applied to the settings that were not set explicitly."""
        return self.model_copy(update={name: defaults[name] for name in defaults.keys() - self.model_fields_set})

    def with_dataset_defaults(
        self, item_field_count: int, slate_width: float | None, epochs: int, parent: "Config | None"
    ) -> Self:
        """Apply the defaults that depend on the dataset. `slate_width` is None for a log without impressions."""
        dropout = 0.2 if epochs > (2 if slate_width else MAX_LARGE_LOG_EPOCHS) else 0.0
        # Numerous fields tend to have low cardinality, which needs few embedding dimensions.
        size = 32 if item_field_count <= 2 else 16 if item_field_count <= 4 else 8
        defaults = {"embedding_size": parent.embedding_size if parent else size, "dropout": dropout}
        if slate_width:  # click labels are a stronger signal than next-item prediction
            defaults["auxiliary_weight"] = 0.0
        if slate_width and not parent:  # high-cardinality embeddings must converge within one epoch
            defaults |= {"batch_size": min(round(384 * slate_width), self.batch_size), "table_rate": 5.0}
            defaults |= {"learning_rate": 0.006, "without_counts": 0.1}
        elif epochs <= MAX_LARGE_LOG_EPOCHS and not parent:  # few epochs need more optimiser steps each
            defaults |= {"batch_size": 384, "learning_rate": 0.005, "table_rate": 4.0, "auxiliary_weight": 1.0}
        return self.with_defaults(**defaults)

    def get_max_epochs(self, target_count: int, slate_count: int | None) -> int:
        """Return `epochs`, or by default fewer for a larger log: 7 for 100,000 events, and 2 from a million on.

        Click labels overfit sooner than events. Impressions in one slate are correlated, so they count for less.
        """
        epochs = max(2, 2100 / target_count**0.5) if slate_count is None else 900 / (target_count * slate_count) ** 0.25
        return self.epochs or max(1, min(20, round(epochs)))

    @classmethod
    def load(cls, file: Path | None = None, **options: Any) -> Self:
        """Merge the settings. `options` override the TOML `file`, which overrides the defaults."""
        try:
            settings = tomllib.loads(file.read_text(encoding="utf-8-sig")) if file else {}
        except (OSError, ValueError) as error:
            raise UserError("Cannot read ", Parameter("config", file), f" as TOML: {error}") from error
        try:
            return cls(**settings | {name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            detail = error.errors()[0]
            if detail["type"] == "extra_forbidden":
                detail["msg"] = f"there is no such setting. Choose from {', '.join(cls.model_fields)}"
            raise UserError(f"Setting {detail['loc'][0]} = {detail['input']!r}: {detail['msg']}.") from error
