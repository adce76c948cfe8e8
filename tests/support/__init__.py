"""What the tests share. Nearly every env's process imports this, so it must load fast."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


class Marked:
    """Equals the info of an invented step for that kind of fault, whatever else it repeats."""

    def __init__(self, kind):
        self.kind = kind

    def __eq__(self, info):
        return info.get("envpool_fault") == self.kind

    def __repr__(self):
        return f"Marked({self.kind!r})"


def until(condition, *, timeout=30, what=None):
    """Waits for a true result of `condition`, and returns it."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, what() if what else "the condition never came true"
        time.sleep(0.01)
    return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def still_running(processes):
    """Their command lines, by process. That of `multiprocessing` lasts as long as we do."""
    lines = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE and process.is_running():
                lines[process] = " ".join(process.cmdline())
    return {process: line for process, line in lines.items() if "resource_tracker" not in line}


def freeze(pid):
    """SIGSTOP goes to one thread. Until that one has run, the others go on answering."""
    os.kill(pid, signal.SIGSTOP)
    with contextlib.suppress(psutil.NoSuchProcess):  # its pool has been quicker
        until(lambda: psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def slot_of(pool, index=0):
    return pool.status().slots[index]


def until_replaced(pool, index=0, generation=1):
    until(lambda: (s := slot_of(pool, index)).generation > generation and s.state == "ready")
    return slot_of(pool, index)


def users_environment(**variables):
    """Ours, with the test helpers importable and gRPC as a user has it."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    inherited = {k: v for k, v in os.environ.items() if k != "GRPC_ENABLE_FORK_SUPPORT"}
    return {**inherited, "PYTHONPATH": path, **variables}


@contextlib.contextmanager
def script(folder, source, *args, **popen):
    """Runs `source` as a user's script in `folder`, and kills it if it is still there after."""
    path = Path(folder, "user_script.py")
    path.write_text(textwrap.dedent(source))
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
        "env": users_environment(),
        **popen,
    }
    with subprocess.Popen([sys.executable, "-u", path, *map(str, args)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(folder, source, *args, timeout=100, **popen):
    with script(folder, source, *args, **popen) as process:
        output, _ = process.communicate(timeout=timeout)
    assert process.returncode == 0, output
    return output


def cli(folder, *args, status=0, program=None, **variables):
    """What a command prints, first to its output and then to its errors. It has no traceback."""
    argv = [*(program or [sys.executable, "-m", "envpool_mgr"]), *map(str, args)]
    env = users_environment(**variables)
    result = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    output = result.stdout + result.stderr
    assert status in (None, result.returncode), output
    assert "Traceback (most" not in result.stderr, output
    assert "\x1b" not in output
    return output


@contextlib.contextmanager
def cli_process(folder, *args, program=None, **variables):
    """A command that goes on running, until it is killed at the end."""
    argv = [*(program or [sys.executable, "-m", "envpool_mgr"]), *map(str, args)]
    options = {"cwd": folder, "env": users_environment(**variables), "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def work_for(seconds, note=None):
    """Like real work, it makes no progress while its process is stopped."""
    if note is not None:
        with open(note, "a") as file:
            file.write("started\n")
    for _ in range(round(seconds / 0.05)):
        time.sleep(0.05)


def noted_lines(path, count):
    until(lambda: path.exists() and len(path.read_text().splitlines()) >= count, timeout=60)
