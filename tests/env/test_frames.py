"""Large observations, which the envs' processes write straight into a vector env's batch."""

import mmap
import os

import gymnasium as gym
import numpy as np
import psutil
import pytest

from envpool_mgr import FAULT_KEY, ResilientVectorEnv
from envpool_mgr._env.process.frames import Frames, open_row
from tests.support import until
from tests.support.batches import CRASH, GO, Camera


def shown(observations):
    """The number of each row's step, which must fill its whole picture."""
    numbers = observations["step"][:, 0]
    assert (observations["rgb"] == numbers[:, None, None, None]).all()
    return numbers.tolist()


def is_shared(observations):
    return isinstance(observations["rgb"].base, mmap.mmap)


@pytest.mark.parametrize("mode", ["NextStep", pytest.param("SameStep", marks=pytest.mark.long)])
def test_a_batch_never_changes_and_its_edits_reach_nobody(mode):
    before, go = psutil.Process().num_fds(), np.array([GO, GO])
    with ResilientVectorEnv(Camera, num_envs=2, autoreset_mode=mode, warm_spares=0) as envs:
        bare = gym.vector.SyncVectorEnv([Camera] * 2, autoreset_mode=mode)
        envs.reset(), bare.reset()
        pairs = [(envs.step(go)[0], bare.step(go)[0]) for _ in range(12)]
        assert [is_shared(ours) for ours, _ in pairs] == [True] * 4 + [False] * 8
        assert all(shown(ours) == shown(theirs) for ours, theirs in pairs)
        corner, first = pairs[0][0]["rgb"][1, :2, :2], shown(pairs[0][1])[1]
        del pairs
        for _ in range(12):
            ours, numbers = envs.step(go)[0], shown(bare.step(go)[0])
            assert is_shared(ours) and shown(ours) == numbers  # noqa: PT018
            ours["rgb"][:] = 99
        del ours

        envs.reset()
        envs.step(go)[0]["rgb"][:] = 99
        observations, *_, info = envs.step(np.array([CRASH, GO]))
        if mode == "SameStep":
            assert (info["final_obs"][0]["rgb"] == 1).all()
        assert shown(observations) == [mode == "NextStep", 2]
        assert info.get("final_info", info)[FAULT_KEY][0] == "crash"
    assert (corner == first).all()
    del corner, observations, info, envs
    until(lambda: psutil.Process().num_fds() <= before + 1)  # the background keeps one


@pytest.mark.long
def test_a_forked_process_keeps_its_batch():
    with ResilientVectorEnv(Camera, num_envs=2, warm_spares=0) as envs:
        envs.reset()
        observations, (wait, wake) = envs.step(np.array([GO, GO]))[0], os.pipe()
        if not (child := os.fork()):
            os.read(wait, 1)
            os._exit(int((observations["rgb"] != 1).any()))
        for _ in range(3):
            observations = envs.step(np.array([GO, GO]))[0]
        os.write(wake, b".")
        os.close(wait), os.close(wake)
        assert os.waitpid(child, 0)[1] == 0


def test_an_env_that_was_given_up_cannot_write_into_a_later_batch():
    class Worker:
        is_idle = True

    frames, late = Frames(1), Worker()
    frames.add((0,), (8,), np.dtype("u1"))
    with frames.written_by({0: late}):
        theirs, late.is_idle = open_row(late.destination.address)[(0,)], False
    theirs[:] = 7
    for _ in range(8):
        with frames.written_by({0: Worker()}):
            assert not frames.slot.lend((0,)).any()
