"""Whom Linux kills when memory runs out, and whether it has. The keeper imports it."""

from __future__ import annotations

import os

# With this much added to its score, a process goes before any other, however large that one is.
_FIRST = b"1000"
# A large process takes seconds to free its memory, and only then is it seen to have ended.
_LOOKS_REMEMBERED = 5


def go_first() -> None:
    """Makes this process, and all that it starts, the first to be killed."""
    _adjust("self", _FIRST)


def rank_with_us(pid: int) -> None:
    """Undoes `go_first` for a process that has inherited it."""
    _adjust(str(pid), _read("/proc/self/oom_score_adj"))


class Kills:
    """Counts the kills in our memory cgroup, or on the machine if there is none."""

    def __init__(self) -> None:
        self._path = next((path for path in _counters() if _count(path) is not None), "")
        self._counts: list[int] = []
        self.look()

    def look(self) -> None:
        if (count := _count(self._path)) is not None:
            self._counts = [*self._counts[-_LOOKS_REMEMBERED:], count]

    def are_recent(self) -> bool:
        self.look()
        return len(set(self._counts)) > 1


def _counters() -> list[str]:
    """The nearest first. A container may see its own cgroup as the root, whatever its name."""
    paths = []
    for line in os.fsdecode(_read("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # version 2, and version 1
            name = "memory.oom_control" if controllers else "memory.events"
            parts = ["/sys/fs/cgroup", controllers, *filter(None, group.split("/"))]
            paths += [os.path.join(*parts[:end], name) for end in range(len(parts), 1, -1)]
    return [*paths, "/proc/vmstat"]


def _count(path: str) -> int | None:
    words = _read(path).split()
    return int(words[words.index(b"oom_kill") + 1]) if b"oom_kill" in words else None


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _adjust(process: str, score: bytes) -> None:
    try:
        with open(f"/proc/{process}/oom_score_adj", "wb") as file:
            file.write(score)
    except OSError:  # some sandboxes have no such file
        pass
