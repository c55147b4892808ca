"""The interest modules: each maps a user's behaviours to one vector for each ad."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from dien_model.config import ModelKind
from dien_model.network.layers import Prelu
from dien_model.network.recurrence import Augru, Gru, GruWeights, augru_step, compute_last_state, is_fusable

Matches = Sequence[Tensor]  # for each item field, [U, T, C]: 1 where the step equals the ad


class Interest(nn.Module):
    """`extract` sees only the behaviours. `forward` sees its states, with their ages added, and the ads."""

    def __init__(self, item: int, hidden: int, fields: int = 0, top_steps: int = 0) -> None:
        super().__init__()
        self.width = item

    def extract(self, behaviours_UTE: Tensor, valid_mask_UT: Tensor) -> Tensor:
        return behaviours_UTE


class Sum(Interest):
    def forward(self, states_UTH: Tensor, valid_mask_UT: Tensor, ads_UCE: Tensor, matches: Matches = ()) -> Tensor:
        return valid_mask_UT[:, None].to(states_UTH.dtype) @ states_UTH


class Mean(Sum):
    def forward(self, states_UTH: Tensor, valid_mask_UT: Tensor, ads_UCE: Tensor, matches: Matches = ()) -> Tensor:
        return super().forward(states_UTH, valid_mask_UT, ads_UCE) / valid_mask_UT.sum(1).clamp(min=1)[:, None, None]


class BiInteraction(Sum):
    def forward(self, states_UTH: Tensor, valid_mask_UT: Tensor, ads_UCE: Tensor, matches: Matches = ()) -> Tensor:
        total_U1H = super().forward(states_UTH, valid_mask_UT, ads_UCE)
        return (total_U1H.square() - super().forward(states_UTH.square(), valid_mask_UT, ads_UCE)) / 2


class ActivationUnit(nn.Module):
    """DIN's w = MLP([e, q, e − q, e·q]), without a softmax, and without materialising that input."""

    def __init__(self, item: int, hidden: int) -> None:
        super().__init__()
        self.first = nn.Linear(4 * item, hidden)
        self.activation = Prelu()
        self.last = nn.Linear(hidden, 1)

    def forward(self, states_UTE: Tensor, valid_mask_UT: Tensor, ads_UCE: Tensor) -> Tensor:
        state, ad, difference, product = self.first.weight.T.chunk(4)
        # The terms that are linear in a behaviour form one matrix for each ad.
        by_state_UECH = ads_UCE.transpose(1, 2)[..., None] * product[:, None] + (state + difference)[:, None]
        hidden_UTCH = (states_UTE @ by_state_UECH.flatten(2)).unflatten(2, by_state_UECH.shape[2:])
        hidden_UTCH = hidden_UTCH + (ads_UCE @ (ad - difference) + self.first.bias)[:, None]
        weights_UTC: Tensor = self.last(self.activation(hidden_UTCH.flatten(0, 2))).view(hidden_UTCH.shape[:3])
        return weights_UTC.transpose(1, 2) * valid_mask_UT[:, None]


class Din(Interest):
    def __init__(self, item: int, hidden: int, fields: int = 0, top_steps: int = 0) -> None:
        super().__init__(item, hidden)
        self.attention = ActivationUnit(item, hidden)

    def forward(self, states_UTH: Tensor, valid_mask_UT: Tensor, ads_UCE: Tensor, matches: Matches = ()) -> Tensor:
        weights_UCT: Tensor = self.attention(states_UTH, valid_mask_UT, ads_UCE)
        return weights_UCT @ states_UTH


class Attention(nn.Module):
    """The softmax of hᵀ W q, plus a bonus for each field in which the step equals the ad. It is zero on padding."""

    def __init__(self, item: int, hidden: int, fields: int) -> None:
        super().__init__()
        self.bilinear = nn.Linear(hidden, item, bias=False)
        self.bonus_F = nn.Parameter(torch.full((fields,), 2.0))  # a step that is never selected gets no gradient

    def forward(self, states_UTH: Tensor, valid_mask_UT: Tensor, ads_UCE: Tensor, matches: Matches = ()) -> Tensor:
        valid_mask_U1T = valid_mask_UT[:, None].to(states_UTH.dtype)
        logits_UCT = (ads_UCE @ self.bilinear.weight) @ states_UTH.transpose(1, 2)
        for field, match_UTC in enumerate(matches):
            logits_UCT = logits_UCT + self.bonus_F[field] * match_UTC.mT
        return (logits_UCT + (valid_mask_U1T - 1) * 1e9).softmax(-1) * valid_mask_U1T


class InterestEvolution(Interest):
    """An interest extractor GRU, followed by an attention-weighted second recurrence."""

    evolution_type: type[GruWeights] = GruWeights

    def __init__(self, item: int, hidden: int, fields: int = 0, top_steps: int = 0) -> None:
        super().__init__(item, hidden)
        self.width, self.top_steps = hidden, top_steps
        self.extractor = Gru(item, hidden)
        self.attention = Attention(item, hidden, fields)
        self.evolution = self.evolution_type(hidden, hidden)

    def extract(self, behaviours_UTE: Tensor, valid_mask_UT: Tensor) -> Tensor:
        states_UTH: Tensor = self.extractor(behaviours_UTE, valid_mask_UT)
        return states_UTH


