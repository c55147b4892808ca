"""The layers that every model shares."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from dien_model.calibration import POSITION_COUNT, POSITION_SCALE
from dien_model.config import Config
from dien_model.features.fields import FRACTION_UNIT, PADDING, Field, get_slot_ranges
from dien_model.features.time_features import AGE, AGE_ROWS, CLOCK_ROWS, POSITION, TimeBucketizer


class ClockEmbedding(nn.Embedding):
    """A small dense table with one row for each time bucket."""

    def __init__(self, width: int, std: float = 0.05) -> None:
        super().__init__(CLOCK_ROWS, width)
        nn.init.normal_(self.weight, std=std)

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        # The backward pass of index_select is several times faster on a CPU than that of a dense embedding.
        return self.weight.index_select(0, input.flatten().long()).view(*input.shape, self.embedding_dim)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        return input * torch.rand_like(input).ge_(self.p).div_(1 - self.p)  # on a CPU, faster than `bernoulli_`


class FieldEmbedding(nn.Module):
    """Embeds each field as a weighted sum of rows: the mean of its values, or the interpolation of two knots."""

    unknown_S: Tensor
    field_of_slot_SF: Tensor
    is_upper_S: Tensor  # 1 for the second slot of an interpolated field
    row_slot_S: Tensor  # the slot that holds each slot's row
    fraction_slot_S: Tensor  # the slot that holds each slot's interpolation weight
    fraction_scale_S: Tensor

    def __init__(self, fields: Sequence[Field], unknown_rate: float) -> None:
        super().__init__()
        self.unknown_rate, self.interpolates = unknown_rate, any(field.interpolated for field in fields)
        slots = [(index, field, offset) for index, field in enumerate(fields) for offset in range(field.width)]
        is_lower_S, is_upper_S = (
            torch.tensor([field.interpolated and offset == knot for _, field, offset in slots], dtype=torch.int32)
            for knot in (0, 1)
        )
        buffers = {
            "unknown_S": torch.tensor([field.unknown for _, field, _ in slots], dtype=torch.int32),
            "field_of_slot_SF": torch.eye(len(fields))[[index for index, _, _ in slots]],
            "is_upper_S": is_upper_S,
            "row_slot_S": torch.arange(len(slots)) - is_upper_S,
            "fraction_slot_S": torch.arange(len(slots)) + is_lower_S,
            "fraction_scale_S": (is_lower_S - is_upper_S) / FRACTION_UNIT,
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, table: nn.Embedding, codes_S: Tensor, id_dropout_rate: float = 0) -> Tensor:
        """Map [..., S] codes to [..., F, D] vectors. `id_dropout_rate` applies to the first slot, in training."""
        rows_S = codes_S.maximum(self.unknown_S)
        if self.training:  # dropping known values is what trains the unknown rows
            noise_S = torch.rand_like(codes_S, dtype=torch.float32)
            dropped_S = noise_S < self.unknown_rate
            dropped_S[..., 0] |= noise_S[..., 0] < id_dropout_rate
            rows_S = torch.where(dropped_S, self.unknown_S, rows_S)
        mixer_SF = self.field_of_slot_SF
        if mixer_SF.shape[0] == mixer_SF.shape[1]:
            vectors_FD: Tensor = table(rows_S)
            return vectors_FD
        weights_S = (codes_S != PADDING).to(mixer_SF.dtype)
        if self.interpolates:
            weights_S = weights_S * (1 - self.is_upper_S)
        weights_S = weights_S / (weights_S @ (mixer_SF @ mixer_SF.T)).clamp(min=1)
        if self.interpolates:
            weights_S = weights_S + codes_S.index_select(-1, self.fraction_slot_S) * self.fraction_scale_S
            rows_S = rows_S.index_select(-1, self.row_slot_S)
            rows_S = rows_S + (rows_S - self.unknown_S).minimum(self.is_upper_S)  # an unknown row has no upper knot
        weighted_SD: Tensor = table(rows_S) * weights_S[..., None]
        return (weighted_SD.mT.contiguous() @ mixer_SF).mT  # one matrix product, not a batch of tiny ones


class HistoryMatchCounts(nn.Module):
    """Recency-weighted counts of the ad's id, category and other field values in the history."""

    CURVE_COUNT = 4

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__()
        self.fields, self.first_slots = fields, [slots.start for slots in get_slot_ranges(fields)]
        self.width = self.CURVE_COUNT * len(fields)
        self.recency = ClockEmbedding(self.CURVE_COUNT, std=0.3)

    @torch.no_grad()
    def init_decay(self, clock: TimeBucketizer) -> None:
        """Initialise the curves to decay at 1, 1/2, 1/4 and 1/16 of the oldest trained age."""
        doublings_BK = torch.arange(len(AGE_ROWS))[:, None] - clock.trained[AGE][-1] + torch.tensor([0, 1, 2, 4])
        self.recency.weight.zero_()[AGE_ROWS] = -(4.0**doublings_BK).clamp(max=6)

    def get_match_keys(self, items_S: Tensor) -> Tensor:
        """Return [..., F]: each field's first code, or PADDING where it can match nothing."""
        return torch.stack([self._get_match_key(items_S, index) for index in range(len(self.fields))], dim=-1)

    def _get_match_key(self, items_S: Tensor, index: int) -> Tensor:
        """Missing values do not match. Nor do interpolated numbers, as a score would jump at each knot."""
        field, codes = self.fields[index], items_S[..., self.first_slots[index]]
        return torch.where(codes > PADDING if field.interpolated else codes == field.unknown, PADDING, codes)

    def find_matches(self, history_UTS: Tensor, ads_UCS: Tensor) -> list[Tensor]:
        """Return [U, T, C] for each field: 1 where the step has the ad's value."""
        return [
            (self._get_match_key(history_UTS, index)[..., None] == ads_UCS[:, None, :, slot]).to(self.recency.weight)
            for index, slot in enumerate(self.first_slots)
        ]

    def forward(self, matches: Sequence[Tensor], clock_UT3: Tensor) -> Tensor:
        weights_UTK = (self.recency(clock_UT3[..., AGE]) + self.recency(clock_UT3[..., POSITION])).exp()
        weights_UTK = weights_UTK * (clock_UT3[..., AGE, None] != PADDING)  # a shared window has later events too
        counts = [weights_UTK.mT @ match_UTC for match_UTC in matches]  # the longest axis is last, for SIMD
        return (torch.cat(counts, dim=1) + 1).log().mT


