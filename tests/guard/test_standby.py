"""Standbys, on a fake clock."""

import pytest

from envpool_mgr._env.setup import Carried, Setup
from envpool_mgr._env.spec.building import BuildOptions
from tests.guard.world import asked_of, described, fates


def slow_resets(operation):
    return "slow" if operation == "reset" else "ok"


def started(fate=slow_resets, standby=1, **options):
    world = described(fate, standby=standby, **options)
    world.reset(7)
    world.sleep(5)
    return world


def next_episode(world, rest=5):
    """Its env's number, its seed, and whether the reset was quick."""
    began = world.time
    (env, _, seed, _), *_ = world.reset()
    is_quick = world.time - began < 0.5
    world.sleep(rest)
    return env, seed, is_quick


def test_envs_take_turns_and_the_seeds_do_not_depend_on_who_was_ready():
    def episodes(room, rest):
        world = described(slow_resets, standby=1)
        world.room = room
        world.reset(7)
        world.sleep(rest)
        return list(zip(*(next_episode(world, rest) for _ in range(4)), strict=True))

    envs, seeds, quick = episodes(True, 5)
    assert (envs, quick, len(set(seeds))) == ((1, 0, 1, 0), (True,) * 4, 4)
    assert episodes(False, 5) == [(0,) * 4, seeds, (False,) * 4]
    assert episodes(True, 0)[1] == seeds


def test_a_fault_waits_for_no_new_env():
    world = started(fates(step="crash", build="ok ok slow"))
    world.step(0)
    assert next_episode(world)[::2] == (1, True)
    assert next_episode(world)[::2] == (2, True)


def test_a_seed_or_options_go_to_the_env_itself_and_a_seed_starts_the_run_again():
    world = started()
    first = next_episode(world)[1]
    assert world.reset(7)[0][::2] == (1, 7)
    assert world.reset(None, {"town": 3})[0][0] == 1
    world.sleep(5)
    assert next_episode(world) == (0, first, True)


def test_what_is_set_or_ordered_reaches_the_standby_once_and_a_read_costs_no_trade():
    world = started()
    world.set("level", 2)
    world.call("harder")
    assert next_episode(world)[::2] == (0, False)
    world.call("get masks")
    assert [next_episode(world)[::2] for _ in range(2)] == [(1, True), (0, True)]
    changes = [call for call in asked_of(world.workers[1]) if call[0] != "reset"]
    assert (changes, world.reporter.warnings) == (
        [("set_attr", "level"), ("call_method", "harder")],
        [],
    )


def test_a_standby_that_has_had_another_envs_orders_is_built_again():
    world = started()
    world.call("harder")
    next_episode(world)
    [place] = world.guard.standbys.places
    place.prepare(1, Setup(), lambda: BuildOptions())
    world.sleep(5)
    assert (place.env.worker.pid, world.workers[1].is_freed) == (2, True)


def test_a_standby_that_refuses_a_change_is_not_used():
    world = started()
    world.set("level", 2)
    world.fate = fates(apply="bug")
    assert [next_episode(world)[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("trouble", [None, "hand_over", "take_over"])
def test_what_is_carried_moves_with_the_trade(trouble):
    world = described(slow_resets, standby=1)
    world.room = False
    world.reset(7)
    world.room, world.workers[0].news["carried"] = True, Carried(b"level", b"old books")
    next_episode(world)
    world.workers[0].news["carried"] = Carried(b"level", b"new books")
    world.fate = fates(**{trouble: "crash"} if trouble else {})
    env = world.workers[next_episode(world)[0]]
    if trouble == "take_over":
        assert dict(env.commands)["take_over"] == ((b"level", b"new books"),)
    else:
        assert (env.pid, env.commands[-1]) == (1, ("take_over", ((None, b"new books"),)))


@pytest.mark.parametrize("cause", ["carried", "raise", "fail"])
def test_standbys_that_are_never_of_use_are_given_up(cause):
    world = started()
    for number in range(30):
        if cause == "carried":
            world.workers[0].news["carried"] = Carried(b"%d" % number, b"")
        else:
            world.fate = fates(reset="ok bug" if cause == "raise" else "ok crash")
            if number == 0:
                world.reset(1)  # so that the env resets itself, and the standby after it
                world.sleep(5)
                continue
        next_episode(world)
    assert cause in world.reporter.warnings[-1]
    assert sum(op == "reset" for worker in world.workers for op, _ in worker.commands) < 56
    assert sum(not worker.is_freed for worker in world.workers) == 1


@pytest.mark.parametrize("news", ["reclaimed", "revoked"])
def test_a_standby_gives_its_lease_up_at_once(news):
    world = started()
    assert world.claims[1].is_offered
    getattr(world.claims[1], news).set("why")
    world.sleep(0.3)
    assert (world.claims[1].outcome is not None) == (news == "reclaimed")
    assert next_episode(world)[::2] == (0, False)


def test_a_standby_that_hangs_holds_up_neither_a_reset_nor_the_end():
    world = started(reset_timeout=1000)
    world.fate = fates(reset="hang")
    next_episode(world)
    began = world.time
    assert next_episode(world, 0)[0] == 1
    world.run(world.guard.close())
    assert world.time - began < 6
    assert all(claim.outcome for claim in world.claims)
