"""The keeper: a small process that runs one command, and ends all of it when its owner goes.

It adopts the command's orphans, so not even a grandchild in a new session gets away. It also
copies the command's output to a bounded log, which keeps a flood away from the owner. Last of all
it runs the `stop` command, and removes the temporary folder and the shared memory. When memory
runs out, the command is killed before its owner, and the keeper says so.

Nothing simpler holds after the owner's SIGKILL: a process group misses children in a new session,
and `PR_SET_PDEATHSIG` misses grandchildren and fires when the spawning thread ends. The keeper
never kills by name, by port or by an id that may have been reused.

It runs as a script with no site packages, so it imports only the standard library.
"""

from __future__ import annotations

import ctypes
import marshal
import os
import select
import signal
import sys
import time

if __package__:
    from envpool_mgr._backends import leftovers, out_of_memory
else:
    sys.path.append(os.path.dirname(__file__))
    import leftovers  # type: ignore[import-not-found,no-redef]
    import out_of_memory  # type: ignore[import-not-found,no-redef]

TAIL_BYTES = 2000
# A `stop` command that fails is tried again for so long, with pauses that double up to the second.
_STOP_PATIENCE_SECONDS, _LONGEST_PAUSE_SECONDS = 300.0, 10.0
_LOOK_SECONDS = 1.0
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36


def pack(*message: object) -> bytes:
    body = marshal.dumps(message)  # type: ignore[arg-type]
    return len(body).to_bytes(4, "little") + body


def receive(fd: int) -> tuple:  # type: ignore[type-arg]
    """The next message, or an empty one if the other side has gone."""
    try:
        size = int.from_bytes(_read(fd, 4), "little")
        return tuple(marshal.loads(_read(fd, size)))
    except (OSError, EOFError):
        return ()


def _read(fd: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = os.read(fd, size - len(data))
        if not more:
            raise EOFError
        data += more
    return data


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _tell(control: int, *message: object) -> None:
    try:  # noqa: SIM105  (contextlib takes longer to import than all the rest)
        os.write(control, pack(*message))
    except OSError:
        pass


def _signal(target: int, number: int) -> None:
    try:  # noqa: SIM105
        os.kill(target, number)
    except OSError:
        pass


class _Output:
    """Copies a pipe to a file, and moves a full file aside to `<name>.1`."""

    def __init__(self, control: int, path: str, limit: int, header: bytes) -> None:
        self.source, self.sink = os.pipe()
        os.set_blocking(self.source, False)
        self.tail = b""
        self._control, self._path, self._limit = control, path, limit
        self._file = -1
        self._complained = False
        self._write(header)

    def copy(self) -> bool:
        """Copies one piece, if there is any."""
        try:
            data = os.read(self.source, min(65536, self._limit))
        except BlockingIOError:
            return False
        self.tail = (self.tail + data)[-TAIL_BYTES:]
        self._write(data)
        return True

    def drain(self) -> None:
        for _ in range(64):  # what is left of the command may go on writing
            if not self.copy():
                return

    def _write(self, data: bytes) -> None:
        try:
            if self._file < 0:
                self._open()
            if os.fstat(self._file).st_size + len(data) > self._limit:
                os.close(self._file)
                self._file = -1
                os.replace(self._path, self._path + ".1")
                self._open()
            os.write(self._file, data)
        except OSError as error:
            if not self._complained:
                self._complained = True
                _tell(self._control, "log_error", str(error))

    def _open(self) -> None:
        self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)


def _spawn(
    argv: list[str],
    env: dict[str, str],
    cwd: str | None,
    output: _Output | None,
    folder: str | None = None,
) -> int:
    pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, 0)
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            out_of_memory.go_first()
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            if output is not None:
                os.dup2(output.sink, 1)
                os.dup2(output.sink, 2)
            if folder is not None:
                os.makedirs(folder, 0o700, exist_ok=True)
            if cwd is not None:
                os.chdir(cwd)
            os.execvpe(argv[0], argv, env)
        except Exception as error:
            os.write(2, f"Cannot run {argv[0]!r}: {error}\n".encode(errors="replace"))
        finally:
            os._exit(127)
    return pid


