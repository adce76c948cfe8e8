"""Scripts on Gymnasium's vector API."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode

from tests.twins.harness import twins

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def cartpoles(run, wrap=lambda env: env, **arguments):
    witness = run.witness
    return run.vector([lambda: wrap(witness(gym.make("CartPole-v1")))] * 2, **arguments)


def roll_out(run, envs, steps=60):
    """Reports each step, and each episode that a monitor has told of."""
    envs.action_space.seed(0)
    run.score("reset", envs.reset(seed=0))
    for _ in range(steps):
        *step, info = envs.step(envs.action_space.sample())
        run.score("step", step)
        info = info.get("final_info", info)
        for index in np.flatnonzero(info.get("_episode", [])):
            run.episode(info["episode"]["r"][index], info["episode"]["l"][index])


@pytest.mark.long
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_monitor_in_each_env(tmp_path, mode):
    def script(run):
        roll_out(run, cartpoles(run, wrappers.RecordEpisodeStatistics, autoreset_mode=mode))

    twins(script, tmp_path, kills=(28,))


def test_a_monitor_and_normalisation_around_the_batch(tmp_path):
    def script(run):
        monitor = wrappers.vector.RecordEpisodeStatistics(cartpoles(run))
        envs = wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(monitor))
        roll_out(run, envs)
        run.setting("the queue agrees", list(monitor.return_queue) == [r for r, _ in run.episodes])

    twins(script, tmp_path, kills=(28,))


def test_a_curriculum_with_a_level_for_each_env(tmp_path):
    def script(run):
        envs = cartpoles(run, wrappers.RecordEpisodeStatistics)
        for lengths in ([0.25, 0.5], [1.0, 2.0]):
            envs.set_attr("length", lengths)
            roll_out(run, envs, 25)
            run.setting("lengths", envs.get_attr("length"))
        envs.envs[0].unwrapped.gravity = 1.0
        run.setting("the first env", (envs.get_attr("gravity"), envs.envs[0].spec.id))

    twins(script, tmp_path, kills=(5, 30))


def test_action_masks_from_the_info(tmp_path):
    def script(run):
        witness = run.witness
        envs = run.vector([lambda: witness(gym.make("Taxi-v3", max_episode_steps=6))] * 2)
        envs.action_space.seed(0)
        _, info = envs.reset(seed=0)
        for _ in range(15):
            run.setting("every env has a mask", info["_action_mask"])
            *step, info = envs.step(envs.action_space.sample(mask=tuple(info["action_mask"])))
            run.score("step", (step, info))

    twins(script, tmp_path, kills=(3,))
