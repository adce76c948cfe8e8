"""The real `ServicePool` and the real core on a fake clock. Servers and links are stand-ins."""

import asyncio
import contextlib
import itertools
import json
import random
import selectors
import sys
from collections import Counter
from types import SimpleNamespace

import aiohttp
from multidict import CIMultiDict

from envpool_mgr import Endpoint, InstanceLost, Pool, PoolUnavailable, ServicePool
from envpool_mgr._core import commands, events
from envpool_mgr._core.machine import Machine
from envpool_mgr._pool import client
from envpool_mgr._pool.holds import Holds
from envpool_mgr._services import connections, dispatcher, service_pool
from envpool_mgr._waiting import Signal
from tests.core.world import rules

FOREVER = 1e9


class FakeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        loop, self._now = self, 1.0

        class Skipping(selectors.DefaultSelector):
            def select(self, timeout=None):
                assert timeout is not None, "every task waits for another"
                loop._now += timeout + 1e-7
                return []

        super().__init__(Skipping())

    def time(self):
        return self._now

    def call_soon_threadsafe(self, callback, *args, context=None):
        return self.call_soon(callback, *args, context=context)


class Server:
    """Adds to the total of a session. A job's `do` is "kill", "hang", "wedge" or a status.

    Its `state` is "up", "dead" or "frozen"; or all its work gets "500", "401" or "hangs".
    """

    def __init__(self, world):
        self.world, self.state, self.totals = world, "up", Counter()
        self.died, self.workers = asyncio.Event(), asyncio.Semaphore(world.workers)
        self.probe_seconds = 0.0

    def die(self):
        self.state = "dead"
        self.died.set()

    async def work(self, job):
        self.world.runs[job.get("id")] += 1
        async with self.workers:
            await asyncio.sleep(job.get("seconds", 0.05))
        do = job.get("do")
        is_stuck = self.state in ("frozen", "hangs", "dead") or self.world.outage == "hangs"
        if is_stuck or do == "hang":
            await self.died.wait()
            return None
        if self.state in ("500", "401") or self.world.outage:
            return int(self.world.outage or self.state), {}
        if do == "kill":
            self.world.kill(self)
        if do == "wedge":
            self.state, do = "500", 500
        if isinstance(do, int):
            return do, {}
        if "session" in job:
            self.totals[job["session"]] += job["add"]
        total = self.totals.get(job.get("session"), job.get("add"))
        return 200, {"total": total, "time": job.get("tells_time") and self.world.now()}


class Network:
    """Stands in for aiohttp's session."""

    def __init__(self, world):
        self.world = world

    async def request(self, method, url, data, headers, allow_redirects):
        server = self.world.by_port[url.port]
        if server.state == "dead":
            raise aiohttp.ClientConnectionError("refused")
        connections.current_watch.get().connected = True
        # As real servers do, it works on after its client has left.
        work = asyncio.ensure_future(server.work(json.loads(data.decode())))
        died = asyncio.ensure_future(server.died.wait())
        try:
            await asyncio.wait([work, died], return_when=asyncio.FIRST_COMPLETED)
        finally:
            died.cancel()
        if server.state == "dead":
            raise aiohttp.ClientConnectionError("dropped")
        status, answer = work.result()
        body = json.dumps(answer).encode()
        content = SimpleNamespace(is_eof=lambda: True, total_bytes=1, read_nowait=lambda: body)
        headers = CIMultiDict({"Content-Length": str(len(body))})
        return SimpleNamespace(status=status, headers=headers, content=content, close=lambda: None)

    @contextlib.asynccontextmanager
    async def options(self, url, timeout, allow_redirects):
        if self.world.by_port[Endpoint.parse(url).port].state in ("dead", "frozen"):
            await asyncio.sleep(timeout.total)
            raise asyncio.TimeoutError
        yield

    async def close(self):
        pass


class Claim:
    """Stands in for the link to the pool."""

    is_reusable = is_overdue = False
    holder = "a test"

    def __init__(self, world, ticket):
        self.world, self.ticket, self.info, self.holds = world, ticket, world.info, world.holds
        self.answer, self.revoked = Signal(), Signal()

    @property
    def lost(self):
        return self.revoked.value

    async def just_died(self):
        return await self.revoked.within(0.05, self.world.now)

    async def passes_probe(self):
        return self.server.state not in ("dead", "frozen")

    async def is_stopped(self):
        return self.server.state == "frozen"

    def vouch(self):
        self.world.tell(events.Vouched(self.ticket))

    def set_awaited(self, is_awaited):
        self.world.tell(events.Awaited(self.ticket, is_awaited))

    def hand_back(self, outcome, detail=""):
        self.world.claims.pop(self.ticket, None)
        self.world.tell(events.Released(self.ticket, outcome, detail))


