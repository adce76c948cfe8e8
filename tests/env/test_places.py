"""The wrapper works wherever users put it."""

import gc
import multiprocessing
import os
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import pytest

from envpool_mgr import FAULT_KEY, ResilientEnv
from envpool_mgr.testing import FaultInjector
from tests.support import output_of, stub
from tests.support.envs import Puppet, segfault


@pytest.mark.parametrize("context", ["spawn", "fork"])
def test_inside_the_daemonic_workers_of_a_vector_env(make_pool, context):
    pool = make_pool(size=2)
    factories = [lambda: ResilientEnv(stub.Client, pool=pool)] * 2
    envs = gym.vector.AsyncVectorEnv(factories, context=context)
    try:
        envs.reset(seed=0)
        FaultInjector(pool).kill()
        *_, truncated, info = envs.step([0, 0])
        assert sorted(truncated) == [False, True]
        assert FAULT_KEY in info
        envs.step([0, 0])
        assert sorted(envs.step([0, 0])[0][:, 1]) == [1, 3]
    finally:
        envs.close()


def test_each_call_may_come_from_a_thread_that_then_ends(make_env):
    def in_a_thread(call, *args):
        with ThreadPoolExecutor(1) as threads:
            return threads.submit(call, *args).result()

    env = in_a_thread(make_env, Puppet)
    for _ in range(2):
        in_a_thread(env.reset)
        assert [in_a_thread(env.step, action)[3] for action in (0, 0, segfault)] == [0, 0, 1]


def test_a_forked_copy_gets_an_env_of_its_own(make_pool, make_env):
    env = make_env(stub.Client, pool=make_pool(size=2))
    server = env.reset()[0][0]
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    fork = context.Process(target=lambda: (theirs.send(env.reset()[0][0]), env.close()))
    fork.start()
    assert ours.poll(60)
    assert ours.recv() != server
    fork.join()
    assert env.step(0)[0][:2].tolist() == [server, 1]


def test_factories_from_main_and_from_beside_the_script(tmp_path):
    (tmp_path / "neighbour.py").write_text(
        "import gymnasium\ndef make():\n    return gymnasium.make('FrozenLake-v1')\n"
    )
    source = """
        import gymnasium as gym
        import neighbour
        from envpool_mgr import ResilientEnv
        from tests.support.envs import Puppet

        print("the script runs")

        class Stuck(Exception):
            pass

        class Mine(Puppet):
            def step(self, action):
                raise Stuck

        gym.register("Mine-v0", Mine)
        print(ResilientEnv(neighbour.make).reset()[0])
        for factory in (Mine, lambda: Mine(), "Mine-v0", lambda: gym.make("Mine-v0")):
            with ResilientEnv(factory) as env:
                env.reset()
                try:
                    env.step(0)
                except Stuck:
                    print("stuck")
    """
    assert output_of(tmp_path, source, cwd="/") == "the script runs\n0\n" + "stuck\n" * 4


def test_classes_that_no_other_process_could_import(tmp_path):
    (tmp_path / "plug-in.py").write_text(
        "from tests.support.envs import Puppet\nclass Loaded(Puppet):\n    pass\n"
    )
    source = """
        import importlib.util, multiprocessing, sys
        from envpool_mgr import ResilientEnv
        from tests.support.envs import Puppet

        class Mine(Puppet):
            pass

        def play(factory):
            with ResilientEnv(factory) as env:
                print(env.reset()[1]["frame"])

        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=play, args=(Mine,))
            worker.start()
            worker.join()
            spec = importlib.util.spec_from_file_location("plugin", "plug-in.py")
            sys.modules["plugin"] = plugin = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(plugin)
            play(plugin.Loaded)
    """
    assert output_of(tmp_path, source, cwd=tmp_path) == "0\n0\n"


def test_a_factory_may_add_its_simulators_folder_to_the_import_path(tmp_path):
    (tmp_path / "api").mkdir()
    (tmp_path / "api/world.py").write_text("import enum\nSky = enum.Enum('Sky', 'RAIN SUN')")
    source = """
        import sys
        from envpool_mgr import ResilientEnv
        from tests.support.envs import Puppet

        def make_env():
            sys.path.insert(0, "api")
            from world import Sky

            env = Puppet()
            env.metadata = {"sky": Sky.RAIN}
            return env

        with ResilientEnv(make_env) as env:
            print(env.metadata, make_env().metadata, sep="\\n")
    """
    guarded, bare = output_of(tmp_path, source, cwd=tmp_path).splitlines()
    assert guarded == bare


def test_importing_starts_nothing_and_loads_no_extra(tmp_path):
    source = """
        import sys, threading
        import envpool_mgr, envpool_mgr.extend, envpool_mgr.testing
        heavy = {"grpc", "prometheus_client", "pytest", "ray", "torch", "traci", "typer"}
        print(threading.active_count(), sorted(heavy & set(sys.modules)))
        print(all(hasattr(envpool_mgr, name) for name in envpool_mgr.__all__))
    """
    assert output_of(tmp_path, source) == "1 []\nTrue\n"


def test_a_fork_runs_no_destructor_of_an_env_in_the_parent(make_env):
    class Tidy(Puppet):
        def __init__(self):
            super().__init__()
            self.scratch = tempfile.TemporaryDirectory()

        def close(self):
            self.scratch.cleanup()

    env = make_env(Tidy, isolation="none")
    env.reset()
    folder = env.get_wrapper_attr("scratch").name
    fork = multiprocessing.get_context("fork").Process(target=gc.collect)
    fork.start()
    fork.join()
    assert os.path.exists(folder)


def test_a_destructor_may_close_it_while_the_interpreter_exits(make_pool, tmp_path):
    source = """
        import os, pickle
        from envpool_mgr import ResilientEnv
        from tests.support import stub

        class Trainer:
            def __del__(self, write=os.write):
                self.env.close()
                write(1, b"closed")

        pool = pickle.load(open("pool", "rb"))
        trainer = Trainer()
        trainer.env = ResilientEnv(stub.Client, pool=pool, isolation="none")
        trainer.env.reset()
    """
    (tmp_path / "pool").write_bytes(pickle.dumps(make_pool()))
    assert output_of(tmp_path, source, cwd=tmp_path) == "closed"
