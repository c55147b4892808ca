"""A simulated ad log whose true click rates are known, with all four feature groups."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np

START = 1_700_000_000
DAYS = 30
CATEGORIES = 12
SLOTS = {"home": 0.4, "search": 0.0, "footer": -0.6}


def write_csv(path, header, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(header.split(","))
        writer.writerows(rows)
    return path


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@dataclass
class AdLog:
    directory: Path
    true_rates: np.ndarray  # of the rows of later.csv, the impressions of the three days after the log

    def get_table_options(self):
        return [part for name in ("events", "items", "users") for part in (f"--{name}", self.directory / f"{name}.csv")]

    def get_training_options(self):
        impression_options = ["--impressions", self.directory / "impressions.csv", "--context", "slot"]
        return [*self.get_table_options(), *impression_options, "--event-fields", "action"]


def simulate_ads(directory, users, items, impressions, base_logit=-4.0, seed=0):
    """The CTR depends on the ad's quality and price, the slot, and the user's recent events in the ad's category."""
    rng = np.random.default_rng(seed)
    category, quality = rng.integers(CATEGORIES, size=items), rng.normal(0, 0.4, items)
    price = np.round(rng.lognormal(3, 0.7, items), 2)
    tags = ["|".join(rng.choice(list("abcdef"), rng.integers(1, 4), replace=False)) for _ in range(items)]
    age = rng.integers(4, size=users)
    write_csv(
        directory / "items.csv", "item_id,category,price,tags", zip(range(items), category, price, tags, strict=True)
    )
    write_csv(directory / "users.csv", "user_id,age", ((f"u{user}", f"band-{band}") for user, band in enumerate(age)))

    span = (DAYS + 3) * 86_400
    event_user = np.sort(rng.integers(users, size=users * 15))
    interest = rng.integers(CATEGORIES, size=(users, 2))[event_user, rng.integers(2, size=len(event_user))]
    by_category = np.argsort(category)
    start, end = (category[by_category].searchsorted(interest, side) for side in ("left", "right"))
    event_item = by_category[np.minimum(rng.integers(start, np.maximum(end, start + 1)), items - 1)]
    event_time = rng.integers(span, size=len(event_user))
    actions = rng.choice(["view", "cart"], len(event_user), p=[0.8, 0.2])
    rows = zip((f"u{user}" for user in event_user), event_item, START + event_time, actions, strict=True)
    write_csv(directory / "events.csv", "user_id,item_id,timestamp,action", rows)

    count = impressions * (DAYS + 3) // DAYS
    user, item, slot = rng.integers(users, size=count), rng.integers(items, size=count), rng.integers(3, size=count)
    now = rng.integers(span, size=count)
    keys = np.sort((event_user * CATEGORIES + category[event_item]) * span + event_time)
    key_start = (user * CATEGORIES + category[item]) * span
    recent = keys.searchsorted(key_start + now) - keys.searchsorted(key_start + np.maximum(now - 10 * 86_400, 0))
    logit = base_logit + quality[item] - 0.3 * (np.log(price[item]) - 3) + np.array([*SLOTS.values()])[slot]
    rate = 1 / (1 + np.exp(-(logit + 0.15 * age[user] + 1.1 * np.log1p(recent))))
    clicked = (rng.random(count) < rate).astype(int)
    later = now >= DAYS * 86_400
    for name, mask in (("impressions", ~later), ("later", later)):
        columns = (
            (f"u{u}" for u in user[mask]),
            item[mask],
            START + now[mask],
            np.array([*SLOTS])[slot[mask]],
            clicked[mask],
        )
        write_csv(directory / f"{name}.csv", "user_id,item_id,timestamp,slot,clicked", zip(*columns, strict=True))
    return AdLog(directory, rate[later])
