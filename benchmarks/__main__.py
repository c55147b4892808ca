"""Time this project beside its peers, as docs/benchmarks.md describes. It needs two idle cores."""

import argparse
from importlib import import_module
from pathlib import Path

from harness.traffic import SHAPES, prepare_machine

PARTS = ["serving", "engine", "latency", "shapes", "features"]


def draw_chart(rates, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 2.6), layout="constrained")
    colors = ["#1f6feb" if name.startswith("dien serve") else "#9aa4b1" for name in rates]
    for n, (axes, (steps, ads)) in enumerate(zip(figure.subplots(1, len(SHAPES), sharey=True), SHAPES, strict=True)):
        bars = axes.barh(list(rates), [each[n] for each in rates.values()], color=colors)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=f"History {steps}, {ads} ads", xticks=[], xmargin=0.25, ylim=(len(rates) - 0.4, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Requests per second over HTTP, on one core", fontsize="medium")
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("models", type=Path, help="a model whose item ids are numbers, such as one of MovieLens")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=2, help="the length of a round")
    parser.add_argument("--chart", type=Path, help="draw the rates of `serving` into this picture")
    parser.add_argument(
        "--release",
        nargs=2,
        metavar=("COMMAND", "MODELS"),
        help="in `serving`, also time another installation's `dien` command, with models that it can read",
    )
    arguments = parser.parse_args()
    prepare_machine()
    for part in arguments.only:
        options = {"release": arguments.release} if part == "serving" else {}
        results = import_module(f"benchmarks.{part}").run_benchmark(arguments.models, arguments.seconds, **options)
        if part == "serving" and arguments.chart:
            draw_chart(results, arguments.chart)
