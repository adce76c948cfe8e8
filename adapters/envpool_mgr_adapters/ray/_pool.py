"""The pool on a Ray cluster, as its users see it. A holder never needs Ray itself."""

from __future__ import annotations

import atexit
import dataclasses
import logging
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from envpool_mgr import ConfigError, Pool, PoolUnavailable
from envpool_mgr._for_adapters import (
    PoolInfo,
    info_of,
    needs_extra,
    pickled,
    read_pool,
    sum_up_pool,
)
from envpool_mgr.extend import Backend
from envpool_mgr_adapters.ray._names import NAMESPACE, node_here, relay_address, short
from envpool_mgr_adapters.ray._needs import Needs

logger = logging.getLogger("envpool_mgr.ray")

_ANSWER_SECONDS = 300.0


class RayPool(Pool):
    """A `Pool` whose instances Ray places, and whose handles work on every node.

    Args:
        backend: As for `Pool`. It is pickled to each instance's node.
        name: Names it in the whole cluster, for `connect`.
        num_cpus: What Ray sets aside for each instance, as are `num_gpus` and `resources`.
        detached: It outlives this driver and `close`, until somebody calls `shutdown`.
        options: Those of `Pool`.

    Raises:
        ConfigError: An option is wrong, the name is taken, or Ray is not running.
    """

    # The process that may end the pool, and its coordinator.
    _owned: tuple[int, Any] | None

    def __init__(
        self,
        backend: Backend,
        *,
        name: str = "pool",
        num_cpus: float = 0,
        num_gpus: float = 0,
        resources: Mapping[str, float] | None = None,
        detached: bool = False,
        **options: Any,
    ) -> None:
        needs = Needs.checked(num_cpus, num_gpus, resources)
        order = pickled("backend", backend), pickled("prepare", {**options, "name": name}), needs
        ray = _running_ray()
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from envpool_mgr_adapters.ray._coordinator import Coordinator

        # Only a detached pool can outlive this node, so only its coordinator may restart elsewhere.
        node = ray.get_runtime_context().get_node_id()
        here = NodeAffinitySchedulingStrategy(node, soft=bool(detached))
        actor = ray.remote(Coordinator).options(
            name=f"pool {name}",
            namespace=NAMESPACE,
            lifetime="detached" if detached else None,
            num_cpus=0,
            # Ray ignores the soft affinity of an actor that asks for nothing.
            memory=2**20 if detached else None,
            max_restarts=-1,
            scheduling_strategy=here,
        )
        try:
            coordinator = actor.remote(*order)
        except ValueError:
            raise ConfigError(
                f"This cluster has a pool named {name!r} already. Use RayPool.connect({name!r}), "
                "or choose another name."
            ) from None
        try:
            self.__setstate__((None, _ask_for_info(coordinator, name)))
        except BaseException:
            ray.kill(coordinator)
            raise
        if not detached:
            self._owned = os.getpid(), coordinator
            atexit.register(self.close)
        if not backend.attached and (shortage := needs.shortage(info_of(self).max_size)):
            when = "" if needs.shortage(info_of(self).size) else " if it grows"
            logger.warning("Pool %r will wait for more nodes%s: %s.", name, when, shortage)

    @staticmethod
    def from_file(path: str | os.PathLike[str], name: str | None = None, **options: Any) -> RayPool:
        """As for `Pool`. Give what each instance needs as `options`."""
        described = read_pool(path, name, Pool)
        with described.blamed():
            return RayPool(described.backend(), **{**described.options, **options})

    @staticmethod
    def connect(name: str) -> RayPool:
        """A handle to the pool of that name. Raises `PoolUnavailable` if there is none."""
        pool = RayPool.__new__(RayPool)
        pool.__setstate__((None, _ask_for_info(coordinator_of(name), name)))
        return pool

    @staticmethod
    def shared(backend: Backend, *, name: str, **options: Any) -> RayPool:
        """As `connect`, but if there is no such pool it starts one."""
        try:
            return RayPool(backend, name=name, **options)
        except ConfigError as error:
            try:
                return RayPool.connect(name)
            except PoolUnavailable:
                raise error from None

    def close(self) -> None:
        """As for `Pool`. It leaves a detached pool running."""
        super().close()
        owned, self._owned = self._owned, None
        if owned is not None and owned[0] == os.getpid():
            atexit.unregister(self.close)
            if _cluster() == self._cluster:  # or it has ended with its Ray
                _shut_down(owned[1], self.name)

    def shutdown(self) -> None:
        """Ends the pool from any handle, even if it is detached."""
        self.close()
        try:
            _shut_down(coordinator_of(self.name), self.name)
        except PoolUnavailable:
            return

    def __getstate__(self) -> tuple[str | None, PoolInfo]:
        return self._cluster, info_of(self)

    def __setstate__(self, state: tuple[str | None, PoolInfo]) -> None:
        """With Ray it finds the pool by its name. Without, it is in a child of such a process."""
        cluster, info = state
        if (here := _cluster()) is not None:
            if cluster not in (None, here):
                info = _ask_for_info(coordinator_of(info.name), info.name)
            cluster, node = here, sys.modules["ray"].get_runtime_context().get_node_id()
        else:
            assert cluster is not None
            node = node_here(cluster, info.name, info.node or "")
        address = relay_address(cluster, info.name, node)
        super().__setstate__(dataclasses.replace(info, address=address, node=short(node)))
        self._cluster = cluster
        self._owned = None

    def __repr__(self) -> str:
        return f"<RayPool {self.name!r} of {info_of(self).size}>"


