"""Takes a guard's progress, and brings a guard to it. Says why, if either cannot be done."""

from __future__ import annotations

import copy
import json
from typing import Any

from envpool_mgr._env.bring_up import Differs
from envpool_mgr._env.faults import Step
from envpool_mgr._env.guard import Guard
from envpool_mgr._env.progress import Progress, from_stored
from envpool_mgr._env.spec.plan import EnvPlan
from envpool_mgr._errors import ConfigError, EnvPoolError

_AT_REST = ("ready", "offered", "ending", "gone")


def check_can_be_saved(guard: Guard) -> None:
    _require_resume(guard.plan)
    env, recording = guard.envs.env, guard.progress().recording
    if recording is not None and recording.gap:
        raise EnvPoolError(f"This episode cannot be saved, since {recording.gap}.")
    if (env and env.state not in _AT_REST) or (recording and recording.is_in_step):
        raise EnvPoolError(
            "An env cannot be saved in the middle of a call. A signal's handler should only set a "
            "flag, for your loop to save between two steps."
        )


def progress_for(guard: Guard, stored: dict[str, Any]) -> Progress:
    _require_resume(guard.plan)
    progress = from_stored(stored, guard.plan.digester)
    if (progress.tickets is None) != (guard.standbys is None):
        raise ConfigError(
            "standby decides the seeds to come, so the saved env and this one must both have it, "
            "or neither."
        )
    return progress


async def bring_to(guard: Guard, progress: Progress, uncarried: list[str]) -> Step:
    """Returns the last observation and info, in the form of a step."""
    guard.go_on_from(progress)
    if progress.recording is None:
        observation, info = copy.deepcopy(progress.cut[1:3]) if progress.cut else (None, {})
        return observation, 0.0, False, False, info
    try:
        worker = (await guard.replay(progress.recording)).worker
    except Differs as differs:
        advice = "Build it as the saved one was built, and seed all of its chance in reset"
        if uncarried:
            advice = f"It was saved without {advice_to_carry(guard.plan, uncarried)}"
        raise EnvPoolError(
            f"An env of {guard.plan.name!r} cannot be brought to the saved state: its replay "
            f"differs at {differs.where}, in {differs.part}. {advice}."
        ) from None
    return worker.last_observation(), 0.0, False, False, worker.last_info()


def advice_to_carry(plan: EnvPlan, uncarried: list[str]) -> str:
    names = json.dumps([*plan.carry, *uncarried], ensure_ascii=False)
    return f"{', '.join(uncarried)}, which it changes by itself. To keep them, pass carry={names}"


def _require_resume(plan: EnvPlan) -> None:
    if not plan.resume:
        raise ConfigError(
            "An env is saved, restored and copied by a replay of its episode. Pass resume=True to "
            "its wrapper."
        )
