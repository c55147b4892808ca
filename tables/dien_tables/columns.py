"""Maps a source's columns to canonical names."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from dien_core.errors import Message, Parameter, UserError
from dien_core.limits import CONTROL_CHARACTERS
from dien_tables.options import CATALOGUES, FIXED_COLUMNS, Kind, ReadOptions, suggest_column
from dien_tables.scan import Column, Scan, quote_value
from dien_tables.sql import Database, fetch_row

# Aliases in priority tiers. An earlier tier takes precedence, and two matches in one tier are ambiguous.
ALIASES = {
    "user_id": ["user uid reviewer_id customer_id visitor_id"],
    "item_id": ["item iid ad_id adgroup_id movie_id product_id article_id parent_asin", "asin sku", "ad creative_id"],
    "timestamp": [
        *("ts unix_review_time event_time event_timestamp datetime", "time date created_at"),
        *("timestamp_ms time_ms impression_time impression_timestamp", "day dt", "hour"),
    ],
    "clicked": ["click clk is_click is_clicked", "label", "clicks click_count num_clicks", "event_type event"],
    "converted": ["conversion is_conversion is_converted", "conversions"],
    "click_timestamp": ["click_time clicked_at"],
    "conversion_timestamp": ["conversion_time converted_at"],
    "impressions": ["impr imps impression_count num_impressions"],
    "weight": ["sample_weight"],
    "action": ["btag behavior behavior_type event_type"],
    "category": ["cate cate_id"],
}
# The names that pandas, Polars and R give to row numbers.
_ROW_NUMBERS = r"unnamed: \d+(\.\d+)?|__index_level_\d+__|index|level_0|row_nr|\.\.\.\d+"
_OUTCOME = r"(is|has|was|no|non|not|num)?(click(s|ed)?|clk|conver(ted|sions?))(at|ts|time|timestamp|count)?"
_OUTCOME_TOTAL = r"cost|(amount)?spen[dt]|revenue|ctr|cvr|(avg)?cp[cam]"  # these follow from a total's clicks


def to_feature_name(name: str) -> str:
    name = re.sub(f"[{CONTROL_CHARACTERS}]", " ", name).strip().lower()
    return re.sub(r":(token|float)(_seq)?$", "", name)  # RecBole's type suffixes


@cache
def _normalize_name(name: str) -> str:
    """Return the same key for `userId`, `User ID` and `user_id:token`."""
    return re.sub(r"[\s_.'-]", "", to_feature_name(name))


def is_outcome(name: str, has_totals: bool = False) -> bool:
    """Whether the column `name` records a click or a conversion, as `clk`, `nonclk` and `converted_at` do."""
    return bool(re.fullmatch(f"{_OUTCOME}|{_OUTCOME_TOTAL}" if has_totals else _OUTCOME, _normalize_name(name)))


def match_columns(name: str, columns: Sequence[Column]) -> list[Column]:
    exact = [column for column in columns if column.name == name]
    return exact or [column for column in columns if _normalize_name(column.name) == _normalize_name(name)]


def match_aliases(name: str, columns: Sequence[Column], extra_tiers: Sequence[str] = ()) -> list[Column]:
    tiers = [[name], *(tier.split() for tier in (*ALIASES.get(name, []), *extra_tiers))]
    return next(filter(None, ([c for alias in tier for c in match_columns(alias, columns)] for tier in tiers)), [])


class ColumnMapping(NamedTuple):
    """The columns of one scan that are used, by canonical name."""

    scan: Scan
    typed: dict[str, Column]  # ids, times, labels and the optional impression columns
    features: dict[str, Column]
    unused: list[Column]
    errors: dict[str, UserError]  # for each requested column that is missing


@dataclass(frozen=True)
class ReadSpec:
    """The columns that one read looks for."""

    kind: Kind
    source_name: str
    options: ReadOptions
    renames: dict[str, str]  # canonical name -> source column, which is empty for a column to ignore
    header: list[str]
    features: Sequence[str]
    optional_features: Sequence[str]
    optional_typed: Collection[str]  # includes any fixed column that may be missing
    position: str | None  # takes precedence over a column named `position`

    def count_matches(self, cells: Sequence[str]) -> int:
        """Return how many fixed columns `cells` would name as a header."""
        columns = [Column(cell.strip(), "", "") for cell in cells]
        return sum(bool(self._find_candidates(name, columns)) for name in FIXED_COLUMNS[self.kind])

    def map_scans(self, db: Database, scans: list[Scan]) -> list[ColumnMapping]:
        """A requested column is an error only if all scans lack it."""
        mappings = [self._map_columns(db, scan) for scan in scans]
        for name, error in mappings[0].errors.items() if mappings else ():
            if all(name in mapping.errors for mapping in mappings):
                raise error
        return mappings

    def _map_columns(self, db: Database, scan: Scan) -> ColumnMapping:
        available = [column for column in scan.columns if to_feature_name(column.name)]
        renamed: dict[str, Column] = {}
        errors = {}
        for name in (name for name, source_column in self.renames.items() if not source_column):
            if not (ignored := self._find_candidates(name, available)) and name not in self.optional_typed:
                errors[name] = self._make_missing_error(scan, name)
            available = [column for column in available if column not in ignored]

        def take_columns(names: Iterable[str]) -> dict[str, Column]:
            taken = {}
            for name in names:
                matches = self._find_candidates(name, available)
                if column := renamed.get(to_feature_name(name)):
                    taken[name] = column
                elif len(matches) > 1:
                    raise self._make_ambiguity_error(scan, name, matches)
                elif matches:
                    taken[name] = available.pop(available.index(matches[0]))
                elif name in FIXED_COLUMNS[self.kind] and name not in self.optional_typed:
                    raise self._make_missing_error(scan, name)
                elif name in self.features or self.renames.get(name):
                    errors[name] = self._make_missing_error(scan, name)
            return taken

        # Explicit renames are resolved first, so that no alias takes their columns.
        explicit = take_columns(name for name, source_column in self.renames.items() if source_column)
        renamed |= {to_feature_name(name): column for name, column in explicit.items()}
        typed = take_columns(dict.fromkeys([*FIXED_COLUMNS[self.kind], *self.optional_typed]))
        if self.kind in CATALOGUES:
            unused = [column for column in available if re.fullmatch(_ROW_NUMBERS, to_feature_name(column.name))]
            renamed = {name: c for name, c in (renamed | take_columns(["category"])).items() if name not in typed}
            features: dict[str, Column] = {}
            for column in scan.columns:  # a renamed column displaces the column that had its name
                name = next((key for key in renamed if renamed[key] == column), to_feature_name(column.name))
                is_feature = renamed[name] == column if name in renamed else column in {*available} - {*unused}
                if is_feature and features.setdefault(name, column) != column:
                    raise UserError(f"{scan.name}: two columns are named {quote_value(name)}. Rename or remove one.")
            return ColumnMapping(scan, typed, features, unused, errors)

        # An inferred column that has only text, such as a `position` of "top", means something else.
        for name in {"weight", "impressions", "position"} & typed.keys() - {*renamed, self.position and "position"}:
            sample = f"(FROM {scan.rows} LIMIT 1000) WHERE NOT {typed[name].is_null_sql}"
            if fetch_row(db, f"SELECT bool_and({typed[name].text_sql} ~ '(?i).*[a-df-z|].*') FROM {sample}") == (True,):
                available.append(typed.pop(name))
        has_label = "clicked" in typed or ("click_timestamp" in typed and "impressions" not in typed)
        if self.kind == "impressions" and not has_label:
            raise self._make_missing_error(scan, "clicked")
        if "impressions" in typed and "clicked" not in renamed and (clicks := match_columns("clicks", available)):
            raise self._make_ambiguity_error(scan, "clicked", [typed["clicked"], *clicks])
        available += [column for name, column in typed.items() if name not in FIXED_COLUMNS[self.kind]]
        features = take_columns(dict.fromkeys([*self.features, *self.optional_features]))
        return ColumnMapping(scan, typed, features, [c for c in available if c not in typed.values()], errors)

    def _find_candidates(self, name: str, columns: Sequence[Column]) -> list[Column]:
        if source_column := self.renames.get(name):
            return match_columns(source_column, columns)
        if name == "position" and self.position and (matches := match_columns(self.position, columns)):
            return matches
        return match_aliases(name, columns, ["id"] if FIXED_COLUMNS[self.kind] == (name,) else [])

    def _make_ambiguity_error(self, scan: Scan, name: str, matches: Sequence[Column]) -> UserError:
        cause = f"the columns {quote_value(matches[0].name)} and {quote_value(matches[1].name)} could both be {name}"
        return UserError(f"{scan.name}: {cause}. Choose with ", suggest_column(self.kind, name))

    def _make_missing_error(self, scan: Scan, name: str) -> UserError:
        listing = ", ".join(quote_value(column.name) for column in scan.columns[:30])
        if taken := self._find_candidates(name, scan.columns):
            cause = f"column {quote_value(taken[0].name)} is already used or ignored, so it cannot also be {name}"
            return UserError(f"{scan.name}: {cause}. Choose another with ", suggest_column(self.kind, name))
        if name in self.renames:
            cause = f"no column {quote_value(self.renames[name] or name)} among {listing}"
            return UserError(f"{scan.name}: {cause}, for ", suggest_column(self.kind, name, self.renames[name]))
        fix: Message = ("Name it with ", suggest_column(self.kind, name))
        if scan.is_delimited:
            example = Parameter("header", f"{self.kind}={','.join(FIXED_COLUMNS[self.kind])}")
            fix += " or, if the file has no header, name all its columns, as in ", example
        return UserError(f"{scan.name}: no {name} column among {listing}. ", *fix)
