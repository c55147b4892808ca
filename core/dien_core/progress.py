"""Progress output of long commands. It goes to standard error, which leaves standard output for results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from time import monotonic
from types import SimpleNamespace

from rich.console import Console
from rich.progress import Progress

from dien_core.errors import MessagePart, UserError

LOG_INTERVAL_SECONDS = 30

# Without markup, so that users' names and ids print verbatim.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
interface = SimpleNamespace(is_cli=False)  # set by the command's entry point


@contextmanager
def track_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that adds completed units. A terminal gets a bar, and a log gets a line at intervals."""
    if console.is_interactive and not console.quiet:
        with Progress(console=console, transient=True) as progress:
            yield partial(progress.advance, progress.add_task(title, total=total))
        return

    completed, logged_count, logged_time = 0, 0, 0.0

    def log_progress(count: int) -> None:
        nonlocal completed, logged_count, logged_time
        completed, now = completed + count, monotonic()
        if not logged_count:  # the first step may compile kernels, so it is excluded from the estimate
            logged_count, logged_time = completed, now
        elif logged_count < completed < total and now - logged_time >= LOG_INTERVAL_SECONDS:
            remaining = timedelta(seconds=round((now - logged_time) * (total - completed) / (completed - logged_count)))
            logged_count, logged_time = completed, now
            console.print(f"{title}: {100 * completed // total}% ({completed:,} of {total:,}), about {remaining} left")

    yield log_progress


def print_note(*parts: MessagePart) -> None:
    """Print a non-fatal message, if it has any parts, with its parameters formatted for the interface in use."""
    if parts:
        console.print(str(UserError(*parts)) if interface.is_cli else UserError(*parts).format_for_python())
