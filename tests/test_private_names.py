"""Each private name of a library that we lean on. A failure here means that it has changed.

The classic verifiers API has a venv of its own, so its two are in its own test file.
"""

import asyncio
import inspect
import pickletools

import aiohttp
import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import VectorEnv

from envpool_mgr._errors import require_private
from tests.support.services import on_a_loop


@pytest.mark.parametrize(("retries", "sent"), [(True, 2), (False, 1)])
@on_a_loop
async def test_aiohttp_sends_a_put_again_unless_retry_connection_is_off(retries, sent):
    requests = []

    async def answer_once_then_hang_up(reader, writer):
        while await reader.readuntil(b"\r\n\r\n"):
            requests.append(1)
            if len(requests) > 1:
                break
            writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        writer.close()

    server = await asyncio.start_server(answer_once_then_hang_up, "127.0.0.1", 0)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    async with server, aiohttp.ClientSession() as session:
        session._retry_connection = retries
        await (await session.put(url)).read()
        with pytest.raises(aiohttp.ClientConnectionError):
            await session.put(url)
    assert len(requests) - 1 == sent


def test_cloudpickle_fills_a_class_through_class_setstate():
    class Local:
        pass

    assert "_class_setstate" in [arg for _, arg, _ in pickletools.genops(cloudpickle.dumps(Local))]


def test_gymnasium_batches_each_inner_dict_through_add_info():
    class Counting(VectorEnv):
        num_envs, calls = 2, 0

        def _add_info(self, *args):
            self.calls += 1
            return super()._add_info(*args)

    infos = (envs := Counting())._add_info({}, {"car": {"speed": 3}}, 1)
    assert (list(infos["car"]["speed"]), list(infos["_car"])) == ([0, 3], [False, True])
    assert envs.calls == 2


def test_gymnasiums_sync_vector_env_marks_what_it_will_reset():
    envs = gym.make_vec("CartPole-v1", 2, vectorization_mode="sync", max_episode_steps=1)
    envs.reset()
    assert not envs._autoreset_envs.any()
    envs.step(envs.action_space.sample())
    assert envs._autoreset_envs.all()


@pytest.mark.slow
def test_sb3_makes_minibatches_with_get_samples_and_counts_env_by_env():
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import RolloutBuffer

    buffer = RolloutBuffer(3, Box(0, 9, (1,)), Box(0, 9, (1,)), n_envs=2)
    buffer.full, buffer.observations[2, 1] = True, 7
    buffer._get_samples = lambda indices: RolloutBuffer._get_samples(buffer, np.array([1 * 3 + 2]))
    assert next(buffer.get()).observations.tolist() == [[7]]


@pytest.mark.slow
def test_rays_private_names_are_there():
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader
    from ray.tune.registry import ENV_CREATOR, _global_registry

    assert isinstance(ray_constants.ENABLE_RAY_CLUSTER, bool)
    assert callable(AuthenticationTokenLoader.reset_cache)
    registry = type(_global_registry)()
    registry.register(ENV_CREATOR, "ours", print)
    assert (registry.contains(ENV_CREATOR, "ours"), registry.get(ENV_CREATOR, "ours")) == (
        True,
        print,
    )


@pytest.mark.slow
def test_the_private_methods_that_we_patch_in_sb3_take_what_we_pass_on():
    from stable_baselines3 import DQN
    from stable_baselines3.common.buffers import ReplayBuffer

    def first_parameters(method, count):
        return list(inspect.signature(method).parameters)[1 : count + 1]

    assert first_parameters(DQN._setup_learn, 1) == ["total_timesteps"]
    assert first_parameters(DQN._update_info_buffer, 2) == ["infos", "dones"]
    assert first_parameters(DQN._store_transition, 6)[3:] == ["reward", "dones", "infos"]
    assert first_parameters(ReplayBuffer._get_samples, 1) == ["batch_inds"]


@pytest.mark.slow
def test_torchrls_collector_keeps_its_settings_where_we_change_them():
    from torchrl.collectors import Collector
    from torchrl.envs import GymEnv

    collector = Collector(GymEnv("CartPole-v1"), frames_per_batch=4, set_truncated=False)
    assert (collector._truncated_keys, collector._use_buffers) == ([], True)
    collector._use_buffers, collector.frames_per_batch = False, 3
    assert len(collector.rollout()) == 3
    collector.shutdown()


@pytest.mark.slow
def test_rllibs_runner_keeps_its_episodes_for_metrics_where_we_look():
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    runner = SingleAgentEnvRunner(config=PPOConfig().environment("CartPole-v1"))
    assert runner._needs_initial_reset
    [ongoing] = runner.sample(num_timesteps=2)
    assert list(runner._ongoing_episodes_for_metrics) == [ongoing.id_]
    assert not runner._needs_initial_reset
    assert runner.sample(num_episodes=1) == runner._done_episodes_for_metrics
    runner.stop()


def test_a_name_that_has_gone_gives_a_clear_error():
    with pytest.raises(ImportError, match=r"needs _gone, which this version of aiohttp no longer"):
        require_private(aiohttp, "_gone", "aiohttp")
