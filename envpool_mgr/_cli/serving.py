"""What the commands that serve have in common."""

import resource
import signal
import threading
from collections.abc import Callable

from envpool_mgr._cli.text import harmless


def wait_for_signal(announcement: str, check: Callable[[], None] = lambda: None) -> None:
    """Prints `announcement`, and blocks until Ctrl-C or SIGTERM, or until `check` raises."""
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    print(harmless(announcement), flush=True)
    # Python runs handlers in this thread, but the kernel may hand the signal to another.
    while not stopping.wait(0.2):
        check()


def allow_many_connections() -> None:
    """A request takes up to three descriptors, and the usual limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
