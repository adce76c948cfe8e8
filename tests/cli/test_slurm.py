"""deploy/train.sbatch under a real Slurm, in namespaces that nothing else can reach."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from envpool_mgr import read_incidents
from tests.support import ROOT, stub, until, users_environment

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

# Every process in it ends with the first.
APART = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
# The node claims more than the machine has, and two harmless devices stand in for its cards.
SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={spool}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16 RealMemory=64000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
GRES_CONF = "Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n"
TRAINER = """
import os
from envpool_mgr import Pool, ResilientVectorEnv
from tests.support import stub

is_requeued = "SLURM_RESTART_COUNT" in os.environ
with ResilientVectorEnv(stub.Client, num_envs=2, pool=Pool.connect("sim")) as envs:
    envs.reset()
    print("Training on cards", os.environ["CUDA_VISIBLE_DEVICES"])
    while not is_requeued:
        envs.step([0, 0])
print("Trained.")
"""


def output(*argv):
    return subprocess.run(argv, capture_output=True, text=True, timeout=60).stdout


def start_slurm():
    folder = Path.cwd()
    # Slurm resolves no address, not even 127.0.0.1, on a machine that has only that one.
    for line in ("ip link set lo up", "ip address add 127.0.0.2/8 dev lo", "hostname localhost"):
        subprocess.run(line.split(), check=True)
    Path("slurm.conf").write_text(SLURM_CONF.format(folder=folder, spool=os.environ["SPOOL"]))
    Path("gres.conf").write_text(GRES_CONF)
    Path("munge.key").write_bytes(os.urandom(128))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
    flags = [f"--{flag}={folder}/munge.{suffix}" for flag, suffix in files.items()]
    subprocess.Popen(["munged", "--foreground", "--force", *flags])
    until(Path("munge.sock").exists)
    for daemon in ("slurmctld", "slurmd"):
        subprocess.Popen([daemon, "-D"])
    until(lambda: "idle\n" in output("sinfo", "--format=%T"), timeout=60)


def run_a_job_and_requeue_it():
    """Runs within the namespaces."""
    start_slurm()
    job = output("sbatch", "--parsable", ROOT / "deploy/train.sbatch").strip()
    log = Path(f"slurm-{job}.out")

    def shown(field):
        return re.search(rf"\b{field}=(\S+)", output("scontrol", "show", "job", job))[1]

    until(lambda: log.exists() and "Training" in log.read_text(), timeout=100)
    assert (shown("NumCPUs"), shown("MinMemoryNode")) == ("8", "32G")
    output("scontrol", "requeue", job)
    until(lambda: shown("JobState") == "PENDING", timeout=100)
    output("scontrol", "update", f"JobId={job}", "StartTime=now")
    until(lambda: shown("JobState") in ("COMPLETED", "FAILED"), timeout=200)
    assert shown("ExitCode") == "0:0"


def run_apart(folder, source):
    """Runs Python in namespaces of its own, where it may start Slurm. Returns its jobs' logs."""
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}:/usr/sbin"
    needed = ("slurmctld", "slurmd", "sbatch", "munged", "ip")
    if os.getuid() != 0 or not all(shutil.which(program, path=path) for program in needed):
        pytest.skip("it needs root, and Slurm: tests/install-system-packages long")
    if subprocess.run([*APART, "true"]).returncode:
        pytest.skip("this root may not make namespaces")
    (temporary := folder / "tmp").mkdir()
    # A shell is the first process, since that has to reap what the daemons leave.
    argv = [*APART, "sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", source]
    with tempfile.TemporaryDirectory() as spool:  # a test's own path is too long for its sockets
        env = users_environment(PATH=path, TMPDIR=str(temporary), SPOOL=spool)
        status = subprocess.run(argv, cwd=folder, env=env, timeout=1100).returncode
    log = "".join(file.read_text() for file in folder.glob("slurm-*.out"))
    assert status == 0, log
    return log


def test_a_requeued_job_keeps_its_log_and_its_stop_is_no_failure(tmp_path):
    command = [*stub.SERVER, "{port}", str(tmp_path)]
    (tmp_path / "pool.toml").write_text(
        f'[pools.sim]\ncommand = {command}\nprobe = "tcp"\nsize = 2\nlog_dir = "logs"'
    )
    (tmp_path / "train.py").write_text(TRAINER)
    log = run_apart(tmp_path, f"import {__name__} as test; test.run_a_job_and_requeue_it()")
    assert (log.count("Training on cards 0,1"), log.count("Trained.")) == (2, 1), log
    assert log.count("Stopping on SIGTERM") == 2, log
    assert read_incidents(tmp_path / "logs") == [], log
    assert list((tmp_path / "tmp").iterdir()) == []
