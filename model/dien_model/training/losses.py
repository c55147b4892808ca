"""The click, conversion and auxiliary losses of one batch."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid, softplus

from dien_model.config import Config
from dien_model.data.batches import Batch
from dien_model.network.model import CtrModel
from dien_model.training.forward import compute_batch_logits


def compute_auxiliary_loss(
    kind: str, query_AE: Tensor, next_AE: Tensor, negatives_KE: Tensor, log_weights_AK: Tensor
) -> Tensor:
    """Classify the next behaviour against sampled negatives: pairwise if `kind` is "binary", else by a softmax."""
    positive_A, negatives_AK = (query_AE * next_AE).sum(-1), query_AE @ negatives_KE.T
    if kind == "binary":
        return (softplus(-positive_A) + (log_weights_AK.softmax(-1) * softplus(negatives_AK)).sum(-1)).mean()
    return softplus((negatives_AK + log_weights_AK).logsumexp(-1) - positive_A).mean()


def compute_listwise_loss(logits_N: Tensor, label_N: Tensor, weight_N: Tensor, slate_N: Tensor) -> Tensor:
    """Contrast each click with its slate by probabilities, which preserves calibration (Bai et al., RCR, CIKM 2023)."""
    totals = logits_N.new_zeros(len(slate_N)).index_add(0, slate_N, weight_N * logits_N.sigmoid())
    return (weight_N * label_N * ((totals[slate_N] / weight_N + 1e-12).log() - logsigmoid(logits_N))).mean()


def compute_conversion_losses(logits_V: Tensor, converted_V: Tensor, maturity_V: Tensor) -> Tensor:
    """Return each click's negative log-likelihood, where P(converted) = cvr × maturity (Chapelle, KDD 2014)."""
    log_negative_V = logsigmoid(-logits_V).logaddexp(logsigmoid(logits_V) + (-maturity_V).log1p())
    return -logsigmoid(logits_V).where(converted_V, log_negative_V)


def compute_batch_loss(network: CtrModel, batch: Batch[Tensor], config: Config, id_dropout_rate: float = 0) -> Tensor:
    logits_N, query_AE, conversion_logits_V = compute_batch_logits(network, batch, id_dropout_rate)
    label_N, weight_N = batch.label_N.to(logits_N), batch.weight_N.to(logits_N)
    loss = binary_cross_entropy_with_logits(logits_N, label_N, weight_N)
    if batch.slate_N is not None:
        loss = loss + config.listwise_weight * compute_listwise_loss(logits_N, label_N, weight_N, batch.slate_N)
    if conversion_logits_V is not None:
        losses_V = compute_conversion_losses(conversion_logits_V, batch.converted_V, batch.maturity_V)
        loss = loss + (losses_V * weight_N[batch.clicked_index_V]).sum() / len(label_N)
    if not len(query_AE):
        return loss
    next_AE, negatives_KE = network.embed(batch.auxiliary_items_KS).tensor_split([len(query_AE)])
    return loss + config.auxiliary_weight * compute_auxiliary_loss(
        config.auxiliary, query_AE, next_AE, negatives_KE, batch.negative_log_weights_AK
    )
