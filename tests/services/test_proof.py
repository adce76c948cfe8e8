"""Proof, or a loss: who is blamed for a failed call, on a fake clock."""

import asyncio
import contextlib
import logging
from collections import Counter

import pytest

from envpool_mgr import InstanceLost, PoisonInput, PoolUnavailable
from envpool_mgr._core.experiment import verdict
from envpool_mgr._services import Call, UnprovedReply, policy
from tests.services.simulation import World

LOST = None
GUILT = ["kill", "hang", 500, "wedge"]


@pytest.fixture
def world(monkeypatch, caplog):
    caplog.set_level(logging.ERROR)
    return lambda **options: World(monkeypatch, **options)


async def rollout(services, name, jobs, *, sticky=True, think=0.0, **options):
    """1 if each job has got its right total, 0 if the model has seen anything else, or `LOST`."""
    total = 0
    block = services._sticky(resume=True, resume_key=None, **options)
    try:
        async with block if sticky else contextlib.nullcontext(services) as server:
            for job in jobs:
                await asyncio.sleep(think)
                total = total + 1 if sticky else 1
                job = {"id": name, "add": 1, **({"session": name} if sticky else {}), **job}
                reply = await server._send(
                    Call("POST", "/run", json=job, idempotent=True, is_tool=True)
                )
                if isinstance(reply, UnprovedReply):
                    return LOST
                if not reply.ok or reply.json()["total"] != total:
                    return 0
    except PoisonInput:
        return 0
    except (InstanceLost, PoolUnavailable):
        return LOST
    return 1


def batch(services, *scripts, **options):
    each = (rollout(services, f"r{n}", jobs, **options) for n, jobs in enumerate(scripts))
    return asyncio.gather(*each)


@pytest.mark.parametrize("sticky", [True, False])
@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize("do", ["kill", "hang"])
def test_of_eight_on_one_server_the_guilty_one_is_found_alone(world, sticky, earlier, do):
    innocent, guilty = [{}] * earlier + [{"seconds": 1}], [{}] * earlier + [{"do": do}]
    rewards = world(size=1, capacity=8).run(
        lambda services: batch(services, guilty, *[innocent] * 7, sticky=sticky)
    )
    assert rewards == [0] + [1] * 7


@pytest.mark.parametrize("sticky", [True, False])
@pytest.mark.parametrize("size", [1, 2])
def test_calls_that_queue_past_their_time_out_are_not_scored(world, sticky, size):
    rewards = world(size=size, capacity=16, workers=1).run(
        lambda services: batch(services, *[[{"seconds": 1}]] * 16, sticky=sticky), timeout=4.5
    )
    assert 1 in rewards
    assert 0 not in rewards


