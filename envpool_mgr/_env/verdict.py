"""From what was seen of a failed call to what is done about it. All of it is pure."""

from __future__ import annotations

from typing import Literal

from envpool_mgr._env.faults import Symptom

# Raise the env's exception as the user's bug; or count a fault, and then keep the env, replace it,
# or replace it and have its server restarted.
Verdict = Literal["raise", "keep", "replace", "restart"]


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


def judge(symptom: Symptom, *, is_built: bool, had_bad_data: bool, has_input: bool) -> Verdict:
    """Decides about an env.

    Args:
        is_built: The factory has returned, so there is an env to keep.
        had_bad_data: It has given bad data since its last episode that worked.
        has_input: The call was a reset with a seed or options from the user.
    """
    if symptom.kind is None:
        return "raise"
    if symptom.is_elsewhere:
        return "keep" if is_built else "replace"
    if symptom.kind == "bad_data":
        return "keep" if is_built and not had_bad_data else "restart"
    if symptom.kind == "timeout" and has_input:
        # Otherwise the next attempt could wait as long on the same server, and prove nothing.
        return "restart"
    return "replace"
