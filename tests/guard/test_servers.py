"""Servers that die at each first use, and those whose steps are timed."""

import pytest

from envpool_mgr import PoolUnavailable
from tests.guard.world import described, fates


def dying(times, *, output, boot=0.0):
    def fate(operation):
        if operation == "reset" and len(world.claims) <= times:
            world.at(boot, lambda claim=world.claims[-1]: claim.exit(1))
            return "hang"
        return "ok"

    world = described(fate, reset_timeout=10, acquire_timeout=600)
    world.output = output
    return world


@pytest.mark.parametrize("boot", [0.1, 6])
def test_servers_that_have_never_worked_are_given_up_in_about_twenty_seconds(boot):
    world = dying(1000, output="no such file", boot=boot)
    with pytest.raises(PoolUnavailable, match=r"first use(?s:.*)no such file"):
        world.reset()
    assert 10 <= world.time < 20
    assert all(claim.outcome for claim in world.claims)


@pytest.mark.parametrize(("times", "output"), [(4, "no such file"), (30, None)])
def test_bad_luck_and_an_outage_of_a_pool_that_has_worked_are_waited_out(times, output):
    (world := dying(times, output=output)).reset()
    assert len(world.claims) == times + 1


def test_the_pool_hears_how_long_steps_took_and_a_fault_in_asking_costs_nothing():
    world = described(fates(step_seconds="ok hang"))
    world.info.times_steps = True
    for _ in range(3):
        world.reset()
    assert (world.claims[0].step_seconds, len(world.claims)) == (0.25, 2)
