"""The commands that list, promote, roll back and prune model versions."""

from typing import Annotated

from typer import Argument, Option

import dien_ctr
from dien_cli import options as opt
from dien_cli.printing import print_table, to_json


def versions(models: opt.Models, json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    """List the versions of a models directory, with each one's gate result."""
    version_infos = dien_ctr.versions(models)
    if json:
        print(to_json(version_infos).decode())
        return
    rows = [
        [
            info.version,
            f"{info.role} {100 * info.share:g}%" if info.role else "",
            info.model or "unreadable",
            "yes" if info.calibrated else "no",
            f"{info.validation_auc:.4f}" if info.validation_auc else "-",
            info.verdict.outcome if info.verdict else "-",
            (info.verdict and info.verdict.parent) or "-",
        ]
        for info in version_infos
    ]
    print_table(["Version", "Serves", "Model", "Calibrated", "Validation AUC", "Gate", "Parent"], rows)
    for info in version_infos:
        if info.verdict and info.verdict.outcome == "failed":
            print(f"{info.version} failed: {info.verdict.reason}.")
        if info.held:
            print(
                f"New versions wait until `dien promote` ends the {'canary' if info.role == 'canary' else 'rollback'}."
            )


def promote(
    version: Annotated[str, Argument(help="The name of a version in the models directory.")],
    models: opt.Models,
    canary: opt.Canary = None,
) -> None:
    """Make a version live, forward or back. Running services reload."""
    dien_ctr.promote(version, models, canary=canary)
    print(f"Version {version} " + ("is live" if canary is None else f"serves {100 * canary:g}% of the users"))


def rollback(models: opt.Models) -> None:
    """End the canary, or else return to the version that was live before."""
    print(f"Version {dien_ctr.rollback(models)} serves all users, and stays until the next `dien promote`")


def prune(
    models: opt.Models, keep: Annotated[int, Option(min=1, help="The number of newest versions to keep.")]
) -> None:
    """Remove old versions, but never one in use."""
    print(f"Removed {', '.join(dien_ctr.prune(models, keep)) or 'nothing'}")


COMMANDS = (versions, promote, rollback, prune)
