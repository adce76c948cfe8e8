import psutil
import pytest

from envpool_mgr_adapters.ray import local_ray
from tests.support import is_alive, until


@pytest.fixture(scope="module")
def ray():
    before = set(psutil.Process().children(recursive=True))
    with local_ray(num_cpus=4):
        yield
        started = set(psutil.Process().children(recursive=True)) - before
    until(lambda: not any(is_alive(process.pid) for process in started), timeout=60)


@pytest.fixture
def build(ray, make_pool):
    algorithms = []

    def build(config):
        algorithms.append(config.build_algo())
        return algorithms[-1]

    yield build
    for algorithm in algorithms:
        algorithm.stop()
