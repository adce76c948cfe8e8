import gc
import os
import shutil
import signal

import gymnasium as gym
import psutil
import pytest
from hypothesis import settings

from envpool_mgr import Pool, ResilientEnv
from tests.support import ROOT, still_running, stub, until
from tests.support.engine import rootless_podman

# Some tests use gRPC in this process and others fork it. Its fork handlers can abort the child.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

# Tests run side by side, and torch's threads spin while they wait for a core.
os.environ["OMP_NUM_THREADS"] = "1"

# Without these, Selenium would download a driver, and Chromium would call its makers.
os.environ["MINIWOB_CHROME_BINARY"] = str(ROOT / "examples/offline-chromium")
os.environ["MINIWOB_CHROMEDRIVER"] = shutil.which("chromedriver") or "chromedriver"

_paths = [os.environ.get("PYTHONPATH"), str(ROOT / "tests/support/startup")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The files directly in tests/ are slow. Run last, they would leave other workers idle."""
    items.sort(key=lambda item: item.path.parent != ROOT / "tests")


def pytest_collection_finish():
    gc.freeze()  # with torch and Ray imported, each collection would take most of a second


@pytest.fixture(autouse=True)
def ordinary_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored, and Tune leaves its own handler."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_pool_names(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVPOOL_MGR_RUN_DIR", str(tmp_path / "run"))
    monkeypatch.delenv("ENVPOOL_MGR_TOKEN", raising=False)


@pytest.fixture(autouse=True)
def unchanged_metadata():
    """SyncVectorEnv writes into the metadata of its env's class, where later tests would see it."""
    yield
    classes = [gym.Env]
    while classes:
        kind = classes.pop()
        classes += kind.__subclasses__()
        if isinstance(metadata := vars(kind).get("metadata"), dict):
            metadata.pop("autoreset_mode", None)


@pytest.fixture(autouse=True)
def no_process_left_behind(request):
    if "ray" in request.fixturenames:  # its workers come and go as it likes
        yield
        return
    before = set(psutil.Process().children(recursive=True))
    yield
    if still_running(new := set(psutil.Process().children(recursive=True)) - before):
        gc.collect()
        until(lambda: not still_running(new), what=lambda: f"left behind: {still_running(new)}")


@pytest.fixture
def podman(monkeypatch):
    """Rootless podman, on the PATH as `podman` and as `docker`. Ask for it before pools."""
    with rootless_podman() as engine:
        monkeypatch.setenv("PATH", f"{engine.bin}:{os.environ['PATH']}")
        yield engine


@pytest.fixture
def make_pool(tmp_path, request):
    """Makes pools that probe often, by default of stub servers, and closes them."""
    pools = []
    # A trainer's test is long, and has many servers. Probes would take a fifth of its time.
    interval = 1.0 if "ray" in request.fixturenames else 0.1

    def make(backend=None, *, ready=True, **options):
        defaults = {"probe_interval": interval, "backoff": 0.05, "log_dir": tmp_path / "logs"}
        pools.append(Pool(backend or stub.backend(tmp_path), **{**defaults, **options}))
        if ready:
            pools[-1].wait_ready(60)
        return pools[-1]

    yield make
    for pool in pools:
        pool.close()


@pytest.fixture
def make_env(make_pool):
    envs = []

    def make(factory, **options):
        envs.append(ResilientEnv(factory, **{"acquire_timeout": 60, **options}))
        return envs[-1]

    yield make
    for env in envs:
        env.close()
