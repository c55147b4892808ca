"""The fitted feature schema, which is stored in the model version."""

from functools import cached_property

from pydantic import BaseModel, ConfigDict

from dien_core.limits import DAY_MS
from dien_model.features.count_stats import CountFeatureStats
from dien_model.features.fields import Field, Group, get_slot_ranges
from dien_model.features.time_features import TimeBucketizer

# Each calendar feature's number of values, and the duration of one value in milliseconds. They are in UTC.
CALENDAR = {"hour": (24, 3_600_000), "weekday": (7, DAY_MS)}
# The time bucket within the log. Any later time is in the last bucket, which reflects the latest trends.
ERA = "era"
WEEKDAY = -2  # the weekday's index in `Schema.fields`, and its slot in the user context


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    fields: list[Field]  # in the order of the slots: item id, item, action, profile, context, time
    clock: TimeBucketizer
    max_history: int
    max_age_ms: int | None
    counting: CountFeatureStats | None = None
    clicks_are_events: bool = False  # whether a history also has the clicks of the impressions
    has_conversions: bool = False  # whether the model also predicts the conversion rate
    untrained_items: list[str] = []  # only in format 1, whose schema lists every item id

    def with_count_stats(self, counting: CountFeatureStats | None) -> "Schema":
        return Schema(**{name: getattr(self, name) for name in Schema.model_fields} | {"counting": counting})

    def get_fields(self, *groups: Group) -> list[Field]:
        return [field for field in self.fields if field.group in groups]

    @cached_property
    def item_fields(self) -> list[Field]:
        """The fields of a behaviour or an ad."""
        return self.get_fields("item", "action")

    @cached_property
    def user_context_fields(self) -> list[Field]:
        """The fields that describe the user and the request."""
        return self.get_fields("profile", "context", "time")

    @cached_property
    def item_slot_ranges(self) -> dict[str, slice]:
        """The columns of each of `item_fields` in an item's codes, by field name."""
        return dict(zip((field.name for field in self.item_fields), get_slot_ranges(self.item_fields), strict=True))

    @cached_property
    def item_slots(self) -> int:
        return sum(field.width for field in self.item_fields)

    @cached_property
    def ad_slots(self) -> int:
        """The width of an ad's codes: an item's slots, followed by its live counts."""
        return self.item_slots + (self.counting.width if self.counting else 0)

    @property
    def table_rows(self) -> int:
        return self.fields[-1].end

    def describe(self) -> dict[str, dict[str, str]]:
        """Return a description of each field, by feature group."""
        groups: dict[str, dict[str, str]] = {}
        for field in self.fields:
            groups.setdefault(field.group, {})[field.name] = field.describe()
        return groups
