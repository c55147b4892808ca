"""The tables that one command reads, and SQL helpers for them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from duckdb import DuckDBPyConnection

from dien_core.errors import Parameter, UserError
from dien_core.limits import GUEST
from dien_model.config import Config
from dien_model.features.text import BEFORE_NAME, BEFORE_VALUE
from dien_tables import Kind, Source, Table, Tables, TooFewRows
from dien_tables.options import suggest_column


@dataclass(frozen=True)
class Sources:
    events: Source | None
    items: Source | None = None
    users: Source | None = None
    impressions: Source | None = None
    pairs: Source | None = None


@dataclass(frozen=True)
class Logs:
    db: DuckDBPyConnection
    events: Table
    items: Table | None
    users: Table | None
    impressions: Table | None  # its features are the context
    pairs: Table | None
    ads: Table | None  # the targets table, with the ad fields as its features
    extra_columns: dict[str, str]  # name -> SQL column of the impressions, for each of `extra` that it has
    clicks_are_events: bool

    @classmethod
    def read(
        cls,
        tables: Tables,
        sources: Sources,
        config: Config,
        context: Sequence[str],
        extra: Sequence[str] = (),
        clicks_are_events: bool = False,
    ) -> Self:
        """Read all tables. With `clicks_are_events`, or without events, each click is also an event."""

        def read_table(kind: Kind, features: Sequence[str] = (), optional: Sequence[str] = ()) -> Table | None:
            source = getattr(sources, kind)
            return None if source is None else tables.read(kind, source, features, optional, config.position)

        if overlap := {*context, config.position} & {*config.ad_fields}:
            raise UserError(Parameter("ad_fields", [*overlap]), ": that is also context or position. Choose one.")
        if sources.events is None and config.event_fields:
            raise UserError(Parameter("event_fields"), " needs ", Parameter("events"), ". Use ", Parameter("ad_fields"))
        events, items, users = read_table("events", config.event_fields), read_table("items"), read_table("users")
        features = [name for name in (*context, *config.ad_fields) if name != config.position]
        if sources.pairs is None:
            impressions, pairs = read_table("impressions", features, extra), None
            events, impressions = (log and tables.drop_future_rows(log) for log in (events, impressions))
        else:  # the impressions are only counted
            impressions = read_table("impressions", optional=features)
            pairs = read_table("pairs", context, config.ad_fields)
        if impressions and not pairs:
            require_both_labels(tables.db, impressions)
            if config.position and "position" not in impressions.present:
                raise UserError(f"{impressions.source} has no values for ", Parameter("position", config.position))
        if impressions and (clicks_are_events := clicks_are_events or not events):
            events = _add_click_events(tables.db, events, impressions)
        assert events

        extra_columns = {
            name: sql for name, sql in (impressions.features if impressions else {}).items() if name in extra
        }
        impressions = impressions and drop_features(impressions, {*extra} - {*features})
        targets = pairs or impressions
        ads = targets and drop_features(targets, targets.features.keys() - config.ad_fields)
        impressions, pairs = (table and drop_features(table, config.ad_fields) for table in (impressions, pairs))
        return cls(tables.db, events, items, users, impressions, pairs, ads, extra_columns, clicks_are_events)

    @property
    def targets(self) -> Table | None:
        """None if the events are the targets."""
        return self.pairs or self.impressions


def require_both_labels(db: DuckDBPyConnection, impressions: Table) -> None:
    [(click_count,)] = db.execute("SELECT count_if(clicked) FROM impressions").fetchall()
    if click_count in (0, impressions.rows):
        cause = f"{'every' if click_count else 'no'} impression is clicked, so no CTR can be learnt or evaluated"
        fix = "Export both classes, or name the label with ", suggest_column("impressions", "clicked")
        raise TooFewRows(f"{impressions.source}: {cause}. ", *fix)


def _add_click_events(db: DuckDBPyConnection, events: Table | None, impressions: Table) -> Table:
    """A history is strictly earlier than its target, so it never has the target's own click."""
    columns = "user_id, item_id, greatest(timestamp, click_timestamp) AS timestamp"
    statement = "INSERT INTO events BY NAME" if events else "CREATE TABLE events AS"
    db.execute(f"{statement} SELECT {columns} FROM impressions WHERE clicked")
    if not len(db.table("events")):  # padding a history needs one row to index. A guest's is in no history
        db.execute(f"INSERT INTO events VALUES ('{GUEST}', '', 0)")
    source = f"{f'{events.source} and ' if events else ''}the clicks of {impressions.source}"
    return replace(events or Table("events", "", 0, {}), source=source, rows=len(db.table("events")))


def drop_features(table: Table, names: Collection[str]) -> Table:
    return replace(table, features={name: column for name, column in table.features.items() if name not in names})


def build_pack_sql(table: Table, vectors: bool = False) -> str:
    """Return SQL that packs a row's features as `features.text` does. Names are hex-encoded to prevent injection."""
    texts = {name: f"nullif({table.name}.{column}, '')" for name, column in table.features.items()}
    texts |= {name: f"vector_text({table.name}.{column})" for name, column in table.vectors.items() if vectors}
    labels = {name: f"{BEFORE_NAME}{name}{BEFORE_VALUE}".encode().hex() for name in sorted(texts)}
    pairs = (f", decode(unhex('{label}')) || {texts[name]}" for name, label in labels.items())
    return f"concat(''{''.join(pairs)})"
