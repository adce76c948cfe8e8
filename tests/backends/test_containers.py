"""`Command(stop=...)`, against the stand-in engine."""

import os

import psutil
import pytest

from envpool_mgr import Command, ConfigError, Pool
from tests.support import is_alive, kill, script, slot_of, stub, until, until_replaced


def contained(folder, **options):
    argv = ["docker", "run", "--name", "sim-{port}", "image", *stub.SERVER, "{port}", folder]
    return Command(argv, probe=stub.ask, **{"stop": "docker rm -f sim-{port}", **options})


def keeper_of(pool):
    return psutil.Process(slot_of(pool).pid).ppid()


ENDS = {
    "its client is killed": lambda pool: kill(slot_of(pool).pid),
    "its server is killed": lambda pool: kill(stub.ask(slot_of(pool).endpoint)),
    "its keeper is killed": lambda pool: kill(keeper_of(pool)),
    "it is restarted": lambda pool: pool.restart(0),
}


@pytest.mark.parametrize("end", ENDS)
def test_a_container_goes_however_its_instance_ends(engine, make_pool, tmp_path, end):
    pool = make_pool(contained(tmp_path))
    server = stub.ask(slot_of(pool).endpoint)
    ENDS[end](pool)
    new = until_replaced(pool)
    assert not is_alive(server)
    assert list(engine.containers) == [f"sim-{new.endpoint.port}"]
    pool.close()
    assert not engine.containers


def test_without_stop_it_stays_and_there_is_a_warning(engine, make_pool, tmp_path, caplog):
    contained(tmp_path)
    Command(["echo", "docker", "run"], probe=stub.ask)
    assert not caplog.text
    Command("sudo /usr/bin/podman container run image", probe=stub.ask)
    make_pool(contained(tmp_path, stop=None, verify_listener=False)).close()
    assert len(engine.containers) == 1
    assert all(f"A killed `{name} run` leaves" in caplog.text for name in ("docker", "podman"))


def test_the_keeper_stops_it_when_the_owner_is_killed_and_tries_again(engine, tmp_path):
    source = """
        import sys
        from envpool_mgr import Pool
        from tests.backends.test_containers import contained

        Pool(contained(sys.argv[1]), size=2, log_dir=sys.argv[1]).wait_ready()
        print("ready")
        sys.stdin.read()
    """
    engine.trouble = "fails"
    with script(tmp_path, source, tmp_path) as owner:
        assert owner.stdout.readline() == "ready\n"
        keepers = psutil.Process(owner.pid).children()
        assert len(engine.containers) == 2
    until(lambda: len(engine.removals) >= 2)
    engine.trouble = None
    until(lambda: not engine.containers and not any(is_alive(each.pid) for each in keepers))


@pytest.mark.parametrize(
    ("trouble", "text"),
    [("fails", "exited with code 1: Error response from daemon"), ("hangs", "took too long")],
)
def test_a_slot_does_not_start_until_its_stop_has_worked(
    engine, make_pool, tmp_path, monkeypatch, trouble, text
):
    monkeypatch.setattr("envpool_mgr._backends.process._KILL_SECONDS", 0.2)
    pool = make_pool(contained(tmp_path, stop_seconds=1 if trouble == "hangs" else 30))
    engine.trouble = trouble
    kill(slot_of(pool).pid)
    until(lambda: len(engine.removals) >= 2 and text in slot_of(pool).last_failure)
    assert (slot_of(pool).state, len(engine.runs)) == ("stopping", 1)
    engine.trouble = None
    until_replaced(pool)
    assert len(engine.containers) == 1


@pytest.mark.parametrize(
    "stop",
    [
        '"docker rm -f sim-{port}"',
        '["docker", "rm", "-f", "sim-{port}"]',
        '["docker rm -f sim-{port}"]',
    ],
)
def test_stop_in_a_pool_file(engine, tmp_path, stop):
    command = f"docker run --name sim-{{port}} image {' '.join(stub.SERVER)} {{port}} {tmp_path}"
    text = f'[pools.sim]\ncommand = "{command}"\nprobe = "tcp"\nstop = {stop}\nstop_seconds = "1m"'
    (tmp_path / "pool.toml").write_text(text)
    with Pool.from_file(tmp_path / "pool.toml") as pool:
        pool.wait_ready(60)
    assert (len(engine.runs), engine.containers) == (1, {})


@pytest.mark.parametrize(("stop", "text"), [([], "stop is empty"), ("rm {prot}", "stop has")])
def test_a_wrong_stop_is_refused(stop, text):
    with pytest.raises(ConfigError, match=text):
        Command(os.devnull, probe=stub.ask, stop=stop)
