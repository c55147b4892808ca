"""Thirty simulated days through the real service, each with new ads and a nightly `train --from`."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import dien_ctr
from benchmarks.feedback import SLOWLOG, get_slowest_ms
from dien_core.progress import console
from harness.daily_loop import DailyLoopSimulation
from harness.processes import NO_TIMEOUTS, RedisServer, ServiceProcess

FIRST_DAYS, DAYS, VISITS_PER_USER = 21, 30, 6
MAX_BIAS, MAX_AUC_LOSS, MAX_SLOWDOWN, MAX_GROWTH, MAX_COMMAND_MS = 0.07, 0.005, 2, 0.02, 50


def main(seed, visits, report_minutes, **settings):
    console.quiet, days = True, []
    with TemporaryDirectory() as scratch, RedisServer(*SLOWLOG) as redis:
        run = DailyLoopSimulation(
            Path(scratch), redis, FIRST_DAYS, DAYS, visits, visits // VISITS_PER_USER, seed, **settings
        )
        run.report_ms = report_minutes * 60_000
        print("Day  Predicted/true  Counted  Gate       Seconds  Ids  Version kB  Models kB  Redis kB  Fingerprints kB")
        with ServiceProcess(run.models, redis.url, *NO_TIMEOUTS) as service:
            for n in range(1, DAYS + 1):
                days.append(day := run.run_day(service))
                sizes = day.version_bytes, day.registry_bytes, day.redis_bytes, day.fingerprint_bytes
                columns = f"{day.calibration:14.3f}  {day.live_count_share:7.0%}  {day.outcome:9}"
                columns += f"  {day.training_cpu_seconds:7.1f}  {day.id_count:3}"
                print(f"{n:3}  {columns}", *(f"{size / 1000:10,.0f}" for size in sizes), flush=True)
        slowest_ms = get_slowest_ms(redis)
        daily, fresh, oracle = run.compute_aucs(dien_ctr.Model(run.models), run.train(Path(scratch, "fresh")))

    calibrated_days, slowdown = (
        sum(abs(day.calibration - 1) <= MAX_BIAS for day in days),
        days[-1].training_cpu_seconds / days[1].training_cpu_seconds,
    )
    targets = {
        f"{calibrated_days} of {DAYS} days predicted the true clicks within {MAX_BIAS:.0%}": calibrated_days == DAYS,
        f"AUC {daily:.4f}, a fresh training's {fresh:.4f}, the oracle's {oracle:.4f}": daily >= fresh - MAX_AUC_LOSS,
        f"Day {DAYS} trained for {slowdown:.2f} times as long as day 2": slowdown <= MAX_SLOWDOWN,
        f"The slowest Redis command took {slowest_ms:.0f} ms": slowest_ms <= MAX_COMMAND_MS,
    }
    for name in ("version", "registry", "redis"):
        growth = getattr(days[-1], f"{name}_bytes") / getattr(days[-8], f"{name}_bytes") - 1
        targets[f"The {name}'s size grew by {growth:.1%} in the last week"] = growth <= MAX_GROWTH
    for description, met in targets.items():
        print("met:   " if met else "missed:", description)
    return all(targets.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--visits", type=int, default=3000, help="a day")
    parser.add_argument("--report-minutes", type=int, default=1, help="the interval between posts of impressions")
    parser.add_argument("--model", default="dien")
    sys.exit(not main(**vars(parser.parse_args())))
