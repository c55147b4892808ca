"""Request errors, as reported to the client."""

import re

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from dien_service.protocol.requests import FAST_PATH_TAG

_MAX_ERRORS_INSPECTED = 50
# pydantic's names for the members of a union, which are omitted from field paths.
_UNION_MEMBER = re.compile(r"(constrained-|function-|list\[|\[key\]|Candidate$|(str|int|float|bool)$)")


class Problem(Exception):
    """`reason` is from a small fixed set, as it labels a metric. `field` is the path of the invalid field."""

    def __init__(self, status: int, reason: str, detail: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {detail}" if field else detail)
        self.status, self.reason, self.field = status, reason, field


def make_validation_error(field: str, detail: str) -> Problem:
    return Problem(422, "invalid", detail, field)


def make_overload_error() -> Problem:
    return Problem(503, "overloaded", "The service is overloaded. Retry with backoff.")


def make_timeout_error() -> Problem:
    return Problem(504, "late", "The request did not finish within its timeout_ms.")


def convert_validation_error(error: ValidationError, root_name: str, row_offset: int = 0) -> Problem:
    """Report the first invalid field, adding `row_offset` to its row index. The input value is never echoed."""

    def get_path(entry: ErrorDetails) -> list[int | str]:
        return [part for part in entry["loc"] if isinstance(part, int) or not _UNION_MEMBER.match(part)]

    entries = error.errors(include_url=False, include_input=False, include_context=False)
    entries = [entry for entry in entries if FAST_PATH_TAG not in entry["loc"][1:4:2]] or entries
    del entries[_MAX_ERRORS_INSPECTED:]
    related = [entry for entry in entries if get_path(entry)[: len(get_path(entries[0]))] == get_path(entries[0])]
    # Among a union's errors, prefer that of the member that matches the value's type.
    entry = max(related, key=lambda entry: (len(get_path(entry)), not entry["type"].endswith("_type")))
    detail = entry["msg"].removeprefix("Value error, ")
    if entry["type"] == "string_pattern_mismatch":
        detail = "String should contain no control characters"
    elif (
        entry["type"].endswith("_type")
        and len(messages := [f["msg"] for f in related if get_path(f) == get_path(entry)]) > 1
    ):
        detail = "Input should be " + " or ".join(dict.fromkeys(m.removeprefix("Input should be ") for m in messages))
    parts = [part + row_offset if n == 1 and isinstance(part, int) else part for n, part in enumerate(get_path(entry))]
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in parts)
    return make_validation_error(field.lstrip(".") or root_name, f"{detail}.")
