"""A process tree that cannot outlive this process."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from envpool_mgr._backends import keeper, leftovers
from envpool_mgr._forks import no_forks, private_pair
from envpool_mgr._waiting import Signal, block, sleep

_KEEPER_START_SECONDS = 60.0
_KILL_SECONDS = 10.0
_TAIL_LINES = 20
_THAW_SECONDS = 0.25
# The process has gone, or this one has no descriptor left to look with.
_UNKNOWABLE = (psutil.Error, OSError)


@dataclass(frozen=True)
class Exit:
    """How a process ended. A negative `code` is a signal."""

    code: int
    log_tail: str = ""
    # Words for an end that the code does not explain, as "was lost with its node".
    cause: str | None = None
    # It failed just as Linux killed a process of the job for lack of memory.
    out_of_memory: bool = False

    @property
    def signal(self) -> str | None:
        if self.code >= 0:
            return None
        try:
            return signal.Signals(-self.code).name
        except ValueError:
            return f"signal {-self.code}"

    def __str__(self) -> str:
        own = f"was killed by {self.signal}" if self.signal else f"exited with code {self.code}"
        return self.cause or (f"{own} when memory ran out" if self.out_of_memory else own)


@dataclass(frozen=True)
class Log:
    """Where output goes. The file holds at most `max_bytes`, and so does one older file."""

    path: Path
    max_bytes: int
    header: str
    on_error: Callable[[str], None]


class StopCommand(NamedTuple):
    """Ends what is no descendant of ours, such as a container. Each try gets so many `seconds`."""

    argv: list[str]
    seconds: float


class Process:
    """Runs a command under a keeper.

    All that the command starts ends when the command exits, when it is stopped, and when this
    process dies in any way. Without a `log` its output goes where ours does. The keeper makes
    `folder`, and at the end runs `stop` until that works, and removes the folder.

    Attributes:
        stop_failure: Why `stop` has not worked so far, or None once it has.
    """

    def __init__(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        log: Log | None = None,
        pass_fds: Sequence[int] = (),
        on_exit: Callable[[Exit], None] | None = None,
        stop: StopCommand | None = None,
        folder: str | None = None,
    ) -> None:
        self.pid = 0
        self.stop_failure = stop and "its stop command has not ended"
        self._log = log
        self._on_exit = on_exit
        self._started, self._exited, self._gone = Signal[None](), Signal[Exit](), Signal[None]()
        self._lock = threading.RLock()
        self._control, theirs = private_pair()
        with theirs, no_forks:  # Popen waits for a pipe to close, which a fork would keep open
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *pass_fds],
                start_new_session=True,
            )
        try:
            environ = dict(os.environ if env is None else env)
            output = log and (str(log.path), log.max_bytes, f"{log.header}\n".encode())
            command = list(argv), environ, cwd, list(pass_fds), output
            order = keeper.pack(os.getpid(), *command, stop and tuple(stop), folder)
            threading.Thread(target=self._listen, name="envpool-process", daemon=True).start()
            self._control.sendall(order, socket.MSG_NOSIGNAL)
            self._await_launch(argv[0])
        except BaseException:
            self.end()
            raise

    def wait(self, timeout: float) -> Exit | None:
        """How the command ended, or None if it still runs after `timeout`."""
        block(self._exited.within(timeout))
        return self._exited.value

    def end(self, grace: float = 0.0, first: int = signal.SIGTERM) -> None:
        """Sends `first` and, `grace` seconds later, SIGKILL. Does not block."""
        with self._lock, contextlib.suppress(OSError):
            if grace:
                self._control.send(keeper.pack(int(first), grace), socket.MSG_NOSIGNAL)
            else:
                self._control.shutdown(socket.SHUT_WR)
            self._keeper.send_signal(signal.SIGCONT)

    def stop(self, grace: float = 0.0, first: int = signal.SIGTERM) -> None:
        """As `end`, and waits until nothing is left. Raises `TimeoutError` if SIGKILL fails."""
        self.end(grace, first)
        if not block(self._gone.within(grace + _KILL_SECONDS)):
            survived = f"process {self.pid} or a child of it has survived SIGKILL"
            raise TimeoutError((self._exited.is_set and self.stop_failure) or survived)

    def _await_launch(self, program: str) -> None:
        if not block(self._started.within(_KEEPER_START_SECONDS)):
            raise TimeoutError(f"{program!r} was not launched in {_KEEPER_START_SECONDS:g} s")

    def _listen(self) -> None:
        while message := keeper.receive(self._control.fileno()):
            match message:
                case ("started", pid):
                    self.pid = pid
                    self._started.set()
                case ("log_error", text) if self._log is not None:
                    self._log.on_error(text)
                case ("exited", code, tail, out_of_memory):
                    self._report(Exit(code, last_lines(tail), out_of_memory=out_of_memory))
                case ("stopped", 0, _):
                    self.stop_failure = None
                case ("stopped", code, tail):
                    how = "took too long" if code is None else Exit(code)
                    self.stop_failure = f"its stop command {how}: {last_lines(tail)}".rstrip(": ")
        if not self._exited.is_set:
            # Somebody killed the keeper. That ended the command, but not the rest of its group.
            if self.pid:
                with contextlib.suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
            self._report(Exit(-signal.SIGKILL))
        with self._lock:
            self._control.close()
        self._keeper.wait()
        self._started.set()
        self._gone.set()

    def _report(self, ending: Exit) -> None:
        self._exited.set(ending)
        if self._on_exit is not None:
            self._on_exit(ending)


class BackgroundProcess(Process):
    """A process for a caller that must never block. Its `pid` is 0 until it has been launched.

    Attributes:
        exited: Set to how the command has ended.
        gone: Set once nothing is left of its whole tree.
    """

    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: str | None, pass_fds: Sequence[int]
    ) -> None:
        super().__init__(argv, env=env, cwd=cwd, pass_fds=pass_fds)
        self.exited, self.gone = self._exited, self._gone

    def _await_launch(self, program: str) -> None:
        pass


def last_lines(output: bytes) -> str:
    """The end of some output, as text."""
    return "\n".join(output.decode(errors="replace").strip().splitlines()[-_TAIL_LINES:])


def read_end(path: Path, size: int) -> bytes:
    """The end of a log, or nothing if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - size))
            return file.read(size)
    except OSError:
        return b""


def process_tree(pid: int) -> list[psutil.Process]:
    """The process and its descendants, with those that its keeper has adopted."""
    try:
        root = psutil.Process(pid)
        parent = root.parent()
        if parent is not None and keeper.__file__ in parent.cmdline():
            return [p for p in parent.children(recursive=True) if not leftovers.must_stay(p.pid)]
        return [root, *root.children(recursive=True)]
    except _UNKNOWABLE:
        return []


def tree_memory(pid: int) -> int:
    """The resident bytes of a process tree."""
    total = 0
    for process in process_tree(pid):
        with contextlib.suppress(*_UNKNOWABLE):
            total += process.memory_info().rss
    return total


def this_machine() -> str:
    """The same for two processes only if a process id means the same to both."""
    boot = socket.gethostname()
    with contextlib.suppress(OSError):  # gVisor has none
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')}"


def is_frozen(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process."""
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except _UNKNOWABLE:
        return False


def stays_frozen(pid: int) -> bool:
    """A scheduler stops and continues a job one process at a time, so one look is not enough."""
    if not is_frozen(pid):
        return False
    block(sleep(_THAW_SECONDS))
    return is_frozen(pid)
