"""The actor that runs the pool, and a relay on each node.

It owns every other actor, and an instance cannot outlive its supervisor. So when it dies, all of
that goes, and the new one starts from nothing: no instance is shared, and none is leaked.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import pickle
import time
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from envpool_mgr import ConfigError, Incident, Pool, PoolStatus, PoolUnavailable, read_incidents
from envpool_mgr._for_adapters import PoolInfo, describe_error, info_of
from envpool_mgr.extend import Backend, Relay, Switchboard
from envpool_mgr_adapters._deadlines import ends_within
from envpool_mgr_adapters.ray._names import relay_address
from envpool_mgr_adapters.ray._needs import Needs
from envpool_mgr_adapters.ray._placed import Placed

logger = logging.getLogger("envpool_mgr.ray")

_LOOK_SECONDS = 1.0
_RELAY_START_SECONDS = 240.0
_OTHERS_SECONDS = 20.0


class Coordinator:
    def __init__(self, backend: bytes, options: bytes, needs: Needs) -> None:
        self._error: Exception | None = None
        self._relays: dict[str, Any] = {}
        self._ready: set[str] = set()
        self._problem = "it has not started"
        try:
            chosen, own = pickle.loads(options), pickle.loads(backend)
            is_placed = isinstance(own, Backend) and not own.attached
            self._pool = Pool(Placed(own, backend, needs) if is_placed else own, **chosen)
        except (ConfigError, TypeError) as error:
            self._error = error
        except Exception as error:
            self._error = ConfigError(f"Ray's workers cannot load it: {describe_error(error)}")
        else:
            self._lease_timeout = float(chosen.get("lease_timeout", 30.0))
            self._watcher = asyncio.ensure_future(self._watch_nodes())

    async def info(self, node: str) -> PoolInfo | Exception:
        """It waits for that node's relay. An error is returned, or Ray would wrap it."""
        began = time.monotonic()
        if self._error is not None:
            return self._error
        while (waited := time.monotonic() - began) < _RELAY_START_SECONDS:
            # The others too, within reason: an earlier pool of this name has marked them closed.
            if node in self._ready and (
                self._ready >= set(self._relays) or waited > _OTHERS_SECONDS
            ):
                return info_of(self._pool)
            await asyncio.sleep(0.05)
        return PoolUnavailable(f"Pool {self._pool.name!r} has no relay here: {self._problem}")

    async def journal(self) -> tuple[Path, list[Incident]] | Exception:
        if self._error is not None:
            return self._error
        try:
            return self._pool.log_dir, await asyncio.to_thread(read_incidents, self._pool.log_dir)
        except (ConfigError, OSError) as error:
            return error

    async def close(self) -> PoolStatus:
        """The caller logs the summary, since Ray may end this actor before it forwards a log."""
        logging.getLogger("envpool_mgr.summary").disabled = True
        self._watcher.cancel()
        await asyncio.to_thread(self._pool.close)
        closing = [asyncio.ensure_future(r.close.remote()) for r in self._relays.values()]
        if closing:
            await asyncio.wait(closing, timeout=10)
        return await asyncio.to_thread(self._pool.status)

    async def _watch_nodes(self) -> None:
        serving: dict[str, asyncio.Task[None]] = {}
        while True:
            with contextlib.suppress(ray.exceptions.RayError):  # the head may be restarting
                alive = [n["NodeID"] for n in await asyncio.to_thread(ray.nodes) if n["Alive"]]
                serving = {node: task for node, task in serving.items() if not task.done()}
                for node in set(alive) - set(serving):
                    serving[node] = asyncio.ensure_future(self._serve(node))
            await asyncio.sleep(_LOOK_SECONDS)

    async def _serve(self, node: str) -> None:
        address = relay_address(ray.get_runtime_context().get_session_name(), self._pool.name, node)
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        actor: Any = ray.remote(Relay).options(num_cpus=0, scheduling_strategy=there)
        relay = self._relays[node] = actor.remote(address, self._lease_timeout)
        loop, replies = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def send(packet: Any) -> None:
            loop.call_soon_threadsafe(replies.put_nowait, packet)

        switchboard, patience = Switchboard(self._pool, send), max(self._lease_timeout, 10.0)

        async def pull() -> None:
            await _reply_to(relay.start.remote(), _RELAY_START_SECONDS)
            self._ready.add(node)
            while True:
                switchboard.feed(await _reply_to(relay.pull.remote(1.0), patience))

        async def push() -> None:
            while True:
                packets = [await replies.get()]
                packets += [replies.get_nowait() for _ in range(replies.qsize())]
                await _reply_to(relay.push.remote(packets), patience)

        tasks = [asyncio.ensure_future(direction()) for direction in (pull, push)]
        [ended, *_], _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        self._problem = describe_error(ended.exception() or RuntimeError())
        logger.info("Pool %r lost its relay on node %s: %s", self._pool.name, node, self._problem)
        for task in tasks:
            task.cancel()
        self._ready.discard(node)
        ray.kill(self._relays.pop(node))
        switchboard.close()


async def _reply_to(call: Any, seconds: float) -> Any:
    if not await ends_within(reply := asyncio.ensure_future(call), seconds):
        raise TimeoutError(f"no answer within {seconds:g} s")
    return reply.result()
