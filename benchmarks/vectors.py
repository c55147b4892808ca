"""The accuracy of vectors and dated prices on unseen ads, and their serving cost."""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np

import dien_ctr
from harness.processes import RedisServer, ServiceProcess
from harness.vectors import compute_oracle_gain_fraction, simulate_vectors

LENGTH, ITEMS, ADS = 1536, 3000, 100


def measure_latency_ms(services, candidates):
    """Return each service's median latency. Calls are interleaved, because the machine's speed varies."""
    times = [[timeit(partial(service.rank, "u1", ads), number=1) for service in services] for ads in candidates]
    return 1000 * np.median(times, axis=0)


def train_and_serve(stack, title, log, **overrides):
    """Return the first cells of a table row, and the model's service."""
    tables = log.tables | overrides
    directory, redis = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(RedisServer())
    auc, oracle, fraction = compute_oracle_gain_fraction(
        dien_ctr.train(**tables, out=directory), log, users=tables["users"]
    )
    dien_ctr.load(**tables, redis_url=redis.url)
    service = stack.enter_context(ServiceProcess(Path(directory), redis.url, "--workers", 1))
    return f"| {title} | {auc:.3f} | {oracle:.3f} | {fraction:.0%} |", service


def main():
    log, personal = (simulate_vectors(3000, ITEMS, 100_000, LENGTH, weight) for weight in (0, 0.7))
    items = log.tables["items"]
    latest = items.groupby("item_id", as_index=False).last().drop(columns="valid_from")
    category = items.assign(picture=items.item_id.str[-1])
    slates = [[f"a{n}" for n in range(first, first + ADS)] for first in range(0, ITEMS, ADS)]
    with ExitStack() as stack:
        starts, services = zip(
            train_and_serve(stack, "Vectors and dated prices", log, users=None),
            train_and_serve(stack, "Vectors and the latest prices", log, items=latest, users=None),
            train_and_serve(stack, "A category in place of vectors", log, items=category, users=None),
            train_and_serve(stack, "Users' vectors too, where tastes differ", personal),
            strict=True,
        )
        times = measure_latency_ms(services, slates), measure_latency_ms(services, slates * 20)
    rows = [f"{start} {cold:.2f} | {warm:.2f} |" for start, cold, warm in zip(starts, *times, strict=True)]
    header = f"| Trained with | AUC | Oracle | Share of its gain | {ADS} cold ads, ms | {ADS} warm ads, ms |"
    print(header, "|---" * 6 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
