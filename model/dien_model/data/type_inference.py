"""Infers whether a column of numbers is numeric or categorical."""

import re
from collections import Counter

import numpy as np

from dien_model.features.fields import parse_number

_MAX_INTEGER_CATEGORIES = 32  # up to this many distinct integers are treated as categories
_CATEGORICAL_NAME = re.compile(r"(id|code|zip|postcode|sku|asin|number|no|key|hash|type|category|cate|brand|class)s?$")
_NUMERIC_NAME = re.compile(
    r"price|\b(cost|cent|amount|bid|budget|count|total|duration|length|size|year|score|age|num)s?\b"
)


def is_numeric_column(name: str, rows: Counter[str]) -> bool:
    """`rows` counts the rows that have each value."""
    numbers = {text: number for text in rows if (number := parse_number(text)) is not None}
    if not numbers or len(rows) - len(numbers) > max(
        1, len(rows) // 10
    ):  # a few values may be null markers, such as "n/a"
        return False
    if not all(number.is_integer() for number in numbers.values()):
        return True
    words = re.sub(r"[\W_]+", " ", name).strip()
    if len(numbers) <= _MAX_INTEGER_CATEGORIES or any(re.match(r"0\d", text) for text in numbers):
        return False
    if _CATEGORICAL_NAME.search(words) and not re.search(r"\b(bid|paid)s?$", words):
        return False
    # Category codes are uniform over their range, whereas quantities are right-skewed.
    low, median, high = np.quantile(
        list(numbers.values()), [0, 0.5, 0.99], weights=[rows[text] for text in numbers], method="inverted_cdf"
    )
    return bool(_NUMERIC_NAME.search(words) or median - low < (high - low) / 4)
