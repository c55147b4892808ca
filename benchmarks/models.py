"""Several models over HTTP on one core at 100 × 500, in interleaved rounds: the cost of more fields and counts."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from benchmarks.features import measure_rates
from harness.traffic import SERVER_CORE, build_http_request, prepare_machine, print_table, start_loaded_service

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--seconds", type=float, default=3, help="the length of a round")
    arguments = parser.parse_args()
    prepare_machine()
    with ExitStack() as stack:
        loads = {}
        for models in arguments.models:
            _, service, bodies = stack.enter_context(start_loaded_service(models, 100, 500, core=SERVER_CORE))
            loads[models] = service.port, list(map(build_http_request, bodies))
        rates = measure_rates(loads, 4 * arguments.seconds)
    rows = [(models, f"{rate:,.0f}", f"{rate / rates[arguments.models[0]]:.0%}") for models, rate in rates.items()]
    print_table(["Model", "Requests/s", "Of the first"], rows)
