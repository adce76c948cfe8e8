"""`podman run` under real rootless podman, and `Command(stop=...)`."""

import contextlib
import os
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from envpool_mgr import Command, ConfigError, Pool, PoolUnavailable
from envpool_mgr._backends.base import Launch
from envpool_mgr._backends.containers import ContainerRun
from envpool_mgr._backends.process import Log, is_frozen
from envpool_mgr.testing import FaultInjector
from tests.support import cli_process, is_alive, kill, script, slot_of, stub, until, until_replaced
from tests.support.engine import IMAGE

SERVER = [*stub.SERVER, "{port}", "/tmp"]


def contained(*flags, engine=("podman",), **options):
    return Command([*engine, "run", *flags, IMAGE, *SERVER], probe=stub.ask, cwd="/", **options)


def server_in(podman):
    [container] = podman.containers()
    return int(podman("inspect", "--format={{.State.Pid}}", container))


def keeper_of(pool):
    return psutil.Process(slot_of(pool).pid).ppid()


def oom_score_adj(pid):
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())


ENDS = {
    "its client is killed": lambda pool, server: kill(slot_of(pool).pid),
    "its server is killed": lambda pool, server: kill(server),
    "its keeper is killed": lambda pool, server: kill(keeper_of(pool)),
    "all of it is frozen": lambda pool, server: FaultInjector(pool).freeze(),
}


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--rm", "--name", "sim"], marks=pytest.mark.long)]
)
def test_a_container_goes_however_its_instance_ends(podman, make_pool, flags):
    pool = make_pool(contained(*flags), stop_timeout=0.1, probe_misses=1)
    pause = podman.pause_process()
    for generation, (name, end) in enumerate(ENDS.items(), 1):
        end(pool, server := server_in(podman))
        until_replaced(pool, generation=generation)
        assert (is_alive(server), len(podman.volumes())) == (False, 1), name
    pool.close()
    assert (podman.containers(), podman.volumes()) == ([], [])
    assert (podman.pause_process(), oom_score_adj(pause)) == (pause, oom_score_adj("self"))


@pytest.mark.long
def test_nothing_is_left_of_a_container_that_is_stopped_while_it_is_made(podman, tmp_path):
    backend, log = contained(), Log(tmp_path / "log", 2**20, "", print)
    storage = podman.home / "data/containers/storage"
    for _ in range(10):
        instance = backend.start(
            Launch(slot=0, generation=1, host="127.0.0.1", log=log, on_exit=id)
        )
        until(lambda: any(storage.glob("*-containers/*/userdata")))
        backend.stop(instance, 0)
        assert (podman.containers(), podman.volumes()) == ([], [])


def test_what_a_scripts_first_podman_command_makes_for_all_later_ones_stays(podman, make_pool):
    line = f"podman run --name sim {IMAGE} {shlex.join(SERVER)}"
    stop = "podman rm --force --volumes --ignore --time=0 sim"
    pool = make_pool(
        Command(["sh", "-c", line], stop=stop, probe=stub.ask, cwd="/"), probe_misses=1
    )
    pause, locks = podman.pause_process(), podman.locks.stat().st_ino
    FaultInjector(pool).freeze()
    until_replaced(pool)
    assert not is_frozen(pause)
    pool.close()
    assert (is_alive(pause), podman.locks.stat().st_ino) == (True, locks)
    assert podman.containers() == []


def test_an_ordinary_users_containers_go_when_the_owner_is_killed_and_their_own_stays(podman):
    source = f"""if True:
        import subprocess, sys, time
        from envpool_mgr import Command, HttpProbe, Pool

        argv = ["podman", "run", "{IMAGE}", sys.executable, "-Sm", "http.server", "-b", "{{host}}"]
        Pool(Command([*argv, "{{port}}"], probe=HttpProbe("/")), size=2).wait_ready(60)
        subprocess.run(["podman", "create", "{IMAGE}", "true"], check=True)
        time.sleep(100)
    """
    path = os.environ["PATH"].partition(":")[2]  # podman itself, with no change of user
    python = [*podman.user, f"PATH={path}", sys.executable]
    with cli_process(podman.home, "-c", source, program=python) as owner:
        own = owner.stdout.readline()[:12]
        keepers = [p for p in psutil.Process(owner.pid).children() if p.name() == "envpool-keeper"]
        pause = podman.pause_process()
        assert (len(keepers), len(podman.containers())) == (2, 3)
    until(lambda: not any(is_alive(each.pid) for each in keepers))
    assert (podman.containers(), len(podman.volumes()), is_alive(pause)) == ([own], 1, True)


