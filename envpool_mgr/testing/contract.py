"""The tests that every backend must pass."""

from __future__ import annotations

import contextlib
import pickle
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import SkipTest

import psutil

from envpool_mgr._backends.base import Backend, Instance, Launch
from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.ports import is_listening
from envpool_mgr._backends.process import Log, process_tree
from envpool_mgr._errors import PoolUnavailable, describe_error
from envpool_mgr._pickling import dumps
from envpool_mgr._pool.pool import Pool
from envpool_mgr.testing.injector import FaultInjector


class BackendContract:
    """Subclass this in a pytest module, under a name that starts with `Test`.

    Supply `make_backend`, and `use` unless a TCP connection shows that a server works. An attached
    backend needs two running servers. Tests that need a local process skip without `Instance.pid`.
    """

    # The longest that an instance may take to start.
    timeout: float = 60.0

    def make_backend(self) -> Backend:
        raise NotImplementedError("A BackendContract needs make_backend().")

    def use(self, endpoint: Endpoint) -> None:
        """Does some real work as a client, and raises if that fails."""
        socket.create_connection((endpoint.host, endpoint.port), self.timeout).close()

    def test_slots_have_endpoints_of_their_own(self) -> None:
        with self._pool() as pool, pool.lease() as first, pool.lease() as second:
            ports = [{(e.host, p) for p in e.ports} for e in (first.endpoint, second.endpoint)]
            _require(not ports[0] & ports[1], f"two slots share a port: {ports}")
            self.use(first.endpoint)
            self.use(second.endpoint)

    def test_instances_work_lease_after_lease(self) -> None:
        with self._pool() as pool:
            for _ in range(pool.size + 1):
                with pool.lease() as lease:
                    self.use(lease.endpoint)

    def test_probes_do_no_harm(self) -> None:
        with self._started() as (backend, instance, exited):
            for _ in range(5):
                backend.probe(instance, self.timeout)
            _require(not exited.is_set(), "the instance ended while it was probed")
            self.use(instance.endpoint)

    def test_stop_leaves_nothing_and_may_be_repeated(self) -> None:
        with self._started() as (backend, instance, _):
            tree = process_tree(instance.pid) if instance.pid else []
            backend.stop(instance, 1.0)
            backend.stop(instance, 0.0)
            if backend.attached:
                self.use(instance.endpoint)  # it is not ours to end
                return
            _require_gone(tree)
            _require(not (tree and is_listening(instance.endpoint.port)), "its port is still open")
            _require(_probe_error(backend, instance) is not None, "a stopped instance passes")

    def test_stop_ends_a_frozen_instance(self) -> None:
        with self._started() as (backend, instance, _):
            tree = _local_tree(backend, instance.pid)
            for process in tree:
                process.send_signal(signal.SIGSTOP)
            backend.stop(instance, 0.0)
            _require_gone(tree)

    def test_an_exit_is_reported(self) -> None:
        with self._started() as (backend, instance, exited):
            _kill(_local_tree(backend, instance.pid))
            _require(exited.wait(self.timeout), "launch.on_exit was not called")

    def test_a_killed_instance_is_replaced(self) -> None:
        with self._pool() as pool, pool.lease() as lease:
            _local_tree(self.make_backend(), pool.status().slots[lease.slot].pid)
            FaultInjector(pool).kill(lease.slot)
            _require(lease.wait_lost(self.timeout), "the holder was not told")
            pool.wait_ready(self.timeout)
            with contextlib.ExitStack() as leases:
                for _ in range(pool.size):
                    self.use(leases.enter_context(pool.lease()).endpoint)

    def test_it_can_be_pickled(self) -> None:
        """Its `fault_on` goes to each holder, and on a cluster the backend goes to each node."""
        with self._started(pickle.loads(dumps(self.make_backend()))) as (
            _,
            instance,
            _,
        ):
            self.use(instance.endpoint)

    @contextlib.contextmanager
    def _pool(self) -> Iterator[Pool]:
        backend = self.make_backend()
        with (
            tempfile.TemporaryDirectory() as folder,
            Pool(backend, size=backend.size or 2, log_dir=folder) as pool,
        ):
            try:
                pool.wait_ready(self.timeout)
            except PoolUnavailable as error:
                raise AssertionError(str(error)) from None
            yield pool

    @contextlib.contextmanager
    def _started(
        self, backend: Backend | None = None
    ) -> Iterator[tuple[Backend, Instance, threading.Event]]:
        backend, exited = backend or self.make_backend(), threading.Event()
        with tempfile.TemporaryDirectory() as folder:
            log = Log(Path(folder, "instance.log"), 2**20, "", print)
            instance = backend.start(
                Launch(
                    slot=0, generation=1, host="127.0.0.1", log=log, on_exit=lambda _: exited.set()
                )
            )
            tree: list[psutil.Process] = []
            try:
                self._until_none(lambda: _probe_error(backend, instance), exited)
                tree = process_tree(instance.pid) if instance.pid and not backend.attached else []
                yield backend, instance, exited
            finally:
                backend.stop(instance, 0.0)
                _kill(tree)  # a backend that fails here must not leak into the next test

    def _until_none(self, problem: Callable[[], str | None], exited: threading.Event) -> None:
        deadline = time.monotonic() + self.timeout
        while (found := problem()) is not None:
            _require(not exited.wait(0.02), f"the instance ended before it was ready: {found}")
            _require(time.monotonic() < deadline, f"not ready in {self.timeout:g} s: {found}")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _require_gone(tree: list[psutil.Process]) -> None:
    left = []
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                left.append(process.pid)
    _require(not left, f"stop() returned while processes {left} were alive")


def _kill(tree: list[psutil.Process]) -> None:
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _probe_error(backend: Backend, instance: Instance) -> str | None:
    try:
        backend.probe(instance, 2.0)
    except Exception as error:
        return describe_error(error)
    return None


def _local_tree(backend: Backend, pid: int | None) -> list[psutil.Process]:
    if backend.attached or pid is None:
        raise SkipTest("this backend has no process of its own on this machine")
    return process_tree(pid)
