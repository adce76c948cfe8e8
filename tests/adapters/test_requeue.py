"""examples/requeue: a run that is killed ends with the weights of one that never was."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.test_slurm import output, run_apart, start_slurm
from tests.support import ROOT, until, users_environment

pytestmark = [pytest.mark.long, pytest.mark.timeout(1500)]

STEPS = 2560
# On a bare env, with no checkpoint, in one call of `learn`. The seeds are those of `resume=True`.
BARE = """
import hashlib, sys
import gymnasium as gym, torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize
from envpool_mgr._env.episode import Seeds

class Seeded(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        vars(self).setdefault("seeds", Seeds()).next_reset(seed)
        return self.env.reset(seed=self.seeds.derive(0) if seed is None else seed)

torch.set_num_threads(1)
envs = VecNormalize(VecMonitor(DummyVecEnv([lambda: Seeded(gym.make(sys.argv[1]))] * 2)))
model = PPO("MlpPolicy", envs, n_steps=128, seed=0, device="cpu").learn(int(sys.argv[2]))
print("Weights:", hashlib.sha256(model.policy.parameters_to_vector()).hexdigest())
"""


def train(env, *more):
    return [sys.executable, "-u", ROOT / "examples/requeue/train.py", env, *more]


def weights_in(text):
    [weights] = re.findall(r"^Weights: (\w+)", text, re.M)
    return weights


def run(argv, folder):
    return subprocess.check_output(argv, cwd=folder, env=users_environment(), text=True)


def never_stopped(env, folder):
    if env == "sumo":
        return weights_in(run(train(env, f"--steps={STEPS}", "--checkpoint=whole"), folder))
    return weights_in(run([sys.executable, "-c", BARE, env, str(STEPS)], folder))


@pytest.mark.parametrize("env", ["Hopper-v5", "sumo"])
def test_a_run_that_is_killed_twice_ends_with_the_same_weights(tmp_path, env):
    argv, variables = train(env, f"--steps={STEPS}"), users_environment(TMPDIR=str(tmp_path))
    for step in (512, 1280):
        with subprocess.Popen(
            argv, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, text=True
        ) as job:
            assert f"Saved step {step}\n" in job.stdout
            job.kill()
    text = run(argv, tmp_path)
    assert 1280 <= int(re.search(r"Going on from step (\d+)", text)[1]) < STEPS
    assert weights_in(text) == never_stopped(env, tmp_path)


def run_a_job_and_requeue_it(env):
    """Runs within the namespaces."""
    start_slurm()
    job = output("sbatch", "--parsable", "train.sbatch", env, f"--steps={STEPS}").strip()
    log = Path(f"slurm-{job}.out")

    def is_in(*states):
        return re.search(r"JobState=(\S+)", output("scontrol", "show", "job", job))[1] in states

    until(lambda: log.exists() and "Saved step 512" in log.read_text(), timeout=400)
    output("scontrol", "requeue", job)
    until(lambda: is_in("PENDING"), timeout=100)
    output("scontrol", "update", f"JobId={job}", "StartTime=now")
    until(lambda: is_in("COMPLETED", "FAILED"), timeout=500)


@pytest.mark.parametrize("env", ["HalfCheetah-v5", "sumo"])
def test_a_slurm_job_that_is_requeued_ends_with_the_same_weights(tmp_path, env):
    folder = shutil.copytree(ROOT / "examples/requeue", tmp_path / "requeue")
    shutil.copy(ROOT / "examples/traffic_light.py", tmp_path)
    log = run_apart(folder, f"import {__name__} as test; test.run_a_job_and_requeue_it({env!r})")
    assert 512 <= int(re.search(r"Going on from step (\d+)", log)[1]) < STEPS, log
    assert weights_in(log) == never_stopped(env, tmp_path)
