"""Gymnasium's wrappers, inside the factory and around the guard."""

import gymnasium as gym
import pytest
from gymnasium import wrappers

from tests.support.others import needs
from tests.twins.harness import twins
from tests.twins.loops import evaluate, is_whole, steps_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
places = pytest.mark.parametrize(
    "place", [pytest.param("inside", marks=pytest.mark.long), "around"]
)


def wrapped(run, place, wrap, name, **arguments):
    witness = run.witness
    if place == "inside":
        return run.env(lambda: wrap(witness(gym.make(name, **arguments))))
    return run.closing(wrap(run.env(lambda: witness(gym.make(name, **arguments)))))


@places
def test_episode_statistics(tmp_path, place):
    def script(run):
        env = wrapped(run, place, wrappers.RecordEpisodeStatistics, "CartPole-v1")
        told = []
        for seed in range(4):
            if episode := steps_of(env, seed)[-1][4].get("episode"):
                told.append((episode["r"], episode["l"]))
                run.episode(*told[-1])
        queues = [env.get_wrapper_attr(name) for name in ("return_queue", "length_queue")]
        run.setting("the queues agree", list(zip(*queues, strict=True)) == told)

    twins(script, tmp_path, kills=(25,))


@places
def test_frame_stacking_and_rescaling(tmp_path, place):
    def wrap(env):
        env = wrappers.TimeAwareObservation(wrappers.RescaleAction(env, -1.0, 1.0))
        return wrappers.FrameStackObservation(wrappers.ClipReward(env, -5, 0), 3)

    def script(run):
        env = wrapped(run, place, wrap, "Pendulum-v1", max_episode_steps=6)
        run.setting("spaces", (env.observation_space, env.action_space))
        evaluate(run, env, range(3))

    twins(script, tmp_path, kills=(8,))


@places
def test_normalisation_that_is_frozen_for_an_evaluation(tmp_path, place):
    def script(run):
        env = wrapped(run, place, wrappers.NormalizeObservation, "CartPole-v1", max_episode_steps=5)
        evaluate(run, env, range(2))
        env.set_wrapper_attr("update_running_mean", False)
        evaluate(run, env, range(2, 5))
        run.setting("mean", env.get_wrapper_attr("obs_rms").mean)

    twins(script, tmp_path, kills=(13,))


@places
def test_sticky_actions(tmp_path, place):
    def script(run):
        env = wrapped(run, place, lambda env: wrappers.StickyAction(env, 0.5), "CartPole-v1")
        evaluate(run, env, range(4))

    twins(script, tmp_path, kills=(3,))


@places
@pytest.mark.long
def test_video(tmp_path, place):
    needs("moviepy")

    def wrap(env):
        return wrappers.RecordVideo(env, "videos", episode_trigger=lambda number: True)

    def script(run):
        env = wrapped(run, place, wrap, "CartPole-v1", render_mode="rgb_array", max_episode_steps=4)
        whole = [seed for seed in range(4) if is_whole(steps_of(env, seed))]
        env.close()
        for seed in whole:
            run.seeded(seed, (run.folder / f"videos/rl-video-episode-{seed}.mp4").read_bytes())

    twins(script, tmp_path, kills=(6,))


@places
@pytest.mark.long
def test_ataris_preprocessing(tmp_path, place):
    needs("ale_py")

    def wrap(env):
        return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env, noop_max=5), 4)

    def script(run):
        env = wrapped(run, place, wrap, "ale_py:ALE/Pong-v5", frameskip=1, max_episode_steps=30)
        evaluate(run, env, range(3))

    twins(script, tmp_path, kills=(45,))


@places
@pytest.mark.long
def test_minigrids_own_wrappers(tmp_path, place):
    needs("minigrid")

    def wrap(env):
        from minigrid.wrappers import FullyObsWrapper, ImgObsWrapper

        return ImgObsWrapper(FullyObsWrapper(env))

    def script(run):
        env = wrapped(run, place, wrap, "minigrid:MiniGrid-DoorKey-5x5-v0", max_steps=5)
        evaluate(run, env, range(3))

    twins(script, tmp_path, kills=(7,))


@places
@pytest.mark.long
def test_frames_as_observations_and_as_a_list(tmp_path, place):
    def wrap(env):
        return wrappers.RenderCollection(wrappers.AddRenderObservation(env))

    def script(run):
        env = wrapped(run, place, wrap, "CartPole-v1", render_mode="rgb_array", max_episode_steps=2)
        for seed in range(3):
            if is_whole(steps := steps_of(env, seed)):
                run.seeded(seed, (steps, env.render()))

    twins(script, tmp_path, kills=(3,))
