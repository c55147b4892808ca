"""Cross-field validation of impression rows."""

from typing import Any, cast

from dien_core.limits import MAX_FUTURE_MS
from dien_core.timestamps import get_now_ms
from dien_service.protocol.errors import make_validation_error
from dien_service.protocol.requests import Impression

TOO_FAR_AHEAD = "over a day in the future. Check its unit and the sender's clock."
BOTH_BIDS = "give `bid` or `cpa_bid`, not both."

_TIMESTAMPS = "timestamp", "click_timestamp", "conversion_timestamp"
_RARE_FIELDS = {"click_timestamp", "conversion_timestamp", "converted", "cpa_bid"}
# (field, the flag that it implies), in dependency order.
_IMPLICATIONS = ("conversion_timestamp", "converted"), ("converted", "clicked"), ("click_timestamp", "clicked")


def normalize_impressions(impressions: list[Impression]) -> None:
    """Set the `converted` and `clicked` flags that other fields imply, and reject inconsistent rows."""
    limit = get_now_ms() + MAX_FUTURE_MS
    for index, row in enumerate(cast(list[dict[str, Any]], impressions)):
        if not (row.get("impression_id") or row.get("user_id")):
            raise make_validation_error(
                f"impressions[{index}].impression_id",
                "required for a guest's impression, which has no `user_id` to identify it. Send one id per ranking.",
            )
        if row["timestamp"] <= limit and _RARE_FIELDS.isdisjoint(row):
            continue
        for name in _TIMESTAMPS:
            if (row.get(name) or 0) > limit:
                raise make_validation_error(f"impressions[{index}].{name}", TOO_FAR_AHEAD)
        if row.get("cpa_bid") is not None and row.get("bid") is not None:
            raise make_validation_error(f"impressions[{index}].cpa_bid", BOTH_BIDS)
        for name, flag in _IMPLICATIONS:
            if row.get(name) and not row.setdefault(flag, True):
                raise make_validation_error(f"impressions[{index}].{flag}", f"cannot be false when `{name}` is set.")
