"""`ResilientVectorEnv`, against `SyncVectorEnv` and under faults."""

import os
import signal
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

from envpool_mgr import FAULT_KEY, ConfigError, PoolUnavailable, ResilientVectorEnv
from tests.env.test_invisible import looped
from tests.support import output_of, stub, until
from tests.support.envs import SPACES, Echo, Puppet, hang_with_gil, raising, segfault
from tests.support.pages import scrape


@pytest.fixture
def make_envs(make_pool):
    made = []

    def make(factory, num_envs=3, **options):
        made.append(ResilientVectorEnv(factory, num_envs=num_envs, **options))
        return made[-1]

    yield make
    for envs in made:
        envs.close()


def acts(*actions):
    return np.array(actions, object)


def assert_alike(ours, theirs, steps=60):
    def both(call):
        results = call(ours), call(theirs)
        for result in results:
            for key in ("t", "_t"):  # the episode's duration
                result[-1].get("episode", {}).pop(key, None)
        assert data_equivalence(*results, exact=True), results
        return results[0]

    assert (ours.observation_space, ours.metadata) == (theirs.observation_space, theirs.metadata)
    both(lambda envs: envs.reset(seed=5))
    theirs.action_space.seed(0)
    for _ in range(steps):
        actions = theirs.action_space.sample()
        *_, terminated, truncated, _ = both(lambda envs: envs.step(actions))  # noqa: B023
        ended = terminated | truncated
        if ours.metadata["autoreset_mode"] is AutoresetMode.DISABLED and ended.any():
            both(lambda envs: envs.reset(options={"reset_mask": ended}))  # noqa: B023


