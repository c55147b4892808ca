"""The fault scenarios of docs/benchmarks.md."""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import head_of_line_blocking, writers
from harness.faults import publish_second_version, run_frozen_redis, run_fuzzer, run_model_swaps, run_overload, run_soak
from harness.traffic import SERVER_CORE, prepare_machine

SCENARIOS = {
    "overload": lambda models: run_overload(models, core=SERVER_CORE),
    "small-overload": lambda models: run_overload(models, steps=20, ads=50, core=SERVER_CORE),
    "swaps": lambda models: publish_second_version(models) and run_model_swaps(models, core=SERVER_CORE),
    "crashes": writers.run_crashes,
    "failovers": writers.run_failovers,
    "reshard": writers.run_reshard,
    "one-address": writers.run_proxied_failover,
    "worst-body": lambda models: head_of_line_blocking.find_worst_body(models, core=SERVER_CORE),
    "idle-sockets": lambda models: head_of_line_blocking.measure_idle_sockets(models, core=SERVER_CORE),
    "frozen-redis": lambda models: run_frozen_redis(models, core=SERVER_CORE),
    "fuzz": lambda models: run_fuzzer(models, core=SERVER_CORE),
    "soak": lambda models: run_soak(models, core=SERVER_CORE),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    arguments = parser.parse_args()
    prepare_machine()
    for name in arguments.only:
        with TemporaryDirectory() as scratch:
            print(name, flush=True)
            for figure, value in SCENARIOS[name](shutil.copytree(arguments.models, Path(scratch, "models"))).items():
                print(f"  {figure}: {value}", flush=True)
