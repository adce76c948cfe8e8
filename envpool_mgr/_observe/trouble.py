"""Why callers stand still now, and whether a pool needs a person. Both want a status's history."""

from __future__ import annotations

import time
from collections.abc import Iterator

from envpool_mgr._core.commands import PLANNED
from envpool_mgr._observe.status import LATELY_SECONDS, PoolStatus, SlotStatus
from envpool_mgr._observe.words import duration, span

# The same as in deploy/alerts.yml.
_MOST_LOST_SHARE = 0.25
_ALL_DOWN_SECONDS, _SOME_DOWN_SECONDS, _IDLE_SECONDS = 120.0, 600.0, 1800.0
_CRASH_LOOP_FAILURES, _CRASH_LOOP_SECONDS = 5, 900.0


def alarm(status: PoolStatus) -> str | None:
    """What a person who looks at the pool should read first."""
    return status.ended or stall(status) or needs_person(status)


def stall(status: PoolStatus) -> str | None:
    """The longest stall that goes on, and its cause."""
    if not status.loss.stalls:
        return None
    first, *others = status.loss.stalls
    what = {
        "wait": "waits for an instance",
        "hang": "has had no answer",
        "replay": "replays what a fault has cut",
        "replacement": "is being replaced after a fault",
    }[first.kind]
    cause = {"wait": _why_none_is_free, "hang": _where_it_hangs}.get(first.kind, _last_fault)
    return (
        f"Stalled for {span(time.time() - first.since)}: {first.holder} {what}."
        + f" {len(others)} more stand still." * bool(others)
        + cause(status, first.holder)
    )


def needs_person(status: PoolStatus) -> str | None:
    """The gravest thing that will not pass by itself, or has not for too long."""
    return next(_concerns(status), None)


def _concerns(status: PoolStatus) -> Iterator[str]:
    if status.ended:
        yield status.ended
    now, down = time.time(), _down(status)
    if down and not status.ready:
        cannot_start = all(_has_failed_to_start(slot) for slot in down)
        if cannot_start or min(map(_seconds_down, down)) >= _ALL_DOWN_SECONDS:
            yield f"No instance is ready. {_state_of(status, down[0])}"
    if status.loss.lately > _MOST_LOST_SHARE * LATELY_SECONDS:
        lost = f"{span(status.loss.lately)} of the last {span(LATELY_SECONDS)} were lost."
        yield f"{lost} {stall(status) or _last_fault(status, '').strip()}".strip()
    for slot in status.slots:
        failures = sum(
            (each.event, each.slot) == ("restart", slot.slot)
            and each.kind not in PLANNED
            and each.time > now - _CRASH_LOOP_SECONDS
            for each in status.incidents
        )
        if failures >= _CRASH_LOOP_FAILURES:
            since = f"{failures} times in {span(_CRASH_LOOP_SECONDS)}"
            last = f"The last time, it {slot.last_failure}.{_last_output(status, slot)}"
            yield f"Slot {slot.slot} has failed {since}. {last}"
        if slot in down and _seconds_down(slot) >= _SOME_DOWN_SECONDS:
            yield _state_of(status, slot)
        if slot.idle_seconds >= _IDLE_SECONDS:
            yield _held(slot)


def _down(status: PoolStatus) -> list[SlotStatus]:
    """Those that have failed come first."""
    down = [slot for slot in status.slots if slot.state != "ready"]
    down = [slot for slot in down if not (slot.drained or slot.surplus)]
    return sorted(down, key=lambda slot: slot.last_failure is None)


def _since_ready(slot: SlotStatus) -> list[tuple[float, str]]:
    up = [place for place, (_, state) in enumerate(slot.timeline) if state in ("ready", "stopped")]
    return list(slot.timeline[up[-1] + 1 if up else 0 :])


def _seconds_down(slot: SlotStatus) -> float:
    return time.time() - since[0][0] if (since := _since_ready(slot)) else 0.0


def _has_failed_to_start(slot: SlotStatus) -> bool:
    """Twice in a row, since one start may fail by chance."""
    states = [state for _, state in _since_ready(slot)]
    return states.count("starting") - (slot.state == "starting") >= 2


def _state_of(status: PoolStatus, slot: SlotStatus) -> str:
    state = "in backoff" if slot.state == "backoff" else slot.state
    return (
        f"Slot {slot.slot} has been down for {span(_seconds_down(slot))}, and is {state}."
        + f" It {slot.last_failure}.{_last_output(status, slot)}" * bool(slot.last_failure)
        + f" Its probe says: {slot.last_miss}." * bool(slot.last_miss)
    )


def _last_output(status: PoolStatus, slot: SlotStatus) -> str:
    """A server that ends by itself often says why. One that is killed has not."""
    ends = [each for each in status.incidents if (each.event, each.slot) == ("restart", slot.slot)]
    if not (ends and (ends[-1].exit_code or 0) > 0 and (tail := (ends[-1].log_tail or "").strip())):
        return ""
    return f" Its log ends: {tail.splitlines()[-1][-200:]!r}."


def _held(slot: SlotStatus) -> str:
    idle = f", which has made no step for {span(slot.idle_seconds)}" * (slot.idle_seconds >= 1)
    return f"Slot {slot.slot} is held by {slot.holders[0]}{idle}."


def _why_none_is_free(status: PoolStatus, holder: str) -> str:
    if down := _down(status):
        return f" {_state_of(status, down[0])}"
    if not (held := [slot for slot in status.slots if slot.holders]):
        return " Every slot is drained." * (not status.desired)
    idlest = max(held, key=lambda slot: slot.idle_seconds)
    return f" Every instance is leased, so the pool is too small. {_held(idlest)}"


def _where_it_hangs(status: PoolStatus, holder: str) -> str:
    slots, counts = [slot for slot in status.slots if holder in slot.holders], status.counts
    pace = (
        f" The slowest step so far took {duration(counts.slowest_step)}, and a step's deadline is "
        f"{duration(counts.step_deadline)}."
    )
    where = f" Its server is in slot {slots[0].slot}." if len(slots) == 1 else ""
    return where + pace * bool(counts.steps)


def _last_fault(status: PoolStatus, holder: str) -> str:
    faults = [each for each in status.incidents if each.event == "fault"]
    own = [each for each in faults if each.holder == holder] or faults
    return f" The last fault: {own[-1].kind}, {own[-1].detail}." if own else ""
