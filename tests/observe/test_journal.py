import json
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from envpool_mgr import Command, ConfigError, PoisonInput, read_incidents
from tests.support import slot_of, stub, until, until_replaced
from tests.support.envs import Puppet, hang_with_gil, segfault

VERSION_1 = Path(__file__).with_name("data") / "incidents-v1.jsonl"


def warnings_in(caplog):
    """Beside the summary."""
    records = (record for record in caplog.records if record.name != "envpool_mgr.summary")
    return [record.getMessage() for record in records if record.levelno >= logging.WARNING]


def test_a_killed_server_leaves_a_fault_a_restart_and_one_warning(make_pool, make_env, caplog):
    pool = make_pool(name="sim")
    env = make_env(stub.Client, pool=pool)
    env.reset(seed=7)
    env.step(1)
    env.step(np.array([0.5, 2.0]))
    os.kill(slot_of(pool).pid, signal.SIGKILL)
    until_replaced(pool)
    env.step({"gear": np.int64(2)})
    env.close()
    pool.close()
    incidents = {incident.event: incident for incident in read_incidents(pool.log_dir)}
    for incident in incidents.values():
        assert (incident.version, incident.pool, incident.slot) == (1, "sim", 0)
        assert (incident.generation, incident.exit_signal) == (1, "SIGKILL")
        assert "listening on" in incident.log_tail
    fault = incidents["fault"]
    assert (incidents["restart"].kind, fault.kind) == ("exited", "crash")
    assert (fault.time, fault.seed, fault.episode, fault.step) == (env.last_fault.time, 7, 1, 2)
    assert fault.recent_actions == [1, [0.5, 2.0], {"gear": 2}]
    assert len(warnings_in(caplog)) == 1


def test_the_servers_last_words_are_kept(make_pool, make_env):
    pool = make_pool()
    with pytest.raises(PoisonInput):
        make_env(stub.Client, pool=pool, isolation="none").reset(seed=13)
    pool.close()
    restart = next(i for i in read_incidents(pool.log_dir) if i.event == "restart")
    assert restart.exit_code == 4
    assert restart.log_tail.endswith("fatal: cannot load scenario 13")


@pytest.mark.parametrize(("trouble", "signal_name"), [(segfault, "SIGSEGV"), (hang_with_gil, None)])
def test_the_childs_stack_shows_where_it_was(make_env, tmp_path, trouble, signal_name):
    env = make_env(Puppet, step_timeout=1, log_dir=tmp_path)
    env.reset()
    env.step(np.zeros((100, 100)))
    env.step(trouble)
    env.close()
    [incident] = read_incidents(tmp_path)
    assert f"in {trouble.__name__}" in incident.stack
    assert incident.exit_signal == signal_name
    assert incident.recent_actions[0] == "float64 array of shape (100, 100)"


def test_version_1_opens_whole():
    lines = [json.loads(line) for line in VERSION_1.read_text().splitlines()]
    assert len(lines) == 2
    for incident, line in zip(read_incidents(VERSION_1), lines, strict=True):
        assert {field: getattr(incident, field) for field in line} == line


def test_a_torn_line_spoils_neither_reading_nor_the_next_run(make_env, tmp_path, caplog):
    (tmp_path / "incidents.jsonl").write_bytes(VERSION_1.read_bytes()[:-40])
    assert len(read_incidents(tmp_path)) == 1
    assert "Skipped line 2" in caplog.text
    with make_env(Puppet, log_dir=tmp_path, name="next") as env:
        env.reset()
        env.step(segfault)
    assert [incident.pool for incident in read_incidents(tmp_path)] == ["sim", "next"]


def test_a_journal_that_an_editor_has_saved_reads_the_same(tmp_path):
    saved = tmp_path / "saved.jsonl"
    saved.write_bytes(b"\xef\xbb\xbf" + VERSION_1.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read_incidents(saved) == read_incidents(VERSION_1)


def test_a_newer_format_is_refused_and_not_skipped(tmp_path):
    (tmp_path / "incidents.jsonl").write_text('{"version": 2}\n')
    with pytest.raises(ConfigError, match="version 2"):
        read_incidents(tmp_path)


@pytest.mark.parametrize("trouble", ["full", "unwritable"])
def test_a_bad_log_disk_costs_one_warning(make_pool, make_env, tmp_path, caplog, trouble):
    logs = tmp_path / "logs"
    if trouble == "full":
        logs.mkdir()
        for name in ("pool-0.log", "pool-1.log", "incidents.jsonl"):
            (logs / name).symlink_to("/dev/full")
    else:
        logs.write_text("Not even root can make a folder here.")
    pool = make_pool(size=2)
    env = make_env(stub.Client, pool=pool)
    for _ in range(2):
        os.kill(int(env.reset()[0][0]), signal.SIGKILL)
        assert env.step(0)[3]
    env.reset()
    assert stub.finish_episode(env)[2]
    pool.close()
    assert sum("Cannot write the logs" in line for line in warnings_in(caplog)) == 1


def test_a_log_dir_that_a_cleaner_has_removed_is_made_again(make_pool, tmp_path, caplog):
    pool = make_pool()
    pool.log_dir.rename(tmp_path / "removed")
    os.kill(slot_of(pool).pid, signal.SIGKILL)
    until_replaced(pool)
    pool.close()
    assert [incident.kind for incident in read_incidents(pool.log_dir)] == ["exited"]
    assert "generation" in (pool.log_dir / "pool-0.log").read_text()
    assert not any("Cannot write the logs" in line for line in warnings_in(caplog))


def test_a_flood_of_output_is_bounded_and_its_end_is_kept(make_pool):
    flood = "import time; print('x' * 20_000_000); print('the end'); time.sleep(600)"
    command = Command([sys.executable, "-Sc", flood], probe=lambda at: True)
    pool = make_pool(command, log_max_bytes=100_000)
    log = Path(slot_of(pool).log_path)

    def has_ended():
        try:
            return log.read_text().endswith("the end\n")
        except FileNotFoundError:  # it is being rotated
            return False

    until(has_ended)
    sizes = [file.stat().st_size for file in pool.log_dir.iterdir()]
    assert len(sizes) == 2
    assert max(sizes) <= 100_000


def test_the_journal_is_bounded_and_read_oldest_first(make_pool):
    pool = make_pool(log_max_bytes=4096, max_backoff=0.001)
    for number in range(12):
        pool.lease().fail(f"{number:02} " + "x" * 900, restart=True)
    until_replaced(pool, generation=12)
    pool.close()
    generations = [incident.generation for incident in read_incidents(pool.log_dir)]
    assert 1 < len(generations) < 12
    assert generations == list(range(generations[0], 13))


@pytest.mark.parametrize("failure", [False, True])
def test_the_default_folder_is_kept_only_after_a_failure(make_pool, failure):
    pool = make_pool(log_dir=None)
    if failure:
        pool.lease().fail("broken", restart=True)
    pool.close()
    assert pool.log_dir.exists() == failure
    shutil.rmtree(pool.log_dir, ignore_errors=True)
