"""The settings and weights of a run that starts from a parent version."""

from bisect import bisect_right

import torch
from torch import Tensor

from dien_core.arrays import Mask
from dien_core.errors import Parameter, UserError
from dien_model.checkpoint_io import TABLE_WEIGHT
from dien_model.config import Config
from dien_model.counts.features import CountFeatures
from dien_model.data.dataset import Dataset
from dien_model.features.encoder import Encoder
from dien_model.features.schema import WEEKDAY, Schema
from dien_model.network.layers import Head
from dien_model.network.model import CtrModel
from dien_model.training.checkpoint import Checkpoint
from dien_model.training.embedding_init import fill_untrained_rows

# These define the architecture and its inputs. Other settings, such as live counts, take the current defaults.
_INHERITED_SETTINGS = (
    *("max_history", "max_age_days", "event_fields", "context", "ad_fields", "position", "min_count", "time_gaps"),
    *("model", "embedding_size", "hidden_size", "head_sizes", "activation", "auxiliary_loss", "click_window_minutes"),
    *("conversion_head_sizes", "conversion_window_hours"),
)
_LEARNING_RATE_FACTOR = 0.3  # a higher rate adds more noise than one day's steps can remove
_CLOCK_WEIGHTS = ("gaps.weight", "ages.weight", "repeats.recency.weight")


def inherit_config(config: Config, parent: Config) -> Config:
    return config.with_defaults(**{name: getattr(parent, name) for name in _INHERITED_SETTINGS})


def apply_incremental_defaults(config: Config, parent: Config) -> Config:
    learning_rate = _LEARNING_RATE_FACTOR * config.learning_rate
    return config.with_defaults(epochs=1, learning_rate=learning_rate, dropout=parent.dropout)


@torch.no_grad()
def inherit_weights(network: CtrModel, encoder: Encoder, parent: Checkpoint) -> Tensor:
    """Initialise `network` to the calibrated scores of `parent`. Return the mask of inherited embedding rows."""
    schema, old_schema, initial = encoder.schema, parent.encoder.schema, network.state_dict()
    weights = {
        name: _map_count_inputs(weight, network, old_schema, schema) if name.endswith("joint.weight") else weight
        for name, weight in parent.weights.items()
        if "calibration" not in name and (schema.has_conversions or not name.startswith("conversion"))
    }
    weights = {
        name: weight for name, weight in initial.items() if name.startswith(("calibration", "conversion"))
    } | weights
    shapes = [{name: w.shape[name == TABLE_WEIGHT :] for name, w in state.items()} for state in (initial, weights)]
    old_names = [field.name for field in old_schema.fields]
    if shapes[0] != shapes[1] or old_names != [field.name for field in schema.fields]:
        raise UserError(
            Parameter("start"),
            " needs the same model, sizes and feature columns as the earlier version, which is a "
            f"{parent.config.model} with {', '.join(old_names)}.",
        )
    fallback_rows = torch.from_numpy(old_schema.clock.get_fallback_rows())
    weights |= {name: weights[name][fallback_rows] for name in _CLOCK_WEIGHTS}
    source_N = _map_table_rows(encoder, parent.encoder)
    network.load_state_dict(weights | {TABLE_WEIGHT: parent.weights[TABLE_WEIGHT][source_N]})
    fill_untrained_rows(network, schema, (source_N > 0).to(network.calibration.device))

    # The parent's calibration becomes part of the weights, so that training starts without a bias to unlearn.
    _fold_calibration(network.head, parent.weights["calibration"], *network.position_bias.parameters())
    if network.conversion_head and old_schema.has_conversions:
        _fold_calibration(network.conversion_head, parent.weights["conversion_calibration"])
    weekdays, old_unknown = schema.fields[WEEKDAY], old_schema.fields[WEEKDAY].unknown
    old_rows = (source_N[weekdays.unknown : weekdays.end] - old_unknown).clamp(min=0)
    network.calibration_weekdays[: len(old_rows)] = parent.weights["calibration_weekdays"][old_rows]
    return source_N > 0


def lacks_parent_counts(data: Dataset, mask_N: Mask, parent: Checkpoint) -> bool:
    """Return whether most targets lack the live counts that `parent` learnt, as with one day's impressions."""
    if not data.counts or not _has_same_counts(parent.encoder.schema, data.encoder.schema):
        return False
    time_N = data.targets.time[mask_N]
    totals_UKH = data.counts.compute_totals(time_N[:: 1 + len(time_N) // 1000].copy())
    return bool(data.counts.features.is_live(totals_UKH).mean() < 0.5)


def _has_same_counts(old: Schema, new: Schema) -> bool:
    """A warm start keeps the parent's scales if the inputs are the same. Other statistics may change."""
    return (old.counting and old.counting.scales) == (new.counting and new.counting.scales)


def _fold_calibration(head: Head, calibration: Tensor, *offsets: Tensor) -> None:
    slope, intercept = calibration.tolist()
    *_, last_weight, last_bias = head.parameters()
    for weight in (last_weight, last_bias, *offsets):
        weight *= slope
    last_bias.add_(intercept)


def _map_table_rows(encoder: Encoder, parent: Encoder) -> Tensor:
    """Return the row of `parent` for each embedding row of `encoder`, or 0 for a new one."""
    fields, old_fields = encoder.schema.fields, parent.schema.fields
    old_id_N = parent.items(encoder.item_ids[: fields[0].size])[:, 0]
    sources = [0, old_fields[0].unknown, *old_id_N.clip(min=0).tolist()]
    for new, old in zip(fields[1:], old_fields[1:], strict=True):
        sources += [old.unknown, *(old.rows.get(value, 0) for value in new.values)]
        if new.codebook or new.interpolated:  # inherited unchanged, if the parent had one
            is_inherited = old.codebook or old.interpolated
            sources += range(old.unknown + 1, old.end) if is_inherited else [0] * (new.end - new.unknown - 1)
        elif new.edges:
            buckets = [0, *(bisect_right(old.edges, edge) for edge in new.edges)]
            sources += [old.unknown + 1 + bucket if old.edges else 0 for bucket in buckets]
    return torch.tensor(sources)


def _map_count_inputs(joint_HK: Tensor, network: CtrModel, old: Schema, new: Schema) -> Tensor:
    """Keep a head's weights for the count inputs that both schemas have, in the new scales. Other inputs get zero."""
    if _has_same_counts(old, new):
        return joint_HK
    first = network.gaps.embedding_dim + network.interest.width + network.repeats.width
    counts_HK = joint_HK.new_zeros(len(joint_HK), new.ad_slots - new.item_slots)
    if old.counting and new.counting:
        old_indices = {key: index for index, key in enumerate(CountFeatures(old).list_input_keys())}
        for index, key in enumerate(CountFeatures(new).list_input_keys()):
            if (old_index := old_indices.get(key)) is not None:
                *_, mean, deviation = new.counting.scales[index]
                *_, old_mean, old_deviation = old.counting.scales[old_index]
                weight_H = joint_HK[:, first + old_index] / old_deviation
                counts_HK[:, index] += weight_H * deviation
                counts_HK[:, 0] += weight_H * (mean - old_mean)  # input 0 is 1 wherever there are counts
    return torch.hstack([joint_HK[:, :first], counts_HK, joint_HK[:, first + old.ad_slots - old.item_slots :]])
