"""Plays the bare env in a process of its own, so that its crash or hang cannot end the drill."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from envpool_mgr._backends.process import Log, Process
from envpool_mgr._cli.drill.traces import EPISODE_SECONDS, EPISODES, Trace, trace_of
from envpool_mgr._env.spec.old_gym import as_gymnasium
from envpool_mgr._pickling import dumps, loads

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main()"
_LOG_BYTES = 2**20


class BareEnvFailed(Exception):
    """Its text follows the words "the bare env"."""


def bare_trace(
    build: Callable[[], Any], seed: int, actions: list[list[Any]] | None, patience: float
) -> Trace:
    """It gets `patience` seconds beyond those that its episodes may take."""
    seconds = patience + EPISODES * EPISODE_SECONDS
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "order").write_bytes(dumps((build, seed, actions)))
        log = Log(folder / "log", _LOG_BYTES, "", lambda error: None)
        process = Process([sys.executable, "-c", _PROGRAM, name, *sys.path], log=log)
        try:
            ending = process.wait(seconds)
        finally:
            process.stop()
        if ending is None:
            raise BareEnvFailed(f"took over {seconds:g} s. Raise --recovery-timeout")
        if ending.code or not (folder / "trace").exists():
            last_line = ending.log_tail.strip().rpartition("\n")[2]
            raise BareEnvFailed(f"{ending}: {last_line}".rstrip(": ."))
        trace: Trace = loads((folder / "trace").read_bytes())
        return trace


def main() -> None:
    folder = Path(sys.argv[1])
    build, seed, actions = loads((folder / "order").read_bytes())
    with as_gymnasium(build()) as env:
        (folder / "trace").write_bytes(dumps(trace_of(env, seed, actions)))
