"""Seeded storms on a fake clock. One seed replays a whole failure."""

import contextlib
import itertools
import logging
import random

import pytest
from gymnasium.error import ResetNeeded

from envpool_mgr import FAULT_KEY, EnvPoolError
from envpool_mgr._env import bring_up
from envpool_mgr._env.deadlines import Deadline
from envpool_mgr._env.guard import Guard
from envpool_mgr._env.leased_env import TRANSITIONS, LeasedEnv
from envpool_mgr._env.process.worker import KILL_SECONDS
from envpool_mgr._env.setup import Call, Setup
from tests.guard.world import DESCRIPTION, MOVES, PROBE_TIMEOUT, Bug, Interrupted, World

ANY_CALL = ["slow", "late", "hang", "crash", "disconnect", "elsewhere", "bug", "raise", "other"]
FATES = {
    "step": [*ANY_CALL, "bad_data", "stalled", "unpicklable", "doubted", "dawdled", "now", "now"],
    "reset": [*ANY_CALL, "bad_data", "misfit", "unpicklable"],
    "apply": [fate for fate in ANY_CALL if fate not in ("bug", "raise", "other")],
    "lease": ["slow", "slow", "hang", "refused"],
    "launch": ["slow"],
    "probe": ["hang"],
    "end": ["hang"],
}


class Storm:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.trouble = rng.choice([0.05, 0.2, 0.5])
        self.resumes, is_auto = seed % 5 >= 3, seed % 3 == 2
        self.world = World(
            self.fate,
            seed=seed,
            pooled=rng.random() < 0.8,
            known=rng.choice([None, None, DESCRIPTION]),
            isolation=rng.choice(["process"] * 4 + ["none"]),
            penalty=rng.choice([None, lambda fault: -1 if fault.kind == "crash" else None]),
            recycle_episodes=rng.choice([None, 2]),
            fault_budget=None,
            resume=self.resumes,
            resume_timeout=5,
            standby=2 * (seed % 7 == 6),
            **(
                {"step_timeout": "auto", "max_step_timeout": 1, "reset_timeout": "auto"}
                if is_auto
                else {}
            ),
        )
        self.world.reporter.tally.counts.steps = 100  # so that a deadline is learned at once
        self.world.info.may_overlap = seed % 2 == 0
        self.numbers, self.history = itertools.count(), None
        # The last observation that the caller got, and what every episode must see.
        self.observation, self.orders, self.x = None, [], None

    def fate(self, what):
        if self.rng.random() >= self.trouble * (2 if what == "probe" else 1):
            return "ok"
        fate = self.rng.choice(FATES.get(what, ANY_CALL))
        is_command = what not in ("lease", "probe", "end")
        return "slow" if fate == "hang" and is_command and not self.world.is_isolated else fate

    def run(self):
        world, rng = self.world, self.rng
        while world.guard.envs.spaces.shown is None:
            self.attempt(lambda **how: world.run(world.guard.describe(), **how))
        for _ in range(rng.randrange(3)):
            self.attempt(self.call)
        for _ in range(30):
            self.attempt(rng.choice([self.step] * 5 + [self.reset] * 3 + [self.call, self.other]))

        self.trouble = 0
        world.sleep(100)
        self.reset()
        assert FAULT_KEY not in self.step()[4], "it does not recover"
        world.run(world.guard.close())
        assert world.guard.envs.env is None
        assert all(claim.outcome for claim in world.claims), "a lease is leaked"
        assert all(worker.is_freed for worker in world.workers), "a process is leaked"
        faults = sum(world.reporter.tally.counts.faults.values())
        assert len(world.reporter.incidents) == faults, "the journal lacks a fault"

    def attempt(self, request):
        world, rng = self.world, self.rng
        if world.claims and rng.random() < 0.15:
            claim = world.claims[-1]
            news = rng.choice([claim.reclaimed.set, lambda: claim.exit(rng.choice([0, -9, -9]))])
            world.at(rng.choice([0, 0.05, 0.5]), news)
        world.sleep(rng.choice([0, 0, 0.1, 30]))
        with contextlib.suppress(Bug, Interrupted, ResetNeeded, EnvPoolError):
            request(interrupt_at=rng.randrange(8) if rng.random() < 0.15 else None)
        assert not (env := world.guard.envs.env) or env.is_over or env.state in ("ready", "offered")

    def step(self, **how):
        world, action, began = self.world, next(self.numbers), self.world.time
        history, self.history = self.history, None  # it is unknown after an exception
        try:
            observation, reward, terminated, truncated, info = step = world.step(action, **how)
        finally:
            # Only an exception takes a diagnosis: a probe, the end of our client, and another.
            took = world.time - began
            diagnosis = 0.5 + world.plan.close_timeout + KILL_SECONDS + PROBE_TIMEOUT
            assert (
                took <= 1.06 + diagnosis + (5 + diagnosis) * self.resumes or not world.is_isolated
            ), "a step is late"
        if FAULT_KEY not in info:
            assert observation[2] == action, "an answer to another step, or an invented one"
            if observation[0] != self.observation[0]:
                assert self.resumes, "an episode goes on in another env"
                assert world.guard.last_fault.resumed
            assert not history or observation[3] == (*history, action), "a replay went wrong"
            self.history = history and observation[3]
        else:
            skipped = 2 * self.resumes  # after a resumed call, it is the replay's
            assert observation[skipped:] == self.observation[skipped:]
            assert world.reporter.tally.counts.faults[info[FAULT_KEY]]
            assert (reward, terminated, truncated) in ((0.0, False, True), (-1.0, True, False))
            if info[FAULT_KEY] in ("timeout", "bad_data", "stalled") and world.is_isolated:
                assert took <= 1.0 + 1e-9 or self.resumes, "a step is late"
        self.observation = observation
        return step

    def reset(self, **how):
        world, began = self.world, self.world.time
        seed = self.rng.choice([None, next(self.numbers)])
        self.history = None
        try:
            self.observation = world.reset(seed, **how)[0]
            self.history = self.observation[3]
        finally:
            # The last attempt may begin just before acquire_timeout, and each of its parts is slow.
            assert world.time - began < 20 + 2 * world.plan.import_timeout + 600, "a reset is late"
        assert seed is None or self.observation[2] == seed
        commands = world.workers[self.observation[0]].commands
        calls = [args[0].call if op == "apply" else (op, args) for op, args in commands]
        seen = [args[0] for op, args in calls if op == "call_method" and args[0] in self.orders]
        assert seen == self.orders, "an order is lost"
        settings = [args[1] for op, args in calls if op == "set_attr"]
        assert self.x is None or max(settings, default=-1) >= self.x, "a setting is lost"

    def call(self, **how):
        world, name = self.world, f"order {next(self.numbers)}"
        is_early, history, self.history = not world.guard.episodes.number, self.history, None
        try:
            answer = world.call(name, **how)
        finally:
            sent = [
                w
                for w in world.workers
                for op, a in w.commands
                if op == "call_method" and a[0] == name
            ]
            assert len(sent) <= 4 or self.resumes, "a method is called again and again"
            if any(change.method == name for change in world.guard.envs.setup.changes):
                self.orders.append(name)
        assert answer == name == self.orders[-1]
        self.history = history and (*history, name)
        in_the_way = [claim for claim in world.claims if not (claim.outcome or claim.is_offered)]
        assert not (is_early and in_the_way), "a lease is kept before the first episode"

    def other(self, **how):
        world, guard, number = self.world, self.world.guard, next(self.numbers)
        if (request := self.rng.choice(["get", "get", "set", "close", "drop"])) == "drop":
            guard.drop()
        elif request == "get":
            assert world.run(world.requests.ask(Call("get_attr", (number,))), **how) == (number,)
        elif request == "set":
            world.set("x", number, self.rng.random() < 0.5, **how)
            self.x = number
        else:
            world.run(guard.close(), **how)


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "envpool_mgr")


