"""Keeps track of the processes that this one has started, and of how they end.

Linux tells an exit status only to whoever reaps the process. So it is read from /proc while the
process is dying or unreaped, asked for without reaping if the process is our own child, overheard
when Python code here reaps it, and from Linux 6.15 on read from a pidfd, whoever has reaped it.
Where none of those can tell, the status is unknown.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import resource
import select
import signal
import struct
import subprocess
import threading
from collections import deque
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from envpool_mgr import _linux

_MOST_PROCESSES = 128
_LOOK_SECONDS = 0.05
_PF_EXITING = 4
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 8, struct.Struct("Q52xi")
_ENDING_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM}
# SIGPIPE means that its reader has left first.
_NORMAL_CODES = (0, -signal.SIGPIPE)


class Death(NamedTuple):
    """An end that was not normal, and not asked for. Its `code` is None if nobody can tell."""

    number: int
    name: str
    code: int | None
    # It was seen at work, and was started by this process itself, or through a launcher.
    is_simulator: bool
    # It was there at the end of a reset; and then it had a socket, as a server has.
    has_lasted: bool
    is_server: bool


@dataclass
class _Process:
    name: str
    parent: int
    group: int
    is_ending: bool
    # As in `Popen.returncode`, if /proc has told.
    code: int | None = None
    pidfd: int | None = None
    is_simulator: bool = False
    is_dismissed: bool = False
    has_lasted: bool = False
    is_server: bool = False
    is_stopped: bool = False
    # The env itself has stopped it at some time.
    is_pausable: bool = False


class Offspring:
    """There is one for a whole process, from `offspring()`.

    Attributes:
        deaths: The latest ones.
        count: How many deaths there have been.
        ending: Those of `living` that are on their way out, and whose status is yet to come.
    """

    def __init__(self) -> None:
        self.living: dict[int, _Process] = {}
        self.deaths: deque[Death] = deque(maxlen=_MOST_PROCESSES)
        self.count = 0
        self.ending: set[int] = set()
        self._pid, self._lock, self._pidfds = os.getpid(), threading.RLock(), select.poll()
        # Our keeper adopts what our children leave behind, as a daemon does.
        parent = _read(os.getppid())
        is_kept = parent is not None and parent.name == "envpool-keeper"
        self._roots = {self._pid, os.getppid()} if is_kept else {self._pid}
        self._listed = {self._pid}
        self._work_of_reaped, self._look_at = 0, 0.0
        self._overhear()

    def glance(self) -> bool:
        """Cheap enough for every step: it looks only now and then, or if it has a reason."""
        if monotonic() < self._look_at:
            if not self.living:
                return False
            with self._lock:
                # A server's sockets close a moment before its pidfd tells of its end.
                servers = (_read(pid) for pid, each in self.living.items() if each.is_server)
                if not self._pidfds.poll(0) and all(now and not now.is_ending for now in servers):
                    return False
        self.look()
        return True

    def look(self) -> None:
        with self._lock:
            began, deaths = monotonic(), self.count
            if self.living or self._may_have_some():
                self._find_new()
            for pid, process in list(self.living.items()):
                if (now := _read(pid)) is None:
                    self._bury(pid, _code_after_reaping(process.pidfd))
                elif now.code is not None:
                    self._bury(pid, now.code)
                elif now.is_ending:
                    self._ask_for_status(pid, process)
                else:
                    process.is_stopped = now.is_stopped
            if self.count == deaths:
                self._look_at = began + max(_LOOK_SECONDS, 100 * (monotonic() - began))

    def note_lasting(self) -> None:
        for pid, process in list(self.living.items()):
            process.has_lasted = True
            process.is_server = process.is_server or (process.is_simulator and _has_socket(pid))

    def look_soon(self) -> None:
        self._look_at = 0.0

    def _ask_for_status(self, pid: int, process: _Process) -> None:
        try:
            end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # it is another's child, or has just been reaped
            self._bury(pid, _code_after_reaping(process.pidfd))
            return
        if end is None:
            self.ending.add(pid)
        else:
            self._bury(pid, end.si_status if end.si_code == os.CLD_EXITED else -end.si_status)

    def _may_have_some(self) -> bool:
        before = self._work_of_reaped
        self._work_of_reaped = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return self._work_of_reaped != before  # a child that has come and gone may leave one
        return True

    def _find_new(self) -> None:
        earlier, living = self._listed, self.living
        self._listed = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        new = {pid: process for pid in self._listed - earlier if (process := _read(pid))}
        while ours := [p for p in new if new[p].parent in self._roots or new[p].parent in living]:
            for pid in ours:
                process, parent = new.pop(pid), None
                if len(living) < _MOST_PROCESSES:
                    living[pid], parent = process, living.get(process.parent)
                    with contextlib.suppress(OSError):  # before Linux 5.3
                        process.pidfd = _linux.pidfd_open(pid)
                        self._pidfds.register(process.pidfd, select.POLLIN)
                process.is_dismissed = parent is not None and parent.is_dismissed
        # What has several children is no launcher, and their ends are its own business.
        parents = [process.parent for process in living.values()]
        for process in living.values():
            parent = living.get(process.parent)
            is_launched = parent and parent.is_simulator and parents.count(process.parent) == 1
            is_child = process.parent in self._roots
            process.is_simulator = not process.is_ending and bool(is_child or is_launched)

    def _bury(self, pid: int, code: int | None) -> None:
        if (process := self.living.pop(pid, None)) is None:
            return
        self.ending.discard(pid)
        if process.pidfd is not None:
            self._pidfds.unregister(process.pidfd)
            os.close(process.pidfd)
        if code not in _NORMAL_CODES and not process.is_dismissed:
            self.count, self._look_at = self.count + 1, 0.0
            roles = process.is_simulator, process.has_lasted, process.is_server
            self.deaths.append(Death(self.count, process.name, code, *roles))

    def _reaped(self, pid: int, code: int) -> None:
        with self._lock:
            # Of a command that came and went between two looks, a mere exit code is its answer.
            if code < 0 and pid not in self._listed:
                self.living[pid] = _Process(f"process {pid}", self._pid, 0, is_ending=True)
            self._bury(pid, code)

    def _signalled(self, target: int, number: int) -> None:
        """`target` is as for `os.kill`. What has died already was not ended by us."""
        for pid, process in list(self.living.items()) if number == signal.SIGSTOP else ():
            process.is_pausable |= target in (pid, -process.group)
        if number not in _ENDING_SIGNALS:
            return
        with self._lock:
            self.look()
            for pid, process in self.living.items():
                parent = self.living.get(process.parent)
                is_hit = target in (pid, -process.group) and pid not in self.ending
                process.is_dismissed |= is_hit or (parent is not None and parent.is_dismissed)

    def _overhear(self) -> None:
        """Wraps the calls by which Python code reaps and ends processes. They do what they did."""
        waitpid, poll, kill, killpg = os.waitpid, subprocess.Popen.poll, os.kill, os.killpg

        def is_here() -> bool:
            return os.getpid() == self._pid  # and not in a fork

        def overheard_waitpid(pid: int, options: int, /) -> tuple[int, int]:
            pid, status = waitpid(pid, options)
            if pid and is_here() and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
                self._reaped(pid, os.waitstatus_to_exitcode(status))
            return pid, status

        def overheard_poll(process: subprocess.Popen[bytes]) -> int | None:
            was_running = process.returncode is None
            if (code := poll(process)) is not None and was_running and is_here():
                self._reaped(process.pid, code)
            return code

        def overheard_kill(pid: int, number: int, /) -> None:
            if is_here():
                self._signalled(pid, number)
            kill(pid, number)

        def overheard_killpg(group: int, number: int, /) -> None:
            if is_here():
                self._signalled(-group, number)
            killpg(group, number)

        os.waitpid, os.kill, os.killpg = overheard_waitpid, overheard_kill, overheard_killpg
        subprocess.Popen.poll = overheard_poll  # type: ignore[method-assign, assignment]


# Only for a process that exists to run envs: there, whatever is started is an env's.
offspring = functools.cache(Offspring)


def _read(pid: int) -> _Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            name, _, rest = file.read(4096).partition(b"(")[2].rpartition(b")")
    except OSError:
        return None
    fields = rest.split()
    parent, group, flags, memory, status = (int(fields[at]) for at in (1, 2, 6, 20, 49))
    # The flag is set, and the memory freed, before its sockets close and a client can notice.
    # gVisor has no such flag.
    is_ending = bool(flags & _PF_EXITING) or not memory
    # A 0 proves nothing: gVisor prints it for every process, and Linux for another user's.
    code = os.waitstatus_to_exitcode(status) if is_ending and status else None
    return _Process(
        name.decode(errors="replace"), parent, group, is_ending, code, is_stopped=fields[0] == b"T"
    )


def _has_socket(pid: int) -> bool:
    try:
        files = (
            f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd") if int(name) > 2
        )
        return any(os.readlink(file).startswith("socket:") for file in files)
    except OSError:
        return False


def _code_after_reaping(pidfd: int | None) -> int | None:
    if pidfd is not None:
        with contextlib.suppress(OSError):
            asked = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
            known, status = _PIDFD_INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, asked))
            if known & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
    return None
