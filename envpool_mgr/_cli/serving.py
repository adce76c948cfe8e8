"""What the commands that serve have in common."""

import logging
import resource
import signal
import time
from collections.abc import Callable

from envpool_mgr._cli.text import harmless


def ending_signals() -> list[signal.Signals]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])]


def wait_for_signal(announcement: str, check: Callable[[], None] = lambda: None) -> None:
    """Prints `announcement`, and blocks until a signal to end, or until `check` raises."""
    received: list[int] = []
    for number in ending_signals():
        signal.signal(number, lambda number, _: received.append(number))
    print(harmless(announcement), flush=True)
    # Python runs handlers in this thread, but the kernel may hand the signal to another.
    while not received:
        time.sleep(0.1)
        check()
    logging.getLogger("envpool_mgr").info("Stopping on %s.", signal.Signals(received[0]).name)


def allow_many_connections() -> None:
    """A request takes up to three descriptors, and the usual limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
