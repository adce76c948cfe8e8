"""Evaluation, on an env behind a real ZeroMQ socket."""

import functools
import itertools
import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("zmq")

from envpool_mgr import Command, ConfigError, GrpcEnv, GrpcServer, evaluate, read_evaluation
from envpool_mgr._evaluation.settings import name_of
from tests.support import cli, cli_process, until, zmq_sim
from tests.support.envs import Puppet, segfault
from tests.support.replays import Walk, troubled

OLD = Path(__file__).parent / "data/results-v1.jsonl"


@pytest.fixture
def pool(make_pool, tmp_path):
    argv = [sys.executable, zmq_sim.__file__, "{port}", tmp_path]
    return make_pool(Command(argv, probe=zmq_sim.probe), size=2, name="sim", probe_timeout=1)


@pytest.fixture
def run(pool, tmp_path):
    def run(policy=zmq_sim.policy, **options):
        options = {"output": tmp_path / "out.jsonl", "step_timeout": 2, "seeds": 4, **options}
        return evaluate(zmq_sim.make, policy, pool=pool, **options)

    return run


def test_2000_episodes_get_past_number_297(run, tmp_path):
    for name in ("hang-297", "die-900", "always-1999"):
        (tmp_path / name).touch()
    result = run(seeds=2000)
    assert result.returns == list(range(1999))
    counts = {"planned": 2000, "attempted": 2000, "completed": 1999, "rerun": 3, "failed": 1}
    interval = pytest.approx((999 - 25.319, 999 + 25.319), abs=0.01)
    assert result.summary() == {**counts, "missing": 1, "mean_return": 999, "interval": interval}
    assert [a.outcome for a in result.attempts if a.seed == 1999] == ["fault", "failed"]
    assert "INCOMPLETE" in str(result)
    assert read_evaluation(tmp_path / "out.jsonl") == result == run(seeds=2000)
    (tmp_path / "always-1999").unlink()
    assert run(seeds=2000, retry_failed=True).returns == list(range(2000))


def test_after_sigkill_the_same_command_resumes(pool, tmp_path):
    pool.publish()
    output = tmp_path / "evaluation.jsonl"
    command = ["evaluate", "tests.support.zmq_sim:make", "--pool", "sim", "--seeds", "300"]
    command += ["--policy", "tests.support.zmq_sim:policy", "--workers", "1"]
    (tmp_path / "hang-100").touch()
    with cli_process(tmp_path, *command):
        until(lambda: output.exists() and output.read_text().count("\n") == 101, timeout=60)
        assert "Another evaluation is writing" in cli(tmp_path, *command, status=1)
    with output.open("a") as file:
        file.write('{"index":100,"seed":100,"outc')
    (tmp_path / "always-299").touch()
    assert "300 attempted, 299 completed, 1 rerun, 1 failed" in cli(tmp_path, *command, status=1)
    lines = [json.loads(line) for line in output.read_text().splitlines()[1:]]
    assert [line["return"] for line in lines if "return" in line] == list(range(299))
    before = output.read_text()
    assert "seeds was '0 to 299'" in cli(tmp_path, *command, "--seeds", "5-9", status=1)
    assert output.read_text() == before
    (tmp_path / "always-299").unlink()
    summary = cli(tmp_path, *command, "--retry-failed", "--json").splitlines()[0]
    assert json.loads(summary)["completed"] == 300


def test_scenarios_and_a_policy_with_a_memory(run):
    class Counting:
        steps = 0

        def __call__(self, observation):
            assert observation == self.steps
            self.steps += 1
            return 0

    result = run(Counting, seeds=[5, 7], scenarios=[{"scale": 1}, {"scale": 10}])
    assert result.returns == [5, 7, 50, 70]
    assert result.episodes[2].scenario == {"scale": 10}


def test_a_bug_raises_and_what_was_done_is_kept(run, tmp_path):
    calls = iter(range(6))
    with pytest.raises(StopIteration):
        run(lambda observation: next(calls) and 0, workers=1)
    assert read_evaluation(tmp_path / "out.jsonl").returns == [0, 1]