def test_a_daemons_container_goes_too_and_is_first_when_memory_runs_out(podman, make_pool):
    with podman.daemon() as client:
        pool = make_pool(contained("--rm", engine=client), stop_timeout=0.1)
        server = server_in(podman)
        assert keeper_of(pool) not in [parent.pid for parent in psutil.Process(server).parents()]
        assert oom_score_adj(server) == 1000
        kill(slot_of(pool).pid)
        until_replaced(pool)
        assert not is_alive(server)
        pool.close()
    assert (podman.containers(), podman.volumes()) == ([], [])


def test_an_engine_that_does_not_work_fails_the_start_with_its_own_words(make_pool, tmp_path):
    with pytest.raises(PoolUnavailable, match=r"gave up(?s:.*)docker ps` .* No such file"):
        make_pool(contained(engine=[tmp_path / "docker"]))


@pytest.mark.parametrize(
    ("line", "engine"),
    [
        ("docker run image run", "docker"),
        ("sudo -n /usr/bin/podman container run image", "sudo -n /usr/bin/podman"),
        ("env A=1 docker -D --context rig run image", "env A=1 docker -D --context rig"),
        ("docker compose run sim", None),
        ("docker --debug compose run sim", None),
        ("docker -D exec sim run", None),
        ("ssh rig docker run image", None),
        ("docker", None),
    ],
)
def test_which_commands_run_a_container(line, engine):
    found = ContainerRun.parse(line.split())
    assert (found and " ".join(found.engine)) == engine


# It notes each run, and fails or hangs while a file of that name exists.
STOP = "echo $0 >> runs; while [ -e hangs ]; do sleep 0.05; done; [ ! -e fails ] || ! echo busy"


def with_stop(folder, **options):
    return stub.backend(folder, stop=["sh", "-c", STOP, "{port}"], cwd=folder, **options)


def runs(folder):
    with contextlib.suppress(FileNotFoundError):
        return (folder / "runs").read_text().split()
    return []


def test_the_keeper_runs_stop_when_the_owner_is_killed_and_tries_again(tmp_path):
    source = """
        import sys
        from envpool_mgr import Pool
        from tests.backends.test_containers import with_stop

        Pool(with_stop(sys.argv[1]), log_dir=sys.argv[1]).wait_ready()
        print("ready")
        sys.stdin.read()
    """
    (tmp_path / "fails").touch()
    with script(tmp_path, source, tmp_path) as owner:
        assert owner.stdout.readline() == "ready\n"
        [keeper] = psutil.Process(owner.pid).children()
    until(lambda: len(runs(tmp_path)) >= 2)
    (tmp_path / "fails").unlink()
    until(lambda: not is_alive(keeper.pid))


@pytest.mark.parametrize(
    ("trouble", "text"), [("fails", "exited with code 1: busy"), ("hangs", "took too long")]
)
def test_a_slot_does_not_start_until_its_stop_has_worked(
    make_pool, tmp_path, monkeypatch, trouble, text
):
    monkeypatch.setattr("envpool_mgr._backends.process._KILL_SECONDS", 0.2)
    pool = make_pool(with_stop(tmp_path, stop_seconds=1 if trouble == "hangs" else 30))
    (tmp_path / trouble).touch()
    kill(slot_of(pool).pid)
    until(lambda: len(runs(tmp_path)) >= 2 and text in slot_of(pool).last_failure)
    assert (slot_of(pool).state, slot_of(pool).generation) == ("stopping", 1)
    (tmp_path / trouble).unlink()
    until_replaced(pool)


@pytest.mark.parametrize("stop", ['"touch {port}"', '["touch", "{port}"]', '["touch {port}"]'])
def test_stop_in_a_pool_file(tmp_path, stop):
    command = f"{' '.join(stub.SERVER)} {{port}} {tmp_path}"
    text = f'[pools.sim]\ncommand = "{command}"\nprobe = "tcp"\nstop = {stop}\nstop_seconds = "1m"'
    (tmp_path / "pool.toml").write_text(text)
    with Pool.from_file(tmp_path / "pool.toml") as pool:
        pool.wait_ready(60)
        port = slot_of(pool).endpoint.port
    assert (tmp_path / str(port)).exists()


@pytest.mark.parametrize(("stop", "text"), [([], "stop is empty"), ("rm {prot}", "stop has")])
def test_a_wrong_stop_is_refused(stop, text):
    with pytest.raises(ConfigError, match=text):
        Command(os.devnull, probe=stub.ask, stop=stop)
