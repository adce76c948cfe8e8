"""Which attached server is in which slot, when their addresses change."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable, Iterator, Sequence

from envpool_mgr._backends.aliases import first_names
from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._core import events
from envpool_mgr._core.slot import Slot
from envpool_mgr._errors import ConfigError, describe_error

logger = logging.getLogger("envpool_mgr.pool")

_ANSWER_SECONDS = 10.0
# A thread cannot be cancelled, so a source that hangs must not be called for ever.
_MAX_STUCK_CALLS = 8


class Roster:
    """A slot whose server has gone is drained, and is given to the next one that comes.

    Raises:
        ConfigError: The source has raised that at its first call.
    """

    def __init__(self, name: str, source: Callable[[], list[Endpoint]]) -> None:
        self._name, self._source = name, source
        self._room = threading.Semaphore(_MAX_STUCK_CALLS)
        self._is_failing = False
        self.endpoints: dict[int, Endpoint] = {}
        self._last: set[Endpoint] = set()
        try:
            first = self._distinct(self._call())
        except ConfigError:
            raise
        except Exception as error:
            first = []
            self._warn(error)
        self.endpoints.update(enumerate(first))
        self.vacant: set[int] = set() if first else {0}
        self.first_size = len(first) or 1
        self._last = set(first)

    def ask(self) -> list[Endpoint] | None:
        """It blocks. None means that the source has failed."""
        try:
            listed = self._call()
        except Exception as error:
            self._warn(error)
            return None
        self._is_failing = False
        return self._distinct(listed)

    def changes(self, listed: list[Endpoint], slots: Sequence[Slot]) -> Iterator[events.Event]:
        """Each is to be handled before the next is asked for."""
        # A file that is being written is short for a moment, so one absence does not count.
        wanted, self._last = {*listed, *self._last}, set(listed)
        slot_of = {endpoint: index for index, endpoint in self.endpoints.items()}
        for endpoint, index in slot_of.items():
            if endpoint not in wanted and index not in self.vacant:
                self.vacant.add(index)
                logger.info("Pool %r: %s leaves slot %d.", self._name, endpoint.address, index)
                yield events.Ordered(index, drained=True, force=False)
        returned = [slot_of[each] for each in listed if slot_of.get(each) in self.vacant]
        for index in returned:
            self.vacant.remove(index)
            yield events.Joined(index)
        for endpoint in (each for each in listed if each not in slot_of):
            index = min((i for i in self.vacant if slots[i].state == "stopped"), default=len(slots))
            self.vacant.discard(index)
            self.endpoints[index] = endpoint
            logger.info("Pool %r: %s joins in slot %d.", self._name, endpoint.address, index)
            yield events.Joined(index)

    def _distinct(self, listed: list[Endpoint]) -> list[Endpoint]:
        """Each server once. One that has had a slot keeps the name that it has there."""
        if set(listed) == self._last:  # as nearly always, so no name needs to be looked up
            return listed
        known = list(self.endpoints.values())
        return list(dict.fromkeys(first_names([*known, *listed])[len(known) :]))

    def _call(self) -> list[Endpoint]:
        answers = queue.SimpleQueue[list[Endpoint] | Exception]()

        def call() -> None:
            try:
                answers.put(self._source())
            except Exception as error:
                answers.put(error)
            finally:
                self._room.release()

        if self._room.acquire(blocking=False):
            try:
                threading.Thread(target=call, name="envpool-addresses", daemon=True).start()
            except RuntimeError:  # at the limit on processes
                self._room.release()
                raise
        try:
            answer = answers.get(timeout=_ANSWER_SECONDS)
        except queue.Empty:
            raise TimeoutError(f"no answer within {_ANSWER_SECONDS:g} s") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _warn(self, error: Exception) -> None:
        if not self._is_failing:
            self._is_failing = True
            text = "Pool %r cannot get its addresses, so the last list stands: %s"
            logger.warning(text, self._name, describe_error(error))
