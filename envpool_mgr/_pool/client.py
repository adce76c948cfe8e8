"""All that a holder asks of its pool. Blocking callers, asyncio and the envs' driver share it.

The coroutines here belong to no event loop: `envpool_mgr._waiting` says how to run them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from envpool_mgr import _clock
from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.fault_rules import is_connection_error, load_rule
from envpool_mgr._core.events import Accused, InstanceId, Outcome, Preference
from envpool_mgr._errors import ConfigError, InstanceLost, PoolUnavailable, printable
from envpool_mgr._observe import summary
from envpool_mgr._observe.counts import Tally
from envpool_mgr._observe.incidents import Incident
from envpool_mgr._observe.status import PoolStatus, SlotStatus
from envpool_mgr._pool import messages
from envpool_mgr._pool.holds import Holds
from envpool_mgr._pool.info import PoolInfo
from envpool_mgr._pool.link import ANSWER_SECONDS, Link, Unreachable, link_to
from envpool_mgr._pool.updates import UPDATE_SECONDS, Update
from envpool_mgr._waiting import Work, sleep

T = TypeVar("T")

# The pool times a request out itself, and explains why. This is for a pool that says nothing.
_SLACK_SECONDS = 10.0
_BRIEF_SECONDS = 2.0
# For a question that is asked while a deadline runs.
_GLANCE_SECONDS = 0.25
_RETRY_SECONDS = 0.1
# A client sees its connection break a moment before the pool sees the server exit.
_EXIT_NOTICE_SECONDS = 0.05
# How long the end of an episode may wait for a probe, and then for an exit that is likely.
_ENDING_SECONDS = 1.0


class Claim:
    """The holder's side of one lease, from the request until it is handed back.

    Attributes:
        revoked: Set, with the reason, when the pool takes the instance away.
        reclaimed: Set when the pool asks to have it back.
        is_trial: The instance has to prove itself, and has no other call meanwhile.
    """

    endpoint: Endpoint
    slot: int
    generation: int
    is_trial: bool

    def __init__(self, link: Link, holder: str | None) -> None:
        self.info = link.info
        self._link, self.holds = link, link.holds
        self._number = link.next_number()
        self._news = link.watch(self._number)
        self.revoked, self.reclaimed = self._news.revoked, self._news.reclaimed
        label = f"{holder or threading.current_thread().name} in process {os.getpid()}"
        self.holder = printable(label)
        self._is_handed_back = self._has_vouched = False
        self._deal = -1

    @property
    def instance(self) -> InstanceId:
        return self.slot, self.generation + self._link.epoch

    @property
    def lost(self) -> str | None:
        """Why the instance is no longer ours, or None."""
        return self.revoked.value or self._link.lost

    @property
    def exit_code(self) -> int | None:
        """How the server has ended, if that is why it is lost."""
        return self._news.exit_code

    @property
    def is_overdue(self) -> bool:
        """Whether the instance has been late over a probe while our call waited."""
        return self._news.is_overdue

    @property
    def is_reusable(self) -> bool:
        """Whether a new request would get as good a lease, at nobody's cost."""
        return self._deal >= self._link.deal and self.lost is None

    async def request(
        self, timeout: float, preference: Preference | None, reuses: bool, waiting: messages.Waiting
    ) -> None:
        preference = preference and _for_pool(preference, self._link)
        message = messages.Acquire(self._number, timeout, self.holder, preference, reuses, waiting)
        try:
            granted = await _ask(self._link, message, timeout + _SLACK_SECONDS)
        except BaseException:
            self.hand_back("unused")  # a grant may be on its way
            raise
        self.endpoint, self.slot = granted.endpoint, granted.slot
        self.generation, self._deal = granted.generation, granted.deal
        self.is_trial = granted.is_trial

    async def just_died(self) -> bool:
        """After its client has met an error: whether the server has died, if only a moment ago."""
        if self.lost is None and not self.info.attached:  # nobody sees an attached one exit
            await self.revoked.within(_EXIT_NOTICE_SECONDS)
        return self.lost is not None

    async def has_crashed(self, *, has_hung_up: bool) -> bool:
        """After an ending that may hide the server's death. A normal exit is no crash."""
        if self.lost is None:
            if self.info.single_use:  # it has no room for a probe, and leaves with its client
                await self.revoked.within(_ENDING_SECONDS if has_hung_up else _EXIT_NOTICE_SECONDS)
            elif await self._probe(_ENDING_SECONDS) is False:
                if self.info.attached:
                    return True
                await self.revoked.within(_ENDING_SECONDS)
        return self.lost is not None and self.exit_code != 0

    async def passes_probe(self, timeout: float | None = None) -> bool:
        if timeout is None:
            timeout = 2 * self.info.timeouts["probe_timeout"] + _SLACK_SECONDS
        return bool(await self._probe(timeout))

    async def is_stopped(self) -> bool:
        """Whether a signal is known to have stopped a process of the server."""
        message = messages.IsStopped(self._link.next_number(), self._number)
        with contextlib.suppress(PoolUnavailable):
            return bool((await _ask(self._link, message, _GLANCE_SECONDS)).value)
        return False

    def linger(self, seconds: float) -> None:
        """Has the server run on for so long once it is given up, beside its slot's next."""
        self._link.tell(messages.Linger(0, self.slot, self.generation, seconds))

    async def renew(self, worked: bool, step_seconds: float | None = None) -> bool:
        """Between episodes: tells the pool how the last one went, and asks whether to go on."""
        if self.info.recycles:
            message = messages.EndEpisode(
                self._link.next_number(), self._number, worked, step_seconds
            )
            with contextlib.suppress(PoolUnavailable):
                return bool((await _ask(self._link, message, _BRIEF_SECONDS)).value)
        elif worked and not self._has_vouched:
            # Once is enough, unless another holder can cast doubt on the instance meanwhile.
            self._has_vouched = self.info.capacity == 1
            self._link.tell(messages.EndEpisode(0, self._number, worked))
        return self.lost is None and not self.reclaimed.is_set

    def vouch(self) -> None:
        """Tells the pool that the instance has answered."""
        self._link.tell(messages.Vouch(0, self._number))

    def set_awaited(self, is_awaited: bool) -> None:
        """While a call with a time-out waits for the instance, unanswered probes do not end it."""
        self._link.tell(messages.Await(0, self._number, is_awaited))

    def offer(self, is_offered: bool) -> None:
        """While a lease is on offer, the pool reclaims it as soon as somebody has to wait."""
        self._link.tell(messages.Offer(0, self._number, is_offered))

    def is_fault(self, error: BaseException) -> bool:
        return is_connection_error(error) or load_rule(self.info.fault_on)(error)

    def hand_back(self, outcome: Outcome, detail: str = "") -> None:
        """Never waits. A second call does nothing."""
        if not self._is_handed_back:
            self._is_handed_back = True
            self._link.unwatch(self._number)
            detail = printable(detail[:1000])
            self._link.tell(messages.Release(0, self._number, outcome, detail))

    async def _probe(self, timeout: float) -> bool | None:
        """None if there is no answer in time."""
        message = messages.Check(self._link.next_number(), self._number)
        try:
            return bool((await _ask(self._link, message, timeout)).value)
        except PoolUnavailable:
            return None