@pytest.mark.parametrize("status", [500, 503])
@pytest.mark.parametrize(("sticky", "capacity"), [(True, 1), (True, 4), (False, 4)])
def test_an_outage_of_all_servers_is_waited_for(world, status, sticky, capacity):
    place = world(size=8 // capacity + 1, capacity=capacity)

    async def main(services):
        place.loop.call_later(1.5, setattr, place, "outage", status)
        place.loop.call_later(12, setattr, place, "outage", 0)
        return await batch(services, *[[{}] * 3] * 8, sticky=sticky, think=1)

    assert place.run(main) == [1] * 8


@pytest.mark.parametrize("rollouts", [2, 16])
@pytest.mark.parametrize("outage", [500, 503, "hangs"])
@pytest.mark.parametrize(("sticky", "capacity"), [(True, 1), (True, 4), (False, 4)])
def test_an_outage_from_the_first_call_is_not_scored(world, outage, sticky, capacity, rollouts):
    place = world(size=rollouts // capacity + 1, capacity=capacity)
    place.outage = outage
    rewards = place.run(lambda services: batch(services, *[[{}]] * rollouts, sticky=sticky))
    assert rewards == [LOST] * rollouts


@pytest.mark.parametrize("state", ["500", "401"])
def test_the_one_healthy_replica_of_three_answers_all(world, state):
    place = world(size=3, capacity=8, attached=True)

    async def main(services):
        place.servers[0].state = place.servers[1].state = state
        return await batch(services, *[[{}]] * 300, sticky=False)

    assert place.run(main) == [1] * 300


def test_what_every_judge_refuses_comes_back_at_once(world):
    place = world(size=2, capacity=8)

    async def main(services):
        jobs = [{"do": 422, "id": 422}, {"do": 401, "id": 401}]
        return [await services.post("/run", json=job, idempotent=True) for job in jobs]

    assert [reply.status for reply in place.run(main)] == [422, 401]
    assert (place.runs, place.restarts()) == ({422: 1, 401: 2}, 0)
    assert place.seconds < 1


@pytest.mark.parametrize("has_worked", [True, False])
@pytest.mark.parametrize(("sticky", "capacity"), [(True, 1), (True, 8), (False, 8)])
def test_a_wedged_pool_of_one_is_replaced(world, has_worked, sticky, capacity):
    place = world(size=1, capacity=capacity)

    async def main(services):
        if has_worked:
            await rollout(services, "first", [{}], sticky=sticky)
        place.servers[0].state = "500"
        return await batch(services, *[[{}, {}]] * 24, sticky=sticky)

    assert place.run(main) == [1] * 24


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("is_tool", [True, False])
def test_an_input_that_breaks_a_checker_for_good_fails_alone(world, size, is_tool):
    place = world(size=size, capacity=8)

    async def main(services):
        def check(**job):
            return services._send(Call("POST", "/run", json=job, idempotent=True, is_tool=is_tool))

        await check(add=1)
        for _ in range(2):
            with pytest.raises(PoisonInput):
                await check(do="wedge", id="bad")
        return [(await check(add=n)).json()["total"] for n in range(20)]

    assert place.run(main) == list(range(20))
    assert place.runs["bad"] <= 5
    assert {server.state for server in place.servers.values()} == {"up"}


@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize(
    ("sticky", "size", "capacity"), [(True, 1, 1), (True, 1, 4), (True, 3, 1), (False, 1, 4)]
)
def test_a_websites_503_reaches_the_model(world, earlier, sticky, size, capacity):
    place = world(size=size, capacity=capacity)
    jobs = [{}] * earlier + [{"do": 503}]
    assert place.run(lambda services: batch(services, jobs, sticky=sticky)) == [0]
    assert place.seconds < 15
    assert place.restarts("faulted") == 0


@pytest.mark.parametrize("is_guilty", [True, False])
def test_a_500_does_not_stall_a_batch_that_has_just_its_room(world, is_guilty):
    place = world(size=4)

    async def main(services):
        if not is_guilty:
            place.loop.call_later(1.5, setattr, place.servers[0], "state", "500")
        others = [asyncio.ensure_future(rollout(services, n, [{}], think=99)) for n in range(3)]
        place.machine.ledger._offers[0].move_to_end(place.machine.slots[0])
        reward = await rollout(services, "one", [{}, {"do": (is_guilty and 500) or None}], think=1)
        for other in others:
            other.cancel()
        return reward

    assert place.run(main) == (0 if is_guilty else 1)
    assert place.seconds < 15


def test_a_frozen_server_that_one_call_has_alone_is_found_by_its_process(world):
    place = world(size=1)

    async def main(services):
        place.loop.call_later(0.5, setattr, place.servers[0], "state", "frozen")
        return await rollout(services, "a", [{"seconds": 1}])

    assert place.run(main, timeout=600) == 1
    assert place.seconds < 8


@pytest.mark.parametrize("is_guilty", [True, False])
def test_a_block_keeps_its_instance_if_the_replay_differs(world, is_guilty):
    place = world(size=2)

    async def main(services):
        async with services.sticky(resume=True) as server:
            job = {"session": 1, "add": 1}
            await server.post("/run", json={**job, "tells_time": True})
            place.servers[server.slot].state = "up" if is_guilty else "500"
            failed = await server.post("/run", json={**job, "do": 500 if is_guilty else None})
            place.servers[server.slot].state = "up"
            total = (await server.post("/run", json=job)).json()["total"]
            return failed.status, isinstance(failed, UnprovedReply), total, server.moves

    assert place.run(main) == (500, not is_guilty, 2, 0)


@pytest.mark.parametrize("size", [1, 3])
def test_to_print_the_time_first_is_no_way_out(world, size):
    jobs = [{"tells_time": True}, {"do": "kill"}]
    assert world(size=size).run(lambda services: batch(services, jobs)) == [0]


@pytest.mark.parametrize("outlasts", [False, True])
def test_a_busy_model_server_runs_each_generation_once_and_keeps_nobody_waiting(world, outlasts):
    place = world(size=2, capacity=8, attached=True)

    async def main(services):
        async def generate(name, seconds):
            began, job = place.now(), {"id": name, "seconds": seconds}
            with contextlib.suppress(InstanceLost):
                await services.post("/v1/completions", json=job, idempotent=True)
            return place.now() - began

        for server in place.servers.values():
            server.probe_seconds = 4
        long = [asyncio.ensure_future(generate(n, 90 if outlasts else 50)) for n in range(2)]
        waits = []
        while not all(call.done() for call in long):
            await asyncio.sleep(7)
            waits.append(await generate("quick", 0.1))
        return waits

    assert max(place.run(main, timeout=60)) < 0.5
    assert (place.runs[0], place.runs[1]) == (1, 1)


# size, capacity, workers on each server, and whether a rollout is sticky
POOLS = [(8, 1, 1, True), (3, 8, 4, True), (3, 8, 1, False), (1, 8, 4, False)]


def storm(place, sticky, rollouts):
    """Counts of (the reward deserved, the reward given)."""
    rng, results, numbers = place.rng, Counter(), iter(range(rollouts))

    async def make_trouble():
        while True:
            await asyncio.sleep(rng.expovariate(1 / 20))
            server = rng.choice(list(place.servers.values()))
            trouble = rng.choice(["kill", "frozen", "500", "hangs", "outage"])
            if trouble == "outage":
                place.outage = rng.choice([500, 503])
                await asyncio.sleep(rng.uniform(0.5, 15))
                place.outage = 0
            elif server.state == "up" and trouble == "kill":
                place.kill(server)
            elif server.state == "up":
                server.state = trouble

    async def play(services):
        for number in numbers:
            jobs = [
                {"seconds": rng.choice([0.05, 0.05, 0.3, 1.5])} for _ in range(rng.randint(1, 3))
            ]
            if is_guilty := rng.random() < 0.04:
                jobs[-1]["do"] = rng.choice(GUILT)
            restarts = place.rules.capacity == 1
            reward = await rollout(
                services, number, jobs, sticky=sticky, think=1, restarts=restarts
            )
            results[0 if is_guilty else 1, reward] += 1

    async def main(services):
        trouble = asyncio.ensure_future(make_trouble())
        seats = place.rules.size * place.rules.capacity
        await asyncio.gather(*(play(services) for _ in range(seats)))
        trouble.cancel()

    place.run(main, timeout=6)
    return results


@pytest.mark.parametrize(("size", "capacity", "workers", "sticky"), POOLS)
def test_in_a_storm_none_is_scored_wrongly_and_few_are_lost(world, size, capacity, workers, sticky):
    results = storm(world(size=size, capacity=capacity, workers=workers), sticky, 500)
    assert results[1, 0] == results[0, 1] == 0, results
    assert results[1, LOST] < 0.02 * results[1, 1], results
    assert results[0, 0] > 2 * results[0, LOST], results


def test_the_storm_notices_a_verdict_that_needs_no_experiment(world, monkeypatch):
    def guess(findings):
        return "input" if len(findings) > 1 and findings[-1].symptom else verdict(findings)

    monkeypatch.setattr(policy, "verdict", guess)
    assert storm(world(size=3, capacity=8, workers=4), False, 300)[1, 0] > 0


def test_a_pin_follows_the_call_whose_instance_has_died(world):
    place = world(size=3, capacity=2)

    async def main(services):
        async def add(**job):
            job = {"session": "a", "add": 1, **job}
            return (await services.post("/run", json=job, idempotent=True, pin="a")).json()["total"]

        await add()
        [pinned] = [server for server in place.servers.values() if server.totals]
        place.loop.call_later(0.5, place.kill, pinned)
        return [await add(seconds=1), await add()]

    assert place.run(main) == [1, 2]
