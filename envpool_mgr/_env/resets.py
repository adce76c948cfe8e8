"""One call of `reset` across its attempts, which tells a poisonous input from an outage."""

from __future__ import annotations

import reprlib
from typing import Any

from envpool_mgr._env.episodes import Seeds
from envpool_mgr._env.faults import Faulted
from envpool_mgr._env.inner import Step
from envpool_mgr._env.session import Session
from envpool_mgr._errors import PoisonInput

_POISON_INSTANCES = 3


class Reset:
    """An input is blamed only if it breaks an instance on which another input has just worked."""

    def __init__(
        self, seed: int | None, options: dict[str, Any] | None, seeds: Seeds, timeout: float
    ) -> None:
        self._seed = seed
        self._options = options
        self._seeds = seeds
        self._timeout = timeout
        self._failures = 0
        self._broken: set[object] = set()
        self._convicted: Faulted | None = None

    def __str__(self) -> str:
        shorten = reprlib.Repr()
        shorten.maxdict = shorten.maxlist = 20
        shorten.maxstring = shorten.maxother = 200
        return f"reset(seed={self._seed}, options={shorten.repr(self._options)})"

    def attempt(self, session: Session) -> Step:
        lease = session.lease
        instance = session if lease is None else (lease.slot, lease.generation)
        has_input = self._seed is not None or bool(self._options)
        deciding = has_input and len(self._broken | {instance}) >= _POISON_INSTANCES
        if deciding:
            self._try_harmless_input(session)
        seed = self._seed
        if seed is None and (deciding or not session.episodes):
            # A seed of our own making must never end a run, so each failure brings another.
            seed = self._seeds.derive(self._failures)
        if seed is not None:
            session.seed = seed
        try:
            step: Step = session.call("reset", seed, self._options, timeout=self._timeout)
        except Faulted as fault:
            self._failures += 1
            # Or the next attempt would wait as long on the same instance, and prove nothing.
            fault.condemn = has_input and fault.kind == "timeout"
            if not fault.elsewhere:
                self._broken.add(instance)
                self._convicted = fault if deciding else None
            raise
        return step

    def check(self) -> None:
        """Raises `PoisonInput` if the last attempt has proved the input to be at fault."""
        if self._convicted is not None:
            raise PoisonInput(
                f"{self} broke {len(self._broken)} instances, although the last had just been "
                f"reset with other input. Last fault: {self._convicted.kind}: "
                f"{self._convicted.detail}."
            )

    def _try_harmless_input(self, session: Session) -> None:
        other_seed = self._seeds.derive(2**31 + self._failures)
        try:
            session.call("reset", other_seed, None, timeout=self._timeout)
        except Faulted:
            self._broken.clear()  # so it is an outage, and the earlier failures prove nothing
            raise
        except Exception:
            pass  # the env cannot do without its options, but it is there to say so
