import psutil
import pytest

from envpool_mgr_adapters.ray import RayPool, local_ray
from tests.adapters.conftest import end_idle_daemons
from tests.support import is_alive, stub, until


@pytest.fixture(scope="module")
def ray():
    """Gives a function that adds a node to a Ray on this machine. Its head has no `sim`."""
    before = set(psutil.Process().children(recursive=True))
    with local_ray(num_cpus=4, _system_config={"health_check_period_ms": 500}):
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster(shutdown_at_exit=False)
        cluster.head_node = ray._private.worker._global_node
        end_idle_daemons()
        yield cluster
        started = set(psutil.Process().children(recursive=True)) - before
        for node in list(cluster.worker_nodes):
            cluster.remove_node(node)

    def left():
        return [process for process in started if is_alive(process.pid)]

    until(lambda: not left(), timeout=60, what=lambda: [each.cmdline() for each in left()])


@pytest.fixture
def make_ray_pool(ray, tmp_path):
    pools = []

    def make(backend=None, **options):
        options = {"probe_interval": 1.0, "log_dir": tmp_path / "logs", **options}
        pools.append(RayPool(backend or stub.backend(tmp_path), **options))
        assert node_of_coordinator(pools[-1]) == ray.head_node.node_id
        return pools[-1]

    yield make
    for pool in pools:
        pool.shutdown()
    until(lambda: not servers_in(tmp_path), what=lambda: f"left: {servers_in(tmp_path)}")


def node_of_coordinator(pool):
    import ray

    actor = ray.get_actor(f"pool {pool.name}", "envpool-mgr")
    asked = actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
    return ray.get(asked, timeout=100)


def servers_in(folder):
    """The ids of the stand-in simulators that a test has started."""
    found = psutil.process_iter(["cmdline"])
    return {p.pid for p in found if str(folder) in (p.info["cmdline"] or ()) and is_alive(p.pid)}