async def skipped(env, recording):
    env.take_on(recording)
    await env.call(Call("reset", (recording.seed, None, False)))


def moves_in(seeds):
    MOVES.clear()
    for seed in seeds:
        storm = Storm(seed)
        try:
            storm.run()
        except Exception as error:
            raise AssertionError(f"seed {seed}, at {storm.world.time:.2f} s: {error}") from error
    return MOVES


def test_no_storm_breaks_a_promise_and_together_they_make_every_move():
    legal = {(state, to) for state, allowed in TRANSITIONS.items() for to in allowed}
    assert moves_in(range(800)) == legal


@pytest.mark.parametrize(
    ("owner", "name", "broken", "complaint"),
    [
        (LeasedEnv, "_send", lambda self, call, _: self.worker.send(call), "after its loss"),
        (LeasedEnv, "_release", lambda self, *_: self.gone.set(), "two leases|leaked"),
        (Guard, "_invent_step", lambda self: ((0, 0, None), 0.0, 0, 1, {}), "an invented one"),
        (Deadline, "at", 1e5, "is late"),
        (bring_up, "_replay", skipped, "a replay went wrong"),
        (Setup, "since", lambda self, made: (), "an order is lost|a setting is lost"),
        (
            LeasedEnv,
            "settle",
            lambda self: vars(self).update(state="ready"),
            "at once|ended|from|twice",
        ),
    ],
)
def test_the_storms_notice_a_broken_guard(monkeypatch, owner, name, broken, complaint):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=complaint):
        moves_in(range(1000))
