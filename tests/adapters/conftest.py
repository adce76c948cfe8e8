import contextlib

import psutil
import pytest

from envpool_mgr_adapters.ray import local_ray
from tests.support import still_running, until


def end_idle_daemons():
    """Ray's log reader, autoscaler and dashboard poll all the time, and no test needs them."""
    from ray._private import worker

    node = worker._global_node
    for name in {"log_monitor", "monitor", "dashboard"} & set(node.all_processes):
        getattr(node, f"kill_{name}")(check_alive=False)


@pytest.fixture(scope="module")
def ray():
    before = set(psutil.Process().children(recursive=True))
    with local_ray(num_cpus=4):
        end_idle_daemons()
        yield
        started = set(psutil.Process().children(recursive=True)) - before
    for process, line in still_running(started).items():
        if (
            "default_worker.py" in line
        ):  # Ray was still starting it, and it looks for Ray for minutes
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    until(lambda: not still_running(started), timeout=60, what=lambda: still_running(started))


@pytest.fixture
def build(ray, make_pool):
    algorithms = []

    def build(config):
        algorithms.append(config.build_algo())
        return algorithms[-1]

    yield build
    for algorithm in algorithms:
        algorithm.stop()