@pytest.mark.parametrize("isolation", ["process", "none"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_without_faults_it_matches_sync_vector_env(make_envs, mode, isolation):
    def factory():
        return gym.wrappers.TimeLimit(
            gym.make("Taxi-v3" if "Taxi-v3" in gym.registry else "Taxi-v4"), 7
        )

    for make in (factory, lambda: gym.make("CartPole-v1")):
        ours = make_envs(make, autoreset_mode=mode, isolation=isolation, warm_spares=0)
        assert_alike(ours, SyncVectorEnv([make] * 3, autoreset_mode=mode))


@pytest.mark.parametrize("name", ["image", "dict", "tuple", "text", "sequence", "box-scalar"])
def test_it_matches_for_other_spaces_and_the_caller_owns_each_batch(make_envs, name):
    def factory():
        return Echo(SPACES[name])

    ours = make_envs(factory, num_envs=2, warm_spares=0)
    assert_alike(ours, SyncVectorEnv([factory] * 2), steps=5)
    actions = [ours.action_space.sample() for _ in range(4)]
    assert data_equivalence([ours.step(action)[0] for action in actions], actions, exact=True)


def test_vector_wrappers_work_on_top(make_envs):
    def wrap(envs):
        return wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(envs))

    plain = SyncVectorEnv([lambda: gym.make("CartPole-v1")] * 3)
    assert_alike(wrap(make_envs("CartPole-v1")), wrap(plain))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_fault_truncates_its_env_alone_and_the_others_stay_in_step(make_envs, mode):
    envs = make_envs(Puppet, step_timeout=1, autoreset_mode=mode)
    before = envs.reset(seed=0)[0]
    large = {"blob": "x" * 2**21}  # it cannot all be sent until the hung env has timed out
    step = envs.step(acts(hang_with_gil, lambda env: (env.observe(), 1, 0, 0, large), segfault))
    observations, rewards, _, truncated, info = step
    if mode is AutoresetMode.SAME_STEP:
        observations = np.stack([info["final_obs"][0], observations[1], info["final_obs"][2]])
        info = info["final_info"]
    assert list(info[FAULT_KEY]) == ["timeout", None, "crash"]
    assert (list(truncated), list(rewards)) == ([True, False, True], [0, 1, 0])
    assert np.array_equal(observations[::2], before[::2])
    assert [fault and fault.kind for fault in envs.last_faults] == ["timeout", None, "crash"]
    if mode is AutoresetMode.DISABLED:
        with pytest.raises(gym.error.ResetNeeded):
            envs.step(acts(0, 0, 0))
        envs.reset(options={"reset_mask": truncated})
    fresh = int(mode is not AutoresetMode.NEXT_STEP)
    assert list(envs.step(acts(0, 0, 0))[0][:, 0]) == [fresh, 2, fresh]
    assert scrape(envs.serve_metrics())("restarts_total", slot="2") == 1


@pytest.mark.parametrize("isolation", ["process", "none"])
def test_steps_and_resets_run_side_by_side(make_envs, tmp_path, isolation):
    def meet(name):
        def wait_for_all(env):
            (tmp_path / f"{name}-{os.getpid()}-{threading.get_ident()}").touch()
            until(lambda: len(list(tmp_path.glob(f"{name}-*"))) == 3)

        return wait_for_all

    envs = make_envs(Puppet, isolation=isolation)
    envs.reset(options={"do": meet("reset")})
    assert list(envs.step(acts(*[meet("step")] * 3))[1]) == [1, 1, 1]


def test_a_bug_raises_and_costs_the_others_no_process(make_envs):
    envs = make_envs(Puppet)
    pids = envs.reset()[1]["pid"]
    with pytest.raises(KeyError, match="speed"):
        envs.step(acts(raising(KeyError("speed")), 0, 0))
    with pytest.raises(gym.error.ResetNeeded):
        envs.step(acts(0, 0, 0))
    assert list(envs.reset()[1]["pid"]) == list(pids)
    assert list(envs.step(acts(0, 0, 0))[0][:, 0]) == [1, 1, 1]


def test_after_ctrl_c_no_late_answer_is_taken_for_a_new_one(make_envs):
    envs, here = make_envs(Puppet), os.getpid()
    envs.reset()
    with pytest.raises(KeyboardInterrupt):
        envs.step(acts(lambda env: os.kill(here, signal.SIGINT) or hang_with_gil(), 0, 0))
    assert list(envs.reset(seed=0)[0][:, 0]) == [0, 0, 0]
    assert list(envs.step(acts(0, 0, 0))[0][:, 0]) == [1, 1, 1]


def test_attributes_reach_each_env_and_its_replacement(make_envs):
    envs = make_envs([Puppet, lambda: Puppet("rgb_array")], num_envs=None)
    envs.reset(seed=[3, 9])
    envs.set_attr("gravity", [1, 2])
    envs.step(acts(segfault, 0))
    envs.step(acts(0, 0))
    assert envs.call("scale_gravity", 10) == envs.get_attr("gravity") == (10, 20)
    assert [frame.max() for frame in envs.render()] == [0, 2]
    assert envs.np_random_seed[1] == 9


def test_on_a_pool_an_autoreset_waits_and_its_siblings_are_unharmed(make_envs, make_pool, tmp_path):
    pool = make_pool(size=2)
    envs = make_envs(stub.Client, num_envs=2, pool=pool, step_timeout=0.5, acquire_timeout=3)
    servers = envs.reset(seed=0)[0][:, 0]
    (tmp_path / "no-boot").touch()
    os.kill(int(servers[0]), signal.SIGKILL)
    assert list(envs.step(np.zeros(2))[3]) == [True, False]

    def mend():
        until(lambda: any(s.state_seconds["starting"] > 1.5 for s in pool.status().slots))
        (tmp_path / "no-boot").unlink()

    threading.Thread(target=mend).start()
    observations, _, _, truncated, _ = envs.step(np.zeros(2))
    assert (list(observations[1, :2]), truncated.any()) == ([servers[1], 2], False)
    (tmp_path / "no-boot").touch()
    os.kill(int(observations[0, 0]), signal.SIGKILL)
    envs.step(np.zeros(2))
    with pytest.raises(PoolUnavailable):
        envs.step(np.zeros(2))
    envs.close()
    assert pool.status().leases == 0


def test_wrong_arguments_are_named(make_envs, make_pool):
    with pytest.raises(ConfigError, match="room for 1 envs, but num_envs is 3"):
        make_envs(stub.Client, pool=make_pool())
    with pytest.raises(ConfigError, match="'NextStep', 'SameStep', 'Disabled'"):
        make_envs(Puppet, autoreset_mode="later")
    with pytest.raises(ConfigError, match="Env 1 has the observation_space"):
        make_envs([Puppet, "CartPole-v1"], num_envs=2)
    envs = make_envs(Puppet, num_envs=2, isolation="none")
    envs.reset()
    with pytest.raises(ConfigError, match="2 envs, but 1 actions"):
        envs.step(np.zeros(1))


def test_after_a_fault_a_call_finds_an_env_that_has_been_reset(make_envs):
    envs = make_envs(Puppet, num_envs=2)
    envs.reset(seed=0)
    envs.step(acts(segfault, 0))
    assert envs.get_attr("steps") == (0, 1)


@pytest.mark.parametrize("call", ["reset", "call"])
def test_after_ctrl_c_in_a_long_call_it_refuses_to_step_and_closes(make_envs, tmp_path, call):
    here = os.getpid()

    def stall(env):
        (tmp_path / f"in-{os.getpid()}").touch()
        until(lambda: len(list(tmp_path.glob("in-*"))) == 2)
        if env.gravity:
            os.kill(here, signal.SIGINT)
        hang_with_gil()

    envs = make_envs(lambda: type("Stalling", (Puppet,), {"stall": stall})(), num_envs=2)
    envs.reset()
    envs.set_attr("gravity", [1, 0])
    with pytest.raises(KeyboardInterrupt):
        envs.call("stall") if call == "call" else envs.reset(options={"do": stall})
    with pytest.raises(gym.error.ResetNeeded):
        envs.step(acts(0, 0))
    envs.close()  # it would outlast this test's time-out if it waited


def test_without_isolation_each_env_stays_on_one_thread(make_envs):
    class Tied(Puppet):
        def __init__(self):
            super().__init__()
            self.home = threading.get_ident()

        def observe(self):
            assert threading.get_ident() == self.home
            return super().observe()

        def close(self):
            closed_at_home.append(threading.get_ident() == self.home)

    closed_at_home = []
    envs = make_envs(Tied, isolation="none")
    envs.reset()
    envs.reset(options={"reset_mask": np.array([False, True, True])})
    assert sum(envs.step(acts(0, 0, 0))[2].sum() for _ in range(12)) == 6
    envs.step(acts(0, raising(ConnectionResetError()), 0))
    envs.close()
    assert closed_at_home == [True] * 3


@pytest.mark.parametrize("factory", [Puppet, [Puppet, lambda: Puppet("a"), lambda: Puppet("b")]])
def test_one_spare_serves_the_whole_vector_env(make_envs, factory):
    def children():
        tree = psutil.Process().children(recursive=True)
        return {p.pid for p in tree if p.name() != "envpool-keeper" and p.ppid() != os.getpid()}

    envs = make_envs(factory)
    pids = set(envs.reset()[1]["pid"])
    [spare] = until(lambda: children() - pids)
    envs.step(acts(0, segfault, 0))
    assert envs.step(acts(0, 0, 0))[4]["pid"][1] == spare
    until(lambda: len(children()) == 4)
    assert envs._group.envs[1]._guard.envs.spaces.built.render_mode == (
        None if factory is Puppet else "a"
    )


def test_envs_that_raise_at_once_are_diagnosed_side_by_side(make_envs, make_pool, tmp_path):
    def probe(endpoint):
        """Once the envs have raised, it answers only when all four servers are being probed."""
        if (tmp_path / "raised").exists():
            (tmp_path / f"probed-{endpoint.port}").touch()
            until(lambda: len(list(tmp_path.glob("probed-*"))) == 4)

    class Raising(stub.Client):
        def step(self, action):
            (tmp_path / "raised").touch()
            raise KeyError("speed")

    pool = make_pool(stub.backend(tmp_path, probe=probe), size=4, probe_timeout=10)
    envs = make_envs(Raising, num_envs=4, pool=pool, warm_spares=0)
    envs.reset()
    with pytest.raises(KeyError, match="speed"):
        envs.step(np.zeros(4))
    assert envs.last_faults == (None,) * 4


def test_an_observation_that_its_batch_would_change_is_named(make_envs):
    space = gym.spaces.Dict(lidar=gym.spaces.Box(0, 9, (1,), np.uint8))
    envs = make_envs(lambda: Echo(space), num_envs=2, isolation="none")
    envs.reset()
    assert envs.step({"lidar": np.array([[1.0], [2.0]])})[0]["lidar"].tolist() == [[1], [2]]
    with pytest.raises(ConfigError, match=r"\['lidar'\] of env 1 has dtype float64.*uint8"):
        envs.step({"lidar": np.array([[1.0], [0.7]])})


def test_an_info_that_contains_itself_arrives(make_envs):
    envs = make_envs(Puppet, num_envs=2, warm_spares=0)
    envs.reset()
    info = envs.step(acts(looped, looped))[4]
    assert (list(info["speed"]), info["h"]["h"][1]["speed"]) == ([3, 3], 3)


def test_too_few_open_files_are_named_with_a_limit_that_will_do(tmp_path):
    source = """
        import re, resource
        from envpool_mgr import ConfigError, ResilientVectorEnv
        from tests.support.envs import Puppet

        def play(limit):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, 1024))
            with ResilientVectorEnv(Puppet, num_envs=8) as envs:
                envs.reset()
                print(envs.step([0] * 8)[1].sum())

        try:
            play(64)
        except ConfigError as error:
            print(error)
            play(int(re.search(r"ulimit -n (\\d+)", str(error))[1]))
    """
    message, result = output_of(tmp_path, source).splitlines()
    assert "may have 64 open files, and 8 envs need about 120" in message
    assert result == "8.0"
