import contextlib
import os
import subprocess
import sys
import traceback
import warnings

import grpc
import gymnasium as gym
import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from envpool_mgr import (
    FAULT_KEY,
    ConfigError,
    Endpoint,
    GrpcEnv,
    GrpcProbe,
    GrpcServer,
    RemoteEnvError,
    read_incidents,
)
from envpool_mgr._rpc import schema
from envpool_mgr._rpc.channels import open_channel
from envpool_mgr._rpc.values import read_value, write_value
from envpool_mgr.testing import FaultInjector
from tests.env.test_invisible import play, same
from tests.env.test_shared_values import VALUES
from tests.support import ROOT, Marked, kill, output_of, served, until
from tests.support.owning import Severed

SERVE = [sys.executable, "-m", "envpool_mgr", "serve-env"]
OBEDIENT = "tests.support.served:Obedient"
RESET = schema.Request(reset={}).SerializeToString()


@contextlib.contextmanager
def serving(target, *args, **variables):
    argv, env = [*SERVE, target, "--port", "0", *args], {**os.environ, **variables}
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, cwd=ROOT, env=env) as server:
        try:
            yield Endpoint.parse(server.stdout.readline().split()[-1])
            server.terminate()
            assert server.wait(30) == 0
        finally:
            server.kill()


@pytest.fixture(scope="module")
def obedient():
    with serving(OBEDIENT, "--max-message-bytes", "8000000", "--render-mode", "rgb_array") as at:
        yield at


def status_of(endpoint, *requests):
    with open_channel(endpoint) as channel:
        call = channel.stream_stream(f"/{schema.SERVICE}/Run")(iter(requests), timeout=30)
        with contextlib.suppress(grpc.RpcError):
            list(call)
        return call.code().name, call.details()


def test_a_served_env_gives_the_same_trajectories():
    with serving("CartPole-v1") as endpoint, GrpcEnv(endpoint) as env:
        bare = gym.make("CartPole-v1")
        assert (env.observation_space, env.metadata) == (bare.observation_space, bare.metadata)
        assert same(play(env), play(bare))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            check_env(env)


def test_every_standard_space_travels():
    with serving("tests.support.served:every_space") as endpoint, GrpcEnv(endpoint) as env:
        bare = served.every_space()
        assert list(env.action_space.items()) == list(bare.action_space.items())
        assert same(play(env, 20), play(bare, 20))
        assert env.reset(options={"a": (1, None)})[1] == {"options": {"a": (1, None)}}


@given(VALUES)
def test_values_keep_their_type_on_the_wire(value):
    def fits(item):
        if isinstance(item, dict | list | tuple):
            return all(map(fits, item.values() if isinstance(item, dict) else item))
        if isinstance(item, np.ndarray):
            return item.dtype.isnative
        return type(item) is not int or abs(item) < 2**63

    message = schema.Value()
    if fits(value):
        write_value(value, message)
        assert same(read_value(schema.Value.FromString(message.SerializeToString())), value)


def test_errors_of_the_env_come_back_and_the_stream_goes_on(obedient):
    with GrpcEnv(obedient) as env:
        env.reset()
        with pytest.raises(KeyError, match=r"^'speed'$") as raised:
            env.step("bug")
        assert "served.py" in "".join(traceback.format_exception(raised.value))
        with pytest.raises(RemoteEnvError, match="Stuck: in the mud"):
            env.step("stuck")
        with pytest.raises(TypeError, match="function cannot be sent"):
            env.step(lambda: 0)
        assert env.step("odd info")[4] == {"map": "PurePosixPath('a')", 3: {"n": [1]}}
        assert env.step(0)[0][0] == 1
        assert (env.render_mode, env.render().shape) == ("rgb_array", (2, 2, 3))


def test_each_client_has_an_env_to_itself(obedient):
    with GrpcEnv(obedient) as first, GrpcEnv(obedient) as second:
        first.reset()
        second.reset()
        assert [env.step(0)[0][0] for env in (first, first, second)] == [1, 2, 1]


def stepping(**action):
    return schema.Request(step={"action": action}).SerializeToString()


