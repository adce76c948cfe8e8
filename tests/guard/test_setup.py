"""What a replacement is told, on a fake clock."""

import threading

import pytest

from envpool_mgr._env import setup
from envpool_mgr._env.setup import Call, Change, Effects, Setup, Write, attribute_change, changes_of
from tests.guard.world import Bug, asked_of, described, fates

ORDER = Effects(is_order=True)


def call(name, *args, effects=ORDER):
    return changes_of(Call("call_method", (name, args, {})), effects)


def writing(*names):
    return Effects(tuple(Write(0, name, b"") for name in names))


def kept(*changes):
    made = Setup()
    for each in changes:
        made = made.then(each)
    return [(c.method, *c.call.args[1]) if c.method else c.key for c in made.changes]


def test_the_last_write_wins_and_a_read_leaves_nothing():
    steps = [call("next_stage", effects=writing("stage")), call("masks", effects=Effects())]
    assert kept(*steps * 5000, [attribute_change("x", 1)]) == [(0, "stage"), "x"]


def test_orders_keep_their_order_and_a_setter_counts_once_for_its_arguments():
    calls = [call("set_weather", "rain"), call("spawn"), call("set_weather", "sun"), call("spawn")]
    assert kept(*calls, calls[0]) == [
        ("spawn",),
        ("set_weather", "sun"),
        ("spawn",),
        ("set_weather", "rain"),
    ]


def test_a_setter_of_one_value_that_stays_in_the_env_counts_once():
    calls = [call("set_level", level, effects=writing("level")) for level in range(5000)]
    assert kept(*calls)[-2:] == [("set_level", 4999), (0, "level")]
    assert len(kept(*calls)) == 3


def test_what_cannot_be_pickled_is_like_nothing_else():
    first, second = (call("set_lock", threading.Lock()) for _ in range(2))
    assert len(kept(first, second)) == 2
    assert Setup().then(first).since(tuple(second)) is None


def test_past_the_limit_on_orders_the_lease_is_kept_and_a_replacement_says_so(monkeypatch):
    monkeypatch.setattr(setup, "MOST_CALLS", 5)
    world = described(fates(step="crash"))
    for number in range(7):
        world.call("spawn")
        assert world.claims[0].is_offered == (number < 5)
    world.reset()
    world.step(0)
    world.reset()
    assert asked_of(world.workers[1]).count(("call_method", "spawn")) == 5
    assert "only the latest calls of spawn()" in world.reporter.warnings[0]


def test_an_order_finds_the_attributes_that_it_first_saw():
    world = described(fates(reset="crash"))
    world.set("level", 1)
    world.call("load")
    world.set("level", 2)
    world.set("level", 3)
    world.reset()
    applied = [args[0].call.args[:2] for op, args in world.workers[-1].commands if op == "apply"]
    assert applied == [("level", 1), ("load", ()), ("level", 3)]


@pytest.mark.parametrize("refusals", [1, 2])
def test_an_order_that_a_new_env_refuses_is_tried_again_after_a_reset(refusals):
    world = described(fates(step="crash crash", apply="ok bug ok " + "bug" * (refusals - 1)))
    world.reset()
    world.set("level", 1)
    world.call("load")
    world.step(0)
    world.reset()
    names = [name for name, _ in asked_of(world.workers[1])]
    assert names == ["set_attr", "call_method", "try_reset", "set_attr", "call_method", "reset"]
    assert ["load()" in warning for warning in world.reporter.warnings] == [True] * (refusals - 1)


def test_with_no_server_to_spare_an_early_write_waits_and_is_refused_once():
    world = described(fates(apply="bug bug"))
    world.room = False
    assert (world.set("level", -1), world.workers) == (True, [])
    with pytest.raises(Bug):
        world.reset()
    world.reset()
    assert world.guard.envs.setup.changes == ()


@pytest.mark.parametrize(("read", "envs"), [("ok", 2), ("bug", 3)])
def test_no_episode_runs_on_an_env_that_was_reset_for_a_read(read, envs):
    world = described(fates(step="crash", call_method=read))
    world.reset()
    world.step(0)
    assert world.call("get masks") == "get masks"
    assert world.reset()[0][0] == envs - 1
    assert "try_reset" not in dict(world.workers[-1].commands)


def test_a_method_that_meets_a_fault_is_answered_by_the_replacement_and_the_next_step_tells():
    world = described(fates(call_method="crash"))
    world.reset()
    assert world.call("get masks") == "get masks"
    assert world.step(0)[4] == {"envpool_fault": "crash"}


def test_a_change_from_another_run_reaches_the_running_env_or_the_next():
    world = described(fates(apply="ok bug"))
    world.run(world.requests.adopt(attribute_change("x", 1)))
    world.reset(1)
    world.run(world.requests.adopt(Change(Call("write", (0, "y", b"")))))
    assert asked_of(world.workers[0]) == [("set_attr", "x"), ("reset", 1), ("write", 0)]


def test_an_argument_that_a_method_has_filled_comes_back():
    world, screen = described(), [0]
    world.run(world.requests.call_method("get screen", (screen,), {}))
    assert screen == [1]


def test_what_a_new_env_has_not_set_yet_is_read_after_a_reset():
    world = described(fates(step="crash"))
    world.reset()
    world.step(0)
    assert world.run(world.requests.ask(Call("get_attr", ("state",)))).value is not None


def test_an_option_that_a_reset_has_stored_is_part_of_the_setup():
    world = described()
    world.reset()
    world.workers[0].news["kept_options"] = [Write(0, "level", b"4")]
    world.reset(options={"level": 4})
    assert [change.key for change in world.guard.envs.setup.changes] == [(0, "level")]