def test_a_file_from_other_settings_or_of_another_kind_is_refused(run, tmp_path):
    run(lambda observation: 0)
    with pytest.raises(ConfigError, match="policy was"):
        run(lambda observation: 1)
    with pytest.raises(ConfigError, match="label was None, and is now 'step-9'"):
        run(lambda observation: 0, label="step-9")
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ConfigError, match="does not hold the results"):
        run(output=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_code_is_told_apart_by_its_body_and_its_values():
    def counting():
        calls, log = 0, []

        def act(observation):
            nonlocal calls
            calls += 1
            log.append(observation)

        return act

    codes = [lambda s: s > 0, lambda s: s < 0, *(lambda n=n: n for n in (5, 500))]
    codes += [functools.partial(dict, {"steps": n}) for n in (5, 500)]
    assert len(set(map(name_of, codes))) == len(codes)
    before = name_of(act := counting())
    act(0)
    assert name_of(act) == before


def test_other_servers_under_the_same_name_are_other_settings(make_pool, tmp_path):
    def run(target, **options):
        pool = make_pool(GrpcServer(target), ready=False)
        return evaluate(GrpcEnv, "random", pool=pool, output=tmp_path / "out", **options)

    with pytest.raises(ConfigError, match="no Gymnasium id"):  # a slip, which leaves no episode
        evaluate("CartPol-v1", "random", output=tmp_path / "out")
    run("CartPole-v1")
    with pytest.raises(ConfigError, match="servers was 'serve-env CartPole-v1'"):
        run("Acrobot-v1")
    assert run("Acrobot-v1", trust_code=True).completed == 1


def test_format_1_opens_whole_and_resumes(tmp_path):
    old = read_evaluation(OLD)
    assert (old.returns, old.rerun, old.failed, old.missing) == ([18, 30], 1, 1, 2)
    assert old.interval == pytest.approx((24 - 76.236, 24 + 76.236))
    copy = Path(shutil.copy(OLD, tmp_path))
    assert evaluate("CartPole-v1", "random", seeds=4, output=copy).completed == 3
    copy.write_text(OLD.read_text().replace('"random"', json.dumps(name_of(zmq_sim.policy))))
    with pytest.raises(ConfigError, match="the file has no digest of its policy"):
        evaluate("CartPole-v1", zmq_sim.policy, seeds=4, output=copy)
    for old_text, new_text, message in (
        ('"version":1', '"version":3', "Upgrade"),
        ("18.0", "", "Line 2"),
    ):
        copy.write_text(OLD.read_text().replace(old_text, new_text))
        with pytest.raises(ConfigError, match=message):
            read_evaluation(copy)


def test_the_env_gets_the_users_own_scenario_and_the_run_resumes(tmp_path):
    class Treasure(Puppet):
        def reset(self, *, seed, options):
            self.prize = options["prizes"].get(1, 0) * (options["goal"] == (1, 2))
            return super().reset(seed=seed)

        def step(self, action):
            return self.observe(), self.prize, True, False, {}

    options = {"scenarios": [{"prizes": {1: 10}, "goal": (1, 2)}], "output": tmp_path / "out"}
    first, again = (evaluate(Treasure, zmq_sim.policy, **options) for _ in range(2))
    assert (first.returns, again) == ([10], first)


class Model:
    def __init__(self, action):
        self.weights = np.array([action])

    def predict(self, observation):
        return self.weights[0]


def test_a_file_resumes_only_on_proof_or_on_a_label(tmp_path):
    def run(policy, name, **options):
        return evaluate("CartPole-v1", policy, output=tmp_path / name, isolation="none", **options)

    assert run(Model(0).predict, "a").attempts == run(Model(0).predict, "a").attempts
    with pytest.raises(ConfigError, match="another policy's scores: the policy's code or data"):
        run(Model(1).predict, "a")

    def from_disk(observation):
        return np.load(path)

    np.save(path := str(tmp_path / "latest.npy"), 0)
    first = run(from_disk, "b")
    with pytest.raises(ConfigError, match=r"cannot be compared, since it uses numpy.*load"):
        run(from_disk, "b")
    assert run(from_disk, "b", trust_code=True) == first
    assert run(from_disk, "c", label="step-9") == run(from_disk, "c", label="step-9")


class Lottery(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(action == self.np_random.integers(10)), True, False, {}


def test_the_random_policy_does_not_draw_what_the_env_draws(tmp_path):
    result = evaluate(Lottery, "random", seeds=200, output=tmp_path / "out", isolation="none")
    assert result.mean_return == pytest.approx(0.1, abs=0.06)


@pytest.mark.parametrize(
    ("is_seeded", "options"), [(True, {}), (False, {}), (True, {"resume": True})]
)
def test_a_move_that_crashes_the_env_is_not_played_until_it_wins(tmp_path, is_seeded, options):
    class Cliff(Walk):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed if is_seeded else None, options=options)

        def step(self, action):
            return segfault() if action else super().step(action)

    moves = itertools.chain([0, 0, 0, 0, 1], itertools.repeat(0))
    options = {**options, "seeds": 3, "max_steps": 3, "output": tmp_path / "out"}
    result = evaluate(Cliff, lambda seen: next(moves), **options)
    assert [episode.outcome for episode in result.episodes] == ["completed", "failed", "completed"]
    assert "its actions broke a fresh env too: crash" in result.episodes[1].fault
    assert str(result).splitlines()[1].endswith("with 1 of 3 failed")


def test_after_a_chance_fault_the_policy_goes_on_where_it_was(tmp_path):
    def run(factory, name):
        chance = np.random.default_rng(0)
        return evaluate(factory, lambda seen: chance.integers(2), seeds=3, output=tmp_path / name)

    # The second crash is in the replay, at an earlier step than the first.
    faulty = run(troubled("CartPole-v1", tmp_path, crashes=[5, 7]), "faulty")
    assert (faulty.returns, faulty.rerun) == (run("CartPole-v1", "calm").returns, 1)


@pytest.mark.parametrize("is_strict", [False, True])
def test_an_env_that_does_not_replay_is_scored_on_a_new_start(tmp_path, is_strict):
    class Echo(Lottery):
        def reset(self, *, seed=None, options=None):
            self.cue = len(list(tmp_path.glob("reset-*")))
            (tmp_path / f"reset-{self.cue}").touch()
            return self.cue, {}

        def step(self, action):
            assert action == self.cue or not is_strict
            return (0, float(action == self.cue), True, False, {}) if self.cue else segfault()

    assert evaluate(Echo, lambda cue: cue, output=tmp_path / "out").returns == [1]
