"""Scripts on batched envs. The changed line is `ResilientBatchEnv(make)` for `make()`."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from envpool_mgr import ConfigError, ResilientBatchEnv
from tests.support.batches import GO, NAN, Killing, Stacking, counters, in_dict
from tests.twins.harness import twins
from tests.twins.witness import Witness

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def batched_simulators(monkeypatch):
    if not (folder := Path(sys.prefix, "batched/envpool")).exists():
        pytest.skip("`make test-long` installs EnvPool and MJX, on Python 3.11 or newer")
    monkeypatch.syspath_prepend(folder.parent)
    if mujoco := sys.modules.get("mujoco"):  # it looks for MJX only as it is imported
        monkeypatch.setattr(mujoco, "__path__", [*mujoco.__path__, str(folder.with_name("mujoco"))])


def batched(run, make, rows, batches=1):
    """`make` gets the number of rows."""
    if run.way == "bare":
        return run.closing(make(rows))
    factory = lambda: make(rows // batches)  # noqa: E731
    return run.closing(ResilientBatchEnv(factory, num_batches=batches, warm_spares=0))


def rows_of(run, name, mode=AutoresetMode.NEXT_STEP, **arguments):
    witness = run.witness

    def one():
        return wrappers.RecordEpisodeStatistics(witness(gym.make(name, **arguments)))

    return lambda rows: SyncVectorEnv([one] * rows, autoreset_mode=mode)


def without_time(info):
    for part in (info, info.get("final_info", {})):
        for key in ("t", "_t"):
            part.get("episode", {}).pop(key, None)
    return info


def roll_out(run, envs, steps=50, seed=3, as_action=lambda action: action):
    space = gym.vector.utils.batch_space(envs.single_action_space, envs.num_envs)
    space.seed(0)
    run.setting("spaces", (envs.observation_space, envs.action_space, envs.num_envs))
    run.score("reset", envs.reset(seed=seed))
    for _ in range(steps):
        *step, info = envs.step(as_action(space.sample()))
        run.score("step", (step, without_time(info)))
        info = info.get("final_info", info)
        for row in np.flatnonzero(info.get("_episode", [])):
            run.episode(info["episode"]["r"][row], info["episode"]["l"][row])
        ended = step[2] | step[3]
        if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and ended.any():
            run.score("reset", envs.reset(options={"reset_mask": ended}))


@pytest.mark.parametrize(
    "mode",
    [pytest.param(m, marks=[pytest.mark.long] * (m.value != "SameStep")) for m in AutoresetMode],
)
def test_two_batches_are_one_sync_vector_env(tmp_path, mode):
    def script(run):
        envs = batched(run, rows_of(run, "Taxi-v3", mode, max_episode_steps=7), 4, batches=2)
        roll_out(run, envs, 20, seed=[5, 1, 9, 2])
        run.setting("seeds", envs.np_random_seed and envs.metadata)

    twins(script, tmp_path, kills=(10,))


def test_a_curriculum_with_a_level_for_each_row(tmp_path):
    def script(run):
        witness = run.witness

        class Levels(gym.Wrapper):
            level = 0

            def promote(self, by):
                self.level += by
                return self.level

        def make(rows):
            return SyncVectorEnv([lambda: Levels(witness(gym.make("CartPole-v1")))] * rows)

        envs = wrappers.vector.RecordEpisodeStatistics(batched(run, make, 4, batches=2))
        for lengths in ([0.25, 0.5, 0.75, 1.0], 2.0):
            envs.unwrapped.set_attr("length", lengths)
            run.setting("promoted", envs.unwrapped.call("promote", by=2))
            roll_out(run, envs, 40)
            run.setting("rows", [envs.unwrapped.get_attr(name) for name in ("length", "level")])
        with run.error("a missing name"):
            envs.unwrapped.get_attr("no_such_name")

    twins(script, tmp_path, kills=(30,))


def test_gymnasiums_own_batched_cartpole(tmp_path):
    def script(run):
        witness = run.witness
        envs = batched(run, lambda n: Killing(gym.make_vec("CartPole-v1", n), witness), 64)
        envs.unwrapped.gravity = 5.0
        monitor = wrappers.vector.RecordEpisodeStatistics(envs, buffer_length=10_000)
        monitor.reset(seed=1)
        for _ in range(40):
            *step, info = monitor.step(np.zeros(64, int))
            run.score("step", (step, without_time(info)))
        run.setting("settings", (envs.unwrapped.gravity, envs.spec.id, envs.render_mode))
        run.setting("a pole that is pushed falls", set(monitor.length_queue) <= set(range(8, 13)))

    twins(script, tmp_path, kills=(15,))


@pytest.mark.long
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ale_pys_vector_env(tmp_path, mode):
    def script(run):
        witness = run.witness

        def make(rows):
            from ale_py.vector_env import AtariVectorEnv

            frames = {"max_num_frames_per_episode": 100}
            return Killing(AtariVectorEnv("breakout", rows, autoreset_mode=mode, **frames), witness)

        roll_out(run, batched(run, make, 4, batches=2))

    twins(script, tmp_path, kills=(25,))


@pytest.mark.long
def test_envpool(tmp_path, batched_simulators):
    def script(run):
        witness = run.witness

        def make(rows, seed=7):
            import envpool

            envs = envpool.make_gymnasium("CartPole-v1", num_envs=rows, seed=seed)
            return Killing(envs, witness)

        halves = [lambda: make(2), lambda: make(2, seed=9)]
        whole = batched(run, make, 4)
        roll_out(run, whole, seed=None)
        envs = run.closing(make(4) if run.way == "bare" else ResilientBatchEnv(halves))
        run.score("reset", envs.reset())
        for _ in range(30):
            run.score("step", envs.step(np.ones(4, int)))

    twins(script, tmp_path, kills=(25,))


@pytest.mark.long
@pytest.mark.timeout(600)
def test_mjx_on_the_cpu(tmp_path, batched_simulators):
    import jax.numpy as jnp

    from tests.support.mjx_pendulums import Pendulums

    def script(run):
        witness = run.witness
        envs = batched(run, lambda rows: Killing(Pendulums(rows), witness), 8)
        roll_out(run, envs, 30, as_action=jnp.asarray)
        run.setting("types", [type(part) for part in envs.step(jnp.zeros((8, 1)))])

    twins(script, tmp_path, kills=(15,))


def taken_for_real(model):
    """The transitions that a replay buffer would give."""
    buffer = model.replay_buffer
    columns = buffer.observations, buffer.next_observations, buffer.rewards, buffer.dones
    rows = zip(*(column[: buffer.pos].ravel().tolist() for column in columns), strict=True)
    return {(before, after, reward) for before, after, reward, _ in rows}


@pytest.mark.parametrize(
    ("mode", "takes_mask"),
    [("NextStep", False)]
    + [pytest.param(mode.value, True, marks=pytest.mark.long) for mode in AutoresetMode]
    + [pytest.param("SameStep", False, marks=pytest.mark.long)],
)
def test_stable_baselines3_learns_and_scores_no_invented_step(tmp_path, mode, takes_mask):
    from stable_baselines3 import DQN
    from stable_baselines3.common.evaluation import evaluate_policy

    witness = Witness(tmp_path, (12,))

    class Unlucky(gym.ActionWrapper):
        def action(self, _):
            return NAN if self.np_random.random() < 0.05 else GO

    def make():
        return Killing(counters(4, mode, takes_mask=takes_mask, wrap=Unlucky), witness)

    with ResilientBatchEnv(make, warm_spares=0) as envs:
        model = DQN("MlpPolicy", envs, buffer_size=1000, seed=0).learn(200)
        assert taken_for_real(model) == {(step, step + 1, 1) for step in range(5)}
        assert {(each["r"], each["l"]) for each in model.ep_info_buffer} == {(5, 5)}
        scores = evaluate_policy(model, envs, 20, return_episode_rewards=True)
        assert scores == ([5] * 20, [5] * 20)
        faults = envs._group.status().counts.faults
        assert (faults["crash"], faults["bad_data"] > 2) == (1, True)
        with pytest.raises(ConfigError, match=r"ClipReward around .* inside the factory"):
            DQN("MlpPolicy", wrappers.vector.ClipReward(envs, 0, 1))


def test_a_whole_episode_that_ends_beside_a_fault_keeps_its_info_in_stable_baselines3():
    from envpool_mgr_adapters.sb3 import ResilientVecEnv

    def make():
        return Stacking(counters(2, "SameStep", wrap=in_dict))

    with ResilientBatchEnv(make, isolation="none") as batch:
        (envs := ResilientVecEnv(batch)).reset()
        for actions in [*[[GO, GO]] * 4, [GO, NAN]]:
            infos = envs.step(np.array(actions))[3]
    assert [info["terminal_observation"]["step"][0] for info in infos] == [5, 4]
    assert infos[0]["rewards"] == 1


@pytest.mark.long
@pytest.mark.parametrize("mode", AutoresetMode)
def test_ppo_ends_with_the_weights_that_dummy_vec_env_gives(tmp_path, mode):
    from stable_baselines3 import PPO
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import DummyVecEnv

    from envpool_mgr_adapters.sb3 import ResilientVecEnv

    def script(run):
        def one():
            return Monitor(gym.make("CartPole-v1", max_episode_steps=20))

        if run.way == "bare":
            envs = run.closing(DummyVecEnv([one] * 4))
        else:
            make = lambda rows: SyncVectorEnv([one] * rows, autoreset_mode=mode)  # noqa: E731
            envs = ResilientVecEnv(batched(run, make, 4, batches=2))
        envs.set_attr("needs_reset", True, indices=[3])
        model = PPO("MlpPolicy", envs, n_steps=32, batch_size=32, n_epochs=1, seed=0).learn(256)
        run.score("weights", model.policy.parameters_to_vector())
        run.score("episodes", [(each["r"], each["l"]) for each in model.ep_info_buffer])
        run.score("lengths", envs.env_method("get_episode_lengths", indices=[1, 2]))
        run.score("steps", envs.get_attr("total_steps"))

    twins(script, tmp_path)


@pytest.mark.long
@pytest.mark.timeout(600)
def test_ppo_solves_gymnasiums_batched_cartpole_under_kills(tmp_path):
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    witness = Witness(tmp_path, (100, 300, 500))
    with ResilientBatchEnv(lambda: Killing(gym.make_vec("CartPole-v1", 16), witness)) as envs:
        model = PPO("MlpPolicy", envs, n_steps=64, batch_size=256, learning_rate=2e-3, seed=0)
        assert evaluate_policy(model.learn(25_000), envs, 16)[0] > 150
    assert witness.deaths() == 3
