"""The cost of a lease in a small pool, and in one of 200 instances with 2,000 waiters.

Run it with `make scale`. The instances are stand-in server processes. The pools take turns, and
the result is the median of paired ratios.
"""

import contextlib
import resource
import statistics
import tempfile
import threading
import time

from envpool_mgr import Pool
from tests.support import stub, until

SIZES = (2, 20, 200)
WAITERS_PER_INSTANCE = 10
LEASES = 22_000
ROUNDS = 5


def runtime_seconds():
    """The CPU time of the threads that run the pools."""
    threads = [thread for thread in threading.enumerate() if thread.name == "envpool-runtime"]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def measure(pool):
    """Microseconds per lease on the clock, and in the runtime's thread, with a full queue."""
    callers = pool.size * (1 + WAITERS_PER_INSTANCE)

    def take_turns():
        for _ in range(LEASES // callers):
            pool.lease(timeout=120).release()

    held = [pool.lease(timeout=120) for _ in range(pool.size)]
    threads = [threading.Thread(target=take_turns) for _ in range(callers)]
    for thread in threads:
        thread.start()
    until(lambda: pool.status().waiters == callers)
    wall, cpu = time.perf_counter(), runtime_seconds()
    for lease in held:
        lease.release()
    for thread in threads:
        thread.join()
    spent = (time.perf_counter() - wall, runtime_seconds() - cpu)
    return [seconds / LEASES * 1e6 for seconds in spent]


def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        # Seldom probed, or the idle pools would slow the one that is being measured.
        pools = [
            stack.enter_context(Pool(stub.backend(folder), size=size, probe_interval=600))
            for size in SIZES
        ]
        for pool in pools:
            pool.wait_ready(300)
        rounds = [[measure(pool) for pool in pools] for _ in range(ROUNDS)]

    print("instances  waiters  us a lease (ratio)  of which in the runtime (ratio)")
    for index, size in enumerate(SIZES):
        cells = [
            f"{statistics.median(row[index][part] for row in rounds):11.0f} "
            f"({statistics.median(row[index][part] / row[0][part] for row in rounds):.2f})"
            for part in (0, 1)
        ]
        print(f"{size:9}{size * WAITERS_PER_INSTANCE:9}  {cells[0]}{cells[1]:>33}")


if __name__ == "__main__":
    main()