@pytest.mark.parametrize(
    ("request_", "code", "text"),
    [
        (b"\xff\xff\xff", "INVALID_ARGUMENT", "malformed"),
        (b"", "INVALID_ARGUMENT", "neither"),
        (stepping(tensor={"dtype": "object"}), "INVALID_ARGUMENT", "'object' is not one of"),
        (stepping(tensor={"dtype": "int8", "shape": [2**31] * 3}), "INVALID_ARGUMENT", "bytes"),
        (stepping(tensor={"dtype": "int8", "shape": [0] * 99}), "INVALID_ARGUMENT", "dimensions"),
        (stepping(dict={"keys": [{}]}), "INVALID_ARGUMENT", "1 keys and 0 values"),
        (stepping(dict={"keys": [{"list": {}}], "values": [{}]}), "INVALID_ARGUMENT", "key"),
        (stepping(graph={}), "INVALID_ARGUMENT", "graph"),
        (stepping(data=b"x" * 9_000_000), "RESOURCE_EXHAUSTED", "8000000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_clear_status_and_the_server_lives_on(obedient, request_, code, text):
    status, details = status_of(obedient, RESET, request_)
    assert status == code
    assert text in details
    assert status_of(obedient, RESET, stepping(integer=0))[0] == "OK"


@given(st.binary(max_size=12))
def test_random_bytes_never_give_an_unexplained_status(obedient, data):
    assert status_of(obedient, RESET, b"\x12" + bytes([len(data)]) + data)[0] in (
        "OK",
        "INVALID_ARGUMENT",
    )


def test_a_step_needs_a_reset_first(obedient):
    assert status_of(obedient, stepping(integer=0))[0] == "FAILED_PRECONDITION"


def test_frames_past_grpcs_own_limit_pass_and_past_ours_are_explained(obedient):
    with GrpcEnv(obedient) as env:
        env.reset()
        assert env.step({"bytes": 6_000_000})[0].size == 6_000_000
        with pytest.raises(ConfigError, match="--max-message-bytes"):
            env.step({"bytes": 9_000_000})


def test_the_client_has_a_deadline_and_ignores_proxies(obedient, monkeypatch):
    monkeypatch.setenv("http_proxy", obedient.url)
    monkeypatch.setenv("no_proxy", "")
    with GrpcEnv(obedient, step_timeout=0.2) as env:
        env.reset()
        with pytest.raises(TimeoutError, match=r"within 0.2 s"):
            env.step("hang")
        with pytest.raises(gym.error.ResetNeeded):
            env.step(0)
        assert env.reset()[0][0] == 0


def test_the_probe_asks_the_standard_health_service(obedient):
    assert [GrpcProbe(name)(obedient) for name in ("", schema.SERVICE, "other")] == [1, 1, 0]


def test_a_token_is_checked_and_a_full_server_says_so():
    with serving(OBEDIENT, "--max-streams", "1", ENVPOOL_MGR_TOKEN="sesame") as endpoint:
        with pytest.raises(ConfigError, match="UNAUTHENTICATED"):
            GrpcEnv(endpoint, token="wrong")
        assert status_of(endpoint, RESET)[0] == "UNAUTHENTICATED"
        with (
            GrpcEnv(endpoint, token="sesame") as first,
            GrpcEnv(endpoint, token="sesame") as second,
        ):
            first.reset()
            with pytest.raises(ConnectionError, match="--max-streams"):
                second.reset()
            first.close()
            second.reset()


def test_serve_env_fails_with_a_message(obedient):
    for args, text in (
        (["Cartpole-v1"], "Did you mean"),
        (["no_module:make"], "Cannot import 'no_module'"),
        (["CartPole-v1", "--host", "0.0.0.0"], "ENVPOOL_MGR_TOKEN must be set"),
        (["CartPole-v1", "--port", str(obedient.port)], "Is it taken?"),
    ):
        result = subprocess.run([*SERVE, *args], capture_output=True, text=True, timeout=60)
        assert result.returncode == 1
        assert text in result.stderr
        assert "Traceback" not in result.stderr


@pytest.mark.parametrize("isolation", ["process", "none"])
def test_pooled_servers_are_killed_and_frozen(make_pool, make_env, isolation):
    pool = make_pool(GrpcServer("CartPole-v1"), size=2)
    env = make_env(GrpcEnv, pool=pool, step_timeout=1, isolation=isolation)
    for kind, faults in (("kill", ("crash", "disconnect")), ("freeze", ("timeout",))):
        env.reset()
        FaultInjector(pool).inject(kind)
        assert env.step(0)[4][FAULT_KEY] in faults
    env.reset()
    assert env.step(0)[1:] == (1.0, False, False, {})


def test_forks_can_use_grpc_while_their_parent_probes_it(tmp_path):
    source = """
        import multiprocessing
        from envpool_mgr import GrpcEnv, GrpcServer, Pool, ResilientEnv

        def play():
            with ResilientEnv(GrpcEnv, pool=pool, isolation="none") as env:
                env.reset()

        with Pool(GrpcServer("CartPole-v1"), size=2, probe_interval=0.001) as pool:
            pool.wait_ready()
            for _ in range(30):
                fork = multiprocessing.get_context("fork").Process(target=play, daemon=True)
                fork.start()
                fork.join(30)
                assert fork.exitcode == 0
            print(pool.status().restarts)
    """
    assert output_of(tmp_path, source) == "0\n"


def test_the_backend_finds_a_module_beside_the_users_script(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gymnasium\nmake = lambda: gymnasium.make('FrozenLake-v1')"
    )
    source = """
        from envpool_mgr import GrpcEnv, GrpcServer, Pool
        with Pool(GrpcServer("mine:make")) as pool, pool.lease() as lease:
            print(GrpcEnv(lease.endpoint).observation_space)
    """
    assert output_of(tmp_path, source, cwd="/") == "Discrete(16)\n"


def test_code_generated_from_the_proto_file_talks_to_the_server(obedient, tmp_path):
    pytest.importorskip("grpc_tools")
    folder = ROOT / "envpool_mgr" / "_rpc"
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "grpc_python")]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{folder}", "env.proto", *outputs]
    subprocess.run([*protoc, f"--descriptor_set_out={tmp_path}/env.desc"], check=True, timeout=60)
    fresh, shipped = (
        FileDescriptorSet.FromString((f / "env.desc").read_bytes()) for f in (tmp_path, folder)
    )
    assert fresh == shipped, "env.proto has changed: run `make proto`"
    source = """
        import sys, grpc, env_pb2, env_pb2_grpc
        channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
        Request = env_pb2.Request
        requests = [Request(reset={"seed": 1}), Request(step={"action": {"integer": 0}})]
        _, reply = env_pb2_grpc.EnvStub(channel).Run(iter(requests))
        print(reply.reward, reply.observation.tensor.dtype, list(reply.observation.tensor.shape))
    """
    assert output_of(tmp_path, source, obedient.address) == "1.0 float64 [2]\n"


def test_a_segfault_leaves_its_stack_and_fault_on_knows_a_served_type(make_pool, make_env):
    pool = make_pool(GrpcServer(OBEDIENT), size=2)
    env = make_env(GrpcEnv, pool=pool, isolation="none", fault_on=Severed)
    env.reset()
    assert env.step("severed")[4] == Marked("disconnect")
    env.reset()
    assert FAULT_KEY in env.step("segfault")[4]
    until(lambda: len([i for i in read_incidents(pool.log_dir) if "in segfault" in i.stack]) == 2)


@pytest.mark.parametrize("factory", ["Owner", "hiding_owner"])
def test_the_death_of_a_served_envs_own_simulator_is_a_crash(make_pool, make_env, factory):
    pool = make_pool(GrpcServer(f"tests.support.owning:{factory}"))
    env = make_env(GrpcEnv, pool=pool, isolation="none")
    kill(pid := int(env.reset()[0][0]))
    assert env.step(0)[2:] == (False, True, Marked("crash"))
    assert env.last_fault.exit_code == -9
    assert env.reset()[0][0] != pid
