"""A simulated shop. Each shopper prefers two categories, and browses one category in each session."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import exp, log1p
from pathlib import Path
from time import time
from typing import NamedTuple

import numpy as np

from dien_model.data.logs import Sources

PRODUCTS = {
    "camping": ["tent", "sleeping bag", "head torch", "camp stove", "hammock", "water filter"],
    "coffee": ["espresso beans", "hand grinder", "moka pot", "milk jug", "filter papers", "travel mug"],
    "running": ["trail shoes", "running socks", "sports watch", "foam roller", "rain jacket", "energy gels"],
    "baking": ["bread tin", "stand mixer", "rye flour", "rolling pin", "oven gloves", "kitchen scales"],
    "gardening": ["trowel", "tomato seeds", "watering can", "pruning shears", "compost bin", "bird feeder"],
    "gaming": ["controller", "headset", "keyboard", "monitor", "desk lamp", "mouse mat"],
    "cycling": ["helmet", "bike lock", "floor pump", "saddle bag", "chain oil", "rear light"],
    "painting": ["watercolours", "easel", "brush set", "sketchbook", "canvas", "palette"],
}
GRADES = {"basic": 9.5, "classic": 24.5, "deluxe": 69.5}
SHOPPERS = 1500
OFFERS = 150
CLICK_BID, CONVERSION_BID = 0.8, 2.0  # products pay for clicks, and offers for conversions

_DAY = 86_400
_IMPRESSION_COLUMNS = "user_id item_id timestamp clicked converted conversion_timestamp bid cpa_bid"

type Event = tuple[str, str, int]


class Item(NamedTuple):
    item_id: str
    category: str
    price: float


def compute_true_ctr(viewed_categories: Sequence[str], category: str, appeal: float = 0) -> float:
    """A view raises the interest in its category by 1, and each later view decays that by 15%."""
    interest = sum(0.85**age for age, viewed in enumerate(reversed(viewed_categories)) if viewed == category)
    return _sigmoid(appeal + 2 * log1p(interest) - 2.8)


def write_shop(directory: Path, seed: int = 0, with_ads: bool = False) -> Sources:
    """Write two months of logs. `with_ads` adds impressions, and shifts the logs to end three minutes ago."""
    rng = np.random.default_rng(seed)
    catalogue = {
        category: [
            Item(f"{grade} {name}", category, price + index)
            for index, name in enumerate(names)
            for grade, price in GRADES.items()
        ]
        for category, names in PRODUCTS.items()
    }
    events, impressions_path = list(_simulate_events(catalogue, rng)), None
    items = [item for products in catalogue.values() for item in products]
    if with_ads:
        shift = int(time()) - 180 - max(timestamp for *_, timestamp in events)
        events = [(shopper, item_id, timestamp + shift) for shopper, item_id, timestamp in events]
        offers = [Item(f"offer {n}", str(rng.choice(list(PRODUCTS))), GRADES["classic"]) for n in range(OFFERS)]
        impressions = _simulate_impressions(events, items, offers, rng)
        impressions_path = _write_csv(directory / "impressions.csv", _IMPRESSION_COLUMNS, impressions)
        items += offers
    return Sources(
        _write_csv(directory / "events.csv", "user_id item_id timestamp", events),
        _write_csv(directory / "items.csv", "item_id category price", items),
        impressions=impressions_path,
    )


def _simulate_events(catalogue: dict[str, list[Item]], rng: np.random.Generator) -> Iterator[Event]:
    midnight, grade_count = int(time()) // _DAY * _DAY, len(GRADES)
    for shopper in range(1, SHOPPERS + 1):
        preferred, grade_weights = rng.choice(list(catalogue), 2, replace=False), rng.dirichlet(np.ones(grade_count))
        for session_start in midnight - rng.integers(_DAY, 60 * _DAY, rng.integers(1, 7)):
            products = catalogue[rng.choice(preferred if rng.random() < 0.6 else list(catalogue))]
            for timestamp in session_start + rng.integers(2, 120, rng.integers(2, 7)).cumsum():
                index = rng.integers(len(products) // grade_count) * grade_count
                yield (
                    f"shopper-{shopper}",
                    products[index + rng.choice(grade_count, p=grade_weights)].item_id,
                    timestamp,
                )


def _simulate_impressions(
    events: Sequence[Event], products: list[Item], offers: list[Item], rng: np.random.Generator
) -> Iterator[Sequence[object]]:
    """Show a product and an offer before each view. Each offer runs for a day, with its own true rates."""
    categories = {product.item_id: product.category for product in products}
    histories: dict[str, list[str]] = defaultdict(list)
    offer_logits = rng.normal([-0.8, 0], [1.4, 1.5], (len(offers), 2))
    start, end = min(timestamp for *_, timestamp in events), max(timestamp for *_, timestamp in events)
    for shopper, item_id, timestamp in sorted(events, key=lambda event: event[2]):
        offer_index = (timestamp - start) * (len(offers) - 2) // (end - start) + rng.integers(2)
        for ad, (appeal, quality), bids in (
            (products[rng.integers(len(products))], (0, 0), (CLICK_BID, None)),
            (offers[offer_index], offer_logits[offer_index], (None, CONVERSION_BID)),
        ):
            clicked = rng.random() < compute_true_ctr(histories[shopper], ad.category, appeal)
            conversion_time = timestamp + round(rng.exponential(300))
            converted = clicked and rng.random() < _sigmoid(quality - 1.4) and conversion_time <= end
            outcome = int(clicked), int(converted), conversion_time if converted else None
            yield shopper, ad.item_id, timestamp - 1, *outcome, *bids
        histories[shopper].append(categories[item_id])


def _sigmoid(logit: float) -> float:
    return 1 / (1 + exp(-logit))


def _write_csv(path: Path, columns: str, rows: Iterable[Sequence[object]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns.split(), *rows])
    return path
