"""Real TorchRL."""

import pytest

pytest.importorskip("torchrl")

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import SerialEnv
from torchrl.envs.utils import check_env_specs
from torchrl.objectives.value import GAE

from envpool_mgr import FAULT_KEY, ConfigError
from envpool_mgr_adapters.torchrl import DropInventedSteps, ResilientTorchEnv
from tests.support.envs import Unlucky
from tests.support.replays import troubled

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def make():
    return ResilientTorchEnv(Unlucky, isolation="none", carry=["episodes"])


def collect(envs, postproc):
    env = make() if envs == 1 else SerialEnv(envs, make)
    collector = Collector(env, frames_per_batch=100, total_frames=400, postproc=postproc)
    try:
        return [batch.clone() for batch in collector]
    finally:
        collector.shutdown()


def test_it_passes_torchrls_own_check_in_a_process_of_its_own():
    env = ResilientTorchEnv("CartPole-v1")
    check_env_specs(env)
    assert not env.rollout(5)["next", FAULT_KEY].any()
    env.close()


@pytest.mark.parametrize("envs", [1, 2])
def test_a_replay_buffer_has_invented_steps_only_without_the_postproc(envs):
    counts = []
    for postproc in (None, drop := DropInventedSteps()):
        buffer = ReplayBuffer(storage=LazyTensorStorage(1000))
        for batch in collect(envs, postproc):
            buffer.extend(batch.reshape(-1))
        stored = buffer[:]
        repeats = (stored["observation"] == stored["next", "observation"]).all(-1)
        assert torch.equal(repeats, stored["next", FAULT_KEY][:, 0])
        counts.append((int(repeats.sum()), len(stored)))
    assert counts == [(drop.dropped, 400), (0, 400 - drop.dropped)]
    assert drop.dropped > 10


@pytest.mark.parametrize("envs", [1, 2])
def test_no_advantage_is_touched_by_a_fault(envs):
    """Each step earns 1 and is valued at 0, so an advantage counts the steps left in its piece."""
    value = TensorDictModule(lambda seen: 0 * seen[..., :1].float(), "observation", "state_value")
    estimate = GAE(gamma=1.0, lmbda=1.0, value_network=value, deactivate_vmap=True)
    assert any((estimate(batch)["advantage"] == 0).any() for batch in collect(envs, None))
    for batch in map(estimate, collect(envs, DropInventedSteps())):
        goes_on = (batch["observation"][1:] == batch["next", "observation"][:-1]).all(-1)
        advantages = batch["advantage"][:, 0]
        assert torch.allclose(advantages[:-1], 1 + advantages[1:] * goes_on, atol=1e-3)
        assert advantages[-1] == pytest.approx(1, abs=1e-3)


def test_a_batch_without_our_key_is_refused():
    with pytest.raises(ConfigError, match="Collect from a ResilientTorchEnv"):
        DropInventedSteps()(collect(1, None)[0].exclude(("next", FAULT_KEY)))


def test_with_resume_a_rollout_has_no_fault(tmp_path):
    env = ResilientTorchEnv(troubled("CartPole-v1", tmp_path, crashes=[3]), resume=True)
    assert not env.rollout(6)["next", FAULT_KEY].any()
    assert (tmp_path / "steps").stat().st_size == 9
    env.close()
