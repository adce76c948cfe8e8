"""Whether the policy has used up a time limit, or has only waited for slow servers. No I/O."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

# Scheduling alone can cost this much.
_SLACK_SECONDS = 0.1
_LONG_PAUSE_SHARE = 0.1


@dataclass
class Timed:
    """One request, on the wall clock, which is the one that verifiers reports.

    Attributes:
        proved: How long it has been shown to take by itself, alone on a fresh instance.
    """

    began: float
    ended: float
    proved: float = 0.0


class Overrun(NamedTuple):
    """A time limit of the user's has run out. `tolerance` is the share that may be unexplained."""

    began: float
    ended: float
    tolerance: float
    why: str

    def is_the_policys(self, requests: Iterable[Timed]) -> bool:
        """The policy answers for the proved time of its requests, and for short pauses between
        them, in which the model kept answering. In a long pause the model may have hung.
        """
        whole, reached = self.ended - self.began, self.began
        pauses, unexplained = [], 0.0
        for request in sorted(requests, key=lambda request: request.began):
            began, ended = max(request.began, self.began), min(request.ended, self.ended)
            if began < ended:
                pauses.append(began - reached)
                unexplained += max(0.0, ended - max(began, request.began + request.proved))
                reached = max(reached, ended)
        pauses.append(self.ended - reached)
        unexplained += sum(pause for pause in pauses if pause > _LONG_PAUSE_SHARE * whole)
        return unexplained <= max(_SLACK_SECONDS, self.tolerance * whole)
