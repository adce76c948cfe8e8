"""Makes any backend one whose instances Ray places, each under a supervisor on its node."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import pickle
import threading
from dataclasses import dataclass, field
from typing import Any

import ray

from envpool_mgr import ConfigError, Endpoint
from envpool_mgr._for_adapters import Log, describe_error, this_machine
from envpool_mgr.extend import Backend, Exit, Instance, Launch, StartFailed, dump_error, load_error
from envpool_mgr_adapters.ray._names import short
from envpool_mgr_adapters.ray._needs import Needs

logger = logging.getLogger("envpool_mgr.ray")

_WAIT_SECONDS = 60.0
_STOP_SECONDS = 15.0
_KEEP_SECONDS = 5.0
_LOST = Exit(-9, cause="was lost with its node or its supervisor")


class Supervisor:
    """One slot's actor. It keeps the slot's resources from one instance to the next."""

    def __init__(self, backend: bytes) -> None:
        self._pickled = backend
        self._instance: Instance | None = None

    def call(self, method: str, *args: Any) -> tuple[Any, bytes | None]:
        """The result, or the error with its own type, which Ray would wrap."""
        try:
            return getattr(self, f"_{method}")(*args), None
        except Exception as error:
            return None, dump_error(error)

    def _start(self, slot: int, generation: int, log: Log) -> Instance:
        self._backend: Backend = pickle.loads(self._pickled)
        self._endings: list[Exit] = []
        self._has_ended = threading.Event()

        def on_exit(
            ending: Exit, endings: Any = self._endings, ended: Any = self._has_ended
        ) -> None:
            endings.append(ending)
            ended.set()

        with contextlib.suppress(OSError):  # the keeper reports that
            log.path.parent.mkdir(parents=True, exist_ok=True)
        launch = Launch(
            slot=slot,
            generation=generation,
            host=ray.util.get_node_ip_address(),
            log=log,
            on_exit=on_exit,
            gpus=tuple(map(str, ray.get_gpu_ids())),
        )
        self._instance = own = self._backend.start(launch)
        node = short(ray.get_runtime_context().get_node_id())
        return Instance(
            endpoint=own.endpoint,
            pid=own.pid,
            log_path=own.log_path,
            node=node,
            machine=this_machine(),
        )

    def _wait(self, timeout: float) -> Exit | None:
        endings = self._endings
        return endings[0] if self._has_ended.wait(timeout) and endings else None

    def _probe(self, timeout: float) -> None:
        assert self._instance is not None
        self._backend.probe(self._instance, timeout)

    def _memory(self) -> int:
        return self._backend.memory(self._instance) if self._instance else 0

    def _stop(self, grace: float) -> None:
        if self._instance is not None:
            self._backend.stop(self._instance, grace)
            self._has_ended.set()
        self._instance = None


@dataclass(kw_only=True)
class _Remote(Instance):
    """Its other fields are filled in once Ray has placed it."""

    slot: int
    supervisor: Any
    error: Exception | None = None
    has_passed: bool = False
    is_stopped: bool = False
    has_settled: threading.Event = field(default_factory=threading.Event)


class Placed(Backend):
    def __init__(self, backend: Backend, pickled: bytes, needs: Needs) -> None:
        self.size, self.single_use = backend.size, backend.single_use
        self.fault_on, self.defaults = backend.fault_on, backend.defaults
        self._pickled, self._needs, self._description = pickled, needs, backend.describe()
        self._actor = ray.remote(Supervisor).options(
            **needs.as_options(), max_concurrency=16, scheduling_strategy="SPREAD"
        )
        self._stopped: dict[int, _Remote] = {}
        self._lock = threading.Lock()

    def start(self, launch: Launch) -> Instance:
        with self._lock:
            last = self._stopped.pop(launch.slot, None)
        supervisor = self._actor.remote(self._pickled) if last is None else last.supervisor
        instance = _Remote(endpoint=Endpoint("", 0), slot=launch.slot, supervisor=supervisor)
        threading.Thread(target=self._watch, args=(instance, launch), daemon=True).start()
        return instance

    def probe(self, instance: Instance, timeout: float) -> None:
        assert isinstance(instance, _Remote)
        if not instance.has_settled.wait(timeout / 2):
            free = f"{self._needs} to be free" if self._needs.amounts else "a worker"
            raise ConnectionError(self._needs.shortage(1) or f"Ray is waiting for {free}")
        if isinstance(instance.error, ConfigError):
            raise instance.error
        if instance.error is not None:
            raise StartFailed(describe_error(instance.error))
        _call(instance.supervisor, timeout + 1, "probe", timeout)
        instance.has_passed = True

    def stop(self, instance: Instance, grace: float) -> None:
        assert isinstance(instance, _Remote)
        if instance.is_stopped:
            return
        instance.is_stopped, error = True, None
        with contextlib.suppress(Exception):
            if instance.has_settled.is_set():
                asked = instance.supervisor.call.remote("stop", grace)
                _, error = asked.future().result(grace + _STOP_SECONDS)
            # If it has never passed, its node may be the trouble, so Ray chooses again.
            if instance.has_passed and error is None:
                self._keep_briefly(instance)
                return
        if error is not None:  # its supervisor lives, and says that something is left
            instance.is_stopped = False
            raise load_error(error, "on the instance's node")
        ray.kill(instance.supervisor)  # and its keeper then ends the instance

    def describe(self) -> str:
        return self._description

    def memory(self, instance: Instance) -> int:
        assert isinstance(instance, _Remote)
        with contextlib.suppress(Exception):
            if instance.has_settled.is_set():
                return int(_call(instance.supervisor, _STOP_SECONDS, "memory"))
        return 0

    def _keep_briefly(self, stopped: _Remote) -> None:
        """For the slot's next instance. If none comes, as after a drain, its resources go free."""

        def let_go() -> None:
            with self._lock:
                if self._stopped.get(stopped.slot) is stopped:
                    ray.kill(self._stopped.pop(stopped.slot).supervisor)

        self._stopped[stopped.slot] = stopped
        timer = threading.Timer(_KEEP_SECONDS, let_go)
        timer.daemon = True
        timer.start()

    def _watch(self, instance: _Remote, launch: Launch) -> None:
        """Each wait here ends when the instance is stopped, at `startup_timeout` if not before."""
        log = dataclasses.replace(launch.log, on_error=_complaint)
        try:
            own = _call(instance.supervisor, None, "start", launch.slot, launch.generation, log)
            vars(instance).update(vars(own))
        except Exception as error:
            instance.error = error
        instance.has_settled.set()
        while instance.error is None and not instance.is_stopped:
            try:
                ending = _call(instance.supervisor, None, "wait", _WAIT_SECONDS)
            except ray.exceptions.RayError:
                ending = _LOST
            if ending is not None:
                launch.on_exit(ending)
                return


def _complaint(problem: str) -> None:
    logger.warning("Cannot write an instance's log: %s", problem)


def _call(supervisor: Any, timeout: float | None, method: str, *args: Any) -> Any:
    # Not ray.get, which warns in an async actor even on a thread of our own.
    result, error = supervisor.call.remote(method, *args).future().result(timeout)
    if error is not None:
        raise load_error(error, "on the instance's node")
    return result
