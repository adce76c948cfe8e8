"""The pool as its users see it."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import logging
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from envpool_mgr import _clock
from envpool_mgr._backends.attached import source_of
from envpool_mgr._backends.base import Backend
from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.fault_rules import dump_rule
from envpool_mgr._backends.probes import endpoint_function
from envpool_mgr._core.rules import IDLE_SECONDS, LONG_WAIT_SECONDS, WARN_EVERY_SECONDS, Rules
from envpool_mgr._errors import ConfigError, PoolUnavailable
from envpool_mgr._observe import summary
from envpool_mgr._observe.log_dir import DEFAULT_MAX_BYTES, LogDir, checked_path
from envpool_mgr._observe.status import PoolStatus, SlotStatus
from envpool_mgr._options import (
    DEFAULT_TIMEOUTS,
    MAX_SLOTS,
    RecycleLimits,
    count,
    optional,
    pool_name,
    seconds,
)
from envpool_mgr._pool import client, messages, registry
from envpool_mgr._pool.info import PoolInfo
from envpool_mgr._pool.lease import Lease
from envpool_mgr._pool.link import Unreachable, link_to
from envpool_mgr._pool.roster import Roster
from envpool_mgr._waiting import block

if TYPE_CHECKING:
    from envpool_mgr._observe.server import MetricsServer
    from envpool_mgr._pool.owner import Owner

logger = logging.getLogger("envpool_mgr.pool")

_BACKEND_DEFAULTS = {
    **DEFAULT_TIMEOUTS,
    "max_starting": 8,
    "recycle_episodes": None,
    "recycle_age": None,
    "recycle_memory": None,
    "recycle_slowdown": None,
}


class Pool:
    """Keeps `size` instances of a backend alive, and leases them out in order of asking.

    It starts them in the background at once. Pickled or forked, it becomes a handle to the same
    pool, which works anywhere on this machine and never closes the pool. Durations are seconds.

    Args:
        backend: How to start, probe and stop an instance.
        size: How many instances. 1 by default; for `Attached`, the number of addresses.
        max_size: Lets the pool grow from `size` up to this, to its leases plus its spares. It stops
            what it has not needed for three minutes. Without it, only `resize` changes the size.
        spares: With `max_size`, how many instances to keep beyond those that are needed. Default 1.
        capacity: How many leases an instance takes at a time.
        name: Names the pool in messages, log files and metrics.
        startup_timeout: Time to pass the first probe and `prepare`. Default 300.
        probe_interval: Time between probes of an instance that nobody has alone. Default 2.
        probe_timeout: Time for one probe. Default 2.
        probe_misses: How many missed probes in a row restart an instance.
        prepare: Called with the `Endpoint` of each new instance before it is offered. If it raises
            or returns False, that start has failed.
        max_starting: How many instances may boot at once. Default 8.
        backoff: Delay before the second restart in a row. It doubles each time, with jitter.
        max_backoff: The longest such delay.
        stop_timeout: Time between SIGTERM and SIGKILL for a healthy instance.
        lease_timeout: How long a frozen holder keeps its leases.
        max_waiters: How many requests may wait. Any more are refused at once.
        min_ready: Give up when fewer instances than this are up for `min_ready_grace`.
        min_ready_grace: See `min_ready`.
        recycle_episodes: Replace an instance, between episodes, after about so many of them.
        recycle_age: Likewise, after about this long.
        recycle_memory: Likewise, once its process tree holds so many bytes.
        recycle_slowdown: Likewise, once its steps take so many times as long as they did at first,
            unless a restart has proved to be no cure.
        log_dir: Where logs and the incident journal go. By default a temporary folder, which is
            kept only if something failed.
        log_max_bytes: The size at which a log or the journal is rotated. One older file is kept.

    Raises:
        ConfigError: An option is wrong.
    """

    _entry: registry.Entry | None
    _info: PoolInfo

    def __init__(
        self,
        backend: Backend,
        *,
        size: int | None = None,
        max_size: int | None = None,
        spares: int | None = None,
        capacity: int = 1,
        name: str = "pool",
        startup_timeout: float | None = None,
        probe_interval: float | None = None,
        probe_timeout: float | None = None,
        probe_misses: int = 3,
        prepare: Callable[[Endpoint], object] | None = None,
        max_starting: int | None = None,
        backoff: float = 0.5,
        max_backoff: float = 30.0,
        stop_timeout: float = 2.0,
        lease_timeout: float = 30.0,
        max_waiters: int = 10_000,
        min_ready: int = 0,
        min_ready_grace: float = 300.0,
        recycle_episodes: int | None = None,
        recycle_age: float | None = None,
        recycle_memory: int | None = None,
        recycle_slowdown: float | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        log_max_bytes: int = DEFAULT_MAX_BYTES,
    ) -> None:
        # Only an owner needs asyncio, and every env's process imports this module.
        from envpool_mgr._pool.owner import Owner

        chosen = _with_defaults(
            backend,
            startup_timeout=startup_timeout,
            probe_interval=probe_interval,
            probe_timeout=probe_timeout,
            max_starting=max_starting,
            recycle_episodes=recycle_episodes,
            recycle_age=recycle_age,
            recycle_memory=recycle_memory,
            recycle_slowdown=recycle_slowdown,
        )
        timeouts = {option: seconds(option, chosen[option]) for option in DEFAULT_TIMEOUTS}
        roster = None
        if (source := source_of(backend)) is not None:
            if size is not None or min_ready:
                raise ConfigError("size and min_ready need a fixed list of addresses.")
            size = (roster := Roster(name, source)).first_size
        size = count("size", (backend.size or 1) if size is None else size, most=MAX_SLOTS)
        max_size, spares = _checked_growth(backend, size, max_size, spares)
        rules = Rules(
            name=pool_name(name),
            size=size,
            max_size=max_size,
            spares=spares,
            idle_seconds=IDLE_SECONDS,
            capacity=count("capacity", capacity),
            attached=backend.attached,
            single_use=backend.single_use,
            prepares=prepare is not None,
            startup_timeout=timeouts["startup_timeout"],
            probe_interval=timeouts["probe_interval"],
            probe_timeout=timeouts["probe_timeout"],
            probe_misses=count("probe_misses", probe_misses),
            max_starting=count("max_starting", chosen["max_starting"]),
            backoff=seconds("backoff", backoff),
            max_backoff=seconds("max_backoff", max_backoff),
            lease_timeout=seconds("lease_timeout", lease_timeout),
            max_waiters=count("max_waiters", max_waiters),
            min_ready=count("min_ready", min_ready, least=0, most=max_size or size),
            min_ready_grace=seconds("min_ready_grace", min_ready_grace),
            recycle=RecycleLimits.checked(
                chosen["recycle_episodes"],
                chosen["recycle_age"],
                chosen["recycle_memory"],
                chosen["recycle_slowdown"],
            ),
        )
        _check_fit(backend, rules)
        prepare = None if prepare is None else endpoint_function("prepare", prepare)
        stop_timeout = seconds("stop_timeout", stop_timeout, zero=True)
        fault_on = dump_rule(backend.fault_on)
        logs = LogDir(
            name, checked_path(log_dir), count("log_max_bytes", log_max_bytes, least=4096)
        )

        owner = Owner(
            backend, rules, logs, prepare=prepare, stop_timeout=stop_timeout, roster=roster
        )
        info = PoolInfo(
            name=name,
            backend=backend.describe(),
            size=size,
            max_size=max_size or size,
            capacity=rules.capacity,
            address=owner.address,
            log_dir=str(logs.path),
            hostname=socket.gethostname(),
            owner_pid=owner.pid,
            attached=rules.attached,
            single_use=rules.single_use,
            recycles=bool(rules.recycle),
            timeouts=timeouts,
            fault_on=fault_on,
            may_overlap=backend._may_overlap and rules.capacity == 1,
            times_steps=rules.recycle.slowdown is not None,
            is_elastic=roster is not None,
            is_log_dir_temporary=log_dir is None,
        )
        self.__setstate__(info)
        self._owner: Owner | None = owner
        atexit.register(self.close)

    @staticmethod
    def from_file(path: str | os.PathLike[str], name: str | None = None, **options: Any) -> Pool:
        """Starts the pool of that name in a `pool.toml`, or its only one.

        `options` of the pool replace the file's. Raises `ConfigError`, which names file and key.
        """
        from envpool_mgr._config import read_pool

        described = read_pool(path, name, Pool)
        with described.blamed():
            return Pool(described.backend(), **{**described.options, **options})

    @staticmethod
    def connect(name: str) -> Pool:
        """A handle to the pool that you have published on this machine under `name`.

        Raises `PoolUnavailable` if there is none. If that pool ends, requests wait up to their
        time-out for the next one of that name.
        """
        with registry.turn():
            if (info := registry.look_up(name)) is not None:
                return handle_to(dataclasses.replace(info, follows_name=True))
            others = ", ".join(map(repr, registry.live_names())) or "none"
        raise PoolUnavailable(
            f"No pool named {name!r} is published by this user on this machine. Those that are: "
            f"{others}."
        )

    @staticmethod
    def shared(backend: Backend, *, name: str, **options: Any) -> Pool:
        """As `connect`, but if there is no such pool it starts one, and publishes it.

        However many processes call it at once, one owns the pool and the rest get handles.
        """
        with registry.turn():
            if (info := registry.look_up(name)) is not None:
                logger.info("Pool %r is already run by process %d.", name, info.owner_pid)
                return handle_to(info)
            pool = Pool(backend, name=name, **options)
            pool._entry = registry.Entry(pool._info)
            return pool

    def publish(self) -> None:
        """Lets your other processes on this machine `connect` by name, until `close`."""
        with registry.turn():
            other = registry.look_up(self.name)
            if other is None:
                self._entry = registry.Entry(self._info)
            elif other.address != self._info.address:
                raise ConfigError(
                    f"A pool named {self.name!r} is published already, by process "
                    f"{other.owner_pid}. Stop that one, or choose another name."
                )

    @property
    def name(self) -> str:
        return self._info.name

    @property
    def size(self) -> int:
        """How many slots it has now."""
        with contextlib.suppress(PoolUnavailable):
            return self.status().size
        return self._info.size

    @property
    def max_size(self) -> int:
        """How many slots it may have. Go by this to tell whether it has room."""
        with contextlib.suppress(PoolUnavailable):
            return self.status().max_size
        return self._info.max_size

    @property
    def capacity(self) -> int:
        return self._current().capacity

    @property
    def log_dir(self) -> Path:
        """The folder with each slot's log and the incident journal."""
        return Path(self._current().log_dir)

    def lease(self, *, timeout: float | None = None, holder: str | None = None) -> Lease:
        """Blocks until an instance is free, and leases it.

        `timeout` is 600 by default. `holder` names the caller in the status and in time-outs.
        Raises `PoolUnavailable` if the time runs out, or the pool has given up or is gone.
        """
        return Lease(block(client.acquire(self._info, self._timeout(timeout), holder)))

    def wait_ready(self, timeout: float | None = None) -> None:
        """Blocks until all undrained slots are ready. Raises `PoolUnavailable` as `lease` does."""
        timeout = self._timeout(timeout)
        started, warn_after = _clock.now(), LONG_WAIT_SECONDS
        while not self._is_ready(status := self._status_by(started + timeout)):
            waited = _clock.now() - started
            if status.ended is not None:
                raise PoolUnavailable(status.ended)
            if waited >= timeout:
                raise PoolUnavailable(
                    f"Pool {self.name!r} was not ready after {timeout:g} s {status.summary}"
                )
            if waited >= warn_after:
                warn_after += WARN_EVERY_SECONDS
                logger.warning(
                    "Pool %r is not ready after %.0f s %s", self.name, waited, status.summary
                )
            time.sleep(min(0.01 + waited / 50, 0.25, timeout - waited))

    def restart(self, slot: int, *, force: bool = False, timeout: float | None = None) -> None:
        """Replaces a slot's instance, or ends its `drain`, and blocks until the new one is ready.

        It waits for the holders' episodes to end, unless you `force` it. After `timeout` it raises
        `PoolUnavailable`, and the request still stands.
        """
        self._order(slot, False, force, timeout)

    def drain(self, slot: int, *, force: bool = False, timeout: float | None = None) -> None:
        """As `restart`, but the slot stays stopped until that is called."""
        self._order(slot, True, force, timeout)

    def resize(self, size: int, *, timeout: float | None = None) -> None:
        """Changes `size`, which for a pool with a `max_size` is the least that it keeps.

        It blocks until the new instances are ready, or the idle ones have stopped. A leased one
        stops later, once it is released. After `timeout` it raises `PoolUnavailable`, and the
        request still stands.
        """
        size, timeout = count("size", size, most=MAX_SLOTS), self._timeout(timeout)
        old = {slot.slot for slot in self.status().slots if not slot.surplus}
        block(client.resize(self._info, size))

        def is_changing(slot: SlotStatus) -> bool:
            if slot.surplus:
                return slot.state == "stopping"
            return slot.slot not in old and slot.state != "ready" and not slot.drained

        self._await_slots(is_changing, timeout)

    def status(self, *, history: bool = False) -> PoolStatus:
        """A snapshot; with `history`, of the slots' timelines and the latest incidents too.

        Raises `PoolUnavailable` on a handle whose pool is gone.
        """
        try:
            return block(client.status(self._info, history))
        except PoolUnavailable:
            if self._owner is None or self._owner.last_status is None:
                raise
            return self._owner.last_status

    def serve_metrics(
        self, port: int = 0, *, host: str = "127.0.0.1", token: str | None = None
    ) -> str:
        """Serves the Prometheus page until `close`, and returns its URL. The status page is at `/`.

        Port 0 picks a free one. It asks for `token`, which is `ENVPOOL_MGR_TOKEN` by default. A
        `host` beyond loopback needs one.
        """
        from envpool_mgr._observe.server import MetricsServer

        self._servers.append(MetricsServer(self.status, port=port, host=host, token=token))
        url = self._servers[-1].url
        client.remember(self._info, messages.PAGE_NOTE, url.removesuffix("metrics").encode())
        return url

    def close(self) -> None:
        """Ends every lease and instance, and blocks until they are gone.

        On a handle it leaves the pool running. It is called at exit too.
        """
        if self._entry is not None:
            self._entry.withdraw()
        while self._servers:
            self._servers.pop().close()
        try:
            block(client.flush(self._info))
        finally:
            if self._owner is not None and self._owner.pid == os.getpid():
                was_open = self._owner.last_status is None
                self._owner.close()
                if was_open and self._owner.last_status is not None:
                    summary.pool_closed(self._owner.last_status, self._info.address)
                atexit.unregister(self.close)

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getstate__(self) -> Any:
        return self._info

    def __setstate__(self, info: Any) -> None:
        self._info = info
        self._owner = None
        self._entry = None
        self._servers: list[MetricsServer] = []

    def __repr__(self) -> str:
        return f"<Pool {self.name!r} of {self._info.size}, owned by process {self._info.owner_pid}>"

    def _order(self, slot: int, drained: bool, force: bool, timeout: float | None) -> None:
        slot = count("slot", slot, least=0, most=len(self.status().slots) - 1)
        timeout = self._timeout(timeout)
        before = block(client.order(self._info, slot, drained, force)).slots[slot]

        def is_changing(now: SlotStatus) -> bool:
            is_new = now.generation > before.generation and now.state == "ready"
            is_done = now.state == "stopped" if drained or now.surplus else is_new
            return now.slot == slot and not is_done

        self._await_slots(is_changing, timeout)

    def _await_slots(self, is_changing: Callable[[SlotStatus], bool], timeout: float) -> None:
        deadline = _clock.now() + timeout
        while (status := self.status()).ended is None:
            if (slot := next(filter(is_changing, status.slots), None)) is None:
                return
            if _clock.now() >= deadline:
                held = f", and held by {', '.join(slot.holders)}" if slot.holders else ""
                why = slot.last_miss or (slot.state == "backoff" and slot.last_failure)
                raise PoolUnavailable(
                    f"Slot {slot.slot} of {self.name!r} is still {slot.state} after {timeout:g} s"
                    f"{held}{f': {why}' if why else ''}. The request stands."
                )
            time.sleep(0.02)
        raise PoolUnavailable(status.ended)

    def _is_ready(self, status: PoolStatus) -> bool:
        ready = sum(slot.state == "ready" and not slot.surplus for slot in status.slots)
        return ready >= max(status.desired, self._info.is_elastic)

    def _current(self) -> PoolInfo:
        if self._info.follows_name:
            with contextlib.suppress(PoolUnavailable):
                return link_to(self._info).info
        return self._info

    def _status_by(self, deadline: float) -> PoolStatus:
        while self._info.follows_name and _clock.now() < deadline:
            with contextlib.suppress(Unreachable):
                return self.status()
            time.sleep(0.1)
        return self.status()

    def _timeout(self, timeout: float | None) -> float:
        if timeout is None:
            return self._info.timeouts["acquire_timeout"]
        return seconds("timeout", timeout, zero=True)


