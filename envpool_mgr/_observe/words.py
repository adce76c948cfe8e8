"""A pool's status in words, for the page and the terminal alike."""

from __future__ import annotations

import time
from collections.abc import Mapping

from envpool_mgr._observe.counts import Counts
from envpool_mgr._observe.incidents import Incident
from envpool_mgr._observe.lost_time import LOST_KINDS, LostKind
from envpool_mgr._observe.status import PoolStatus, SlotStatus

SLOT_HEADINGS = (
    "Slot",
    "State",
    "Address",
    "Process",
    "Holder",
    "Uptime",
    "Restarts",
    "Last fault",
)

_LOST_IN: dict[LostKind, str] = {
    "wait": "waiting for an instance",
    "hang": "in calls that hung or failed",
    "replay": "replaying",
    "replacement": "replacing envs",
}


def span(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def duration(seconds: float) -> str:
    if seconds >= 100:
        return span(seconds)
    return f"{seconds * 1000:.3g} ms" if seconds < 0.999 else f"{seconds:.3g} s"


def moment(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def time_lost(lost: Mapping[LostKind, float], of_seconds: float) -> str:
    def brief(seconds: float) -> str:
        return f"{seconds:.1f} s" if seconds < 10 else span(seconds)

    if not (total := sum(lost.values())):
        return f"No time lost in {span(of_seconds)}."
    most, *rest = sorted(LOST_KINDS, key=lost.__getitem__, reverse=True)
    kinds = [most, *(kind for kind in rest if lost[kind] >= 0.05)]
    parts = ", ".join(f"{brief(lost[kind])} {_LOST_IN[kind]}" for kind in kinds)
    share = total / max(of_seconds, total)
    return f"Time lost: {brief(total)} of {brief(of_seconds)} ({share:.0%}): {parts}."


def cost(status: PoolStatus) -> str:
    return time_lost(status.loss.by_kind, time.time() - status.started_at)


def headline(status: PoolStatus) -> str:
    episodes, resumed = status.counts.episodes, status.counts.resumes["resumed"]
    return (
        f"{status.ready} of {status.desired} ready, {status.leases} leased, {status.waiters} "
        f"waiting. Uptime {status.uptime:.1%}. "
        f"{episodes['fault']} of {sum(episodes.values())} episodes cut ({status.cut_share:.1%})."
        + f" {resumed} faults resumed." * bool(resumed)
        + f" Steps: {pace(status.counts)}." * bool(status.counts.steps)
    )


def pace(counts: Counts) -> str:
    return (
        f"usually up to {duration(counts.usual_step)}, slowest {duration(counts.slowest_step)}, "
        f"deadline {duration(counts.step_deadline)}"
    )


def shown_slots(status: PoolStatus) -> list[SlotStatus]:
    """All but those that the pool has given up as it shrank."""
    return [slot for slot in status.slots if not (slot.surplus and slot.state == "stopped")]


def slot_row(slot: SlotStatus) -> tuple[str, ...]:
    state: str = "draining" if slot.draining else slot.state
    state = "drained" if slot.drained and state == "stopped" else state
    state = "on trial" if slot.on_trial and state == "ready" else state
    state += f", update {slot.update}" if slot.update else ""
    holders = slot.holders[:2] + (f"{len(slot.holders) - 2} more",) * (len(slot.holders) > 2)
    last = slot.last_failure or ""
    # One that is failing now has no incident until it is restarted.
    if slot.last_incident and (slot.state == "ready" or not last):
        last = f"{span(time.time() - slot.last_incident[0])} ago, {slot.last_incident[1]}"
    if slot.last_miss and slot.last_miss not in last:
        last = f"{last}; " * bool(last) + f"its probe says: {slot.last_miss}"
    return (
        str(slot.slot),
        state,
        slot.endpoint.address if slot.endpoint else "",
        str(slot.pid or ""),
        ", ".join(holders) + f", idle for {span(slot.idle_seconds)}" * (slot.idle_seconds >= 60),
        f"{slot.uptime:.1%}",
        str(sum(slot.restarts.values())),
        last,
    )


def in_full(incident: Incident) -> str:
    facts = {
        "Time": moment(incident.time),
        "Pool": incident.pool,
        "Event": f"{incident.event}, {incident.kind}",
        "Detail": incident.detail,
        "Slot": incident.slot,
        "Generation": incident.generation,
        "Exit": incident.exit_signal or incident.exit_code,
        "Holder": incident.holder,
        "Operation": incident.operation,
        "Seed": incident.seed,
        "Episode": incident.episode,
        "Step": incident.step,
        "Last actions": incident.recent_actions or None,
        "Episode file": incident.episode_file,
    }
    stack = "The stack of the env that used it" if incident.slot is not None else "The env's stack"
    lines = [f"{name + ':':14}{value}" for name, value in facts.items() if value is not None]
    for title, text in (("The server's log", incident.log_tail), (stack, incident.stack)):
        if text:
            lines += ["", f"{title} ends:", *(f"  {line}" for line in text.rstrip().split("\n"))]
    return "\n".join(lines)
