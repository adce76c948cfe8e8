import pytest

from tests.guard.world import CheckedEnv


@pytest.fixture(autouse=True)
def every_move_is_checked(monkeypatch):
    for module in ("succession", "standbys"):
        monkeypatch.setattr(f"envpool_mgr._env.{module}.LeasedEnv", CheckedEnv)
