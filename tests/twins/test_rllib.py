"""RLlib's tutorials, bare and guarded."""

import gymnasium as gym
import pytest

pytest.importorskip("ray.rllib")

from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.env.env_context import EnvContext

from envpool_mgr_adapters.rllib import configure
from tests.adapters.conftest import ray  # noqa: F401  (a fixture)
from tests.support.training import small
from tests.twins.harness import twins

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400), pytest.mark.usefixtures("ray")]

# A checkpoint holds times and names. Each script loads its own, and reports what it finds.
NO_FILES = {"*": None}


def pendulums(witness):
    def make(settings):
        env = gym.make("Pendulum-v1", g=settings.get("g", 10.0), max_episode_steps=10)
        env.unwrapped.built_with = (dict(settings), dict(vars(settings)))
        return witness(env)

    return make


def with_env(run, config, factory):
    config.debugging(seed=0).training(train_batch_size_per_learner=40, minibatch_size=20)
    tune.register_env("theirs", factory)
    return config.environment("theirs") if run.way == "bare" else configure(config, "theirs")


def of_each_env(group, function):
    return group.foreach_env_runner(
        lambda runner: [function(env) for env in runner.env.unwrapped.envs] if runner.env else []
    )


def report(run, results):
    """All rewards are negative, so a cut episode would be the best."""
    run.episode(results["episode_return_max"], results["episode_len_min"])
    for key in (
        "episode_return_mean",
        "episode_len_mean",
        "agent_episode_return_mean",
        "num_episodes_lifetime",
    ):
        run.score(key, results[key])


def weights(algorithm):
    return [each.detach().numpy() for each in algorithm.get_module().parameters()]


@pytest.mark.parametrize("runners", [0, pytest.param(1, marks=pytest.mark.long)])
def test_a_curriculum_an_evaluation_and_a_checkpoint(tmp_path, runners):
    def curriculum(*, algorithm, result, **kwargs):
        mass = 1.0 + result["training_iteration"]
        of_each_env(algorithm.env_runner_group, lambda env: setattr(env.unwrapped, "m", mass))

    def script(run):
        config = small(runners=runners, envs=2).callbacks(on_train_result=curriculum)
        config.environment(env_config={"g": 3.0}).evaluation(
            evaluation_interval=1,
            evaluation_duration=4,
            evaluation_num_env_runners=runners,
            evaluation_config={"env_config": {"g": 5.0}, "num_envs_per_env_runner": 1},
        )
        algorithm = with_env(run, config, pendulums(run.witness)).build_algo()
        try:
            for _ in range(3):
                result = algorithm.train()
                report(run, result["env_runners"])
                report(run, evaluated := result["evaluation"]["env_runners"])
                run.setting("evaluated", evaluated["num_episodes"])
            for group in (algorithm.env_runner_group, algorithm.eval_env_runner_group):
                cores = of_each_env(group, lambda e: (e.unwrapped.m, e.unwrapped.built_with))
                run.setting("envs", cores)
            run.score("weights", weights(algorithm))
            path = algorithm.save_to_path(run.folder / "checkpoint")
        finally:
            algorithm.stop()
        algorithm = Algorithm.from_checkpoint(path)
        try:
            run.setting("iteration", (result := algorithm.train())["training_iteration"])
            run.score("resumed", result["env_runners"]["episode_return_mean"])
        finally:
            algorithm.stop()

    # The evaluation's env is the first to reach step 35. Step 45 comes after a new mass.
    twins(script, tmp_path, kills=(5, 35, 45), counts_every_episode=False, readers=NO_FILES)


@pytest.mark.long
def test_a_curriculum_that_builds_the_envs_anew(tmp_path):
    def harder(runner):
        runner.config.environment(env_config={"g": 20.0})
        runner.make_env()
        runner.env.unwrapped.set_attr("max_speed", 4)

    def script(run):
        algorithm = with_env(run, small(), pendulums(run.witness)).build_algo()
        try:
            report(run, algorithm.train()["env_runners"])
            algorithm.env_runner.config._is_frozen = False
            algorithm.env_runner_group.foreach_env_runner(harder)
            report(run, algorithm.train()["env_runners"])
            envs = algorithm.env_runner.env.unwrapped
            run.setting("envs", [envs.get_attr(name) for name in ("g", "max_speed", "dt")])
        finally:
            algorithm.stop()

    twins(script, tmp_path, kills=(5, 39), counts_every_episode=False, readers=NO_FILES)


@pytest.mark.long
def test_a_curriculum_for_many_agents(tmp_path):
    from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

    def script(run):
        witness = run.witness

        class Poles(MultiAgentCartPole):
            steps = 0

            def __init__(self, settings):
                super().__init__(settings)
                self.is_rllibs, self.level = type(settings) is EnvContext, 0

            def set_gravity(self, gravity):
                for env in self.envs:
                    env.unwrapped.gravity = gravity

            def describe(self):
                return self.is_rllibs, self.level, [env.unwrapped.gravity for env in self.envs]

            def step(self, actions):
                self.steps += 1
                witness.before_step(self.steps)
                return super().step(actions)

        config = small().environment(env_config={"num_agents": 2})
        config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")
        config.evaluation(evaluation_duration=3)
        algorithm = with_env(run, config, Poles).build_algo()
        try:
            core = algorithm.env_runner.env.envs[0].unwrapped
            core.level = 2
            core.set_gravity(5.0)
            for _ in range(2):
                run.score("steps", algorithm.train()["env_runners"]["num_env_steps_sampled"])
            run.setting("env", (core.describe(), core.level))
            run.setting("evaluated", algorithm.evaluate()["env_runners"]["num_episodes"])
        finally:
            algorithm.stop()

    twins(script, tmp_path, kills=(5, 85), readers=NO_FILES)


@pytest.mark.long
def test_tuning(tmp_path):
    def script(run):
        config = small().environment(env_config={"g": tune.grid_search([1.0, 30.0])})
        config = with_env(run, config, pendulums(run.witness))
        where = tune.RunConfig(storage_path=run.folder, stop={"training_iteration": 2}, verbose=0)
        for trial in tune.Tuner("PPO", param_space=config, run_config=where).fit():
            run.setting("g", trial.config["env_config"]["g"])
            report(run, trial.metrics["env_runners"])

    twins(script, tmp_path, kills=(5, 25), counts_every_episode=False, readers=NO_FILES)
