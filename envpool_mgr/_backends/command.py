"""The backend for servers that the pool launches and owns."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import re
import secrets
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from envpool_mgr._backends import leftovers, placeholders
from envpool_mgr._backends.base import Backend, Instance, Launch, StartFailed
from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.ports import PortGroup, foreign_port
from envpool_mgr._backends.probes import as_probe
from envpool_mgr._backends.process import Process, StopCommand, stays_frozen
from envpool_mgr._errors import ConfigError
from envpool_mgr._options import count, optional, seconds

logger = logging.getLogger("envpool_mgr.pool")

_CONTAINER = re.compile(r"(?:sudo )?(docker|podman) (?:container )?run ")

Word = str | int | float | os.PathLike[str]


@dataclass(kw_only=True)
class _Launched(Instance):
    process: Process
    group: PortGroup
    folder: str
    # Runs a command as the instance's was run, with the same clean-up after it.
    run: Callable[..., Process]
    verified: bool = False


class Command(Backend):
    """Runs `argv` once a slot, with no shell. It must stay in the foreground.

    Args:
        argv: The command, as a list or as one string that is split as a shell would. In it and in
            the values of `env`, `{host}`, `{port}`, `{port+1}`, `{slot}`, `{gpu}` and `{tmp}` are
            filled in. The last is a folder of the instance's own, and by default its `TMPDIR`.
        probe: A `Probe`, or any function of the `Endpoint` that raises or returns False on failure.
        ports: How many ports in a row each instance needs.
        first_port: Fixes the ports: slot N gets `first_port + N * ports`.
        env: Variables to add to this process's own.
        cwd: The folder to run in.
        gpus: Device ids, or their number, dealt out over the slots in turn. An instance's device
            goes into `{gpu}`, or into `CUDA_VISIBLE_DEVICES` if nothing uses `{gpu}`.
        single_use: The server serves one client, so it is replaced after each lease.
        verify_listener: Refuse a port on which any other process listens. With `stop` it is off,
            since a daemon may listen for the command.
        stop: A command like `argv` that ends what a daemon runs for it, such as a container. It is
            run whenever an instance ends, until it exits with 0.
        stop_seconds: The time for each run of `stop`.
    """

    def __init__(
        self,
        argv: str | Sequence[Word],
        *,
        probe: Callable[[Endpoint], object],
        ports: int = 1,
        first_port: int | None = None,
        env: Mapping[str, Word] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        gpus: int | Sequence[int | str] | None = None,
        single_use: bool = False,
        verify_listener: bool = True,
        stop: str | Sequence[Word] | None = None,
        stop_seconds: float = 30.0,
    ) -> None:
        self._argv = _words("argv", argv)
        self._stop = [] if stop is None else _words("stop", stop)
        self._stop_seconds = seconds("stop_seconds", stop_seconds)
        self._probe = as_probe(probe)
        if self._probe.defaults:
            self.defaults = {**self._probe.defaults, **self.defaults}
        self._ports = count("ports", ports, most=100)
        self._first_port = optional(count, "first_port", first_port, most=65536 - self._ports)
        if not isinstance(env, Mapping | None):
            raise ConfigError(f"env must map names to values; got a {type(env).__name__}.")
        self._env = {str(name): _word("env", value) for name, value in (env or {}).items()}
        self._cwd = None if cwd is None else os.path.abspath(os.path.expanduser(cwd))
        if self._cwd is not None and not os.path.isdir(self._cwd):
            raise ConfigError(f"cwd must be a folder; got {self._cwd!r}.")
        self._gpus = _devices(gpus)
        self.single_use = single_use
        self._verify_listener = verify_listener and not self._stop

        known = self._values(Endpoint("", 0, self._ports), slot=0, folder="")
        for option, texts in (
            ("argv", self._argv),
            ("env", self._env.values()),
            ("stop", self._stop),
        ):
            for text in texts:
                placeholders.check(option, text, known)
        if self._gpus and not any("{gpu}" in text for text in (*self._argv, *self._env.values())):
            self._env.setdefault("CUDA_VISIBLE_DEVICES", "{gpu}")
        self._env.setdefault("TMPDIR", "{tmp}")
        engine = _CONTAINER.match(" ".join(map(os.path.basename, self._argv)))
        if engine and not self._stop:
            logger.warning(
                "A killed `%s run` leaves its container, with its port and its GPU. Add --name "
                'sim-{port}, and stop=["%s", "rm", "-f", "sim-{port}"].',
                engine[1],
                engine[1],
            )

    def start(self, launch: Launch) -> Instance:
        if self._first_port is None:
            group = PortGroup.anywhere(launch.host, self._ports)
        else:
            first = self._first_port + launch.slot * self._ports
            group = PortGroup(launch.host, first, self._ports)
        endpoint = Endpoint(launch.host, group.first, self._ports)
        # Its name is short, since the path of a socket in it must fit in 108 bytes.
        folder = os.path.join(launch.folder or tempfile.gettempdir(), f"tmp-{secrets.token_hex(4)}")
        known = self._values(endpoint, launch.slot, folder)
        if launch.gpus:
            known["gpu"] = ",".join(launch.gpus)
        added = {name: placeholders.fill(value, known) for name, value in self._env.items()}
        argv, stop = (
            [placeholders.fill(w, known) for w in each] for each in (self._argv, self._stop)
        )
        run = functools.partial(
            Process,
            env={"PYTHONUNBUFFERED": "1", **os.environ, **added},
            cwd=self._cwd,
            log=launch.log,
            stop=StopCommand(stop, self._stop_seconds) if stop else None,
            folder=folder,
        )
        try:
            process = run(argv, on_exit=launch.on_exit)
        except BaseException:
            group.release()
            raise
        return _Launched(
            endpoint=endpoint,
            pid=process.pid,
            log_path=launch.log.path,
            process=process,
            group=group,
            folder=folder,
            run=run,
            verified=not self._verify_listener,
        )

    def probe(self, instance: Instance, timeout: float) -> None:
        assert isinstance(instance, _Launched)
        if stays_frozen(instance.process.pid):
            raise ConnectionError(f"process {instance.pid} is frozen")
        # Before, so that we leave a stranger alone; after, in case it was a stranger who answered.
        self._refuse_strangers(instance)
        self._probe.check(instance.endpoint, timeout)
        self._refuse_strangers(instance)
        if (ending := instance.process.wait(0)) is not None:
            raise ConnectionError(f"process {instance.pid} {ending}")
        instance.verified = True

    def stop(self, instance: Instance, grace: float) -> None:
        assert isinstance(instance, _Launched)
        instance.process.stop(grace)
        if instance.process.stop_failure:  # its keeper was killed, or has given up
            instance.process = instance.run(["true"])
            instance.process.stop()
        if instance.process.stop_failure:
            raise TimeoutError(instance.process.stop_failure)
        leftovers.remove_folder(instance.folder)  # a keeper that was killed has not
        instance.group.release()

    def describe(self) -> str:
        # Folders differ from run to run, and a word may be a key.
        words = [os.path.basename(word) for word in self._argv[1:] if not os.path.isdir(word)]
        digest = hashlib.sha256(shlex.join(words).encode(errors="replace")).hexdigest()[:8]
        return f"{os.path.basename(self._argv[0])} {digest}"

    def _values(self, endpoint: Endpoint, slot: int, folder: str) -> dict[str, str]:
        gpu = self._gpus[slot % len(self._gpus)] if self._gpus else None
        return placeholders.values(endpoint.host, endpoint.ports, slot, gpu, folder)

    @staticmethod
    def _refuse_strangers(instance: _Launched) -> None:
        if instance.verified:
            return
        port = foreign_port(instance.endpoint.ports, instance.process.pid)
        if port is not None:
            raise StartFailed(
                f"a process that the command did not start listens on port {port} (if a daemon "
                "such as Docker's listens for it, set stop, or verify_listener=False)"
            )


def _words(option: str, argv: str | Sequence[Word]) -> list[str]:
    try:
        words = shlex.split(argv) if isinstance(argv, str) else [_word(option, w) for w in argv]
    except ConfigError:
        raise
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{option} must be a list of words or one string: {error}.") from None
    if not words:
        raise ConfigError(f"{option} is empty: name the program to run.")
    return [os.path.expanduser(words[0]), *words[1:]]


def _word(option: str, value: Word) -> str:
    if not isinstance(value, str | int | float | os.PathLike) or "\0" in str(value):
        raise ConfigError(f"{option} may hold text, numbers and paths; got {value!r}.")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _devices(gpus: int | Sequence[int | str] | None) -> list[str]:
    if gpus is None:
        return []
    if isinstance(gpus, int):
        return [str(device) for device in range(count("gpus", gpus))]
    if isinstance(gpus, str) or not isinstance(gpus, Sequence) or not gpus:
        raise ConfigError(f"gpus must be a list of device ids, or their number; got {gpus!r}.")
    return [str(device) for device in gpus]
