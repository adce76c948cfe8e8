"""From what was seen of a failed call to what is done about it. All of it is pure."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from envpool_mgr._core.experiment import Finding, verdict
from envpool_mgr._env.faults import Symptom

# Raise the env's exception as the user's bug; or count a fault, and then keep the env, replace it,
# or replace it and have its server restarted.
Verdict = Literal["raise", "keep", "replace", "restart"]


def would_prove_input(broken: Collection[object], instance: object) -> bool:
    """Whether an input that has broken those is to blame, if it breaks this one after a control."""
    findings = [Finding(each, "fault", was_alone=True) for each in broken]
    last = Finding(instance, "fault", was_alone=True, worked_before=True)
    return verdict([*findings, last]) == "input"


def with_server(symptom: Symptom, *, lost: str | None, fails_probe: bool) -> Symptom:
    """The symptom in the light of what has become of the leased server."""
    if symptom.is_elsewhere or (symptom.kind is None and not fails_probe):
        return symptom
    if lost is not None:
        return Symptom("crash", lost, symptom.stack)
    if symptom.kind is None:
        detail = f"the server fails its probe after {symptom.detail}"
        return Symptom("disconnect", detail, symptom.stack)
    return symptom


def with_actions(symptom: Symptom, actions: Sequence[Any]) -> Symptom:
    """Bad data is no fault of the env if the policy has just sent it NaN or infinity."""
    for age, action in enumerate(reversed(actions) if symptom.kind == "bad_data" else ()):
        if not is_finite(action):
            shorten = reprlib.Repr()
            shorten.maxother = shorten.maxdict = shorten.maxlist = 200
            when = f", {age} steps earlier," if age else ""
            error = ValueError(
                f"The action {shorten.repr(action)}{when} is not finite, and now {symptom.detail}. "
                "Has the policy diverged?"
            )
            return Symptom(None, str(error), error=error)
    return symptom


def judge(
    symptom: Symptom, *, is_built: bool, had_bad_data: bool, has_input: bool, is_shared: bool
) -> Verdict:
    """Decides about an env.

    Args:
        is_built: The factory has returned, so there is an env to keep.
        had_bad_data: It has given bad data since its last episode that worked.
        has_input: The call was a reset with a seed or options from the user.
        is_shared: To restart its server would cost other envs their episodes.
    """
    if symptom.kind is None:
        return "raise"
    if symptom.is_elsewhere:
        return "keep" if is_built else "replace"
    if symptom.kind == "bad_data":
        return "keep" if is_built and not had_bad_data else "restart"
    if symptom.kind == "timeout" and symptom.stopped != "env":
        # Its probe may well pass, and then its next holder would wait as long.
        is_proved = symptom.stopped == "server" or (has_input and not symptom.is_hasty)
        return "restart" if is_proved or not is_shared else "replace"
    return "replace"


def is_finite(action: Any) -> bool:
    if isinstance(action, Mapping):
        return all(map(is_finite, action.values()))
    if isinstance(action, tuple | list):
        return all(map(is_finite, action))
    try:
        numbers = action.detach().cpu().numpy() if hasattr(action, "detach") else action
        return bool(np.isfinite(numbers).all())
    except TypeError:  # it is no number
        return True
