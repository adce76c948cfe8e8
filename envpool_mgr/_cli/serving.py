"""What the commands that serve have in common."""

import logging
import resource
import signal
import time
from collections.abc import Sequence

from envpool_mgr._cli.text import harmless
from envpool_mgr._errors import PoolUnavailable
from envpool_mgr._pool.pool import Pool, owner_of
from envpool_mgr._pool.update_file import UpdateFile


def ending_signals() -> list[signal.Signals]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])]


def wait_for_signal(announcement: str, pools: Sequence[Pool] = ()) -> int:
    """Prints `announcement`, and blocks until a signal to end, which it returns.

    Raises `PoolUnavailable` if one of our `pools` has failed, or if all have given up.
    """
    received: list[int] = []

    def on_signal(number: int, _: object) -> None:
        received.append(number)
        for pool in pools:
            owner_of(pool).expect_stop()

    for number in ending_signals():
        signal.signal(number, on_signal)
    print(harmless(announcement), flush=True)
    # Python runs handlers in this thread, but the kernel may hand the signal to another.
    while not received:
        time.sleep(0.1)
        # One that has given up has said so, and is no reason to end the others.
        if pools and all(endings := [pool.status().ended for pool in pools]):
            raise PoolUnavailable(endings[0] or "")
    logging.getLogger("envpool_mgr").info("Stopping on %s.", signal.Signals(received[0]).name)
    return received[0]


def end_runs(ending: int, files: Sequence[UpdateFile]) -> None:
    """Ctrl-C ends a run. Any other signal may come from a supervisor that starts us again."""
    for file in files if ending == signal.SIGINT else ():
        file.touch(is_over=True)


def allow_many_connections() -> None:
    """A request takes up to three descriptors, and the usual limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
