"""What a user asks of an env beside its episodes, and what of that its successors are told."""

from __future__ import annotations

import contextlib
import math
from typing import Any, TypeVar

from envpool_mgr._env.child.attributes import refill
from envpool_mgr._env.faults import Faulted, Raised
from envpool_mgr._env.guard import Guard
from envpool_mgr._env.host import Host
from envpool_mgr._env.leased_env import LeasedEnv
from envpool_mgr._env.messages import Found
from envpool_mgr._env.resume import Request
from envpool_mgr._env.setup import Call, Change, attribute_change, changes_of, is_setter
from envpool_mgr._errors import InstanceLost

T = TypeVar("T")


class Requests:
    """Those of one wrapper. Like its guard, it does no I/O."""

    def __init__(self, host: Host, guard: Guard) -> None:
        self._host, self._guard = host, guard
        self._envs, self._episodes = guard.envs, guard.episodes

    async def ask(self, call: Call, *, repeatable: bool = True) -> Any:
        """For a call that changes nothing. Raises `InstanceLost` if it meets a fault, or two."""
        return await self._request(call.operation, lambda env: self._call(env, call), repeatable)

    async def call_method(self, name: str, args: Any, kwargs: Any, *, or_get: bool = False) -> Any:
        """Keeps what it changes. After a fault it is made once more, on a replacement."""

        async def request(env: LeasedEnv) -> Any:
            result, effects, filled = await self._call(
                env, Call("call_method", (name, args, kwargs, or_get))
            )
            if any(effects) or is_setter(name):
                made = Call("call_method", (name, *self._host.copy_of((args, kwargs))))
                changes = changes_of(made, effects)
                self._keep(env, changes, [Change(made)] if effects.has_drawn else changes)
            for key, value in filled.items():
                refill(args[key] if isinstance(key, int) else kwargs[key], value)
            return result

        return await self._request("call_method", request, True)

    async def change(self, call: Call, change: Change, *, lasts: bool = True) -> Any:
        """Makes a call, and keeps `change` for it unless it answers with a false value."""

        async def request(env: LeasedEnv) -> Any:
            if answer := await self._call(env, call):
                self._keep(env, [change] * lasts, [change])
            return answer

        return await self._request(call.operation, request, lasts)

    async def set_attribute(self, name: str, value: Any, force: bool) -> bool:
        change = attribute_change(name, self._host.copy_of(value, f"The value for {name!r}"))
        # A wrapper that has not begun must not wait for a server that its own script holds.
        is_unused = force and not self._episodes.number and self._envs.ready() is None
        if is_unused and not await self._host.has_room():
            self._envs.add([change], made_in=None)
            return True
        return bool(await self.change(Call("set_attr", (name, value, force)), change))

    async def adopt(self, change: Change) -> None:
        """For a change that was made in another run."""
        self._envs.add([change], made_in=None)
        if self._guard.running is not None:
            with contextlib.suppress(Faulted):
                await self._envs.open(0.0, has_run=False)

    async def _request(self, operation: str, request: Request[T], repeatable: bool) -> T:
        async def attempt(env: LeasedEnv) -> list[T]:
            may_resume = self._guard.plan.resume and self._guard.running is not None

            async def listed(env: LeasedEnv) -> list[T]:
                return [await request(env)]

            try:
                return await listed(env)
            except Faulted as caught:
                faulted = caught
            return (may_resume and await self._guard.resume(faulted, listed)) or []

        try:
            results = await self._guard.on_env(operation, attempt)
            if not results and repeatable:
                if operation == "call_method":  # an env that is kept may have run part of it
                    self._envs.dismiss("worked")
                results = await self._guard.on_env(operation, attempt)
        except Exception:
            await self._guard.let_go_of_lease()
            raise
        await self._guard.let_go_of_lease()
        if not results:
            raise InstanceLost(f"The env was lost: {self._guard.last_fault}.")
        return results[0]

    async def _call(self, env: LeasedEnv, call: Call) -> Any:
        """The caller takes a replacement for an env that has been reset, and may ask for more."""
        is_new = self._episodes.number and not env.has_had_reset
        try:
            [answer] = await env.call(call)
            is_unset = type(answer) is Found and answer.kind == "value" and answer.value is None
            if not (is_new and is_unset):
                return answer
        except Raised:
            if env.is_over or not is_new:
                raise
        await self._guard.reset_for_answer(env)
        return (await env.call(call))[0]

    def _keep(self, env: LeasedEnv, changes: list[Change], in_replay: list[Change]) -> None:
        self._envs.add(changes, made_in=env)
        if self._guard.running is env or env.give_up_at < math.inf:
            env.recording.add_changes(in_replay)
