"""Learns after how many episodes an env's next reset fails, so that it is replaced before."""

from __future__ import annotations

from collections import deque

_PROOFS = 3
# One env in so many is reset all the same, in case the failures were bad luck.
_TRIAL_EVERY = 50


class Wear:
    """Of one wrapper's envs.

    Attributes:
        is_servers: It was the server that failed, and not the env's own process.
    """

    def __init__(self) -> None:
        self._failed_after = deque[int](maxlen=_PROOFS)
        self._replaced, self.is_servers = 0, False

    def reset_failed(self, episodes: int, *, is_servers: bool) -> None:
        if episodes:
            self._failed_after.append(episodes)
            self.is_servers = is_servers

    def reset_worked(self, episodes: int) -> None:
        if episodes in self._failed_after:
            self._failed_after.clear()

    def is_due(self, episodes: int) -> bool:
        if self._failed_after.count(episodes) < _PROOFS:
            return False
        self._replaced += 1
        return self._replaced % _TRIAL_EVERY != 0
