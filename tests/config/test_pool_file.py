"""`pool.toml`, as people save and type it."""

import re
import shlex
import sys
from importlib import resources
from pathlib import Path

import pytest

from envpool_mgr import Attached, ConfigError, Pool
from envpool_mgr._config import read_pools
from tests.support import stub

CLEAN = (Path(__file__).parent / "data/pool-v1.toml").read_text()


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def read(text):
        (tmp_path / "pool.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        found = {}
        for config in read_pools("~/pool.toml", Pool):
            with config.blamed():
                backend = config.backend()
            own = backend.endpoints if isinstance(backend, Attached) else backend._argv
            found[config.name] = own, config.options, config.metrics, config.gateway
        return found

    return read


def test_format_1_reads_whole(read, tmp_path):
    pools = read(CLEAN)
    assert pools["sim"][0] == [f"{tmp_path}/sim", "--port", "{port}", "--map", "Town 3"]
    assert pools["sim"][1] == {
        "name": "sim",
        "size": 2,
        "startup_timeout": 90,
        "recycle_memory": 8 * 10**9,
        "log_dir": tmp_path / "logs",
    }
    assert [endpoint.port for endpoint in pools["policy"][0]] == [8001, 8002]
    assert pools["policy"][2:] == ({"port": 9400}, {"port": 8000, "timeout": 120})


COMMAND = "\"./sim --port {port} --map 'Town 3'\""
AS_WRITTEN = {
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "pasted": CLEAN.replace(" = ", "\xa0=\xa0"),
    "no version": CLEAN.replace("version = 1", ""),
    "seconds": CLEAN.replace("= 90", '= "90s"').replace("= 120", '= "120"'),
    "minutes": CLEAN.replace("= 90", '= "1.5 min"').replace("= 120", '= "2m"'),
    "gigabytes": CLEAN.replace("8_000_000_000", '"8 GB"'),
    "exponent": CLEAN.replace("8_000_000_000", "8e9"),
    "list": CLEAN.replace(COMMAND, '["./sim", "--port", "{port}", "--map", "Town 3"]'),
    "string in a list": CLEAN.replace(COMMAND, f"[{COMMAND}]"),
    "scheme": CLEAN.replace('"127.0.0.1:8001"', '"http://127.0.0.1:8001/"'),
    "slash": CLEAN.replace(':8002"', ':8002/"'),
    "one string of addresses": CLEAN.replace('["127', '"127')
    .replace('", "', ", ")
    .replace('"]', '"'),
    "home": CLEAN.replace("./sim", "~/sim").replace('"logs"', '"~/logs"'),
}


@pytest.mark.parametrize("form", AS_WRITTEN)
def test_a_file_as_people_write_it_reads_as_a_clean_one(read, form):
    assert read(AS_WRITTEN[form]) == read(CLEAN)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("size", "szie", "[pools.sim]: There is no key 'szie'. The nearest is 'size'."),
        ("startup_timeout", "startup-timeout", "The nearest is 'startup_timeout'"),
        ("command", "comand", "The nearest is 'command'"),
        ("command", "argv", "The nearest is 'command'"),
        ("addresses", "adresses", "The nearest is 'addresses'"),
        ("command", "cmd", "The nearest is 'command'"),
        ("size", "replicas", "The nearest is 'size'"),
        ("command", "taget", "The nearest is 'target'"),
        ("startup_timeout", "step_timeout", "It is an option of the env"),
        ("./sim", "MAP=a/b ./sim", "no shell"),
        ("'Town 3'", "x > out.log", "no shell"),
        (COMMAND, '["sim \'{port}"]', "command cannot be split"),
        ("9400", "94000", "metrics_port must be"),
        ("pools.sim", "pool.sim", "The nearest is 'pools'"),
        ("port = 8000", "prot = 8000", "[pools.policy.gateway]: There is no key 'prot'"),
        ('"tcp"', '"tpc"', "There is no probe 'tpc'. The nearest is 'tcp'."),
        ("size = 2", 'size = "two"', "size must be a whole number; got 'two'"),
        ("size = 2", "size = true", "size must be a whole number"),
        ("= 90", '= "soon"', "startup_timeout must be seconds"),
        ("= 90", "= 90s", "line 7"),
        ('"logs"', "5", "log_dir must be text"),
        ('{ QUALITY = "low" }', '"low"', "env must be a table"),
        ('probe = "/health"', "", "probe is missing"),
        ("{port}", "{prot}", "command has {prot}"),
        ("version = 1", "version = 2", "this release reads 1"),
        (CLEAN, "size = 2", "under a heading"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_names_the_file_and_the_key(read, tmp_path, right, wrong, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as raised:
        read(CLEAN.replace(right, wrong))
    assert str(tmp_path / "pool.toml") in str(raised.value)


def test_from_file_starts_a_pool_beside_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path, command = tmp_path / "pool.toml", shlex.join([*stub.SERVER, "{port}", "."])
    path.write_text(f'{CLEAN}[pools.own]\ncommand = "{command}"\nprobe = "tests.support.stub:ask"')
    with pytest.raises(ConfigError, match="has the pools sim, policy, own: name one"):
        Pool.from_file(path)
    with pytest.raises(ConfigError, match=r"pool.toml, \[pools.own\]: size must be"):
        Pool.from_file(path, "own", size=0)
    with Pool.from_file(path, "own", size=2) as pool, pool.lease(timeout=60) as lease:
        assert Path(f"/proc/{stub.ask(lease.endpoint)}/cwd").resolve() == tmp_path
        assert (pool.name, pool.size) == ("own", 2)


def test_every_example_in_the_template_reads(tmp_path, monkeypatch):
    pytest.importorskip("traci")
    pytest.importorskip("carla")
    monkeypatch.setattr(sys, "path", list(sys.path))
    text = resources.files("envpool_mgr._config").joinpath("template.toml").read_text()
    (tmp_path / "pool.toml").write_text(re.sub(r"^# (\[|\w+ = )", r"\1", text, flags=re.M))
    kinds = [config.kind.__name__ for config in read_pools(tmp_path / "pool.toml", Pool)]
    assert kinds == ["GrpcServer", "Command", "Attached", "CarlaServer", "SumoServer"]
