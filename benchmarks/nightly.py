"""The gate's false rejections in 20 nightly runs on an uncorrupted log with a weekly cycle and drift."""

import argparse
from collections import Counter
from contextlib import suppress
from tempfile import TemporaryDirectory

import dien_ctr
from dien_core.progress import console
from harness.synthetic_ad_log import SyntheticAdLog

FIRST_DAYS, NIGHTS = 7, 20


def main(fresh):
    console.quiet, log = True, SyntheticAdLog(FIRST_DAYS + NIGHTS, daily=5000)
    settings, outcomes = {"model": "mean", "epochs": 1, "max_history": 10, "context": ["slot"]}, Counter()
    with TemporaryDirectory() as models:
        for days in range(FIRST_DAYS, FIRST_DAYS + NIGHTS + 1):
            start = None if fresh or days == FIRST_DAYS else models
            version_count = len(dien_ctr.versions(models)) if days > FIRST_DAYS else 0
            with suppress(dien_ctr.Error):
                dien_ctr.train(**log.build_tables(days), **settings, start=start, out=models)
            for latest in dien_ctr.versions(models)[version_count:]:  # none if the log failed its health check
                print(f"Day {days}: {latest.verdict.outcome}; {latest.verdict.reason}", flush=True)
                outcomes[latest.role] += days > FIRST_DAYS
    print(f"{outcomes['live']} of {NIGHTS} went live")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fresh", action="store_true", help="train from scratch, not from the live version")
    main(parser.parse_args().fresh)
