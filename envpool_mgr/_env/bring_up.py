"""Takes an env to a `Setup`, and along a `Recording`. Every env gets there this way."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from envpool_mgr._env.digests import Digest
from envpool_mgr._env.faults import Raised, Step
from envpool_mgr._env.leased_env import LeasedEnv
from envpool_mgr._env.recording import Recording, copy_of
from envpool_mgr._env.setup import Call, Change, Setup
from envpool_mgr._env.spec.building import BuildOptions
from envpool_mgr._errors import describe_error


@dataclasses.dataclass(eq=False)
class Differs(Exception):
    """A replay has not given what the episode gave."""

    where: str
    part: str


async def bring_up(
    env: LeasedEnv,
    setup: Setup,
    options: Callable[[], BuildOptions],
    *,
    earlier: Iterable[LeasedEnv] = (),
    until: float = 0.0,
    along: Recording | None = None,
) -> list[tuple[Change, BaseException]]:
    """Does whatever the env still lacks. Returns the changes that it has refused.

    Args:
        earlier: Envs that must be gone before it is built.
        until: How long it may wait for a server.
        along: An episode to run again, of which `setup` is the start. Raises `Differs`.
    """
    if env.state == "loading":
        await env.lease(earlier, until)
    if env.state == "leasing":
        await env.build(options())
    return await catch_up(env, setup, along)


async def catch_up(
    env: LeasedEnv, setup: Setup, along: Recording | None
) -> list[tuple[Change, BaseException]]:
    """As `bring_up`, for an env that is built."""
    missing = setup.since(env.changes)
    assert missing is not None
    try:
        refused = await _apply(env, missing)
        if setup.carried not in (None, env.worker.news.get("carried")):
            await env.call(Call("take_over", (setup.carried,)))
    except BaseException:
        env.drop()  # nobody knows what it has had
        raise
    env.has_had(setup.changes)
    if along is not None:
        with env.replaying():
            await _replay(env, along)
    return refused


async def _apply(env: LeasedEnv, changes: Sequence[Change]) -> list[tuple[Change, BaseException]]:
    refused = []
    for place, change in enumerate(changes):
        [error] = await env.call(Call("apply", (change,)))
        if error is not None and not env.has_had_reset:
            # Many envs connect, or make their parts, in their first reset.
            await env.try_reset(None)
            undone = [each for each in changes[:place] if each.method is None]
            return await _apply(env, [*undone, *changes[place:]])
        if error is not None:
            refused.append((change, error))
    return refused


async def _replay(env: LeasedEnv, recording: Recording) -> None:
    def verify(first: Digest, step: Step, where: str) -> None:
        assert recording.digester is not None
        if part := recording.digester.difference(first, step):
            raise Differs(where, part)

    reset = Call("reset", (recording.seed, copy_of(recording.options), False))
    verify(recording.first, await env.call(reset, is_replayed=True), "its reset")
    (entries, digests), snapshot = recording.to_replay(), recording.snapshot
    number = first = snapshot.steps if snapshot else 0
    try:
        for entry in entries:
            if type(entry) is Change:
                [error] = await env.call(Call("apply", (entry,)), is_replayed=True)
                if error is not None:
                    raise Raised(error)
                continue
            if snapshot is not None and number == first:
                await env.call(Call("restore", (snapshot,)), is_replayed=True)
            step = await env.call(Call("step", (copy_of(entry),)), is_replayed=True)
            verify(digests[number - first], step, f"step {number + 1}")
            number += 1
    except Raised as raised:
        raise Differs(f"step {number + 1}", describe_error(raised.error)) from None
    env.take_on(recording)
