"""The forward pass on a packed `Batch`, with the stages of `CtrModel`. Fused kernels replace two of them on a CPU."""

import torch
from torch import Tensor

from dien_model.data.batches import Batch
from dien_model.kernels.cpu_attention import FusedMatchCounts, Histories, select_top_steps
from dien_model.kernels.cpu_training import PackedGru
from dien_model.network.interests import Dien, InterestEvolution
from dien_model.network.model import CtrModel, HeadUserInputs, UserState


def _gather_rows(table_NX: Tensor, index: Tensor) -> Tensor:
    """Return `table_NX[index]`, with a faster backward pass."""
    return table_NX.index_select(0, index.flatten()).view(*index.shape, -1)


def _has_cpu_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


def _extract_states(network: CtrModel, batch: Batch[Tensor], inputs_ME: Tensor) -> Tensor:
    interest, bounds = network.interest, batch.window_bounds
    if not isinstance(interest, InterestEvolution):
        return inputs_ME
    if _has_cpu_kernels(inputs_ME):
        states_MH: Tensor = PackedGru.apply(
            interest.extractor.compute_gates(inputs_ME), bounds, interest.extractor.weight_H3H
        )
        return states_MH
    step_WT = bounds[:-1, None] + torch.arange(batch.max_window_length, device=bounds.device)
    valid_mask_WT = step_WT < bounds[1:, None]
    states_WTH = interest.extract(_gather_rows(inputs_ME, step_WT * valid_mask_WT), valid_mask_WT)
    step_M = torch.arange(len(inputs_ME), device=bounds.device)
    window_M = torch.searchsorted(bounds, step_M, right=True) - 1
    return states_WTH.flatten(0, 1).index_select(0, window_M * batch.max_window_length + step_M - bounds[window_M])


def _compute_padded_interaction(
    network: CtrModel, batch: Batch[Tensor], states_MH: Tensor, ads_NE: Tensor
) -> list[Tensor]:
    """Return [N, 1, ...] outputs of `compute_interaction`. Length buckets limit padding; a GPU is faster with one."""
    buckets = batch.length_buckets if ads_NE.is_cpu else [(len(batch.ad_index_UC), batch.max_window_length)]
    outputs, end = [], 0
    for size, max_length in buckets:
        rows, offset_T = slice(end, end := end + size), torch.arange(max_length, device=ads_NE.device)
        valid_mask_UT, ad_UC = offset_T < batch.length_U[rows, None], batch.ad_index_UC[rows]
        step_UT = (batch.first_step_U[rows, None] + offset_T) * valid_mask_UT
        clock_UT3 = batch.clock_Q3[torch.where(valid_mask_UT, batch.first_pair_U[rows, None] + offset_T, -1)]
        states_UTH, ads = _gather_rows(states_MH, step_UT), (batch.ads_NS[ad_UC], _gather_rows(ads_NE, ad_UC))
        outputs.append(network.compute_interaction(states_UTH, batch.history_MS[step_UT], clock_UT3, *ads))
    return [_gather_rows(torch.cat(parts).flatten(0, 1), batch.cell_N[:, None]) for parts in zip(*outputs, strict=True)]


def _compute_top_k_interaction(
    network: CtrModel, dien: Dien, batch: Batch[Tensor], states_MH: Tensor, ads_NE: Tensor, target_N: Tensor
) -> list[Tensor]:
    """Return the same as `_compute_padded_interaction`, by running `dien` on each ad's top steps."""
    step_keys_MF, ad_keys_NF = (
        network.repeats.get_match_keys(batch.history_MS),
        batch.ads_NS[:, network.repeats.first_slots],
    )
    indices = batch.first_step_U, batch.length_U, batch.first_pair_U, batch.clock_Q3, batch.ad_index_UC
    histories = Histories(*(tensor.contiguous().numpy() for tensor in (step_keys_MF, ad_keys_NF, *indices)))
    with torch.no_grad():
        weights = states_MH, network.ages.weight, ads_NE @ dien.attention.bilinear.weight, dien.attention.bonus_F
        states, ages, queries, bonus = (weight.detach().numpy() for weight in weights)
    offset_NK = torch.from_numpy(select_top_steps(histories, states, ages, queries, bonus, dien.top_steps + 1))
    valid_mask_NK = offset_NK >= 0
    step_NK = (batch.first_step_U[target_N, None] + offset_NK) * valid_mask_NK
    clock_NK3 = batch.clock_Q3[torch.where(valid_mask_NK, batch.first_pair_U[target_N, None] + offset_NK, -1)]
    matches = (_gather_rows(step_keys_MF, step_NK) == ad_keys_NF[:, None]).float().split(1, dim=-1)
    interest_N1H = dien(
        network.add_ages(_gather_rows(states_MH, step_NK), clock_NK3), valid_mask_NK, ads_NE[:, None], matches
    )
    return [interest_N1H, FusedMatchCounts.apply(network.repeats.recency.weight, histories).flatten(1).log1p()[:, None]]


def compute_batch_logits(
    network: CtrModel, batch: Batch[Tensor], id_dropout_rate: float = 0
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return (click logits at the logged positions, auxiliary next-item queries, conversion logits of the clicks)."""
    behaviours_ME, inputs_ME = network.embed_history(batch.history_MS, batch.gaps_M)
    states_MH, totals_ME = _extract_states(network, batch, inputs_ME), behaviours_ME.cumsum(0)
    before_U = batch.first_step_U - 1
    last_U = before_U + batch.length_U
    total_UE = torch.sub(*_gather_rows(totals_ME, torch.stack([last_U, before_U])))
    user = network.compute_user_state(
        states_MH.index_select(0, last_U), total_UE, batch.length_U, batch.last_age_U, batch.user_context_UP
    )
    click_count, slate_width = batch.ad_index_UC.shape
    target_N = batch.cell_N // slate_width
    click_user = network.project_user(network.head, UserState(*(part[:click_count] for part in user)))
    ad_user = HeadUserInputs(*(part.index_select(0, target_N) for part in click_user))

    ads_NE, interest = network.dropout(network.embed(batch.ads_NS, id_dropout_rate)), network.interest
    if isinstance(interest, Dien) and interest.top_steps and _has_cpu_kernels(ads_NE):
        interaction = _compute_top_k_interaction(network, interest, batch, states_MH, ads_NE, target_N)
    else:
        interaction = _compute_padded_interaction(network, batch, states_MH, ads_NE)
    ad_inputs = batch.ads_NS[:, None], ads_NE[:, None], *interaction
    logits_N = network.compute_logits(network.head, ad_user, *ad_inputs)[:, 0]
    logits_N = logits_N + network.get_weekday_offsets(batch.user_context_UP)[target_N]
    logits_N = network.calibrate_without_counts(logits_N, batch.ads_NS)
    if batch.position_N is not None:
        logits_N = logits_N + network.position_bias(batch.position_N)
    conversion_logits_V, index_V = None, batch.clicked_index_V
    if head := network.conversion_head:
        ad_user = network.project_user(head, UserState(*(part.index_select(0, target_N[index_V]) for part in user)))
        clicked_inputs = (part.index_select(0, index_V) for part in ad_inputs)
        conversion_logits_V = network.compute_logits(head, ad_user, *clicked_inputs)[:, 0]
    return logits_N, user.next_item_query_UE[click_count:], conversion_logits_V
