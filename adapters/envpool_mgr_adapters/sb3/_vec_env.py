"""The `VecEnv`."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices

from envpool_mgr import FAULT_KEY, ConfigError, ResilientEnv
from envpool_mgr._for_adapters import EnvOptions, Factory
from envpool_mgr.extend import EnvGroup
from envpool_mgr_adapters.sb3._batch import BETWEEN_EPISODES, BatchVecEnv, is_batch

if TYPE_CHECKING:
    from typing_extensions import Unpack


def is_invented(info: dict[str, Any]) -> bool:
    """A step that `penalty` has made real is terminated."""
    return (FAULT_KEY in info and bool(info["TimeLimit.truncated"])) or BETWEEN_EPISODES in info


def guarded_in(env: Any) -> list[ResilientEnv]:
    """The guarded envs in this process that are under an env or a `VecEnv`."""
    if isinstance(env, VecEnvWrapper):
        return guarded_in(env.venv)
    if isinstance(env, ResilientVecEnv):
        return env._group.envs
    if isinstance(env, DummyVecEnv):
        return [found for each in env.envs for found in guarded_in(each)]
    if isinstance(env, gym.Wrapper):
        return guarded_in(env.env)
    return [env] if isinstance(env, ResilientEnv) else []


def take_charge(env: Any) -> None:
    """The guarded envs under it no longer warn that their invented steps are trained on."""
    for each in guarded_in(env):
        each.take_charge_of_faults()
    is_remote = isinstance(env, VecEnv) and isinstance(env.unwrapped, SubprocVecEnv)
    if is_remote and env.has_attr("take_charge_of_faults"):
        env.env_method("take_charge_of_faults")


class ResilientVecEnv(VecEnv):
    """As `ResilientVectorEnv`, with the conventions of Stable-Baselines3.

    It takes the options of `ResilientEnv`. Given a `ResilientBatchEnv` and nothing else, it gives
    that env those conventions.
    """

    def __new__(cls, factory: Any = None, **options: Any) -> Any:
        if not is_batch(factory):
            return super().__new__(cls)
        if options:
            raise ConfigError(f"Give {', '.join(options)} to the ResilientBatchEnv itself.")
        return BatchVecEnv(factory)

    def __init__(
        self,
        factory: Factory | Sequence[Factory],
        *,
        num_envs: int | None = None,
        **options: Unpack[EnvOptions],
    ) -> None:
        self._group = EnvGroup(factory, num_envs, options)
        first = self._group.envs[0]
        super().__init__(len(self._group.envs), first.observation_space, first.action_space)
        self.metadata = first.metadata

    def reset(self) -> Any:
        arguments = {i: (self._seeds[i], self._options[i] or None) for i in range(self.num_envs)}
        observations, infos = zip(*self._group.reset(arguments), strict=True)
        self.reset_infos = list(infos)
        first = self._group.envs[0]  # what a pool remembered may have been out of date
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self._reset_seeds()
        self._reset_options()
        return self._group.batcher.stack(observations)

    def step_async(self, actions: np.ndarray[Any, Any]) -> None:
        self._actions: Any = actions

    def step_wait(self) -> Any:
        draft, steps = self._group.step(self._actions)
        ended = []
        for index, (observation, _, terminated, truncated, info) in enumerate(steps):
            info["TimeLimit.truncated"] = bool(truncated and not terminated)
            if terminated or truncated:
                info["terminal_observation"] = copy.deepcopy(observation)
                ended.append(index)
        restarts = self._group.reset(dict.fromkeys(ended, (None, None))) if ended else []
        for index, (observation, self.reset_infos[index]) in zip(ended, restarts, strict=True):
            self._group.batcher.put(draft, index, observation)
        rewards, dones = np.empty(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        rewards[:], dones[ended] = [np.asarray(step[1]).item() for step in steps], True
        return self._group.batcher.end(draft), rewards, dones, [step[4] for step in steps]

    def close(self) -> None:
        self._group.close()

    def get_images(self) -> list[Any]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"The render mode is {self.render_mode}, not `rgb_array`.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._group.get(attr_name, self._get_indices(indices))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._group.set(attr_name, [value] * self.num_envs, self._get_indices(indices))

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self._group.call(method_name, args, kwargs, self._get_indices(indices))

    def env_is_wrapped(
        self, wrapper_class: type[gym.Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        return self._group.are_wrapped(wrapper_class, self._get_indices(indices))

    # These four are for `save` and `restore`.

    def _guarded(self) -> list[ResilientEnv]:
        return self._group.envs

    def _own_state(self) -> dict[str, Any]:
        self._group._check_at_rest()
        return {"seeds": self._seeds, "options": self._options}

    def _come_to_rest(self) -> None:
        pass

    def _go_on_from(self, state: dict[str, Any], steps: list[Any]) -> tuple[Any, ...]:
        self._group._go_on()
        self._seeds, self._options = state["seeds"], state["options"]
        observations, zeros = [step[0] for step in steps], np.zeros(self.num_envs, np.float32)
        is_begun = all(each is not None for each in observations)
        batch = self._group.batcher.stack(observations) if is_begun else None
        return batch, zeros, zeros > 0, [step[4] for step in steps]
