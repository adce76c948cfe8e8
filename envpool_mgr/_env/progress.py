"""How far a wrapper has got, and the form in which that is stored."""

from __future__ import annotations

from typing import Any, NamedTuple

from envpool_mgr._env.digests import Digester
from envpool_mgr._env.faults import Fault
from envpool_mgr._env.recording import Recording, Snapshot
from envpool_mgr._env.setup import Call, Carried, Change, Effects, Setup, Write

# The others name a server, which means nothing to another job.
_OF_FAULT = ("kind", "detail", "operation", "time", "episode", "step", "seed", "recent_actions")


class Progress(NamedTuple):
    """All that a guard needs to go on as another would have."""

    setup: Setup
    # As `Seeds` and `Standbys` give them.
    seeds: tuple[int, int, bool]
    tickets: tuple[int, int] | None
    # How many have begun, and the steps of the latest.
    episodes: int
    steps: int = 0
    # Of the latest, unless a fault has cut it.
    recording: Recording | None = None
    # If one has: the fault, the last observation and info, and whether a step has yet to report it.
    cut: tuple[Fault, Any, Any, bool] | None = None


def as_stored(progress: Progress) -> dict[str, Any]:
    """It holds no class of ours. A change to it needs a new `FORMAT_VERSION` in `saving`."""
    recording, cut = progress.recording, progress.cut
    return {
        "setup": _stored_setup(progress.setup),
        "seeds": progress.seeds,
        "tickets": progress.tickets,
        "episodes": progress.episodes,
        "steps": progress.steps,
        "recording": recording and _stored_recording(recording),
        "cut": cut and (_stored_fault(cut[0]), *cut[1:]),
    }


def from_stored(stored: dict[str, Any], digester: Digester | None) -> Progress:
    recording, cut = stored["recording"], stored["cut"]
    return Progress(
        _setup(stored["setup"]),
        stored["seeds"],
        stored["tickets"],
        stored["episodes"],
        stored["steps"],
        recording and _recording(recording, digester),
        cut and (Fault(**cut[0], slot=None, generation=None, endpoint=None), *cut[1:]),
    )


def _stored_fault(fault: Fault) -> dict[str, Any]:
    return {name: getattr(fault, name) for name in (*_OF_FAULT, "exit_code", "reproduced")}


def _stored_recording(recording: Recording) -> dict[str, Any]:
    entries, digests = recording.to_replay()
    return {
        "seed": recording.seed,
        "options": recording.options,
        "setup": _stored_setup(recording.setup),
        "snapshot": recording.snapshot and tuple(recording.snapshot),
        "entries": [
            ("change", _stored_change(entry)) if type(entry) is Change else ("step", entry)
            for entry in entries
        ],
        "digests": [recording.first, *digests],
    }


def _recording(stored: dict[str, Any], digester: Digester | None) -> Recording:
    recording = Recording(stored["seed"], stored["options"], _setup(stored["setup"]), digester)
    recording.fill(
        [_change(entry) if kind == "change" else entry for kind, entry in stored["entries"]],
        stored["digests"],
        stored["snapshot"] and Snapshot(*stored["snapshot"]),
    )
    return recording


def _stored_setup(setup: Setup) -> dict[str, Any]:
    return {
        "changes": list(map(_stored_change, setup.changes)),
        "carried": setup.carried and tuple(setup.carried),
        "incomplete": sorted(setup.incomplete),
    }


def _setup(stored: dict[str, Any]) -> Setup:
    carried = stored["carried"] and Carried(*stored["carried"])
    return Setup(tuple(map(_change, stored["changes"])), carried, frozenset(stored["incomplete"]))


def _stored_change(change: Change) -> dict[str, Any]:
    return {
        "operation": change.call.operation,
        "arguments": tuple(change.call.args),
        "key": change.key,
        "writes": list(map(tuple, change.effects.writes)),
        "is_order": change.effects.is_order,
        "chance": change.effects.chance,
        "size": change.size,
    }


def _change(stored: dict[str, Any]) -> Change:
    writes = tuple(Write(*write) for write in stored["writes"])
    effects = Effects(writes, stored["is_order"], chance=stored["chance"])
    call = Call(stored["operation"], stored["arguments"])
    return Change(call, stored["key"], effects, stored["size"])