class PositionBias(nn.Module):
    """The training-time logit offset of an ad's position (Guo et al., PAL). It is 0 for the first position."""

    def __init__(self) -> None:
        super().__init__()
        self.steps = nn.Parameter(torch.zeros(POSITION_COUNT - 1))  # differences between consecutive positions
        self.missing = nn.Parameter(torch.zeros(1))

    def forward(self, position_N: Tensor) -> Tensor:
        """`position_N` is 0-based, with -1 for a missing position."""
        offsets_P = torch.cat([self.missing, self.missing.new_zeros(1), self.steps.cumsum(0)]) * POSITION_SCALE
        return offsets_P.index_select(0, position_N.clamp(max=POSITION_COUNT - 1) + 1)


class Dice(nn.Module):
    """p·x + (1 − p)·α·x, where p = σ((x − E[x]) / √(Var[x] + ε))."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(width, eps=1e-5, momentum=0.05, affine=False)
        self.alpha = nn.Parameter(torch.zeros(width))

    def forward(self, x_NH: Tensor) -> Tensor:
        p_NH = torch.sigmoid(self.norm(x_NH))
        if not torch.compiler.is_exporting():
            return x_NH * torch.addcmul(self.alpha, p_NH, 1 - self.alpha)
        # BatchNormalization is the only ONNX operator that scales and shifts in a single pass.
        zeros = torch.zeros_like(self.alpha)
        return x_NH * nn.functional.batch_norm(p_NH, zeros, zeros + 0.5, 1 - self.alpha, self.alpha, eps=0.5)


class Prelu(nn.PReLU):
    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # ONNX Runtime's PRelu branches on each element, and is slower than this
            return input + (self.weight - 1) * input.clamp(max=0)
        return super().forward(input)


class Head(nn.Module):
    """The MLP. Its first layer is split, so that the user's term is computed once for all ads."""

    def __init__(self, user_size: int, joint_size: int, config: Config) -> None:
        super().__init__()
        self.user = nn.Linear(user_size, config.head_sizes[0])
        self.joint = nn.Linear(joint_size, config.head_sizes[0], bias=False)
        self.rest = nn.Sequential()
        for input_size, output_size in pairwise((*config.head_sizes, 1)):
            self.rest.append(Dice(input_size) if config.activation == "dice" else Prelu(input_size))
            self.rest.append(nn.Linear(input_size, output_size))

    def forward(self, user_term_U1H: Tensor, *joint_UCH: Tensor) -> Tensor:
        """`user_term_U1H` is the output of `self.user`."""
        first_UCH = user_term_U1H + self.joint(torch.cat(joint_UCH, dim=-1))
        logits_UC: Tensor = self.rest(first_UCH.flatten(0, 1)).view(first_UCH.shape[:2])
        return logits_UC
