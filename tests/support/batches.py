"""Vector envs for the tests of `ResilientBatchEnv`. Each env's process imports this."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

# The actions of a `Counter`.
GO, NAN, BAD_REWARD, CRASH, HANG = range(5)


class Killing(VectorWrapper):
    """Lets the witness of a twin kill a whole batch."""

    def __init__(self, env, witness):
        super().__init__(env)
        self._witness, self._steps = witness, 0

    def step(self, actions):
        self._steps += 1
        self._witness.before_step(self._steps)
        return self.env.step(actions)


class Counter(gym.Env):
    """It sees the number of its step, and ends at the fifth. NaN lasts until the next reset."""

    observation_space = gym.spaces.Box(0, 5, (1,))
    action_space = gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        if options and options.get("crash_unless") and not os.path.exists(options["crash_unless"]):
            open(options["crash_unless"], "x").close()
            os.kill(os.getpid(), signal.SIGKILL)
        self.steps, self.scale = 0, 1.0
        return np.zeros(1, np.float32), {"is_first": True}

    def step(self, action):
        if action == CRASH:
            os.kill(os.getpid(), signal.SIGKILL)
        if action == HANG:
            time.sleep(3600)
        self.steps, self.scale = self.steps + 1, np.nan if action == NAN else self.scale
        observation = np.full(1, self.steps * self.scale, np.float32)
        reward = np.inf if action == BAD_REWARD else 1.0
        return observation, reward, self.steps >= 5, False, {"steps": self.steps}


class Camera(gym.ObservationWrapper):
    """Its picture is filled with the number of its step, and does not end with a page."""

    def __init__(self):
        super().__init__(Counter())
        rgb = gym.spaces.Box(0, 255, (211, 211, 3), np.uint8)
        self.observation_space = gym.spaces.Dict(rgb=rgb, step=self.env.observation_space)

    def observation(self, step):
        return {"rgb": np.full((211, 211, 3), step[0], np.uint8), "step": step}


class WithoutMask(gym.vector.VectorEnv):
    """As Gymnasium's batched CartPole, it resets all rows whatever its options say."""

    def __init__(self, envs):
        self.inner, self.metadata = envs, envs.metadata
        for name in ("observation_space", "action_space"):
            setattr(self, name, getattr(envs, name))
            setattr(self, f"single_{name}", getattr(envs, f"single_{name}"))
        self.num_envs = envs.num_envs

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, actions):
        return self.inner.step(actions)


class Stacking(WithoutMask):
    """As ale-py's, its `final_obs` is a batch of observations, and has no mask."""

    def step(self, actions):
        observations, *rest, info = self.inner.step(actions)
        finals, space = info.get("final_obs"), self.single_observation_space
        if finals is None:
            return observations, *rest, {}
        nows = iterate(self.observation_space, observations)
        finals = [now if final is None else final for final, now in zip(finals, nows, strict=True)]
        batch = concatenate(space, finals, create_empty_array(space, self.num_envs))
        return observations, *rest, {"final_obs": batch, "rewards": rest[0]}


def in_dict(env):
    space = gym.spaces.Dict(step=env.observation_space)
    return gym.wrappers.TransformObservation(env, lambda step: {"step": step}, space)


def counters(rows=3, mode="NextStep", *, takes_mask=True, wrap=lambda env: env):
    envs = SyncVectorEnv([lambda: wrap(Counter())] * rows, autoreset_mode=mode)
    return envs if takes_mask else WithoutMask(envs)
