"""Cross-field validation of impression rows."""

import json

import pytest

from dien_service.protocol.errors import Problem
from dien_service.protocol.impressions import normalize_impressions
from dien_service.protocol.requests import Impressions

ROW = {"user_id": "u", "item_id": "a", "timestamp": 1_700_000_000}


def parse_row(**fields):
    rows = Impressions.model_validate_json(json.dumps({"impressions": [ROW, ROW | fields]})).impressions
    normalize_impressions(rows)
    return rows[1]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"click_timestamp": None, "converted": False}, (None, False)),
        ({"click_timestamp": 1_700_000_005}, (True, None)),
        ({"converted": True}, (True, True)),
        ({"conversion_timestamp": "2024-01-01T00:00:00Z"}, (True, True)),
    ],
)
def test_outcome_fields_imply_clicked_and_converted(fields, expected):
    row = parse_row(**fields)
    assert (row.get("clicked"), row.get("converted")) == expected


def test_guest_impression_with_id_is_accepted():
    assert parse_row(user_id=None, impression_id=7, features={"Price": 2})["impression_id"] == "7"


@pytest.mark.parametrize(
    ("fields", "invalid_field"),
    [
        ({"user_id": None}, "impression_id"),
        ({"user_id": "undefined", "impression_id": None}, "impression_id"),
        ({"clicked": False, "converted": True}, "clicked"),
        ({"clicked": False, "click_timestamp": 1_700_000_005}, "clicked"),
        ({"converted": False, "conversion_timestamp": 1_700_000_005}, "converted"),
        ({"bid": 0, "cpa_bid": 0}, "cpa_bid"),
    ],
)
def test_inconsistent_row_is_rejected_with_its_field(fields, invalid_field):
    with pytest.raises(Problem) as raised:
        parse_row(**fields)
    assert (raised.value.status, raised.value.field) == (422, f"impressions[1].{invalid_field}")
