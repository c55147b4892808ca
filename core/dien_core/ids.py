"""Id types for requests. A property test checks that the SQL for files parses ids identically."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, Field, GetPydanticSchema, StringConstraints

from dien_core.limits import CONTROL_CHARACTERS, GUEST, MAX_ID_LENGTH

# Unicode's White_Space, which is what pydantic strips. Python's `strip` and SQL's `trim` each strip a different set.
WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680" + "".join(map(chr, range(0x2000, 0x200B))) + "\u2028\u2029\u202f\u205f\u3000"

# The null markers that databases, data frames and trackers write for a missing user id.
GUEST_PLACEHOLDERS = frozenset(
    {GUEST, r"\N", "NULL", "null", "(null)", "None", "NaN", "nan", "<NA>", "N/A", "#N/A", "undefined", "(not set)"}
    | {"00000000-0000-0000-0000-000000000000"}
)

_Text = Annotated[
    str, StringConstraints(strip_whitespace=True, max_length=MAX_ID_LENGTH, pattern=f"^[^{CONTROL_CHARACTERS}]*$")
]
Name = Annotated[_Text, StringConstraints(min_length=1)]
Digits = Annotated[int, Field(gt=-(10**40), lt=10**40), AfterValidator(str)]  # an integer means its digits


JoinedIds = bytes  # ids in UTF-8, each followed by ID_END, so that kernels can read them
ID_END = b"\n"


def join_ids(ids: Sequence[str]) -> JoinedIds:
    return "\n".join(ids).encode() + ID_END if ids else b""


def split_ids(ids: JoinedIds) -> list[str]:
    return ids.decode().split("\n")[:-1]


def with_input_type(input_type: object) -> GetPydanticSchema:
    """Validate as `input_type`, for a field whose JSON type differs from its validated type."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(input_type))


def _normalize_user_id(user_id: str) -> str:
    return GUEST if user_id in GUEST_PLACEHOLDERS else user_id


Id = Annotated[str, with_input_type(Annotated[Name | Digits, Field(union_mode="left_to_right")])]
UserId = Annotated[
    str,
    with_input_type(Annotated[_Text | Digits, Field(union_mode="left_to_right")]),
    AfterValidator(_normalize_user_id),
]
