"""The harness must notice each kind of difference."""

from pathlib import Path

import gymnasium as gym
import pytest

from tests.twins.harness import twins


def other_file(run):
    run.score("steps", 1)
    Path("log.txt").write_text(run.way)


def other_error(run):
    with run.error("step"):
        raise run.pick(KeyError, IndexError)("level")


@pytest.mark.parametrize(
    "script",
    [
        lambda run: run.score("return", run.pick(1.0, 1.5)),
        lambda run: run.setting("level", {"now": run.pick(1, 1.0)}),
        lambda run: run.episode(1.0, run.pick(3, 4)),
        lambda run: None,
        other_file,
        other_error,
    ],
)
def test_it_notices_a_difference_without_faults(tmp_path, script):
    with pytest.raises(AssertionError):
        twins(script, tmp_path)


def test_it_notices_a_cut_episode_that_counts_as_a_short_one(tmp_path):
    def script(run):
        witness = run.witness
        env = run.env(lambda: witness(gym.make("CartPole-v1")))
        env.reset(seed=0)
        score, is_over = 0.0, False
        while not is_over:
            _, reward, terminated, truncated, _ = env.step(0)
            score, is_over = score + reward, terminated or truncated
        run.episode(score)

    with pytest.raises(AssertionError, match=r"killed: it counts \(2.0, None\)"):
        twins(script, tmp_path, kills=(3,))
