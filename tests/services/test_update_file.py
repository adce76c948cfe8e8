"""The record of updates on the disk."""

import json
import os
import shutil
from pathlib import Path

import pytest

from envpool_mgr import ConfigError
from envpool_mgr._pool.update_file import UpdateFile
from envpool_mgr._pool.updates import Replica

SAMPLE = Path(__file__).parent / "data/updates-v1.json"
NAMES = ["127.0.0.1:8001", "127.0.0.1:8002"]


@pytest.fixture
def path(tmp_path):
    path = UpdateFile(tmp_path, NAMES).path
    path.parent.mkdir()
    return Path(shutil.copyfile(SAMPLE, path))


def targets(updates):
    return [update.target for update in updates]


def test_a_file_of_version_1_opens(path, tmp_path):
    file = UpdateFile(tmp_path, NAMES)
    kept = ["/update_weights", "/v1/load_lora_adapter", "/pause?mode=keep"]
    assert (file.record.latest, targets(file.record.lacking(Replica()))) == (3, kept)
    assert json.loads(next(iter(file.record)).body) == {"weight_dir": "/runs/a/step_7"}
    assert file.replicas[NAMES[0]].parts_of("pause") == ["generation"]


@pytest.mark.parametrize(("names", "latest"), [(NAMES[1:], 3), (["127.0.0.1:8003"], 0)])
def test_it_belongs_to_any_pool_that_has_one_of_its_servers(path, tmp_path, names, latest):
    assert UpdateFile(tmp_path, names).record.latest == latest


@pytest.mark.parametrize("difference", ["long ago", "other servers"])
def test_that_of_another_run_is_not_applied_and_the_user_is_told(
    path, tmp_path, caplog, difference
):
    if difference == "long ago":
        os.utime(path, (0, path.stat().st_mtime - 7200))
    file = UpdateFile(tmp_path, NAMES, "" if difference == "long ago" else "another command")
    assert (file.record.latest, "Not applying" in caplog.text) == (0, True)


@pytest.mark.parametrize(
    ("text", "cause"), [("", "truncated"), ('{"version": 2}', "version 2"), ("[]", "object")]
)
def test_one_that_cannot_be_read_is_refused_and_left_alone(path, tmp_path, text, cause):
    path.write_text(text)
    with pytest.raises(ConfigError, match=f"{path}.*{cause}"):
        UpdateFile(tmp_path, NAMES)
    assert path.read_text() == text


def test_a_disk_that_fails_leaves_no_older_record(path, tmp_path, caplog):
    file = UpdateFile(tmp_path, NAMES)
    path.with_suffix(".new").mkdir()
    file.write(b"{}")
    assert (path.exists(), "Cannot keep the updates" in caplog.text) == (False, True)
