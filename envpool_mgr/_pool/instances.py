"""Runs the core's commands on a backend, each in a thread, and reports how they went."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from envpool_mgr import _clock
from envpool_mgr._backends.aliases import Destination, destinations
from envpool_mgr._backends.attached import Attached
from envpool_mgr._backends.base import Backend, Instance, Launch, StartFailed
from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.fault_rules import is_starved
from envpool_mgr._backends.keys import Keys, current_keys
from envpool_mgr._backends.probes import TcpProbe
from envpool_mgr._backends.process import Exit
from envpool_mgr._backends.stopped import has_stopped_process
from envpool_mgr._core import commands, events
from envpool_mgr._core.rules import Rules
from envpool_mgr._errors import ConfigError, describe_error, printable
from envpool_mgr._observe.log_dir import LogDir

# A thread cannot be cancelled, so a probe or hook that never returns must not be called for ever.
_MAX_STUCK_CALLS = 8
_MAX_STUCK_CALLS_IN_ALL = 1000
_START_WAIT_SECONDS = 10.0
_LONGEST_LINGER_SECONDS = 600.0


@dataclass
class Life:
    """One generation of a slot."""

    generation: int
    started_at: float = field(default_factory=time.time)
    instance: Instance | None = None
    exit: Exit | None = None
    start_returned: threading.Event = field(default_factory=threading.Event)
    has_passed: bool = False
    # The threads that probe it now.
    probing: set[int] = field(default_factory=set)
    # Of an attached server that has been let in.
    destinations: set[Destination] = field(default_factory=set)
    stopped: bool = False
    lingers_for: float = 0.0
    is_dismissed: threading.Event = field(default_factory=threading.Event)
    room: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_MAX_STUCK_CALLS))


class Instances:
    """`post` takes an event from any thread."""

    def __init__(
        self,
        backend: Backend,
        rules: Rules,
        log_dir: LogDir,
        post: Callable[[events.Event], None],
        *,
        prepare: Callable[[Endpoint], object] | None,
        stop_timeout: float,
        folder: str,
        endpoints: Mapping[int, Endpoint],
    ) -> None:
        self._backend = backend
        self._rules = rules
        self._log_dir = log_dir
        self._post = post
        self._prepare = prepare
        self.stop_timeout = stop_timeout
        self._folder, self._endpoints = folder, endpoints
        self.lives: dict[int, Life] = {}
        self._lingering: dict[int, Life] = {}
        self._room = threading.Semaphore(_MAX_STUCK_CALLS_IN_ALL)
        self._admitting = threading.Lock()
        self.keys = Keys()
        # Whether a slot's server must get no request now, so that only its port is tried.
        self.is_spared: Callable[[int], bool] = lambda slot: False

    def run(self, work: commands.Work) -> None:
        if isinstance(work, commands.Start):
            if work.slot not in self.lives:
                self._room.release()  # each slot has room for one call besides those that hang
            self.lives[work.slot] = Life(work.generation)
        life = self.lives[work.slot]

        def report(error: BaseException | None) -> None:
            if error is None:
                node = life.instance.node if life.instance else None
                self._post(events.Succeeded(work.slot, work.number, node))
            else:
                final = isinstance(error, StartFailed | ConfigError)
                detail = printable(str(error).rstrip(".")) if final else describe_error(error)
                misconfigured = isinstance(error, ConfigError)
                refused = isinstance(error, ConnectionRefusedError)
                late = isinstance(error, TimeoutError)
                self._post(
                    events.Failed(
                        work.slot, work.number, detail, final, misconfigured, refused, late
                    )
                )

        in_thread(lambda: self._do(work, life), report)

    def probe(self, slot: int, report: Callable[[bool], None]) -> None:
        """Probes outside the core's schedule. `report` may be called late, or never."""
        life = self.lives[slot]
        in_thread(lambda: self._probe(slot, life), lambda error: report(error is None))

    def is_frozen(self, slot: int) -> bool:
        """Whether a process of it is known to be stopped, so that it is not merely busy."""
        instance = self.lives[slot].instance
        pid = instance.pid if instance and not instance.node else None
        return bool(pid and has_stopped_process(pid))

    def linger(self, slot: int, generation: int, seconds: float) -> None:
        """Puts off the end of that instance, so that its holder can see if it still answers."""
        for life in (self.lives.get(slot), self._lingering.get(slot)):
            if life is not None and life.generation == generation:
                life.lingers_for = min(seconds, _LONGEST_LINGER_SECONDS)
                if not seconds:
                    life.is_dismissed.set()

    def measure(self) -> None:
        """Posts the memory of every instance. It blocks."""
        for slot, life in list(self.lives.items()):
            if life.instance is not None and not life.stopped:
                memory = self._backend.memory(life.instance)
                self._post(events.Measured(slot, life.generation, memory))

    def stop_leftovers(self) -> None:
        """Stops whatever still runs when the runtime ends without having done so. It blocks."""
        for life in [*self.lives.values(), *self._lingering.values()]:
            life.is_dismissed.set()
            if life.start_returned.is_set():
                with contextlib.suppress(TimeoutError):  # its keeper goes on trying
                    self._stop(life, 0.0)

    def _do(self, work: commands.Work, life: Life) -> None:
        match work:
            case commands.Start():
                self._start(work.slot, life)
            case commands.Probe():
                self._probe(work.slot, life, is_knock=isinstance(work, commands.Knock))
            case commands.Prepare():
                self._limited(life, self._run_hook)
            case commands.Stop():
                self._stop(life, self.stop_timeout)
            case commands.Kill():
                self._kill(work.slot, life)

    def _kill(self, slot: int, life: Life) -> None:
        """One that still lingers there ends first: it may be what the slot's last has failed on."""
        if (earlier := self._lingering.get(slot)) is not None:
            earlier.is_dismissed.set()
            self._stop(earlier, 0.0)
        if not life.lingers_for:
            return self._stop(life, 0.0)
        self._lingering[slot] = life

        def end() -> None:
            life.is_dismissed.wait(life.lingers_for)
            self._stop(life, 0.0)

        return in_thread(end, lambda error: None)

    def _start(self, slot: int, life: Life) -> None:
        def on_exit(ending: Exit) -> None:
            life.exit = ending
            code, tail = ending.code, ending.log_tail
            self._post(events.Exited(slot, life.generation, str(ending), code == 0, tail, code))

        log = self._log_dir.log(slot, life.generation)
        launch = Launch(
            slot=slot,
            generation=life.generation,
            host="127.0.0.1",
            log=log,
            on_exit=on_exit,
            folder=self._folder,
            endpoint=self._endpoints.get(slot),
        )
        try:
            life.instance = self._backend.start(launch)
        finally:
            life.start_returned.set()

    def _probe(self, slot: int, life: Life, *, is_knock: bool = False) -> None:
        probe = self._backend._knock if is_knock else self._backend.probe
        current_keys.set(self.keys)
        life.probing.add(threading.get_ident())
        try:
            probe = _try_port if self.is_spared(slot) else probe
            self._limited(life, lambda instance: self._run_probe(probe, instance))
        except OSError as error:
            if not (life.has_passed and is_starved(error)):
                raise
        finally:
            life.probing.discard(threading.get_ident())
        if not life.has_passed and isinstance(self._backend, Attached):
            self._refuse_alias(life)
        life.has_passed = True

    def _refuse_alias(self, life: Life) -> None:
        """That two names are one server may show only once it is up, or once they resolve."""
        assert life.instance is not None
        found = destinations(endpoint := life.instance.endpoint)
        with self._admitting:
            for slot, other in list(self.lives.items()):
                if other is not life and not other.stopped and found & other.destinations:
                    raise ConfigError(f"{endpoint.address} is the server that slot {slot} has")
            life.destinations = found

    def _run_probe(self, probe: Callable[[Instance, float], None], instance: Instance) -> None:
        stopped, timeout = _clock.stopped_seconds(), self._rules.probe_timeout
        try:
            probe(instance, timeout)
        except Exception:
            if _clock.stopped_seconds() - stopped < timeout / 2:
                raise
            # The probe's own time-out ran on while we were stopped, so its failure proves nothing.
            probe(instance, timeout)

    def _run_hook(self, instance: Instance) -> None:
        assert self._prepare is not None
        if self._prepare(instance.endpoint) is False:
            raise StartFailed("it returned False")

    def _limited(self, life: Life, call: Callable[[Instance], None]) -> None:
        if life.instance is None:
            raise ConnectionError("it has not started")
        with contextlib.ExitStack() as held:
            for room in (life.room, self._room):
                if not room.acquire(blocking=False):
                    raise StartFailed("too many probes or hooks hang: give them a time-out")
                held.callback(room.release)
            call(life.instance)

    def _stop(self, life: Life, grace: float) -> None:
        if not life.start_returned.wait(_START_WAIT_SECONDS):
            raise TimeoutError("the backend's start() has not returned")
        if life.instance is not None and not life.stopped:
            self._backend.stop(life.instance, grace)
        life.stopped = True


def _try_port(instance: Instance, timeout: float) -> None:
    TcpProbe().check(instance.endpoint, timeout)


def in_thread(call: Callable[[], None], report: Callable[[BaseException | None], None]) -> None:
    def target() -> None:
        try:
            call()
        except BaseException as error:
            report(error)
        else:
            report(None)

    try:
        threading.Thread(target=target, name="envpool-backend", daemon=True).start()
    except RuntimeError:
        # No thread can be had, as at interpreter exit. A stop must still happen.
        target()
