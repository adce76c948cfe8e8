"""When another try is of no use."""

from __future__ import annotations

import random
import reprlib
from collections import deque
from typing import Any

from envpool_mgr._core.experiment import PROOF_INSTANCES
from envpool_mgr._env.faults import Fault, Faulted, Symptom, spaces_changed
from envpool_mgr._env.host import Host
from envpool_mgr._env.verdict import would_prove_input
from envpool_mgr._errors import ConfigError, FaultBudgetExceeded, PoisonInput, PoolUnavailable
from envpool_mgr._waiting import Signal

# So many failures of an env that has never worked are a bug, and not bad luck.
_HOPELESS_TRIES = 3
POISON_INSTANCES = PROOF_INSTANCES
# Servers that die at their first use may be in an outage, so they get this long as well.
_HOPELESS_SECONDS = 10.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 2.0
# The user's own generator may be seeded, and a fault must not draw from it.
_jitter = random.Random()


class FaultBudget:
    """How many of the recent episodes may be cut. A fault that was repaired costs only time."""

    def __init__(self, share: float | None, window: int) -> None:
        self._share, self._recent, self._cut = share, deque[bool](maxlen=window), 0

    def record(self, *, is_cut: bool) -> None:
        recent = self._recent
        self._cut += is_cut - (len(recent) == recent.maxlen and recent[0])
        recent.append(is_cut)

    def check(self, name: str, last: Fault | None) -> None:
        window = self._recent.maxlen or 0
        if self._share is not None and self._cut > self._share * window + 1e-9:
            raise FaultBudgetExceeded(
                f"{self._cut} of the last {len(self._recent)} episodes of {name!r} were cut, more "
                f"than fault_budget={self._share:g} of fault_window={window}. Last fault: {last}."
            )


class Attempts:
    """Those of one request, each on another env, for up to `acquire_timeout`."""

    def __init__(self, host: Host, what: object) -> None:
        self._host, self._what, self._began = host, what, host.now()
        self.deadline = self._began + host.plan.acquire_timeout
        self._hopeless = self._deaths = 0
        self._backoff = 0.0

    async def check_unproven(self, faulted: Faulted, fault: Fault | None, was_built: bool) -> None:
        """For a fault before the wrapper's first episode. Raises if the env can never work."""
        symptom, claim, host = faulted.symptom, faulted.claim, self._host
        if was_built:
            self._hopeless += symptom.kind == "bad_data" or bool(
                symptom.exit and symptom.exit.cause
            )
        elif symptom.exit is not None and not faulted.fails_probe:
            self._hopeless += await host.recall() is None
        if symptom.is_misfit or self._hopeless >= _HOPELESS_TRIES:
            raise _cannot_work(symptom) from None
        # A single-use server is ended as soon as it hangs up, often before its exit is seen.
        has_left = claim and claim.info.single_use and symptom.kind == "disconnect"
        has_died = claim and (claim.exit_code is not None or has_left) and not symptom.is_elsewhere
        self._deaths = self._deaths + 1 if has_died else 0
        is_long = self._deaths >= _HOPELESS_TRIES and host.now() - self._began >= _HOPELESS_SECONDS
        if is_long and claim and (output := await host.output_if_never_used(claim)) is not None:
            raise PoolUnavailable(
                f"{self._deaths} servers of {host.plan.name!r} in a row have died at their first "
                f"use, and none has ever worked. Last fault: {fault}.\n{output}"
            ) from None

    async def pause(self, last: Fault | None, refusal: PoolUnavailable | None) -> None:
        """Before the next. Raises `PoolUnavailable` if the time is up."""
        plan, now = self._host.plan, self._host.now
        if (left := self.deadline - now()) <= 0:
            raise PoolUnavailable(
                f"No env of {plan.name!r} got through {self._what} within "
                f"acquire_timeout={plan.acquire_timeout:g} s. Last fault: {last}."
                + (f"\nOn the last attempt: {refusal}" if refusal else "")
            )
        await Signal[None]().within(min(_jitter.uniform(0, self._backoff), left / 2), now)
        self._backoff = min(2 * self._backoff or _FIRST_BACKOFF, _LONGEST_BACKOFF)


def _cannot_work(symptom: Symptom) -> ConfigError:
    if symptom.kind == "bad_data":
        return ConfigError(f"The env's first observation is not fit for use: {symptom.detail}.")
    return ConfigError(f"factory cannot build an env: {_HOPELESS_TRIES} times, {symptom.detail}.")


class ResetInput:
    """The seed and the options of one `reset`, with what its failures prove about them.

    They are blamed only if they break an instance on which another input has just worked.
    """

    def __init__(self, seed: int | None, options: dict[str, Any] | None) -> None:
        self.seed, self.options = seed, options
        self.is_users = seed is not None or bool(options)
        self.failures = self._misfits = 0
        # In an experiment: the seed that the first try had, or else the states of its generators.
        self.same_chance: int | dict[Any, Any] | None = None
        self._broken: set[object] = set()
        self._proof: Symptom | None = None

    def __str__(self) -> str:
        shorten = reprlib.Repr()
        shorten.maxdict = shorten.maxlist = 20
        shorten.maxstring = shorten.maxother = 200
        return f"reset(seed={self.seed}, options={shorten.repr(self.options)})"

    def needs_control(self, instance: object) -> bool:
        """Whether a failure there would decide, so that a harmless reset must work there first."""
        return self._is_last(instance) or (self._misfits == 1 and bool(self.options))

    def repeat(self, chance: int | dict[Any, Any] | None) -> None:
        self.same_chance = chance

    def control_failed(self) -> None:
        self._broken.clear()  # so it is an outage, and the earlier failures prove nothing

    def failed(self, instance: object, symptom: Symptom) -> None:
        is_proof = self._is_last(instance) or (self.needs_control(instance) and symptom.is_misfit)
        self.failures += 1
        if symptom.is_elsewhere or symptom.is_hasty:
            return
        self._broken.add(instance)
        self._misfits += symptom.is_misfit
        self._proof = symptom if is_proof else None

    def check(self) -> None:
        """Raises if the last attempt has proved the input to be at fault."""
        if (symptom := self._proof) is None:
            return
        if symptom.is_misfit and self.options:
            raise spaces_changed(f"after {self}, {symptom.detail}") from None
        raise PoisonInput(
            f"{self} broke {len(self._broken)} instances, although the last had just been "
            f"reset with other input. Last fault: {symptom.kind}: {symptom.detail}."
        ) from None

    def _is_last(self, instance: object) -> bool:
        return self.is_users and would_prove_input(self._broken, instance)
