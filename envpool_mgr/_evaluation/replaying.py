"""Tries the actions that have met a fault on a fresh env, in an evaluation that a trainer runs."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from envpool_mgr._env.digests import Digester
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.faults import Raised, Step
from envpool_mgr._env.setup import Call, Change
from envpool_mgr._errors import InstanceLost


@contextlib.contextmanager
def replaying(env: ResilientEnv) -> Iterator[None]:
    """Episodes that begin meanwhile are treated as with `resume=True`, which sets `reproduced`.

    Unlike that option it gives no reset a seed, since that would change the score. The state of
    the env's generator takes the seed's place.
    """
    guard, own_reset = env._guard, env._reset
    if (plan := guard.plan).resume:
        yield
        return
    resuming = copy.copy(plan)
    resuming.resume = True

    async def reset(seed: int | None, options: dict[str, Any] | None) -> Step:
        guard.plan = plan
        generator = await _generator(env) if seed is None else []
        step = await own_reset(seed, options)
        recording = guard.episodes.recording
        assert recording is not None
        recording.setup = recording.setup.then(generator if recording.seed is None else [])
        recording.digester = Digester(None, is_multi_agent=False)
        recording.begin(step, recording.setup.carried)
        guard.plan = resuming
        return step

    vars(env)["_reset"] = reset
    try:
        yield
    finally:
        guard.plan = plan
        vars(env).pop("_reset", None)


async def _generator(env: ResilientEnv) -> list[Change]:
    """What gives a fresh env the generator of the present one, if that can be had."""
    if env._guard.envs.ready() is not None or env._plan.pool is None:
        with contextlib.suppress(InstanceLost, Raised):
            state = await env._requests.ask(Call("random_state"), repeatable=False)
            return [Change(Call("random_state", (state,)))]
    return []
