"""A next-behaviour task built from a behaviour log.

Each user's last K distinct timestamps are held out, and up to 10 of those events are the positives. Each gets 4
negatives from the items that are active in the same twentieth of the log: half by popularity and half uniformly.
"""

import duckdb
import numpy as np
from sklearn.metrics import roc_auc_score

from harness.processes import run_cli
from harness.simulate import read_csv, write_csv


def write_task(log, task, last_count):
    """Write events.csv, and pairs.csv with a `label` column, which `dien score` copies without reading."""
    db, rng = duckdb.connect(), np.random.default_rng(0)
    db.read_parquet(str(log / "events.parquet")).create_view("log")
    db.execute(f"""CREATE TABLE marked AS SELECT *,
        dense_rank() OVER (PARTITION BY user_id ORDER BY timestamp DESC) <= {last_count}
        AND count(DISTINCT timestamp) OVER (PARTITION BY user_id) > {last_count} AS held_out FROM log""")
    training_events = db.sql("SELECT user_id, item_id, timestamp FROM marked WHERE NOT held_out ORDER BY ALL")
    training_events.to_csv(str(task / "events.csv"))
    times, items = db.sql("SELECT timestamp, item_id FROM log ORDER BY ALL").fetchnumpy().values()
    period_ends = np.array([part[-1] for part in np.array_split(times, 20)])
    pools, rows = [(part, np.unique(part)) for part in np.array_split(items, 20)], []
    query = "SELECT user_id, min(timestamp), list_sort(list(DISTINCT item_id)) FROM marked WHERE held_out"
    for user, time, positives in db.sql(f"{query} GROUP BY 1 ORDER BY 1").fetchall():
        labels = dict.fromkeys(rng.permutation(positives)[:10].tolist(), 1)
        pair_count, pool = 5 * len(labels), pools[period_ends.searchsorted(time)]
        while len(labels) < pair_count:
            if (item := rng.choice(pool[len(labels) % 2])) not in positives:
                labels.setdefault(item, 0)
        rows += [(user, item, time, label) for item, label in labels.items()]
    write_csv(task / "pairs.csv", "user_id,item_id,timestamp,label", rows)


def score_pairs(log, task, pairs="pairs.csv", events="events.csv", models="models"):
    tables = ["--events", task / events, "--items", log / "items.parquet"]
    run_cli("score", "--model", task / models, *tables, "--pairs", task / pairs, "--out", task / "scores.csv")
    return read_csv(task / "scores.csv")


def compute_auc(rows):
    return roc_auc_score([int(row["label"]) for row in rows], [float(row["ctr"]) for row in rows])