class World:
    """`run(main)` gives what `await main(services)` does.

    `outage` is what all work meets: a status, or "hangs".
    """

    def __init__(self, monkeypatch, *, workers=64, seed=0, **changes):
        self.loop, self.rng, self.workers, self.outage = FakeLoop(), random.Random(seed), workers, 0
        self.now, self.holds, self.runs = self.loop.time, Holds(), Counter()
        self.rules = rules(max_waiters=10_000, **changes)
        self.machine = Machine(self.rules, self.now(), self.rng)
        self.servers, self.by_port, self.claims, self._timer = {}, {}, {}, None
        self._numbers = itertools.count(1)
        self.info = SimpleNamespace(
            **{
                name: getattr(self.rules, name) for name in ("name", "size", "capacity", "attached")
            },
            max_size=self.rules.size,
            recycles=True,
            single_use=False,
            timeouts={"probe_timeout": 2.0, "acquire_timeout": 600.0},
        )
        for name, module in list(sys.modules.items()):
            if name.startswith("envpool_mgr._services.") and hasattr(module, "now"):
                monkeypatch.setattr(module, "now", self.now)
        for name in ("acquire", "accuse", "surviving", "order", "flush"):
            monkeypatch.setattr(client, name, getattr(self, name))
        monkeypatch.setattr(client, "report", lambda *args: None)
        monkeypatch.setattr(client, "holds", lambda info: self.holds)
        monkeypatch.setattr(dispatcher, "open_session", lambda verbatim: Network(self))
        monkeypatch.setattr(dispatcher, "random", self.rng)
        monkeypatch.setattr(service_pool, "info_of", lambda pool: self.info)

    def run(self, main, **options):
        async def whole():
            self.tell(events.Ticked())
            await asyncio.sleep(5)
            async with ServicePool(object.__new__(Pool), **options) as services:
                began = self.now()
                result = await asyncio.wait_for(main(services), 100_000)
                self.seconds = self.now() - began
                await asyncio.sleep(0.1)
                assert not self.machine.ledger.waiters
                return result

        try:
            return self.loop.run_until_complete(whole())
        finally:
            tasks = asyncio.all_tasks(self.loop)
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(
                asyncio.wait([*tasks, self.loop.create_task(asyncio.sleep(0))])
            )
            self.loop.close()

    def restarts(self, *reasons):
        slots = self.machine.slots
        return sum(
            n for s in slots for why, n in s.restarts.items() if why in reasons or not reasons
        )

    def kill(self, server):
        server.die()
        exited = events.Exited(*server.instance, "was killed by SIGKILL")
        self.loop.call_later(0.01, self.tell, exited)

    def tell(self, event):
        self.loop.call_soon(self._handle, event)

    async def acquire(self, info, timeout, holder, preference=None, **more):
        ticket = events.Ticket(1, next(self._numbers))
        claim = self.claims[ticket] = Claim(self, ticket)
        self.tell(events.Requested(ticket, holder, timeout, preference))
        try:
            await claim.answer.within(FOREVER, self.now)
        except BaseException:
            claim.hand_back("unused")
            raise
        if isinstance(answer := claim.answer.value, commands.Refuse):
            raise (InstanceLost if answer.exhausted else PoolUnavailable)(answer.message)
        return claim

    def accuse(self, info, accusation):
        self.tell(accusation)

    async def flush(self, info):
        await Signal().within(0.001, self.now)

    async def surviving(self, info, instances):
        await self.flush(info)
        return [
            SimpleNamespace(slot=slot.index, state=slot.state, holders=tuple(slot.leases))
            for slot in self.machine.slots
            if slot.instance in instances
        ]

    async def order(self, info, slot, drained, force):
        self.tell(events.Ordered(slot, drained, force))

    def _handle(self, event):
        for command in self.machine.handle(event, self.now()):
            claim = self.claims.get(getattr(command, "ticket", None))
            if isinstance(command, commands.Work):
                self._work(command)
            elif claim is None:
                continue
            elif isinstance(command, commands.Revoke):
                claim.revoked.set(command.detail)
            elif isinstance(command, commands.Overdue):
                claim.is_overdue = True
            elif isinstance(command, commands.Refuse):
                claim.answer.set(command)
            elif isinstance(command, commands.Grant):
                claim.server = server = self.servers[command.slot]
                claim.slot, claim.generation = claim.instance = command.slot, command.generation
                claim.endpoint, claim.is_trial = server.endpoint, command.is_trial
                claim.answer.set(command)
        if self._timer is not None:
            self._timer.cancel()
        if (due := self.machine.next_due()) is not None:
            self._timer = self.loop.call_at(due, self._handle, events.Ticked())

    def _work(self, work):
        server, seconds = self.servers.get(work.slot), 0.01
        answer = events.Succeeded(work.slot, work.number)
        if isinstance(work, commands.Start) and not (self.rules.attached and server):
            server = self.servers[work.slot] = Server(self)
            server.instance, seconds = (work.slot, work.generation), 1.0
            server.endpoint = Endpoint("127.0.0.1", 1024 + len(self.by_port))
            self.by_port[server.endpoint.port] = server
        elif isinstance(work, commands.Stop | commands.Kill) and not self.rules.attached:
            server.die()
        elif isinstance(work, commands.Probe):
            seconds += server.probe_seconds
            if server.state in ("dead", "frozen"):
                answer = events.Failed(work.slot, work.number, "no answer")
        self.loop.call_later(seconds, self._handle, answer)
