"""From decayed sums and a user's rows to the slots that follow an ad's codes. All zeros mean no counts."""

import numpy as np

from dien_core.arrays import Codes, Floats, Ints, Mask
from dien_model.counts.decay import CLICK, CONVERSION, EVENT, FIRST, HALF_LIVES, IMPRESSION, KINDS, LAST, LOG_POSITION
from dien_model.counts.user import UserImpressions, compute_user_values, get_user_widths, mask_sampled
from dien_model.features.count_stats import COUNT_UNIT
from dien_model.features.fields import compute_oov_code
from dien_model.features.schema import Schema
from dien_model.kernels.jit import jit_cached

_RATE_PRIOR = 3.0  # the number of clicks at the overall rate that smooth a key's click rate
_FIELD_HALF_LIVES = [1, 3, 4]
_STREAM_OF_KIND = [EVENT if kind == EVENT else IMPRESSION for kind in range(KINDS)]
_MIN_CLICK_SHARE = 0.25  # of the clicks that the long-term rate predicts; below it, the click stream has stopped
_WARMUP_SHARE, _MAX_WARMUP_MINUTES = 0.1, 1440  # of the training log's span: the minimum age of the first row


def _smooth_rate(successes: Floats, trials: Floats, prior_rate: float) -> Floats:
    return (successes + 30) / (trials + 30 / prior_rate)


@jit_cached
def _write_slots(values_NK: Floats, scales_4K: Floats, slots_NK: Codes) -> None:
    """Clamp, standardise and quantise `values_NK` into the last columns of `slots_NK`."""
    low_K, high_K, mean_K, factor_K = scales_4K[0], scales_4K[1], scales_4K[2], COUNT_UNIT / scales_4K[3]
    for n in range(len(values_NK)):
        values_K, slots_K = values_NK[n], slots_NK[n, slots_NK.shape[1] - len(low_K) :]
        for k in range(len(low_K)):
            slots_K[k] = np.int32(np.rint((min(max(values_K[k], low_K[k]), high_K[k]) - mean_K[k]) * factor_K[k]))


