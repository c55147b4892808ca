"""Results on standard output, and in the files of --json and --html."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import orjson
from rich.console import Console
from rich.table import Table

from dien_core.errors import UserError
from dien_core.filesystem import write_atomically
from dien_ctr.reports.page import Page
from dien_ctr.score_output import check_output


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*headings, box=None)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, width=10_000).print(table)


def to_json(results: object) -> bytes:
    return orjson.dumps(results, default=dict, option=orjson.OPT_INDENT_2)


def print_results(page: Page, results: object, json_file: Path | None, html_file: Path | None) -> None:
    """Write the files first, as printing fails if standard output is a closed pipe."""
    write_output(json_file, to_json(results))
    write_output(html_file, page.render_html().encode())
    print(*page.verdict, "", f"{page.title}. {page.facts[0]}", sep="\n")
    for section in page.sections:
        if section.rows:
            print()
            print_table(section.headings, section.rows)
            print(*section.notes, sep="\n")


def check_outputs(inputs: Sequence[str | None], json_file: Path | None, html_file: Path | None = None) -> None:
    """Validate the output paths before any input is read."""
    for option, path in (("--json", json_file), ("--html", html_file)):
        if not path:
            continue
        if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise UserError(f"{option} {path} cannot be written. Name a file in an existing, writable directory.")
        check_output(path, inputs, option.removeprefix("--"))


def write_output(path: Path | None, content: bytes) -> None:
    if path:
        with write_atomically(path) as temp_path:
            temp_path.write_bytes(content)