def _running_ray() -> Any:
    with needs_extra("ray"):
        import ray

    if not ray.is_initialized():
        raise ConfigError("RayPool needs a running Ray: call ray.init(...) first.")
    if ray.util.client.ray.is_connected():
        raise ConfigError("RayPool must be used on a node of the cluster, not through Ray Client.")
    return ray


def _cluster() -> str | None:
    ray = sys.modules.get("ray")
    is_running = ray is not None and ray.is_initialized()
    return ray.get_runtime_context().get_session_name() if ray and is_running else None


def coordinator_of(name: str) -> Any:
    ray = _running_ray()
    try:
        return ray.get_actor(f"pool {name}", NAMESPACE)
    except ValueError:
        names = ", ".join(map(repr, pool_names())) or "none"
        raise PoolUnavailable(
            f"This cluster has no pool named {name!r}. It has: {names}."
        ) from None


def pool_names() -> list[str]:
    actors = _running_ray().util.list_named_actors(all_namespaces=True)
    return sorted(a["name"].removeprefix("pool ") for a in actors if a["namespace"] == NAMESPACE)


def _ask_for_info(coordinator: Any, name: str) -> PoolInfo:
    node = _running_ray().get_runtime_context().get_node_id()
    info: PoolInfo = ask(coordinator, name, "info", node)
    return info


def ask(coordinator: Any, name: str, method: str, *args: Any) -> Any:
    ray = _running_ray()
    asked = getattr(coordinator, method).options(max_task_retries=3).remote(*args)
    try:
        answer = ray.get(asked, timeout=_ANSWER_SECONDS)
    except ray.exceptions.RayError as error:
        raise PoolUnavailable(
            f"The coordinator of pool {name!r} does not answer: {error}"
        ) from None
    if isinstance(answer, Exception):
        raise answer
    return answer


def _shut_down(coordinator: Any, name: str) -> None:
    ray = _running_ray()
    try:
        closing = coordinator.close.options(max_task_retries=3).remote()
        sum_up_pool(ray.get(closing, timeout=_ANSWER_SECONDS), name)
    except ray.exceptions.RayError as error:
        logger.warning("Pool %r did not close in good order: %s", name, error)
    ray.kill(coordinator)
    for _ in range(100):  # so that its name can be used again at once
        try:
            ray.get_actor(f"pool {name}", NAMESPACE)
        except ValueError:
            return
        time.sleep(0.05)
