"""From what has happened to a call to what is done with it next. All of it is pure."""

from __future__ import annotations

from typing import Literal, NamedTuple

from envpool_mgr._core.experiment import PROOF_INSTANCES, Finding, verdict

# A server gets so long to recover by itself, and other calls so long to show that it works.
GRACE_SECONDS = 3.0
# While good calls fail too, a call waits so long for that to pass.
OUTAGE_SECONDS = 30.0
_MOST_INTERRUPTIONS = 8

# How an attempt has ended. A call has not run if it was "unreached" or "busy".
Symptom = Literal[
    "unreached",
    "busy",  # 429 or 503
    "refusal",  # a reply that is never the input's doing: 401, an abort, or one named by `fault_on`
    "error",  # another 5xx
    "cut",  # the connection or the server has ended
    "silence",
]
Outcome = Literal[
    "unreached",
    "busy",
    "failed",
    "control failed",  # so the call was not sent
    "interrupted",  # a fault has cut the replay that came before it
    "not kept",  # it has worked, on an instance whose state is not the block's
    "no instance",  # none is left that it has not been on
    "restarted",
]


class History(NamedTuple):
    """What has happened to one call.

    Attributes:
        needs_proof: Its caller scores the result, and so must know whose doing a failure is.
        has_state: It builds on earlier calls, which a new instance gets first.
        is_stranded: Their replay differs, so it can neither go on nor be proved guilty elsewhere.
        may_reuse: It may now go back to the instances that it has been on.
        failing_for: Seconds since it first failed. `outage_for` is that of its controls.
    """

    outcomes: tuple[Outcome, ...]
    findings: tuple[Finding, ...]
    may_repeat: bool = True
    needs_proof: bool = False
    has_state: bool = False
    is_stranded: bool = False
    may_reuse: bool = False
    failing_for: float = 0.0
    outage_for: float | None = None


class Options(NamedTuple):
    """What is at hand for it.

    Attributes:
        has_control: A call of its kind has worked before, and may be sent again.
        is_control_harmless: That leaves nothing behind that this call would notice.
        has_wedged: An instance that the pool can restart seems to fail all work.
        has_unused: One that it has been on can be restarted at nobody else's cost.
        has_reusable: One that it has been on can take it again.
    """

    has_control: bool = False
    is_control_harmless: bool = True
    has_wedged: bool = False
    has_unused: bool = False
    has_reusable: bool = False


class Step(NamedTuple):
    """After `delay`, do this. A call is sent between two controls, or alone, as its flags say."""

    action: Literal["send", "restart wedged", "restart unused", "blame input", "give up"]
    delay: float = 0.0
    is_controlled: bool = False
    is_alone: bool = False
    reuses: bool = False


SEND, GIVE_UP = Step("send"), Step("give up")


def next_step(history: History, options: Options) -> Step:
    """For a call that has no answer yet. Its caller limits the time that is spent in waiting."""
    outcome, found = history.outcomes[-1], verdict(history.findings)
    if found == "input":
        return Step("blame input")
    if outcome in ("unreached", "busy"):
        return _send(history, options, _backoff(history, outcome, 0.01))
    if not history.may_repeat or found == "unknown" or _is_spent(history):
        return GIVE_UP
    if _has_had_its_tries(history, options):
        may_get_control = history.needs_proof and _symptom(history) == "error"
        if not (may_get_control and history.failing_for < GRACE_SECONDS):
            return GIVE_UP
        return Step("send", GRACE_SECONDS - history.failing_for, True, True, history.may_reuse)
    if outcome == "no instance":
        return _without_instance(history, options)
    is_outage = outcome == "control failed"
    return _send(history, options, _backoff(history, outcome, 0.05) if is_outage else 0.0)


def _send(history: History, options: Options, delay: float) -> Step:
    """One failure is most often the instance's, so only a second is worth an experiment."""
    symptom, failures = _symptom(history), len(history.findings)
    reuses = history.may_reuse and symptom is not None
    if symptom in (None, "refusal"):
        return Step("send", delay, reuses=reuses)
    if symptom == "busy" and not history.findings[-1].worked_before:
        delay = max(delay, 1.0)  # it may be what it says
    if failures > 1 or reuses:
        is_alone = history.needs_proof or symptom == "cut"  # others have to wait for that
        return Step("send", delay, True, is_alone, reuses)
    # A replay uses an instance up, so it is not spent on one that fails its control.
    is_careful = history.has_state and symptom in ("error", "busy") and options.is_control_harmless
    return Step("send", delay, is_controlled=is_careful)


def _without_instance(history: History, options: Options) -> Step:
    symptom, is_outage = _symptom(history), history.outage_for is not None
    if symptom == "refusal" or not (symptom == "error" or history.needs_proof):
        return GIVE_UP
    can_be_tested = symptom is not None and (options.has_control or symptom == "busy")
    may_reuse = options.has_reusable and can_be_tested
    reuse = _send(history._replace(may_reuse=True), options, 0.0)
    if may_reuse and not (history.may_reuse or (history.has_state and options.has_control)):
        return reuse
    is_due = history.failing_for >= GRACE_SECONDS or not options.has_control
    if options.has_wedged and is_due and symptom != "busy":
        return Step("restart wedged")
    delay = _backoff(history, "no instance", 0.05)
    if options.has_unused and history.needs_proof and (history.has_state or not is_outage):
        return Step("restart unused", delay)
    if is_outage:
        return _send(history, options, delay)
    if may_reuse and not history.may_reuse:
        return reuse
    if symptom == "error" and history.needs_proof and history.failing_for < GRACE_SECONDS:
        return _send(history, options, delay)  # other calls may yet show how the instance does
    return GIVE_UP


def _is_spent(history: History) -> bool:
    outcomes = history.outcomes
    is_restless = outcomes.count("interrupted") + outcomes.count("not kept") >= _MOST_INTERRUPTIONS
    return history.is_stranded or is_restless or (history.outage_for or 0.0) > OUTAGE_SECONDS


def _has_had_its_tries(history: History, options: Options) -> bool:
    """Whether more attempts could neither get it an answer nor a proof that somebody needs."""
    symptom, is_third = _symptom(history), len(history.findings) >= PROOF_INSTANCES
    if symptom == "refusal" or (symptom == "error" and not options.has_control):
        return is_third
    if symptom in (None, "cut") or history.needs_proof:
        return False
    return history.findings[-1].worked_after or (symptom == "silence" and is_third)


def _symptom(history: History) -> str | None:
    return history.findings[-1].symptom if history.findings else None


def _backoff(history: History, outcome: Outcome, first: float) -> float:
    return min(first * 2.0 ** min(history.outcomes.count(outcome) - 1, 30), 2.0)