def _end_orphans() -> None:
    # Only direct children are signalled: until we reap them, their ids cannot be reused.
    try:
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] != 0:
                continue
            children = {pid for pid, parent in leftovers.parents().items() if parent == os.getpid()}
            staying = set(filter(leftovers.must_stay, children))
            for child in staying:
                out_of_memory.rank_with_us(child)
            if staying and staying == children:
                return
            for child in children - staying:
                _signal(child, signal.SIGKILL)
            time.sleep(0.002)
    except ChildProcessError:
        return


def _has_ended(pid: int) -> bool:
    """Reaps finished orphans. Leaves `pid` unreaped, so that its group's id stays ours."""
    while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if ended.si_pid == pid:
            return True
        os.waitpid(ended.si_pid, 0)
    return False


def _watch(
    control: int,
    wake: int,
    owner: int,
    pid: int,
    output: _Output | None,
    memory: leftovers.SharedMemory,
    kills: out_of_memory.Kills,
    folder: str | None,
) -> None:
    """Returns when the command has ended, or must be killed."""
    poller = select.poll()
    for fd in (control, wake, *([output.source] if output else [])):
        poller.register(fd, select.POLLIN)
    deadline, look_at = float("inf"), time.monotonic() + _LOOK_SECONDS
    while not _has_ended(pid) and os.getppid() == owner:
        left = deadline - time.monotonic()
        if left <= 0:
            return
        if time.monotonic() >= look_at:
            memory.look()
            kills.look()
            if folder is not None:
                leftovers.restore_folder(folder)
            look_at = time.monotonic() + _LOOK_SECONDS
        for fd, _ in poller.poll(min(left, _LOOK_SECONDS) * 1000):
            if fd == wake:
                os.read(wake, 4096)
            elif fd == control:
                number, grace = receive(control) or (0, 0)
                if not grace:
                    return
                _signal(-pid, number)
                _signal(-pid, signal.SIGCONT)
                deadline = min(deadline, time.monotonic() + grace)
            elif output is not None:
                output.copy()


def _stop_once(
    argv: list[str], seconds: float, env: dict[str, str], cwd: str | None, output: _Output | None
) -> int | None:
    """The exit code of the `stop` command, or None if it has taken too long."""
    pid, deadline = _spawn(argv, env, cwd, output), time.monotonic() + seconds
    while not (has_ended := _has_ended(pid)) and time.monotonic() < deadline:
        if output is None or not output.copy():
            time.sleep(0.01)
    _signal(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    _end_orphans()
    return code if has_ended else None


def _stop(
    control: int,
    stop: tuple[list[str], float],
    env: dict[str, str],
    cwd: str | None,
    output: _Output | None,
) -> None:
    give_up_at, pause = time.monotonic() + _STOP_PATIENCE_SECONDS, 0.25
    while True:
        if output is not None:
            output.drain()
            output.tail = b""
        code = _stop_once(*stop, env, cwd, output)
        if output is not None:
            output.drain()
        _tell(control, "stopped", code, output.tail if output else b"")
        if code == 0 or time.monotonic() > give_up_at:
            return
        time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))


def main(control: int) -> None:
    os.set_inheritable(control, False)
    # Whoever kills every process named python must not take us along with the owner.
    ctypes.CDLL(None).prctl(_PR_SET_NAME, b"envpool-keeper", 0, 0, 0)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)  # even a frozen keeper must do its job
    order = receive(control)
    if not order:
        return
    owner, argv, env, cwd, passed_fds, log, stop, folder = order

    wake, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    # A scheduler signals every process of a job. We leave when the owner or the command does.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    output = _Output(control, *log) if log else None
    memory, kills = leftovers.SharedMemory(), out_of_memory.Kills()
    lacked_memory = False
    pid = _spawn(argv, env, cwd, output, folder)
    try:
        for fd in passed_fds:
            os.close(fd)
        _tell(control, "started", pid)
        _watch(control, wake, owner, pid, output, memory, kills, folder)
        if _has_ended(pid):
            lacked_memory = kills.are_recent()
        else:
            _signal(-pid, signal.SIGSTOP)  # or it could make shared memory that the look misses
            memory.look()
    finally:
        _signal(-pid, signal.SIGKILL)
        _signal(pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if output is not None:
            output.drain()
        _tell(control, "exited", code, output.tail if output else b"", lacked_memory and code != 0)
        _end_orphans()
        if stop is not None:
            _stop(control, stop, env, cwd, output)
        memory.remove()
        if folder is not None:
            leftovers.remove_folder(folder)


if __name__ == "__main__":
    main(int(sys.argv[1]))
    os._exit(0)
