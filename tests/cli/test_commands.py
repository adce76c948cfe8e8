"""What holds for every command."""

import json
import re
import shlex
import sys

import pytest
import typer
from typer.testing import CliRunner

from envpool_mgr import read_incidents
from envpool_mgr._cli import app
from tests.support import cli, cli_process, freeze, services, stub, until
from tests.support.pages import fetch

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_its_help_has_an_example(name):
    assert f"Example: envpool-mgr {name}" in CliRunner().invoke(app, [name, "--help"]).output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("serve", "`envpool-mgr init` writes one"),
        ("restart 0", "No pool of yours is running"),
        ("resize 2 --ray ray://127.0.0.1:10001", "--ray takes auto, or the HOST:PORT"),
        ("incidents nowhere", "nowhere does not exist"),
        ("evaluate --policy random", "Name an ENV"),
        ("evaluate CartPole-v1 --policy random --seeds many", "--seeds must look like"),
        ("evaluate CartPole-v1 --policy math:sqrt", "Error: TypeError"),
        ("evaluate tests.support.served:Buggy --policy random", "served.py, line"),
        ("evaluate CartPole-v1 --policy sys:exit", "The policy called sys.exit"),
        ("evaluate CartPole-v1 --policy random --output /dev/null", "need a regular file"),
        ("incidents .", "has no incidents.jsonl"),
        ("doctor --address nonsense", "not an address"),
    ],
)
def test_it_fails_with_a_message(tmp_path, command, message):
    assert message in cli(tmp_path, *command.split(), status=1)


def test_resize_says_what_is_left_to_do(make_pool):
    pool = make_pool()
    pool.publish()
    assert CliRunner().invoke(app, ["resize", "2"]).output == "Pool 'pool' has size 2.\n"
    with pool.lease(), pool.lease():
        assert "shrinks to 1 as leases" in CliRunner().invoke(app, ["resize", "1"]).output


def test_escape_codes_and_markup_from_a_server_stay_text(make_pool, tmp_path):
    pool, nasty = make_pool(), "\x1b[2J[red]\u202e"
    pool.publish()
    pool.lease().fail(nasty, restart=True)
    until(lambda: pool.status().slots[0].generation == 2 and read_incidents(pool.log_dir))
    for command in ("status", "incidents", "incidents --show 1"):
        assert r"\x1b[2J[red]\u202e" in cli(tmp_path, *command.split())


def test_status_says_why_a_slot_is_not_ready_and_when_serve_is_stopped(tmp_path):
    command = f"{sys.executable} -m http.server --bind {{host}} {{port}}"
    (tmp_path / "pool.toml").write_text(f'[pools.files]\ncommand = "{command}"\nprobe = "/nope"')
    with cli_process(tmp_path, "serve", TMPDIR=str(tmp_path)) as server:
        server.stdout.readline()
        until(lambda: "GET /nope gave status 404" in cli(tmp_path, "status"))
        freeze(server.pid)
        assert f"kill -CONT {server.pid}" in cli(tmp_path, "status", status=1)
    until(lambda: "has no log_dir" in cli(tmp_path, "incidents", status=None))


def test_serve_runs_several_pools_and_a_gateway(tmp_path):
    with services.running(tmp_path) as (replica, url):
        (tmp_path / "pool.toml").write_text(
            f'[pools.policy]\naddresses = "{url}"\nprobe = "/health"\ngateway = {{}}\n'
            f'[pools.broken]\ncommand = "false"\nprobe = "tcp"\nbackoff = "10ms"\n'
        )
        with cli_process(tmp_path, "serve") as server:
            gateway = next(line for line in server.stdout if "Gateway" in line).split()[-1]
            until(lambda: "gave up" in cli(tmp_path, "status", "--pool", "broken", status=None))
            assert json.loads(fetch(gateway))["pid"] == replica.pid
            assert "--pool: broken, policy" in cli(tmp_path, "drain", "0", status=1)


def test_the_drill_takes_a_users_own_config_and_env(tmp_path):
    command = shlex.join([*stub.SERVER, "{port}", "."])
    config = f'[pools.own]\ncommand = "{command}"\nprobe = "tests.support.stub:ask"\nsize = 2'
    (tmp_path / "own.toml").write_text(config)
    arguments = ["--config=own.toml", "--faults=2", "--step-timeout=1", "--reset-timeout=2"]
    output = cli(tmp_path, "drill", "tests.support.stub:Client", *arguments, TMPDIR=str(tmp_path))
    assert re.search(r"survived: +2", output)
    assert "Bare and guarded: the same in" in output