def info_of(pool: Pool) -> PoolInfo:
    return pool._info


def owner_of(pool: Pool) -> Owner:
    if pool._owner is None:
        raise ConfigError(f"This is only a handle to pool {pool.name!r}.")
    return pool._owner


def handle_to(info: PoolInfo) -> Pool:
    pool = Pool.__new__(Pool)
    pool.__setstate__(info)
    return pool


def _with_defaults(backend: Backend, **given: Any) -> dict[str, Any]:
    if not isinstance(backend, Backend):
        raise ConfigError(f"backend must be a Command, Attached or other Backend; got {backend!r}.")
    for option in backend.defaults:
        if option not in _BACKEND_DEFAULTS:
            known = ", ".join(_BACKEND_DEFAULTS)
            raise ConfigError(f"A backend's defaults may name {known}; got {option!r}.")
    chosen = {option: value for option, value in given.items() if value is not None}
    return {**_BACKEND_DEFAULTS, **backend.defaults, **chosen}


def _checked_growth(
    backend: Backend, size: int, max_size: int | None, spares: int | None
) -> tuple[int | None, int]:
    spares = optional(count, "spares", spares, least=0, most=MAX_SLOTS)
    if max_size is None:
        if spares:
            raise ConfigError("spares needs max_size. In a pool of fixed size, add them to size.")
        return None, 0
    if backend.attached or backend.size is not None:
        raise ConfigError(
            "max_size needs servers that the pool launches. This backend has its own list of them."
        )
    if (max_size := count("max_size", max_size, most=MAX_SLOTS)) < size:
        raise ConfigError(f"max_size is {max_size}, which is less than size={size}.")
    return max_size, 1 if spares is None else spares


def _check_fit(backend: Backend, rules: Rules) -> None:
    if backend.size not in (None, rules.size):
        raise ConfigError(f"size is {rules.size}, but the backend has {backend.size} servers.")
    if rules.single_use and rules.capacity > 1:
        raise ConfigError(f"capacity must be 1 for a single-use backend; got {rules.capacity}.")
    if rules.attached and rules.recycle:
        raise ConfigError(
            "recycle_episodes, recycle_age, recycle_memory and recycle_slowdown need servers that "
            "the pool launches: it never restarts an attached one."
        )