class GruAttention(InterestEvolution):
    evolution_type = Gru

    def forward(self, states_UTH: Tensor, valid_mask_UT: Tensor, ads_UCE: Tensor, matches: Matches = ()) -> Tensor:
        states_UTH = self.evolution(states_UTH, valid_mask_UT)
        interest_UCH: Tensor = self.attention(states_UTH, valid_mask_UT, ads_UCE, matches) @ states_UTH
        return interest_UCH


class Aigru(InterestEvolution):
    evolution_type = Gru

    def forward(self, states_UTH: Tensor, valid_mask_UT: Tensor, ads_UCE: Tensor, matches: Matches = ()) -> Tensor:
        attention_UCT = self.attention(states_UTH, valid_mask_UT, ads_UCE, matches)
        if is_fusable(states_UTH):  # a training target has few ads, so each can be a separate sequence
            inputs_NTH = (attention_UCT[..., None] * states_UTH[:, None]).flatten(0, 1)
            states_NTH: Tensor = self.evolution(inputs_NTH, valid_mask_UT.repeat_interleave(ads_UCE.shape[1], dim=0))
            return states_NTH[:, -1].reshape(*ads_UCE.shape[:2], -1)
        bias_3H = self.evolution.inputs.bias.view(3, -1)

        def run_step(state_UCH: Tensor, gates_U13H: Tensor, attention_UC1: Tensor, weight_H3H: Tensor) -> Tensor:
            # W(a·h) + b is a·(W h) + b. A negative attention marks padding.
            gates_UC3H = attention_UC1[..., None] * gates_U13H + bias_3H
            return augru_step(state_UCH, gates_UC3H, (attention_UC1 >= 0).to(state_UCH.dtype), weight_H3H)

        attention_UCT = torch.where(valid_mask_UT[:, None], attention_UCT, -1)
        return compute_last_state(
            run_step, self.evolution.compute_gates(states_UTH) - bias_3H, attention_UCT, self.evolution.weight_H3H
        )


def _renormalise_excess(attention_UCN: Tensor, threshold_UC1: Tensor) -> Tensor:
    """Subtracting the threshold keeps a score continuous, so that it does not depend on tie-breaking."""
    excess_UCN = (attention_UCN - threshold_UC1).relu()
    return excess_UCN / (excess_UCN.sum(-1, keepdim=True) + threshold_UC1).clamp(min=1e-9)


class Dien(InterestEvolution):
    """With `top_steps`, each ad's AUGRU runs over only that many most attended steps, in chronological order."""

    evolution_type = Augru

    def _select_top_steps(self, attention_UCT: Tensor) -> tuple[Tensor, Tensor]:
        """Return the top `top_steps` + 1 weights and indices. The last is the threshold. Short histories are padded."""
        top_UCK, steps_UCK = pad(attention_UCT, (0, self.top_steps)).topk(self.top_steps + 1)
        return top_UCK, steps_UCK

    def sparsify_attention(self, attention_UCT: Tensor) -> Tensor:
        """Return the AUGRU's attention weights for all steps."""
        return (
            _renormalise_excess(attention_UCT, self._select_top_steps(attention_UCT)[0][..., -1:])
            if self.top_steps
            else attention_UCT
        )

    def compute_gates(self, states_UTH: Tensor) -> Tensor:
        return self.evolution.compute_gates(states_UTH)

    def forward(self, states_UTH: Tensor, valid_mask_UT: Tensor, ads_UCE: Tensor, matches: Matches = ()) -> Tensor:
        attention_UCT = self.attention(states_UTH, valid_mask_UT, ads_UCE, matches)
        users, ads, steps = attention_UCT.shape
        if not self.top_steps or (not torch.compiler.is_exporting() and steps <= self.top_steps):
            interest_UCH: Tensor = self.evolution(self.compute_gates(states_UTH), attention_UCT)
            return interest_UCH
        top_UCK, steps_UCK = self._select_top_steps(attention_UCT)
        steps_UCK, order_UCK = steps_UCK[..., :-1].sort()
        weights_UCK = _renormalise_excess(top_UCK[..., :-1], top_UCK[..., -1:]).gather(-1, order_UCK)
        rows_UCK = steps_UCK.clamp(max=steps - 1) + steps * torch.arange(users, device=ads_UCE.device)[:, None, None]
        states_NKH = nn.functional.embedding(rows_UCK.flatten(0, 1), states_UTH.flatten(0, 1))
        interest_N1H: Tensor = self.evolution(self.compute_gates(states_NKH), weights_UCK.flatten(0, 1)[:, None])
        return interest_N1H.reshape(users, ads, self.width)


class Agru(Dien):
    """s = (1 − a)·s + a·c: an AUGRU whose update gate is saturated at 1."""

    def compute_gates(self, states_UTH: Tensor) -> Tensor:
        return super().compute_gates(states_UTH) + states_UTH.new_tensor([[1e4], [0], [0]])


INTERESTS: dict[ModelKind, type[Interest]] = {
    "sum": Sum,
    "mean": Mean,
    "bi-interaction": BiInteraction,
    "din": Din,
    "gru-attention": GruAttention,
    "aigru": Aigru,
    "agru": Agru,
    "dien": Dien,
}
