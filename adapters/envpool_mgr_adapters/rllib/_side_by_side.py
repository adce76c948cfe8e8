"""Has a runner's vector env, which calls its envs in turn, find their results ready."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import iterate

from envpool_mgr import ResilientEnv
from envpool_mgr.extend import run_ahead
from envpool_mgr_adapters.rllib._multi_agent import GuardedMultiAgentEnv

# `gymnasium.make` adds these, and they pass every call on as it is.
_TRANSPARENT = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def step_side_by_side(vector: Any) -> None:
    """Changes a synchronous vector env of guarded envs, of one agent or of many."""
    if len(getattr(vector, "envs", ())) < 2 or _guarded_in(vector) is None:
        return
    step_in_turn, reset_in_turn = vector.step, vector.reset

    def step(actions: Any) -> Any:
        if (envs := _guarded_in(vector)) is None:
            return step_in_turn(actions)
        is_batch = isinstance(vector, gym.vector.SyncVectorEnv)
        each = list(iterate(vector.action_space, actions)) if is_batch else actions
        resets = {
            n: (None, None) for n, has_ended in enumerate(vector._autoreset_envs) if has_ended
        }
        with run_ahead(envs, each, resets):
            return step_in_turn(actions)

    def reset(*, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        envs = _guarded_in(vector)
        if envs is None or options or not isinstance(seed, int | None):
            return reset_in_turn(seed=seed, options=options)
        resets = {n: (None if seed is None else seed + n, options) for n in range(len(envs))}
        with run_ahead(envs, (), resets):
            return reset_in_turn(seed=seed, options=options)

    vector.step, vector.reset = step, reset


def _guarded_in(vector: Any) -> list[ResilientEnv] | None:
    """None if a callback has put a wrapper of its own around one, which might change its calls."""
    found = []
    for env in vector.envs:
        while type(env) in _TRANSPARENT:
            env = env.env
        found.append(env._guard.env if type(env) is GuardedMultiAgentEnv else env)
    return found if all(type(env) is ResilientEnv for env in found) else None
