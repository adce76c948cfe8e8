"""Scripts for Stable-Baselines3 and sb3-contrib. They use none of our callbacks or monitors.

An env's process takes seconds to import Stable-Baselines3, so a script that has it there is `long`.
"""

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("sb3_contrib")

from sb3_contrib import ARS, MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from stable_baselines3 import DQN, PPO, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecVideoRecorder,
)

from envpool_mgr_adapters.sb3 import ResilientVecEnv
from tests.support import others
from tests.twins.harness import twins

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0}
SHORT = {"n_steps": 32, "batch_size": 16, "n_epochs": 1}


def costly(test):
    return pytest.mark.long(pytest.mark.timeout(600)(test))


def vector(run, factory, count=1):
    return run.closing(run.pick(DummyVecEnv, ResilientVecEnv)([factory] * count))


def pendulums(witness):
    return lambda: witness(gym.make("Pendulum-v1", max_episode_steps=10))


def report_weights(run, model):
    run.score("weights", [each.detach().numpy() for each in model.policy.parameters()])


def report_episodes(run, scores, lengths):
    for episode in zip(scores, lengths, strict=True):
        run.episode(*episode)


def report_log(run, model):
    for episode in model.ep_info_buffer:
        run.episode(episode["r"], episode["l"])


def test_ppo_with_a_curriculum_normalisation_stacked_frames_and_checkpoints(tmp_path):
    class Curriculum(BaseCallback):
        def _on_step(self):
            if self.n_calls == 5:
                self.training_env.env_method("set_wrapper_attr", "g", 5.0)
            return True

    def script(run):
        monitored = VecMonitor(vector(run, pendulums(run.witness), 2), "train")
        envs = VecNormalize(VecFrameStack(run.closing(monitored), 2))
        checkpoints = CheckpointCallback(32, "checkpoints", save_vecnormalize=True)
        PPO("MlpPolicy", envs, **SHORT, **SMALL).learn(64, [Curriculum(), checkpoints])
        envs = VecNormalize.load("checkpoints/rl_model_vecnormalize_64_steps.pkl", envs.venv)
        model = PPO.load("checkpoints/rl_model_64_steps", envs).learn(64)
        report_weights(run, model)
        run.setting("gravity", envs.get_attr("g"))
        run.score("mean", envs.obs_rms.mean)
        results = load_results(".")
        report_episodes(run, results.r, results.l)

    twins(script, tmp_path, kills=(14, 27), readers={"*.pkl": None})


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"optimize_memory_usage": True}, marks=pytest.mark.long)],
    ids=["default", "small"],
)
def test_dqn_on_a_plain_env(tmp_path, options):
    def script(run):
        witness, keywords = run.witness, {"handle_timeout_termination": not options}
        env = run.env(lambda: witness(gym.make("CartPole-v1", max_episode_steps=8)))
        model = DQN(
            "MlpPolicy", env, buffer_size=99, replay_buffer_kwargs=keywords, **options, **SMALL
        )
        model.learning_starts = 20
        report_weights(run, model.learn(60))
        report_log(run, model)
        batch = model.replay_buffer.sample(2000)
        repeats = (batch.observations == batch.next_observations).all(-1)
        run.setting("steps that change nothing", int(repeats.sum()))
        run.setting("rewards", batch.rewards.unique().tolist())
        report_episodes(run, *evaluate_policy(model, env, 5, return_episode_rewards=True))

    twins(script, tmp_path, kills=(12, 28))


def test_an_evaluation_callback_and_an_evaluation_with_no_monitor(tmp_path):
    def script(run):
        judged = vector(run, pendulums(run.witness))
        judge = EvalCallback(
            judged, n_eval_episodes=3, eval_freq=32, log_path=".", best_model_save_path="."
        )
        judged.seed(1)
        PPO("MlpPolicy", "Pendulum-v1", **SHORT, **SMALL).learn(32, judge)
        logged = np.load("evaluations.npz")
        report_episodes(run, logged["results"].ravel(), logged["ep_lengths"].ravel())
        scores = evaluate_policy(PPO.load("best_model"), judged, 3, return_episode_rewards=True)
        report_episodes(run, *scores)
        # The actions that met the kill work on a fresh env, so not even that episode is lost.
        run.setting("scores", (logged["results"], scores))

    twins(script, tmp_path, kills=(14, 48), readers={"*.npz": lambda path: dict(np.load(path))})


def test_action_masks(tmp_path):
    class Masked(gym.Wrapper):
        def __init__(self, witness):
            super().__init__(witness(gym.make("Taxi-v3", max_episode_steps=8)))
            self._witness = witness

        def action_masks(self):
            if self.env.get_wrapper_attr("_elapsed_steps") == 5:
                self._witness.kill_once("in action_masks")
            return self.unwrapped.action_mask(self.unwrapped.s).astype(bool)

    def script(run):
        witness = run.witness
        env = run.env(lambda: Masked(witness))
        model = MaskablePPO("MlpPolicy", env, **SHORT, **SMALL).learn(32)
        report_weights(run, model)
        report_log(run, model)
        report_episodes(run, *evaluate_masked(model, env, 3, return_episode_rewards=True))

    _, _, killed = twins(script, tmp_path, kills=(11, 30))
    assert killed.witness.deaths() == 3


