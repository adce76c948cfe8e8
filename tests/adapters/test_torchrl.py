"""Real TorchRL."""

import logging

import pytest

pytest.importorskip("torchrl")

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import SerialEnv
from torchrl.envs.utils import check_env_specs
from torchrl.objectives.value import GAE

from envpool_mgr import FAULT_KEY, ConfigError, FaultBudgetExceeded
from envpool_mgr_adapters.torchrl import DropInventedSteps, ResilientTorchEnv
from tests.support.envs import Unlucky
from tests.support.replays import troubled

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def make():
    return ResilientTorchEnv(Unlucky, isolation="none", carry=["episodes"])


def collect(envs, **options):
    """In a batch of envs, faults strike at different steps."""
    env = make() if envs == 1 else SerialEnv(envs, make)
    if envs > 1:
        env.reset(TensorDict({"_reset": torch.arange(envs).bool()[:, None]}, [envs]))
    collector = Collector(env, frames_per_batch=100, total_frames=400, **options)
    try:
        return [batch.clone() for batch in collector if batch is not None]
    finally:
        collector.shutdown()


def test_it_passes_torchrls_own_check_in_a_process_of_its_own():
    env = ResilientTorchEnv("CartPole-v1")
    check_env_specs(env)
    assert not env.rollout(5)["next", FAULT_KEY].any()
    env.close()


@pytest.mark.parametrize("envs", [1, 2])
def test_the_postproc_keeps_the_real_steps_of_cut_episodes(envs):
    steps = torch.cat(collect(envs, postproc=(drop := DropInventedSteps())))
    assert (steps["next", "reward"] == 1).all()
    assert len(steps) == 400 - drop.dropped < 390


@pytest.mark.parametrize("envs", [1, 2])
def test_a_collector_fills_its_own_replay_buffer_with_real_steps(envs):
    buffer = ReplayBuffer(storage=LazyTensorStorage(1000, ndim=envs))
    collect(envs, replay_buffer=buffer)
    assert buffer[:]["next", "reward"].sum() == buffer[:].numel() == 400
    with pytest.raises(ConfigError, match="extend_buffer=True"):
        collect(envs, replay_buffer=buffer, extend_buffer=False)


def test_a_collector_logs_the_time_lost(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torchrl"), "propagate", True)
    collect(1)
    assert len({each for each in caplog.records if "envpool/seconds_lost: " in each.message}) == 4


def test_a_collector_of_trajectories_gives_whole_ones():
    for batch in collect(2, trajs_per_batch=4, traj_format="padded"):
        assert batch["next", "reward"].sum(1).flatten().tolist() == [10] * 4


def test_a_batch_that_never_fills_ends_the_run():
    class Doomed(Unlucky):
        episodes = property(lambda _: 2, lambda *_: None)

    env = ResilientTorchEnv(Doomed, isolation="none", fault_budget=None)
    with pytest.raises(FaultBudgetExceeded, match="postproc=DropInventedSteps"):
        next(iter(Collector(env, frames_per_batch=4)))
    env.close()


@pytest.mark.parametrize("envs", [1, 2])
@pytest.mark.parametrize("postproc", [None, DropInventedSteps()], ids=["default", "postproc"])
def test_no_advantage_is_touched_by_a_fault(envs, postproc):
    """Each step earns 1 and is valued at 0, so an advantage counts the steps left in its piece."""
    value = TensorDictModule(lambda seen: 0 * seen[..., :1].float(), "observation", "state_value")
    estimate = GAE(gamma=1.0, lmbda=1.0, value_network=value, deactivate_vmap=True)
    batches = map(estimate, collect(envs, postproc=postproc))
    for batch in (row for each in batches for row in each.reshape(-1, each.shape[-1])):
        assert (batch["next", "reward"] == 1).all()
        goes_on = (batch["observation"][1:] == batch["next", "observation"][:-1]).all(-1)
        advantages = batch["advantage"][:, 0]
        assert torch.allclose(advantages[:-1], 1 + advantages[1:] * goes_on, atol=1e-3)
        assert advantages[-1] == pytest.approx(1, abs=1e-3)


def test_a_batch_without_our_key_is_refused():
    with pytest.raises(ConfigError, match="Collect from a ResilientTorchEnv"):
        DropInventedSteps()(collect(1)[0].exclude(("next", FAULT_KEY)))


def test_with_resume_a_rollout_has_no_fault(tmp_path):
    env = ResilientTorchEnv(troubled("CartPole-v1", tmp_path, crashes=[3]), resume=True)
    assert not env.rollout(6)["next", FAULT_KEY].any()
    assert (tmp_path / "steps").stat().st_size == 9
    env.close()
