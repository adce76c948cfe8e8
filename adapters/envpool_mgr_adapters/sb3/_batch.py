"""The `VecEnv` around a `ResilientBatchEnv`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorWrapper
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices

from envpool_mgr import FAULT_KEY, ConfigError, ResilientBatchEnv
from envpool_mgr._for_adapters import MaskOption, rows
from envpool_mgr_adapters._patching import patch_function

# In the info of a step between a row's episodes. It is left out as an invented step is.
BETWEEN_EPISODES = "envpool_between_episodes"


def install() -> None:
    patch_function(BaseAlgorithm._wrap_env, _wrap_env)


def is_batch(env: Any) -> bool:
    if isinstance(env, VectorWrapper) and isinstance(env.unwrapped, ResilientBatchEnv):
        raise ConfigError(
            f"Stable-Baselines3 cannot take Gymnasium's {type(env).__name__} around a "
            "ResilientBatchEnv. Put that wrapper inside the factory."
        )
    return isinstance(env, ResilientBatchEnv)


def _wrap_env(
    own: Callable[..., Any], env: Any, verbose: int = 0, monitor_wrapper: bool = True
) -> Any:
    if is_batch(env):
        env = BatchVecEnv(env)
        if monitor_wrapper and not env.env_is_wrapped(Monitor)[0]:
            env = VecMonitor(env)
    return own(env, verbose, monitor_wrapper)


class BatchVecEnv(VecEnv):
    """Stable-Baselines3 wants a row's next episode in the step that ends the last.

    An env with `NextStep` autoreset that cannot reset single rows gives it one step later.
    """

    def __init__(self, envs: ResilientBatchEnv) -> None:
        self._envs, self._space = envs, envs.single_observation_space
        self._is_same_step = envs.autoreset_mode is AutoresetMode.SAME_STEP
        self._resets_rows = all(form.resets_rows for form in envs._forms)
        # The rows that have ended, and whose next step may belong to no episode.
        self._ended = np.zeros(envs.num_envs, bool)
        # One of the env's arrays, whose library its actions get.
        self._example: Any = self._ended
        super().__init__(envs.num_envs, self._space, envs.single_action_space)
        self.metadata = envs.metadata
        for env in envs._group.envs:
            env.take_charge_of_faults()

    def reset(self) -> Any:
        if len(set(map(repr, self._options))) > 1:
            raise ConfigError("The rows of a batch share their reset, so give them one dict.")
        observations, info = self._envs.reset(seed=self._seeds[0], options=self._options[0] or None)
        if not isinstance(example := rows.first_array(self._space, observations), tuple):
            self._example = example
        self.reset_infos, self._ended = self._by_row(info), np.zeros(self.num_envs, bool)
        self._reset_seeds()
        self._reset_options()
        return self._as_numpy(observations)

    def step_async(self, actions: np.ndarray[Any, Any]) -> None:
        self._actions = rows.like(self._example, actions)

    def step_wait(self) -> Any:
        observations, *rest, info = self._envs.step(self._actions)
        observations = self._as_numpy(observations)
        rewards, terminated, truncated = (rows.as_numpy(part).reshape(-1) for part in rest)
        info = rows.with_finals_by_row(self._space, info, observations)
        finals, final_info = info.pop("final_obs", None), info.pop("final_info", None)
        infos, ended = self._by_row(info), np.logical_or(terminated, truncated)
        final_infos = None if final_info is None else self._by_row(final_info)
        dones, waiting = ended | (self._ended & (not self._is_same_step)), self._ended
        self._ended = np.zeros(self.num_envs, bool)
        for row in np.flatnonzero(dones):
            last = None if finals is None else finals[row]
            last = rows.pick(self._space, observations, row) if last is None else last
            if final_infos is not None and info.get("_final_info", dones)[row]:
                self.reset_infos[row], infos[row] = infos[row], final_infos[row]
            is_cut = FAULT_KEY in infos[row]
            if waiting[row] and (is_cut or not self._is_same_step):
                infos[row] = {BETWEEN_EPISODES: True}
            self._ended[row] = is_cut if self._is_same_step else ended[row]
            infos[row]["terminal_observation"] = copy.deepcopy(self._as_numpy(last))
        for own, is_truncated in zip(
            infos, (dones & ~terminated.astype(bool)).tolist(), strict=True
        ):
            own["TimeLimit.truncated"] = is_truncated
        if self._resets_rows and not self._is_same_step and ended.any():
            observations = self._reset_rows(ended)
        self._ended &= not self._resets_rows
        return observations, rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        self._envs.close()

    def get_images(self) -> list[Any]:
        return list(self._envs.render())

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        chosen = self._get_indices(indices)
        if attr_name in ("render_mode", "last_fault"):
            own = self._envs.last_faults if attr_name == "last_fault" else None
            return [self._envs.render_mode if own is None else own[row] for row in chosen]
        places = (self._envs._place_of(row, attr_name) for row in chosen)
        return [env.get_wrapper_attr(name) for env, name in places]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if indices is None:
            self._envs.set_attr(attr_name, [value] * self.num_envs)
        elif not all(form.has_row_envs for form in self._envs._forms):
            raise ConfigError("The rows of this batch share their attributes, so give no indices.")
        else:
            for row in self._get_indices(indices):
                env, name = self._envs._place_of(row, attr_name)
                env.set_wrapper_attr(name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        if indices is None:
            return list(self._envs.call(method_name, *args, **kwargs))
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        is_wrapped = all(self._envs._group.are_wrapped(wrapper_class))
        return [is_wrapped for _ in self._get_indices(indices)]

    def _reset_rows(self, mask: Any) -> Any:
        observations, info = self._envs.reset(options=MaskOption(reset_mask=mask))
        infos = self._by_row(info)
        for row in np.flatnonzero(mask):
            self.reset_infos[row] = infos[row]
        return self._as_numpy(observations)

    def _as_numpy(self, observations: Any) -> Any:
        return rows.map_arrays(self._space, rows.as_numpy, observations)

    def _by_row(self, info: Mapping[str, Any]) -> list[dict[str, Any]]:
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        masks = {f"_{key}" for key in (*info, "final_obs", "final_info")}
        for key in (key for key in info if key not in masks):
            if isinstance(values := info[key], Mapping):
                values = self._by_row(values)
            elif rows.has_rows(values, self.num_envs):
                values = rows.as_numpy(values)
                values = values.tolist() if values.ndim == 1 else values  # plain numbers again
            else:
                values = [values] * self.num_envs
            mask = rows.as_numpy(info.get(f"_{key}", np.ones(self.num_envs)))
            for row in np.flatnonzero(mask):
                infos[row][key] = values[row]
        return infos
