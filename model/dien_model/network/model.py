"""The architecture that every model shares: embeddings, an interest module and an MLP head.

`CtrModel.forward` is the whole model. Training calls the same stages on packed histories that many targets share.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dien_core.arrays import Floats
from dien_model.calibration import WEEKDAY_ROWS
from dien_model.config import Config
from dien_model.features.count_stats import COUNT_UNIT
from dien_model.features.encoder import Inputs
from dien_model.features.fields import PADDING
from dien_model.features.schema import WEEKDAY, Schema
from dien_model.features.time_features import AGE, GAP, POSITION
from dien_model.network.interests import INTERESTS, Sum
from dien_model.network.layers import ClockEmbedding, Dropout, FieldEmbedding, Head, HistoryMatchCounts, PositionBias


class UserState(NamedTuple):
    """The ad-independent features of one target."""

    mean_UE: Tensor
    next_item_query_UE: Tensor  # trained by the auxiliary loss
    log_length_U1: Tensor
    user_context_UH: Tensor


class HeadUserInputs(NamedTuple):
    """The part of a `UserState` that the head needs for each ad."""

    first_layer_UH: Tensor
    preferences_UJE: Tensor  # the history's mean, and the next-item query if it is trained


class CtrModel(nn.Module):
    field_sums_EK: Tensor
    first_weekday_row: Tensor
    calibration: Tensor
    calibration_weekdays: Tensor
    calibration_without_counts: Tensor
    conversion_calibration: Tensor
    conversion_calibration_without_counts: Tensor

    def __init__(self, schema: Schema, config: Config) -> None:
        super().__init__()
        fields = schema.get_fields("item")
        item_size = config.embedding_size * len(fields)
        context_size = config.embedding_size * len(schema.user_context_fields)
        self.item_slots = schema.item_slot_ranges[fields[-1].name].stop
        self.predicts_next = config.auxiliary != "none"

        self.table = nn.Embedding(schema.table_rows, config.embedding_size, sparse=True)
        nn.init.normal_(self.table.weight, std=0.05)
        self.items = FieldEmbedding(fields, config.unknown_rate)
        self.user_context = FieldEmbedding(schema.user_context_fields, config.unknown_rate)
        if actions := schema.get_fields("action"):
            self.actions = FieldEmbedding(actions, config.unknown_rate)
            self.action_shift = nn.Linear(config.embedding_size, item_size, bias=False)
        self.dropout = Dropout(config.dropout)
        self.interest = INTERESTS[config.model](item_size, config.hidden_size, len(fields), config.top_steps)
        self.gaps, self.ages = ClockEmbedding(item_size), ClockEmbedding(self.interest.width)
        self.next_item_query = nn.Linear(self.interest.width + item_size + context_size, item_size)
        self.repeats = HistoryMatchCounts(fields)
        by_field_EF = torch.eye(len(fields)).repeat_interleave(config.embedding_size, dim=0)
        self.register_buffer("field_sums_EK", nn.functional.pad(by_field_EF, (0, 1), value=1), persistent=False)
        self.first_count_slot, count_size = schema.item_slots, schema.ad_slots - schema.item_slots
        product_size = (1 + self.predicts_next) * (len(fields) + 1)
        joint_size = item_size + self.interest.width + self.repeats.width + count_size + product_size
        self.head = Head(2 * item_size + 1 + context_size, joint_size, config)
        self.position_bias = PositionBias()

        # See `dien_model.calibration.Calibration`.
        first_weekday_row = torch.tensor(schema.fields[WEEKDAY].unknown, dtype=torch.int32)
        self.register_buffer("first_weekday_row", first_weekday_row, persistent=False)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))
        self.register_buffer("calibration_weekdays", torch.zeros(WEEKDAY_ROWS))
        if count_size:
            self.register_buffer("calibration_without_counts", torch.tensor([1.0, 0.0]))

        self.conversion_head: Head | None = None
        if schema.has_conversions:
            self.conversion_head = Head(self.head.user.in_features, joint_size, config.conversion_head)
            self.register_buffer("conversion_calibration", torch.tensor([1.0, 0.0]))
            self.register_buffer("conversion_calibration_without_counts", torch.tensor([1.0, 0.0]))

    def embed(self, items_S: Tensor, id_dropout_rate: float = 0) -> Tensor:
        """Embed behaviours or ads, which share their embeddings."""
        items_E: Tensor = self.items(self.table, items_S[..., : self.item_slots], id_dropout_rate).flatten(-2)
        return items_E

    def embed_history(self, history_TS: Tensor, gaps_T: Tensor) -> tuple[Tensor, Tensor]:
        """Return the behaviours' embeddings, and the interest extractor's inputs, which add gaps and actions."""
        behaviours_TE = self.dropout(self.embed(history_TS))
        inputs_TE = behaviours_TE + self.gaps(gaps_T)
        if history_TS.shape[-1] > self.item_slots:
            actions_T1D = self.actions(self.table, history_TS[..., self.item_slots :])
            inputs_TE = inputs_TE + self.action_shift(actions_T1D.flatten(-2))
        return behaviours_TE, inputs_TE

    def compute_user_state(
        self, last_state_UH: Tensor, total_UE: Tensor, length_U: Tensor, last_age_U: Tensor, user_context_UP: Tensor
    ) -> UserState:
        """`total_UE` is the sum of the behaviours. It and `last_state_UH` are ignored where `length_U` is 0."""
        length_U1 = length_U[:, None].to(last_state_UH.dtype)
        nonempty_U1 = length_U1.clamp(max=1)
        mean_UE = total_UE * (nonempty_U1 / length_U1.clamp(min=1))
        user_context_UH = self.dropout(self.user_context(self.table, user_context_UP).flatten(-2))
        next_item_query_UE = self.next_item_query(
            torch.cat([last_state_UH * nonempty_U1 + self.ages(last_age_U), mean_UE, user_context_UH], dim=-1)
        )
        return UserState(mean_UE, next_item_query_UE + mean_UE, (length_U1 + 1).log(), user_context_UH)

    def project_user(self, head: Head, user: UserState) -> HeadUserInputs:
        preferences = (user.mean_UE, user.next_item_query_UE) if self.predicts_next else (user.mean_UE,)
        return HeadUserInputs(head.user(torch.cat(user, dim=-1)), torch.stack(preferences, dim=1))

    def add_ages(self, states_TH: Tensor, clock_T3: Tensor) -> Tensor:
        aged_TH: Tensor = states_TH + self.ages(clock_T3[..., AGE]) + self.ages(clock_T3[..., POSITION])
        return aged_TH

    def compute_interaction(
        self, states_UTH: Tensor, history_UTS: Tensor, clock_UT3: Tensor, ads_UCS: Tensor, ads_UCE: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each ad's interest vector and match counts. This is the only O(candidates × steps) stage."""
        matches = self.repeats.find_matches(history_UTS, ads_UCS)
        valid_mask_UT = clock_UT3[..., AGE] != PADDING
        interest_UCH = self.interest(self.add_ages(states_UTH, clock_UT3), valid_mask_UT, ads_UCE, matches)
        if isinstance(self.interest, Sum):  # pooling is the same for every ad
            interest_UCH = interest_UCH.expand(-1, ads_UCS.shape[1], -1)
        return interest_UCH, self.repeats(matches, clock_UT3)

    def compute_logits(
        self, head: Head, user: HeadUserInputs, ads_UCS: Tensor, ads_UCE: Tensor, *interaction: Tensor
    ) -> Tensor:
        """Return the uncalibrated logits [U, C] of `head`."""
        features = [ads_UCE, *interaction]
        if ads_UCS.shape[-1] > self.first_count_slot:
            features.append(ads_UCS[..., self.first_count_slot :] * (1 / COUNT_UNIT))
        # The dot product of each preference with the ad: for each field, and in total.
        products_UCJK = (ads_UCE[:, :, None] * user.preferences_UJE[:, None]) @ self.field_sums_EK
        logits_UC: Tensor = head(user.first_layer_UH[:, None], *features, products_UCJK.flatten(2))
        return logits_UC

    def get_weekday_offsets(self, user_context_UP: Tensor) -> Tensor:
        row_U = user_context_UP[:, WEEKDAY].maximum(self.first_weekday_row) - self.first_weekday_row
        return self.calibration_weekdays.index_select(0, row_U)

    def calibrate_without_counts(self, logits_C: Tensor, ads_CS: Tensor, calibration: str = "calibration") -> Tensor:
        """Apply the second slope and intercept of the buffer `calibration` to the ads that have no live counts."""
        if ads_CS.shape[-1] == self.first_count_slot:
            return logits_C
        slope, intercept = getattr(self, f"{calibration}_without_counts")
        return torch.where(ads_CS[..., self.first_count_slot] == 0, logits_C * slope + intercept, logits_C)

    def forward(self, history: Tensor, clock: Tensor, situation: Tensor, ads: Tensor) -> Tensor:
        """Return CTRs [U, C] for the encoder's `Inputs`, or (ctr, cvr) as [U, C, 2] with a conversion head."""
        user_count, step_count, _ = history.shape
        behaviours_UTE, inputs_UTE = self.embed_history(history, clock[..., GAP])
        states_UTH = self.interest.extract(inputs_UTE, clock[..., GAP] != PADDING)
        length_U = (clock[..., AGE] != PADDING).sum(1)
        last_step_U = (length_U - 1).clamp(min=0)
        last_age_U = clock[..., AGE].gather(1, last_step_U[:, None])[:, 0]
        # Multiplying by `step_count` would add a host-to-device copy, which a CUDA graph cannot replay.
        last_U = torch.arange(0, user_count * step_count, step_count, device=history.device) + last_step_U
        state_UH, total_UE = (x.flatten(0, 1).index_select(0, last_U) for x in (states_UTH, behaviours_UTE.cumsum(1)))
        user = self.compute_user_state(state_UH, total_UE, length_U, last_age_U, situation)
        ads_UCE = self.embed(ads)
        interaction = self.compute_interaction(states_UTH, history, clock, ads, ads_UCE)

        def compute_rates(head: Head, calibration: str, offset_U1: Tensor | float) -> Tensor:
            slope, intercept = getattr(self, calibration)
            logits_UC = self.compute_logits(head, self.project_user(head, user), ads, ads_UCE, *interaction)
            logits_UC = logits_UC * slope + (intercept + offset_U1)
            return torch.sigmoid(self.calibrate_without_counts(logits_UC, ads, calibration))

        ctr_UC = compute_rates(self.head, "calibration", self.get_weekday_offsets(situation)[:, None])
        if not self.conversion_head:
            return ctr_UC
        return torch.stack([ctr_UC, compute_rates(self.conversion_head, "conversion_calibration", 0)], dim=-1)

    @torch.no_grad()
    def predict(self, inputs: Inputs) -> Floats:
        tensors = (torch.as_tensor(codes, device=self.calibration.device) for codes in inputs)
        rates: Floats = self.eval()(*tensors).numpy(force=True)
        return rates
