"""Untrained variants of a version, and the score difference between devices."""

from dataclasses import replace

import numpy as np

from dien_engine.engine import Engine
from dien_engine.version import CHECKPOINT
from dien_export.publish import publish_version
from dien_model.features.catalogue import build_catalogue
from dien_model.features.count_stats import CountFeatureStats
from dien_model.features.encoder import Encoder
from dien_model.features.fields import Field
from dien_model.features.samples import make_synthetic_queries
from dien_model.features.schema import CALENDAR, Schema
from dien_model.features.time_features import TimeBucketizer
from dien_model.network.model import CtrModel
from dien_model.training.checkpoint import Checkpoint


def build_synthetic_encoder(
    item_widths=(1, 1),
    action=False,
    profile_widths=(),
    counts=0,
    numeric=False,
    items=50,
    max_history=100,
    conversions=False,
):
    """Build an encoder without a log. Its items are "0", "1" and so on, and every other field has 7 values."""
    fields = [Field(name="item_id", group="item", unknown=1, catalogued=items)]
    others = [("item", width) for width in item_widths[1:]] + [("action", 1)] * action
    others += [("profile", width) for width in profile_widths] + [("time", 1)] * (len(CALENDAR) + 1)
    for n, (group, width) in enumerate(others):
        values = [] if n == len(others) - 1 else list("0123456")  # the last is the era
        fields.append(Field(name=f"{group}{n}", group=group, unknown=fields[-1].end, values=values, width=width))
        if numeric and width == 2:
            fields[-1] = fields[-1].model_copy(update={"values": [], "edges": [-1, 0, 0.5, 9], "interpolated": True})
    counting = CountFeatureStats(click_rate=0.1, positions=False, scales=[(-3, 3, 0, 1)] * counts) if counts else None
    clock = TimeBucketizer(trained=([*range(30)],) * 3)
    schema = Schema(
        fields=fields,
        clock=clock,
        max_history=max_history,
        max_age_ms=None,
        counting=counting,
        has_conversions=conversions,
    )
    slots, ids = [field for field in schema.item_fields for _ in range(field.width)], list(map(str, range(items)))
    codes_NS = np.stack([field.unknown + 1 + np.arange(items) % max(field.size, 1) for field in slots], axis=1)
    return Encoder(schema, build_catalogue(ids, codes_NS), ids)


def publish_variant(version, output_directory, fields=None, conversions=False, **settings):
    """Publish `version` with other settings and random weights, whose values do not affect speed."""
    checkpoint = Checkpoint.load(version.path / CHECKPOINT)
    config, encoder = checkpoint.config.model_copy(update=settings), checkpoint.encoder
    schema, catalogue_NS = (
        encoder.schema.model_dump() | {"max_history": config.max_history, "has_conversions": conversions},
        encoder.items(encoder.item_ids),
    )
    if fields:
        first, last, *rest = encoder.schema.fields
        copies = [last.model_copy(update={"name": f"{last.name}{n}"}) for n in range(fields - 1)]
        schema["fields"], catalogue_NS = [first, *copies, *rest], catalogue_NS[:, [0] + [1] * len(copies)]
    encoder = Encoder(Schema(**schema), build_catalogue(encoder.item_ids, catalogue_NS), encoder.item_ids)
    weights = CtrModel(encoder.schema, config).state_dict()
    return publish_version(replace(checkpoint, config=config, encoder=encoder, weights=weights), output_directory)


def measure_max_error(version, device="cuda"):
    """Return the largest difference from the CPU's scores, over batches of mixed shapes and empty histories."""
    engines, rng, errors = [Engine(version, each) for each in (device, "cpu")], np.random.default_rng(0), []
    for users in (1, 9, 2, 30) * 3:
        shapes = zip(rng.choice([0, 1, 7, 50, 100], users), rng.choice([1, 13, 200, 500], users), strict=True)
        queries = [make_synthetic_queries(engines[0].encoder, [steps], ads)[0] for steps, ads in shapes]
        actual, expected = (np.concatenate(engine.score(queries)) for engine in engines)
        errors.append(np.abs(actual - expected).max())
    return np.max(errors)
