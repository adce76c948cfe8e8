"""What a wrapper knows of its env's spaces, and how surely.

They come from the options, or else from what the pool remembers of the same factory, or else from
an env that is built for the purpose. Remembered spaces are checked against the first env that is
built. If the user has edited the env meanwhile, the wrapper warns and changes to the true ones.
"""

from __future__ import annotations

from typing import Any

from envpool_mgr._env.host import Host
from envpool_mgr._env.spec.plan import EnvPlan
from envpool_mgr._env.spec.recipe import Description


class Spaces:
    """They may be known before any env is built.

    Attributes:
        shown: What the wrapper shows. It is replaced if it proves to be out of date.
        built: What the first env said about itself.
    """

    def __init__(self, plan: EnvPlan) -> None:
        self._plan, self.shown = plan, plan.known and plan.overlay(plan.known)
        self.built: Description | None = None
        # What a pool remembers is trusted only until an env has been built.
        self._are_unconfirmed = False

    @property
    def to_check(self) -> Any:
        """What a new env's observations are checked against, if not its own space."""
        return ((not self._are_unconfirmed and self.shown) or self._plan).observation_space

    async def recall(self, host: Host) -> bool:
        """Returns whether they are known now, if only from another wrapper of the pool."""
        if self.shown is None and (known := await host.recall()) is not None:
            self.shown, self._are_unconfirmed = self._plan.overlay(known), True
        return self.shown is not None

    def confirm(self, built: Description, host: Host) -> None:
        self.built, shown, true = built, self.shown, self._plan.overlay(built)
        host.remember(built)
        if shown is None:
            self.shown = true
        elif self._are_unconfirmed and shown[:2] != true[:2]:
            self.shown = true
            host.reporter.warn(
                f"has the spaces {true[0]} and {true[1]}, but its pool remembered {shown[0]} and "
                f"{shown[1]} from other code. Build again what you have made from those"
            )
        self._are_unconfirmed = False
