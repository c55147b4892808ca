"""A simulated ad log where clicks depend on an ad's vector, and on a price in cents that changes over time."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from harness.simulate import START

DAY = 86_400
DAYS, LATER_DAYS, PRICE_DAYS = 30, 4, 2
TRAITS = 8


@dataclass
class VectorLog:
    tables: dict[str, pd.DataFrame]  # events, items (dated), users and impressions
    later: pd.DataFrame  # impressions of ads that the log never shows, with their `true_rate`
    later_items: pd.DataFrame  # those ads' dated rows


def simulate_vectors(users, items, impressions, length=64, personal=0.0, seed=0):
    """A vector is a noisy projection of an ad's latent traits. `personal` weights the trait-by-user interaction."""
    rng = np.random.default_rng(seed)
    traits, taste = rng.normal(size=(2 * items, TRAITS)), rng.choice([-1, 1], users)

    def embed_traits(latent):
        noisy = latent @ rng.normal(size=(latent.shape[1], length)) + rng.normal(0, 0.5, (len(latent), length))
        return list((noisy / np.linalg.norm(noisy, axis=1, keepdims=True)).astype(np.float32))

    periods = (DAYS + LATER_DAYS) // PRICE_DAYS
    cents = np.exp(rng.normal(7.5, 0.3, (2 * items, 1)) + rng.normal(0, 0.6, (2 * items, periods))).astype(int)
    ad, period = np.indices(cents.shape).reshape(2, -1)
    pictures = embed_traits(traits)
    dated = pd.DataFrame(
        {
            "item_id": [f"a{n}" for n in ad],
            "valid_from": START + period * PRICE_DAYS * DAY,
            "price_cents": cents.ravel(),
            "picture": [pictures[n] for n in ad],
        }
    )

    def simulate_impressions(count, first_ad, first_day, days):
        user, ad = rng.integers(users, size=count), first_ad + rng.integers(items, size=count)
        second = first_day * DAY + rng.integers(days * DAY, size=count)
        price = np.log(cents[ad, second // (PRICE_DAYS * DAY)]) - 7.5
        logit = -2 + 0.9 * traits[ad, 0] + personal * taste[user] * traits[ad, 1] - 1.2 * price
        rate = 1 / (1 + np.exp(-logit))
        ids = {"user_id": [f"u{n}" for n in user], "item_id": [f"a{n}" for n in ad]}
        return pd.DataFrame(ids | {"timestamp": START + second, "clicked": rng.random(count) < rate, "true_rate": rate})

    log = simulate_impressions(impressions, 0, 0, DAYS).drop(columns="true_rate")
    tables = {
        "events": log[log.clicked].drop(columns="clicked"),
        "items": dated[(ad < items) & (period * PRICE_DAYS < DAYS)],
        "users": pd.DataFrame({"user_id": [f"u{n}" for n in range(users)], "taste": embed_traits(taste[:, None])}),
        "impressions": log,
    }
    later = simulate_impressions(impressions // 4, items, DAYS, LATER_DAYS)
    return VectorLog(tables, later, dated[(ad >= items) & (period * PRICE_DAYS >= DAYS)])


def compute_oracle_gain_fraction(model, log, **tables):
    """Return the AUC on unseen ads without live counts, the oracle's, and the fraction of its gain over 0.5."""
    items = pd.concat([log.tables["items"], log.later_items])
    sources = {"events": log.tables["events"], "items": items, "users": log.tables["users"]} | tables
    ctr = model.score(pairs=log.later[["user_id", "item_id", "timestamp"]], **sources)
    auc, oracle = (roc_auc_score(log.later.clicked, scores) for scores in (ctr, log.later.true_rate))
    return auc, oracle, (auc - 0.5) / (oracle - 0.5)