async def acquire(
    info: PoolInfo,
    timeout: float,
    holder: str | None,
    preference: Preference | None = None,
    *,
    reuses: bool = False,
    tally: Tally | None = None,
) -> Claim:
    """Waits for a lease. From then on the pool hears of the `tally` by itself.

    Raises `PoolUnavailable`, or `InstanceLost` if the preference rules out every instance.
    """

    async def attempt(link: Link, left: float) -> Claim:
        claim = Claim(link, holder)
        if tally is not None:
            tally.stalls.holder = claim.holder
            link.track(tally)
        await claim.request(left, preference, reuses, _waiting_of(tally))
        return claim

    return await _patiently(info, timeout, attempt)


async def status(info: PoolInfo, history: bool = False) -> PoolStatus:
    async def attempt(link: Link, left: float) -> PoolStatus:
        link.send_counts()
        reply: messages.Status = await _ask(link, messages.GetStatus(link.next_number(), history))
        return reply.value

    # A cluster's coordinator is soon back. Of a served pool, the caller asks whether it is there.
    return await _patiently(info, ANSWER_SECONDS if info.node else 0.0, attempt)


async def surviving(info: PoolInfo, instances: list[InstanceId]) -> list[SlotStatus]:
    """The slots that still have one of these instances."""
    slots, named = (await status(info)).slots, set(map(link_to(info).to_pool, instances))
    return [slot for slot in slots if (slot.slot, slot.generation) in named]


async def order(info: PoolInfo, slot: int, drained: bool, force: bool) -> PoolStatus:
    """Has a slot restarted or drained. Returns the status from just before."""
    link = link_to(info)
    message = messages.Order(link.next_number(), slot, drained, force)
    reply: messages.Status = await _ask(link, message)
    return reply.value


async def resize(info: PoolInfo, size: int) -> None:
    link = link_to(info)
    await _ask(link, messages.Resize(link.next_number(), size))


