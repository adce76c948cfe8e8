"""Shows how far an evaluation is: a bar on a terminal, and in a log a line now and then."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator

from envpool_mgr._evaluation.results import Episode

_LINE_SECONDS = 30.0


@contextlib.contextmanager
def progress_of(
    planned: int, done: int, *, is_shown: bool
) -> Iterator[Callable[[Episode | None], None]]:
    from rich import progress
    from rich.console import Console

    console, outcomes, due = Console(stderr=True), Counter[str](), 0.0
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    if is_shown and done:
        print(f"Resuming: the file has {done} of {planned} episodes.", file=sys.stderr, flush=True)
    has_bar = is_shown and console.is_terminal
    with progress.Progress(
        "Episodes", *columns, "{task.description}", console=console, disable=not has_bar
    ) as bar:
        task = bar.add_task("", total=planned, completed=done)

        def show(attempt: Episode | None) -> None:
            nonlocal due
            outcomes[attempt.outcome if attempt else "none"] += 1
            ended = done + outcomes["completed"] + outcomes["failed"]
            text = f"{outcomes['fault']} reruns, {outcomes['failed']} failed"
            bar.update(task, completed=ended, description=text)
            if is_shown and not has_bar and time.monotonic() >= due:
                due = time.monotonic() + _LINE_SECONDS
                print(f"Episodes: {ended} of {planned}, {text}", file=sys.stderr, flush=True)

        yield show
