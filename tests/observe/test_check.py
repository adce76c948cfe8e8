"""When a pool needs a person."""

import dataclasses
import time

from envpool_mgr._observe import trouble
from envpool_mgr._observe.incidents import Incident
from tests.support import cli, kill, slot_of, until


def test_the_check_is_silent_until_no_instance_can_be_started(make_pool, tmp_path):
    pool = make_pool(name="sim", backoff=0.05)
    pool.publish()
    assert cli(tmp_path, "status", "--check") == ""
    (tmp_path / "no-start").touch()
    kill(slot_of(pool).pid)
    until(lambda: trouble.needs_person(pool.status(history=True)))
    [line] = cli(tmp_path, "status", "--check", status=1).splitlines()
    assert line.startswith("Pool 'sim': No instance is ready. Slot 0 has been down for ")
    assert "code 3" in line
    assert "Its log ends: 'fatal: no such map'." in line
    pool.close()
    [line] = cli(tmp_path, "status", "--check", status=1).splitlines()
    assert line.startswith("No pool of yours is running")


def test_what_lasts_needs_a_person_and_what_will_pass_does_not(make_pool):
    healthy, now = make_pool(size=2).status(history=True), time.time()

    def concern(both=False, lately=0.0, failures=(), **changes):
        first, second = (dataclasses.replace(slot, **changes) for slot in healthy.slots)
        restart = {"pool": "pool", "event": "restart", "detail": "", "slot": 0}
        status = dataclasses.replace(
            healthy,
            slots=(first, second if both else healthy.slots[1]),
            loss=dataclasses.replace(healthy.loss, lately=lately),
            incidents=tuple(Incident(time=now - ago, kind=why, **restart) for ago, why in failures),
        )
        return trouble.needs_person(status)

    def down(seconds):
        timeline = ((now - 9999, "ready"), (now - seconds, "stopping"), (now - 1, "starting"))
        return {"state": "starting", "timeline": timeline}

    for passing in (
        {},
        {"both": True, **down(60)},
        down(500),
        {**down(9000), "state": "stopped", "drained": True},
        {**down(9000), "state": "stopped", "surplus": True},
        {"lately": 140},
        {"failures": [(1, "exited")] * 4 + [(1000, "exited"), (1, "recycled")]},
        {"idle_seconds": 1700, "holders": ("env 1",)},
    ):
        assert concern(**passing) is None, passing
    assert concern(both=True, **down(130)).startswith("No instance is ready.")
    assert concern(**down(660)) == "Slot 0 has been down for 11 min, and is starting."
    assert concern(lately=180) == "3 min of the last 10 min were lost."
    assert concern(failures=[(1, "exited")] * 5).startswith("Slot 0 has failed 5 times in 15 min.")
    assert concern(idle_seconds=1860, holders=("env 1",)) == (
        "Slot 0 is held by env 1, which has made no step for 31 min."
    )
