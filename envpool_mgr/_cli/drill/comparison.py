"""Whether an env answers the same bare and guarded, and what its replacement would forget."""

import contextlib
import functools
import json
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from envpool_mgr._backends.base import FaultRule
from envpool_mgr._cli.drill.bare import BareEnvFailed, bare_trace
from envpool_mgr._cli.drill.traces import Trace, trace_of
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.spec.recipe import Factory, checked_factory
from envpool_mgr._pool.pool import Pool, info_of

Build = Callable[[], Any]


@dataclass
class Comparison:
    verdict: str
    differs: bool = False
    # None if no guarded env has lasted to tell.
    forgotten: list[str] | None = None

    def __str__(self) -> str:
        lines = [f"Bare and guarded: {self.verdict}"]
        if self.forgotten:
            carry = json.dumps(self.forgotten, ensure_ascii=False)
            lines.append(f"Replacements:     would forget {', '.join(self.forgotten)}")
            lines.append(f"                  To keep them, pass carry={carry}")
        elif self.forgotten is not None:
            lines.append("Replacements:     no attribute was seen that they would forget")
        return "\n".join(lines)


def compare(
    factory: Factory, pool: Pool | None, seed: int, fault_on: FaultRule, patience: float
) -> Comparison:
    """A difference counts only if a second bare run repeats the first."""
    with contextlib.closing(_builders(factory, pool, patience)) as builders:
        try:
            bare = bare_trace(next(builders), seed, None, patience)
            env = ResilientEnv(
                next(builders), fault_on=fault_on, acquire_timeout=patience, warm_spares=0
            )
            with env:
                guarded = trace_of(env, seed, bare.actions)
                present, fault = env._guard.envs.env, env.last_fault
                forgotten = present.worker.news.get("uncarried") if present else None
            differences, unsteady = _differences(bare, guarded), dict[str, str]()
            if differences:
                control = bare_trace(next(builders), seed, bare.actions, patience)
                unsteady = _differences(bare, control)
        except BareEnvFailed as failure:
            return Comparison(f"not compared, since the bare env {failure}")

    # Infos may hold times and ids. After any other part has varied, all that follows may.
    if part := next((part for part in unsteady if not part.startswith("info")), None):
        why = f"two bare runs with one seed differ too: {part}, at {unsteady[part]}"
        return Comparison(f"not compared, since {why}", False, forgotten)
    if part := next((part for part in differences if part not in unsteady), None):
        raised = f". Guarded, it raised {guarded.error}" if guarded.error else ""
        return Comparison(f"DIFFERENT in {part}, at {differences[part]}{raised}", True, forgotten)
    steps = sum("reward" in answer.parts for answer in guarded.answers)
    verdict = f"the same in {steps} steps"
    if unsteady:
        verdict += f", but for {', '.join(unsteady)}, in which two bare runs differ too"
    if fault:
        verdict += f", until a fault: {fault}"
    elif guarded.error:
        verdict += f", until both raised {guarded.error}"
    return Comparison(verdict, False, forgotten)


def _builders(factory: Factory, pool: Pool | None, patience: float) -> Generator[Build, None, None]:
    """One for each run. All get the same server if it can be used again, since two may differ."""
    build = checked_factory(factory, pooled=pool is not None)
    while pool is None:
        yield build
    while True:
        with pool.lease(timeout=patience) as lease:
            yield functools.partial(build, lease.endpoint)
            while not info_of(pool).single_use:
                yield functools.partial(build, lease.endpoint)


def _differences(first: Trace, second: Trace) -> dict[str, str]:
    """Where each part first differs, in the order of that, as far as both have come."""
    found: dict[str, str] = {}
    for (where, ours), (_, theirs) in zip(first.answers, second.answers, strict=False):
        for part in sorted(ours | theirs, key=lambda part: part != "error"):
            if ours.get(part) != theirs.get(part):
                found.setdefault(part, where)
    return found
