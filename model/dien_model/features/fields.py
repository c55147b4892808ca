"""Encoding of one column's text as codes.

A code is a row index of the embedding table, and row 0 is padding. A field's first row is its unknown row, used for
missing values. An out-of-vocabulary value gets a negative hash code, which is embedded as the unknown row but still
matches the same value in a history.
"""

import math
import re
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from dien_core.limits import VALUE_SEPARATOR
from dien_core.vectors import MARK, decode_vector
from dien_model.features.vectors import Codebook

Group = Literal["item", "action", "profile", "context", "time"]

PADDING = 0
MAX_VALUES = 8
FRACTION_UNIT = 2**20  # fixed-point scale of an interpolation weight
# The quantile levels of a numeric field's knots. They are denser in the tails, whose values win auctions.
KNOT_LEVELS = np.array([0, 1, 4, 16, 32, 48, 64, 80, 96, 112, 124, 127, 128]) / 128

_WHOLE_DECIMAL = re.compile(r"(-?\d+)\.0+")


def compute_oov_code(value: str) -> int:
    """Return the negative code of an out-of-vocabulary value."""
    return -1 - zlib.crc32(value.encode()) % (2**31 - 1)


def parse_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _split_values(text: str) -> list[str]:
    """Return the distinct values of a cell. 7.0 is read as 7, as data frames write nullable integers that way."""
    parts = (part.strip() for part in text.split(VALUE_SEPARATOR))
    return list(dict.fromkeys(match[1] if (match := _WHOLE_DECIMAL.fullmatch(p)) else p for p in parts if p))


def compute_count_key(text: str) -> int:
    """Return the model-independent live-count key of a cell's first value, or 0 if it has none."""
    return 0 if text.startswith(MARK) else next(map(compute_oov_code, _split_values(text)), 0)


class Field(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    group: Group
    unknown: int
    values: list[str] = []
    edges: list[float] = []  # of a numeric field: its knots if `interpolated`, else its bucket boundaries
    interpolated: bool = False  # the two codes are the lower knot's row and the upper knot's negated weight
    width: int = 1
    catalogued: int = 0  # the number of item ids, which the catalogue stores instead of `values`
    codebook: Codebook | None = None  # quantises a vector to `width` codes

    @classmethod
    def fit(
        cls, name: str, group: Group, unknown: int, counts: Mapping[str, int], min_count: int, numeric: bool = False
    ) -> Self:
        """Fit quantile knots if `numeric` and `counts` has two distinct numbers, and a vocabulary otherwise."""
        numbers = {text: number for text in counts if (number := parse_number(text)) is not None} if numeric else {}
        if len({*numbers.values()}) > 1:
            weights = [counts[text] for text in numbers]
            knots = np.unique(np.quantile([*numbers.values()], KNOT_LEVELS, weights=weights, method="inverted_cdf"))
            if len(knots) > 1:
                return cls(name=name, group=group, unknown=unknown, edges=knots.tolist(), interpolated=True, width=2)
        totals: Counter[str] = Counter()
        width = 1
        for text, count in counts.items():
            values = _split_values(text)[:MAX_VALUES]
            width = max(width, len(values))
            totals.update(dict.fromkeys(values, count))
        vocabulary = sorted(value for value, count in totals.items() if count >= min_count)
        return cls(name=name, group=group, unknown=unknown, values=vocabulary, width=width)

    def extend_vocabulary(self, unknown: int, counts: Mapping[str, int], min_count: int) -> Self:
        """Return this field starting at row `unknown`, with the values of `counts` added. `edges` are unchanged."""
        fitted = self.fit(self.name, self.group, unknown, {} if self.edges else counts, min_count)
        values, width = sorted({*self.values, *fitted.values}), max(self.width, fitted.width)
        return type(self)(**self.model_dump() | {"unknown": unknown, "values": values, "width": width})

    @property
    def size(self) -> int:
        return self.codebook.size if self.codebook else self.catalogued or len(self.values)

    @property
    def end(self) -> int:
        """The exclusive upper bound of this field's rows."""
        return self.unknown + 1 + (len(self.edges) + (not self.interpolated) if self.edges else self.size)

    @cached_property
    def rows(self) -> dict[str, int]:
        return {value: row for row, value in enumerate(self.values, self.unknown + 1)}

    def encode(self, text: str | None) -> list[int]:
        """Return exactly `width` codes."""
        if self.edges:
            number = parse_number(text or "")
            return self._pad([]) if number is None else self.encode_number(number)
        if row := self.rows.get(text or ""):  # fast path: most cells are a single known value
            return [row] + [PADDING] * (self.width - 1)
        if self.codebook and text:
            return self.encode_vectors([text])[0]
        values = _split_values(text or "")[: self.width]
        return self._pad([self.rows.get(value) or compute_oov_code(value) for value in values])

    def encode_number(self, number: float) -> list[int]:
        """An interpolated field clamps `number` to the range of its knots."""
        if not self.interpolated:
            return [self.unknown + 1 + bisect_right(self.edges, number)]
        upper = bisect_right(self.edges, number, 1, len(self.edges) - 1)
        low, high = self.edges[upper - 1] / 2, self.edges[upper] / 2  # halved, so that a difference cannot overflow
        fraction = 1 if number / 2 >= high else max(number / 2 - low, 0) / (high - low or 1)
        return [self.unknown + upper, -round(fraction * FRACTION_UNIT)]

    def encode_vectors(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode a batch of vectors. A vector of the wrong length is a missing value."""
        assert self.codebook
        length = self.codebook.length
        valid = {text: each for text in texts if (each := decode_vector(text)) is not None and len(each) == length}
        codes_NL = self.unknown + 1 + self.codebook.quantize(np.array([*valid.values()], np.uint16).reshape(-1, length))
        codes = dict(zip(valid, codes_NL.tolist(), strict=True))
        return [codes.get(text) or self._pad([]) for text in texts]

    def _pad(self, codes: list[int]) -> list[int]:
        codes = codes or [self.unknown]
        return codes + [PADDING] * (self.width - len(codes))

    def get_value_error(self, text: str) -> str | None:
        """Return why `text` is not a valid value of this field, or None if it is."""
        if self.codebook:
            vector, length = decode_vector(text), self.codebook.length
            if vector is None or len(vector) != length:
                actual = "" if vector is None else f", and this one has {len(vector):,}"
                return f"the model reads this field as a list of {length:,} numbers{actual}."
        elif self.edges and parse_number(text) is None:
            return "the model reads this field as a number."
        elif text.startswith(MARK):
            return "the model reads this field as categories, not as a vector. Send its values as strings."
        return None

    def describe(self) -> str:
        if self.codebook:
            return f"vector of {self.codebook.length:,} numbers, as {self.width} codes"
        if self.interpolated:
            return f"number, interpolated between {len(self.edges)} quantiles"
        if self.edges:
            return f"number, in {len(self.edges) + 1} quantile buckets"
        multi_valued = f", up to {self.width} at once" if self.width > 1 else ""
        return f"category, {self.size:,} values{multi_valued}"


def get_slot_ranges(fields: Iterable[Field]) -> list[slice]:
    """Return each field's columns in a row that concatenates the codes of `fields`."""
    return [slice(*bounds) for bounds in pairwise(accumulate((field.width for field in fields), initial=0))]