class CountFeatures:
    """For one model. An ad's slots are those of `encode_ad_counts`, constant for a minute, then the user's."""

    def __init__(self, schema: Schema) -> None:
        assert schema.counting
        self.counting = counting = schema.counting
        self._clicks_are_events = schema.clicks_are_events
        slots, fields = schema.item_slot_ranges, schema.get_fields("item")
        counted = [(slots[field.name].start, field) for field in fields if not (field.edges or field.codebook)]
        self._fields = counted[1:]
        self.field_names = [field.name for _, field in self._fields]
        self._keys = [np.array([0, *map(compute_oov_code, field.values)], np.int32) for _, field in self._fields]
        self.slots_G2 = np.array([(slot, field.unknown) for slot, field in counted])
        self.user_width = sum(get_user_widths(len(counted), counting).values())
        self.rates = float(counting.click_rate), float(counting.conversion_rate)
        self._scales_4K = np.array(counting.scales).reshape(-1, 4).T
        self.ad_width = counting.width - self.user_width
        self._user_scales_4K = self._scales_4K[:, self.ad_width :].copy()
        # Columns 3 and 1 are the log ages of an ad's first impression and event. Their maxima give the log's span.
        span_2 = np.expm1(self._scales_4K[1].take([3, 1], mode="clip")) if counting.scales else np.zeros(2)
        self._warmup_minutes_2 = np.minimum(_WARMUP_SHARE * span_2, _MAX_WARMUP_MINUTES)

    def list_input_keys(self) -> list[tuple[str, int]]:
        """Return each input's section and index, in the order of `compute_ad_values` and `compute_user_values`."""
        counting, field_width = self.counting, len(self._fields) * len(_FIELD_HALF_LIVES)
        parts = ["events", *["impressions", "lifts"] * counting.impressions]
        parts += ["positions"] * counting.positions + ["conversions"] * counting.conversions
        widths = {"flag": 1, "ages": 2 + 2 * counting.impressions} | dict.fromkeys(parts, FIRST)
        widths["click totals" if counting.impressions else "event totals"] = FIRST
        widths |= {f"field {part}": field_width for part in parts} | get_user_widths(len(self.slots_G2), counting)
        return [(group, index) for group, width in widths.items() for index in range(width)]

    def get_field_keys(self, ads_NS: Codes) -> Codes:
        """For each of `field_names`, the `compute_count_key` of the ad's value, or 0 where it has none."""
        keys_NF = np.zeros((len(ads_NS), len(self._fields)), np.int32)
        for f, ((slot, field), keys) in enumerate(zip(self._fields, self._keys, strict=True)):
            code_N = ads_NS[:, slot]
            keys_NF[:, f] = np.where(code_N < 0, code_N, keys.take(code_N - field.unknown, mode="clip"))
        return keys_NF

    def is_live(self, total_KH: Floats) -> Mask:
        """Whether the counts resemble those of training, judged by the sums of all rows.

        They do not if a stream that the model needs is stale or has only just begun, or if clicks have stopped.
        """
        first_2, last_2 = (total_KH[..., [IMPRESSION, EVENT], column] for column in (FIRST, LAST))
        max_silence_2 = np.array([self.counting.impressions_silence, self.counting.events_silence])
        running_2 = (last_2 > 0) & (last_2 <= max_silence_2) & (first_2 >= self._warmup_minutes_2)
        live: Mask = ((max_silence_2 == 0) | running_2).all(-1)
        if self.counting.impressions:
            impressions_H, clicks_H = total_KH[..., IMPRESSION, :FIRST], total_KH[..., CLICK, :FIRST]
            expected_H = impressions_H * _smooth_rate(clicks_H, impressions_H, self.counting.click_rate)[..., -1:]
            live &= (clicks_H + _RATE_PRIOR >= _MIN_CLICK_SHARE * expected_H).all(-1)
        return live

    def compute_ad_values(self, sums_NGKH: Floats, total_NKH: Floats) -> Floats:
        """From the sums of each ad's id and then of its fields. Shares and rates, as those do not grow with traffic."""
        counting, sums_NGKH, total_N1KH = self.counting, sums_NGKH.clip(min=0), total_NKH[:, None]
        if self._clicks_are_events:  # the service counts clicks only as clicks
            sums_NGKH[:, :, EVENT], total_N1KH = 0, total_N1KH * (np.arange(KINDS) != EVENT)[:, None]
        # A log is often a sample. Above its highest traffic, counts are scaled down to that.
        max_traffic_KH = np.reshape(counting.most_traffic, (-1, FIRST))[_STREAM_OF_KIND]
        traffic_N1KH = np.maximum(total_N1KH[:, :, _STREAM_OF_KIND, :FIRST] / max_traffic_KH, 1)
        own_NGKH, all_N1KH = sums_NGKH[..., :FIRST] / traffic_N1KH, total_N1KH[..., :FIRST] / traffic_N1KH
        shares_NGKH = np.log((own_NGKH + 0.5) / (all_N1KH + 50))
        parts, kinds = [shares_NGKH[:, :, EVENT]], [EVENT]
        if counting.impressions:
            impressions_NGH, clicks_NGH = own_NGKH[:, :, IMPRESSION], own_NGKH[:, :, CLICK]
            rate_N1H = _smooth_rate(all_N1KH[:, :, CLICK], all_N1KH[:, :, IMPRESSION], counting.click_rate)
            lift_NGH = np.log((clicks_NGH + _RATE_PRIOR) / (impressions_NGH * rate_N1H + _RATE_PRIOR))
            parts, kinds = [*parts, shares_NGKH[:, :, IMPRESSION], lift_NGH], [EVENT, IMPRESSION]
        if counting.positions:
            usual_N1H = all_N1KH[:, :, LOG_POSITION] / (all_N1KH[:, :, IMPRESSION] + 1e-9)
            weight_NGH = impressions_NGH + _RATE_PRIOR / rate_N1H
            parts.append((own_NGKH[:, :, LOG_POSITION] - impressions_NGH * usual_N1H) / weight_NGH)
        if counting.conversions:
            cvr_N1H = _smooth_rate(all_N1KH[:, :, CONVERSION], all_N1KH[:, :, CLICK], counting.conversion_rate)
            parts.append(np.log((own_NGKH[:, :, CONVERSION] + 1) / (clicks_NGH * cvr_N1H + 1)))
        ages_NK2 = sums_NGKH[:, 0][:, kinds, FIRST:]
        columns = [
            np.ones((len(sums_NGKH), 1)),
            np.log1p(np.where(ages_NK2 > 0, ages_NK2, [0, HALF_LIVES[-1]])).reshape(len(ages_NK2), -1),
            *(part[:, 0] for part in parts),
            np.log1p(own_NGKH[:, 0, CLICK if counting.impressions else EVENT]),
            *(part[:, 1:, _FIELD_HALF_LIVES].reshape(len(part), -1) for part in parts),
        ]
        return np.hstack(columns)

    def encode_ad_counts(self, sums_NGKH: Floats, total_KH: Floats) -> Codes:
        """[N, ad_width], for one cutoff."""
        return self.quantize_values(self.compute_ad_values(sums_NGKH, total_KH[None]), slice(self.ad_width))

    def quantize_values(self, values_NK: Floats, columns: slice = slice(None)) -> Codes:
        slots_NK = np.empty(values_NK.shape, np.int32)
        _write_slots(values_NK, self._scales_4K[:, columns].copy(), slots_NK)
        return slots_NK

    def sample_impressions(self, user: UserImpressions, weighted_until: int) -> UserImpressions:
        if (rate := self.counting.sampling_rate) == 1:
            return user
        mask_I = mask_sampled(user.items_IS[:, 0], user.times_I, user.clicked_I, rate, weighted_until)
        return UserImpressions(user.items_IS[mask_I], user.times_I[mask_I], user.clicked_I[mask_I], *user[3:])

    def append_counts(
        self, ads_CS: Codes, ad_slots_CK: Codes, user: UserImpressions, history_TS: Codes, times_T: Ints, cutoff: int
    ) -> Codes:
        """Return a query's ads with all their counts. `user` has the user's latest rows before `cutoff`."""
        values_CK = np.empty((len(ads_CS), self.user_width), np.float32)
        compute_user_values(ads_CS, user, history_TS, times_T, cutoff, self.slots_G2, self.rates, values_CK)
        joined_CS = np.empty((len(ads_CS), (first := ads_CS.shape[1]) + self.counting.width), np.int32)
        joined_CS[:, :first], joined_CS[:, first : first + self.ad_width] = ads_CS, ad_slots_CK
        _write_slots(values_CK, self._user_scales_4K, joined_CS)
        return joined_CS
