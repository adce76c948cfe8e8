"""Labels the container of a `docker run` or `podman run`, so that it can be removed."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

_ENGINES = ("docker", "podman")
_LABEL = "envpool-mgr"


@dataclass(frozen=True)
class ContainerRun:
    """A command that runs a container, cut at its `run`."""

    # The program, with any `sudo` before it and any options of its own, such as `--context`.
    engine: list[str]
    arguments: list[str]

    @classmethod
    def parse(cls, argv: Sequence[str]) -> ContainerRun | None:
        """None for any other command."""
        names = [os.path.basename(word) for word in argv]
        first = next((at for at, name in enumerate(names) if name in _ENGINES), None)
        if first is None or (first and names[0] not in ("sudo", "env")):
            return None
        for at in range(first + 1, len(argv)):
            for verb in (["run"], ["container", "run"]):
                if list(argv[at : at + len(verb)]) == verb:
                    return cls(list(argv[:at]), list(argv[at + len(verb) :]))
            is_of_an_option = argv[at].startswith("-") or argv[at - 1].startswith("-")
            if not is_of_an_option or argv[at] == "compose":
                break
        return None

    def start(self, token: str) -> list[str]:
        ours = [
            f"--label={_LABEL}={token}",
            "--stop-timeout=0",  # or podman's `rm --force` waits 10 s, after the pool's own grace
            "--oom-score-adj=1000",  # a daemon's container does not inherit ours
        ]
        return [*self.engine, "run", *ours, *self.arguments]

    def find(self, token: str) -> list[str]:
        return [*self.engine, "ps", "--all", "--quiet", f"--filter=label={_LABEL}={token}"]

    def remove(self, token: str) -> list[str]:
        """By its label and not its name, which the user may have given, and another may hold."""
        remove = shlex.join([*self.engine, "rm", "--force", "--volumes"])
        script = f'ids=$({shlex.join(self.find(token))}) && {{ [ -z "$ids" ] || {remove} $ids; }}'
        return ["sh", "-c", script]
