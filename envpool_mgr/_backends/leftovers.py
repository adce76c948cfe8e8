"""What a command leaves behind besides processes. The keeper imports it, so it must load fast."""

from __future__ import annotations

import os

_SHARED = "/dev/shm"
# New memory is mapped a moment after it has got its name.
_LOOKS_AT_A_NAME = 2
# A user's first podman command makes a process and some memory that all later ones need.
_PODMANS_PROCESS, _PODMANS_MEMORY = b"_PODMAN_PAUSE=1", "libpod_"


def parents() -> dict[int, int]:
    """The parent of every process."""
    found = {}
    for name in os.listdir("/proc"):
        try:
            if name.isdigit():
                with open(f"/proc/{name}/stat", "rb") as stat:
                    found[int(name)] = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
    return found


def must_stay(pid: int) -> bool:
    """Whether the process serves its whole user, although a command of ours has started it."""
    try:
        with open(f"/proc/{pid}/environ", "rb") as environ:
            return _PODMANS_PROCESS in environ.read().split(b"\0")
    except OSError:
        return False


def restore_folder(path: str) -> None:
    """Makes it again after a cleaner, unless another user has taken the name of its parent."""
    try:
        if os.lstat(os.path.dirname(path)).st_uid in (0, os.getuid()):
            os.mkdir(path, 0o700)
    except OSError:  # it is there, or its parent is not back yet
        pass


def remove_folder(path: str) -> None:
    try:
        os.rmdir(path)
    except OSError:
        import shutil

        shutil.rmtree(path, ignore_errors=True)
        for folder, inner, _ in os.walk(path):  # what is left is in folders that are read-only
            for each in (folder, *(os.path.join(folder, name) for name in inner)):
                if not os.path.islink(each) and os.stat(each).st_uid == os.getuid():
                    os.chmod(each, 0o700)
        shutil.rmtree(path, ignore_errors=True)


class SharedMemory:
    """Named memory is the command's own if, when it was new, only our descendants had it mapped."""

    def __init__(self) -> None:
        self._looks = dict.fromkeys(_named(), _LOOKS_AT_A_NAME)
        self._own: set[int] = set()

    def look(self) -> None:
        self._looks = {inode: self._looks.get(inode, 0) + 1 for inode in _named()}
        self._own &= self._looks.keys()
        new = {inode for inode, looks in self._looks.items() if looks <= _LOOKS_AT_A_NAME}
        if not new - self._own:
            return
        everyone, tree = parents(), {os.getpid()}
        while more := {pid for pid, parent in everyone.items() if parent in tree} - tree:
            tree |= more
        if mapped := new & _mapped_by(tree):
            self._own |= mapped - _mapped_by(everyone.keys() - tree)

    def remove(self) -> None:
        """What another process has come to use meanwhile stays."""
        unused = self._own and self._own - _mapped_by(set(parents()))
        for inode, path in _named().items() if unused else ():
            try:
                if inode in unused:
                    os.unlink(path)
            except OSError:
                continue


def _named() -> dict[int, str]:
    try:
        with os.scandir(_SHARED) as entries:
            return {e.inode(): e.path for e in entries if not e.name.startswith(_PODMANS_MEMORY)}
    except OSError:
        return {}


def _mapped_by(pids: set[int]) -> set[int]:
    """By inode, since a semaphore is mapped before it has its name."""
    inodes, mark = set(), f" {_SHARED}/".encode()
    for pid in pids:
        try:
            with open(f"/proc/{pid}/maps", "rb") as maps:
                inodes |= {int(line.split()[4]) for line in maps if mark in line}
        except OSError:
            continue
    return inodes
