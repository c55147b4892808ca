"""Latency under an open loop, with the server on one core. Arrivals are evenly spaced, or a Poisson process."""

from statistics import median

from harness.traffic import (
    KEY,
    SERVER_CORE,
    SHAPES,
    build_http_request,
    generate_load,
    measure_capacity,
    print_table,
    start_loaded_service,
)


def find_max_rate(run_load, capacity, p99_ms=10):
    """Bisect, to `capacity` / 32, for the highest rate at which every request is served within `p99_ms`."""
    low, high = 0, capacity
    for _ in range(5):
        result = run_load(rate := (low + high) / 2)
        meets_target = set(result.count_statuses()) == {200} and result.get_percentile_ms(99) <= p99_ms
        low, high = (rate, high) if meets_target else (low, rate)
    return low


def measure_latency(port, messages, seconds, even):
    def run_load(rate):
        return generate_load(port, messages, seconds, rate, even=even)

    rounds, rejected_count = [], 0
    for _ in range(5):  # capacity is measured in every round, as a shared host's speed drifts
        capacity = measure_capacity(port, messages, seconds / 4)
        unloaded, loaded = (
            generate_load(port, messages, seconds / 2, capacity / 10, even=True).get_percentile_ms(50),
            run_load(0.7 * capacity),
        )
        rounds.append((capacity, unloaded, loaded.get_percentile_ms(99)))
        rejected_count += len(loaded.status) - loaded.count_served()
    capacity, unloaded, p99 = map(median, zip(*rounds, strict=True))
    tail = f"{p99:.2f} ({p99 / unloaded:.1f}×)" + (f", {rejected_count} rejected" if rejected_count else "")
    return [
        "even" if even else "Poisson",
        f"{capacity:,.0f}",
        f"{unloaded:.2f}",
        tail,
        f"{find_max_rate(run_load, capacity):,.0f}",
    ]


def run_benchmark(models, seconds):
    rows = []
    for steps, ads in SHAPES:
        with start_loaded_service(models, steps, ads, "--admin-keys", KEY, core=SERVER_CORE) as (_, service, bodies):
            messages = [build_http_request(body) for body in bodies]
            measure_capacity(service.port, messages, seconds)  # fills the item cache
            rows += [
                [f"{steps} × {ads}", *measure_latency(service.port, messages, seconds, even)] for even in (True, False)
            ]
    headings = ["Capacity, requests/s", "Unloaded median, ms", "p99 at 70%, ms", "Highest rate with p99 ≤ 10 ms"]
    print_table(["History × ads", "Arrivals", *headings], rows)