async def recall(info: PoolInfo, key: str) -> bytes | None:
    """What a holder has had the pool `remember`."""

    async def attempt(link: Link, left: float) -> bytes | None:
        value: bytes | None = (await _ask(link, messages.Recall(link.next_number(), key))).value
        return value

    return await _patiently(info, info.timeouts["acquire_timeout"], attempt)


async def recall_briefly(info: PoolInfo, key: str) -> bytes | None:
    with contextlib.suppress(PoolUnavailable):
        link = link_to(info)
        reply = await _ask(link, messages.Recall(link.next_number(), key), _GLANCE_SECONDS)
        return cast("bytes | None", reply.value)
    return None


def remember(info: PoolInfo, key: str, value: bytes) -> None:
    """The pool keeps it for as long as a process lives that has written or read it."""
    with contextlib.suppress(PoolUnavailable):
        link_to(info).tell(messages.Remember(0, key, value))


def report(
    info: PoolInfo, tally: Tally, incident: Incident | None = None, episode: bytes | None = None
) -> None:
    """Sends the tally's news now, and the incident with its episode to the journal."""
    # A trainer may open a client for each batch, so its own pool gives the summary.
    if incident and not tally.is_env and info.has_own_summary and info.owner_pid != os.getpid():
        summary.met_fault(info.name, info.address, tally)
    with contextlib.suppress(PoolUnavailable):
        link = link_to(info)
        link.track(tally)
        link.send_counts()
        if incident is not None:
            link.tell(messages.Record(0, incident, episode))


def accuse(info: PoolInfo, accusation: Accused) -> None:
    accusation.detail = printable(accusation.detail[:1000])
    with contextlib.suppress(PoolUnavailable):
        link = link_to(info)
        named = dataclasses.replace(accusation, instance=link.to_pool(accusation.instance))
        link.tell(messages.Accuse(0, named))


def holds(info: PoolInfo) -> Holds:
    with contextlib.suppress(PoolUnavailable):
        return link_to(info).holds
    return Holds()


def offer_key(info: PoolInfo, authorization: str) -> None:
    with contextlib.suppress(PoolUnavailable):
        link_to(info).tell(messages.OfferKey(0, authorization))


async def broadcast(info: PoolInfo, update: Update, patience: float) -> messages.Replied:
    """Has the pool send an update to every instance. It goes on even if this is given up.

    Raises `PoolUnavailable`, or `InstanceLost` if no instance has answered.
    """
    link = link_to(info)
    message = messages.Broadcast(link.next_number(), update, patience)
    limit = patience + UPDATE_SECONDS + update.timeout  # another may be running
    reply: messages.Replied = await _ask(link, message, limit)
    return reply


async def flush(info: PoolInfo) -> None:
    """Waits briefly until the pool has heard all that was said, if it is there to hear."""
    with contextlib.suppress(PoolUnavailable):
        link = link_to(info)
        link.send_counts()
        await _ask(link, messages.Hello(link.next_number(), os.getpid(), info.node), _BRIEF_SECONDS)


def _waiting_of(tally: Tally | None) -> messages.Waiting:
    if tally is not None and not tally.is_env:
        return "queued"
    return "reported" if tally is not None and tally.stalls.is_waiting else "blocked"


def _for_pool(preference: Preference, link: Link) -> Preference:
    prefer = preference.prefer and link.to_pool(preference.prefer)
    return dataclasses.replace(
        preference,
        avoid=tuple(map(link.to_pool, preference.avoid)),
        prefer=prefer if prefer and prefer[1] > 0 else None,
        skip=tuple(map(link.to_pool, preference.skip)),
    )


async def _ask(link: Link, message: messages.Request, timeout: float = ANSWER_SECONDS) -> Any:
    try:
        answered = link.submit(message)
        await answered.within(timeout)
    finally:
        link.withdraw(message)
    if (reply := answered.value) is None:
        raise PoolUnavailable(
            f"Pool {link.info.name!r} did not answer within {timeout:.3g} s. Its owner, "
            f"process {link.info.owner_pid}, may be frozen."
        )
    if isinstance(reply, messages.Refused):
        if reply.is_invalid:
            raise ConfigError(reply.message)
        kind = Unreachable if reply.unreachable else PoolUnavailable
        raise (InstanceLost if reply.exhausted else kind)(reply.message)
    return reply


async def _patiently(
    info: PoolInfo, timeout: float, attempt: Callable[[Link, float], Work[T]]
) -> T:
    """Calls `attempt` with the time that is left, again and again while the pool may come back."""
    deadline, left = _clock.now() + timeout, timeout
    while True:
        try:
            return await attempt(link_to(info), left)
        except Unreachable:
            left = deadline - _clock.now() - _RETRY_SECONDS
            if left <= 0 or not info.may_come_back:
                raise
        await sleep(_RETRY_SECONDS)
