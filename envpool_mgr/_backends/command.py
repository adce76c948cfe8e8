"""The backend for servers that the pool launches and owns."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import secrets
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from envpool_mgr._backends import gpus as devices
from envpool_mgr._backends import leftovers, loopback, placeholders
from envpool_mgr._backends.base import Backend, Instance, Launch, StartFailed
from envpool_mgr._backends.containers import ContainerRun
from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.ports import PortGroup, foreign_port, listeners
from envpool_mgr._backends.probes import as_probe
from envpool_mgr._backends.process import Process, StopCommand, stays_frozen
from envpool_mgr._errors import ConfigError
from envpool_mgr._options import count, optional, seconds

logger = logging.getLogger("envpool_mgr.pool")

# SIGKILL can leave half a container, which has no label yet. On SIGTERM podman finishes it first.
_CREATION_SECONDS = 2.0

Word = str | int | float | os.PathLike[str]


@dataclass(kw_only=True)
class _Launched(Instance):
    process: Process
    group: PortGroup
    folder: str
    # Runs a command as the instance's was run, with the same clean-up after it.
    run: Callable[..., Process]
    # The ports on which nothing has been seen to listen so far.
    unopened: set[int]
    has_passed: bool = False


class Command(Backend):
    """Runs `argv` once a slot, with no shell. It must stay in the foreground.

    If the pool's host is loopback, other machines cannot reach its ports, whatever it binds.

    Args:
        argv: The command, as a list or as one string that is split as a shell would. In it and in
            the values of `env`, `{host}`, `{port}`, `{port+1}`, `{slot}`, `{gpu}` and `{tmp}` are
            filled in. The last is a folder of the instance's own, and by default its `TMPDIR`.
        probe: A `Probe`, or any function of the `Endpoint` that raises or returns False on failure.
        ports: How many ports in a row each instance needs.
        first_port: Fixes the ports, for others to attach to: slot N gets `first_port + N * ports`.
            They stay as open as the server makes them.
        env: Variables to add to this process's own.
        cwd: The folder to run in.
        gpus: Which of this job's devices, or how many, are dealt out over the slots in turn. An
            instance's goes into `{gpu}`, or into `CUDA_VISIBLE_DEVICES` if nothing uses `{gpu}`.
        single_use: The server serves one client, so it is replaced after each lease.
        verify_listener: Refuse a port on which any other process listens. With `stop` or a
            container it is off, since a daemon may listen for the command.
        stop: A command like `argv` that ends what a daemon runs for it. It is run whenever an
            instance ends, until it exits with 0. `docker run` and `podman run` need none.
        stop_seconds: The time for each run of `stop`.
    """

    _may_overlap = True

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
        self._gpus = devices.checked(gpus)
        if devices.visible():  # a driver that has none may be about to send us to a node that has
            self._devices()
        self.single_use = single_use
        self._verify_listener = (
            verify_listener and not self._stop and not ContainerRun.parse(self._argv)
        )
        self._has_warned = False

        gpu = "0" if self._gpus else None
        known = placeholders.values("", tuple(range(self._ports)), 0, gpu, "")
        for option, texts in (
            ("argv", self._argv),
            ("env", self._env.values()),
            ("stop", self._stop),
        ):
            for text in texts:
                placeholders.check(option, text, known)
        if self._gpus and not any("{gpu}" in text for text in (*self._argv, *self._env.values())):
            self._env.setdefault(devices.VARIABLE, "{gpu}")
        self._env.setdefault("TMPDIR", "{tmp}")
        has_own = any("{slot}" in text for text in (*self._argv, *self._env.values(), *self._stop))
        self._may_overlap &= not (has_own or self._gpus or self._first_port)

    def start(self, launch: Launch) -> Instance:
        if self._first_port is None:
            group = PortGroup.anywhere(launch.host, self._ports)
        else:
            first = self._first_port + launch.slot * self._ports
            group = PortGroup(launch.host, first, self._ports)
        try:
            return self._launch(launch, group)
        except BaseException:
            group.release()
            raise

    def probe(self, instance: Instance, timeout: float) -> None:
        assert isinstance(instance, _Launched)
        if stays_frozen(instance.process.pid):
            raise ConnectionError(f"process {instance.pid} is frozen")
        # Before, so that we leave a stranger alone; after, in case it was a stranger who answered.
        self._check_listeners(instance)
        self._probe.check(instance.endpoint, timeout)
        exposed = {} if instance.has_passed else self._check_listeners(instance)
        if (ending := instance.process.wait(0)) is not None:
            raise ConnectionError(f"process {instance.pid} {ending}")
        instance.has_passed = True
        if exposed and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Other machines can reach port %d of %s, and it is not kept to loopback (%s). "
                "If they should not, have it listen on {host}, or use a firewall.",
                min(exposed),
                os.path.basename(self._argv[0]),
                exposed[min(exposed)],
            )

    def stop(self, instance: Instance, grace: float) -> None:
        assert isinstance(instance, _Launched)
        if not instance.has_passed and ContainerRun.parse(self._argv):
            grace = max(grace, _CREATION_SECONDS)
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

    def _devices(self) -> list[str]:
        return devices.of_this_job(self._gpus)

    def _launch(self, launch: Launch, group: PortGroup) -> _Launched:
        endpoint, token = Endpoint(launch.host, group.first, self._ports), secrets.token_hex(4)
        # Its name is short, since the path of a socket in it must fit in 108 bytes.
        folder = os.path.join(launch.folder or tempfile.gettempdir(), f"tmp-{token}")
        fill = self._filler(launch, endpoint, folder)
        added = {name: fill(value) for name, value in self._env.items()}
        env = {"PYTHONUNBUFFERED": "1", **os.environ, **added}
        argv, stop = [*map(fill, self._argv)], [*map(fill, self._stop)]
        run = functools.partial(Process, env=env, cwd=self._cwd, log=launch.log, folder=folder)
        if not stop and (container := ContainerRun.parse(argv)):
            self._require_engine(run(container.find(token)), container)
            argv, stop = container.start(token), container.remove(token)
        if stop:
            run = functools.partial(run, stop=StopCommand(stop, self._stop_seconds))
        process = run(argv, on_exit=launch.on_exit)
        return _Launched(
            endpoint=endpoint,
            pid=process.pid,
            log_path=launch.log.path,
            process=process,
            group=group,
            folder=folder,
            run=run,
            unopened=set(endpoint.ports),
        )

    def _filler(self, launch: Launch, endpoint: Endpoint, folder: str) -> Callable[[str], str]:
        gpu = ",".join(launch.gpus)
        if not gpu and (own := self._devices()):
            gpu = own[launch.slot % len(own)]
        known = placeholders.values(launch.host, endpoint.ports, launch.slot, gpu, folder)
        # PyTorch's `cuda:N` counts among the visible devices. A container inherits no variable.
        inherited = {} if ContainerRun.parse(self._argv) else os.environ
        environ = {**inherited, **{k: placeholders.fill(v, known) for k, v in self._env.items()}}
        name = f"cuda:{devices.place_of(gpu, environ)}"
        return lambda text: placeholders.fill(text.replace("cuda:{gpu}", name), known)

    def _require_engine(self, listing: Process, container: ContainerRun) -> None:
        """An engine that is missing would fail each removal too, and the slot would never stop."""
        ending = listing.wait(self._stop_seconds)
        listing.stop()
        if ending is None or ending.code:
            how = f"{ending}: {ending.log_tail}" if ending else "took too long"
            raise StartFailed(f"`{shlex.join(container.engine)} ps` {how}")

    def _check_listeners(self, instance: _Launched) -> dict[int, str]:
        """Refuses a stranger's, and keeps ours to loopback. Returns the ports that stay open."""
        ports = instance.unopened if instance.has_passed else instance.endpoint.ports
        found = listeners(ports) if ports else []
        instance.unopened -= {listener.port for listener in found}
        is_due = self._verify_listener and not instance.has_passed
        if is_due and (port := foreign_port(found, instance.process.pid)):
            raise StartFailed(
                f"a process that the command did not start listens on port {port} (if a daemon "
                "listens for it, set stop, or verify_listener=False)"
            )
        if instance.endpoint.host not in ("127.0.0.1", "::1", "localhost"):
            return {}
        if self._first_port:
            return {each.port: "first_port is set" for each in found if not each.is_on_loopback}
        return loopback.confine(found, instance.process.pid)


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