@costly
def test_a_masked_evaluation_callback_on_monitored_envs(tmp_path):
    from sb3_contrib.common.envs import InvalidActionEnvDiscrete

    def script(run):
        witness, kind = run.witness, run.pick(DummyVecEnv, ResilientVecEnv)
        options = {"dim": 8, "n_invalid_actions": 3, "ep_length": 6}
        judged = make_vec_env(
            lambda: witness(InvalidActionEnvDiscrete(**options)), seed=0, vec_env_cls=kind
        )
        judge = MaskableEvalCallback(run.closing(judged), eval_freq=32, log_path=".")
        env = InvalidActionEnvDiscrete(**options)
        MaskablePPO("MlpPolicy", env, **SHORT, **SMALL).learn(32, judge)
        for length in judge.evaluations_length[0]:
            run.setting("length", length)

    twins(script, tmp_path, kills=(9,), readers={"*.npz": None})


@costly
def test_monitor_dir_and_load_results(tmp_path):
    def script(run):
        kind, make = run.pick(DummyVecEnv, ResilientVecEnv), pendulums(run.witness)
        envs = run.closing(make_vec_env(make, 2, seed=0, monitor_dir="logs", vec_env_cls=kind))
        report_weights(run, PPO("MlpPolicy", envs, **SHORT, **SMALL).learn(128))
        results = load_results("logs").sort_values("r")  # it has sorted them by the clock
        report_episodes(run, results.r, results.l)

    twins(script, tmp_path, kills=(14, 27))


@costly
def test_her(tmp_path):
    class Flipping(BitFlippingEnv):
        def __init__(self, witness):
            super().__init__(n_bits=5, max_steps=5)
            self._witness = witness

        def compute_reward(self, achieved_goal, *args):
            if np.ndim(achieved_goal) > 1:
                self._witness.kill_once("in compute_reward")
            return super().compute_reward(achieved_goal, *args)

    def script(run):
        witness = run.witness
        env = run.env(lambda: witness(Flipping(witness)))
        options = {"replay_buffer_class": HerReplayBuffer, "learning_starts": 30}
        model = DQN("MultiInputPolicy", env, buffer_size=200, **options, **SMALL).learn(80)
        report_weights(run, model)
        report_log(run, model)
        run.setting(
            "every success is of an episode", len(model.ep_success_buffer) - len(run.episodes)
        )
        batch = model.replay_buffer.sample(2000)
        before, after = batch.observations["observation"], batch.next_observations["observation"]
        run.setting("steps that change nothing", int((before == after).all(-1).sum()))

    _, _, killed = twins(script, tmp_path, kills=(8,))
    assert killed.witness.deaths() == 2


@costly
@pytest.mark.parametrize("kind", [RecurrentPPO, ARS])
def test_other_algorithms_of_sb3_contrib(tmp_path, kind):
    def script(run):
        env = run.env(pendulums(run.witness))
        if kind is ARS:
            model = ARS("LinearPolicy", env, n_delta=2, seed=0)
        else:
            model = RecurrentPPO("MlpLstmPolicy", env, **SHORT, **SMALL)
        report_weights(run, model.learn(64))
        report_log(run, model)

    twins(script, tmp_path, kills=(14,), counts_every_episode=kind is not ARS)


@costly
def test_a_video(tmp_path):
    others.needs("moviepy")

    def script(run):
        witness = run.witness
        envs = vector(run, lambda: witness(gym.make("CartPole-v1", render_mode="rgb_array")))
        envs = VecVideoRecorder(envs, "videos", lambda step: step == 0, video_length=12)
        envs.seed(0)
        envs.reset()
        for _ in range(13):
            envs.step(np.array([0]))
        envs.close()
        run.setting("videos", [path.name for path in (run.folder / "videos").iterdir()])

    twins(script, tmp_path, kills=(5,))


@costly
@pytest.mark.parametrize("is_plain", [False, True])
def test_an_atari_score_is_the_games_and_not_that_of_a_life(tmp_path, is_plain):
    others.needs("ale_py")
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    class Firing:
        def predict(self, observations, **_):
            return np.ones(len(observations), int), None

    def script(run):
        witness, kind = run.witness, run.pick(DummyVecEnv, ResilientVecEnv)

        def game():
            return witness(gym.make("ale_py:SpaceInvadersNoFrameskip-v4"))

        if is_plain:
            env = run.env(lambda: AtariWrapper(Monitor(game())))
            env.reset(seed=0)
        else:
            env = VecFrameStack(run.closing(make_atari_env(game, seed=0, vec_env_cls=kind)), 4)
        report_episodes(run, *evaluate_policy(Firing(), env, 1, return_episode_rewards=True))

    twins(script, tmp_path, kills=(1500,))
