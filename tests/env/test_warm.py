"""The process that stands by."""

import threading

import psutil
import pytest

from tests.support import freeze, is_alive, kill, until
from tests.support.envs import Puppet, segfault


@pytest.fixture
def factory(tmp_path, monkeypatch):
    """Its module notes each process that imports it."""
    name = f"slow_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(
        "import os\n"
        "from tests.support.envs import Puppet as make\n"
        f"with open({str(tmp_path / 'imported')!r}, 'a') as file: print(os.getpid(), file=file)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return f"{name}:make"


def importer(tmp_path, number):
    return int(until(lambda: (tmp_path / "imported").read_text().split()[number:])[0])


def swap(env):
    env.step(segfault)
    return env.reset()[1]["pid"]


def test_a_swap_takes_a_process_that_has_done_its_imports(make_env, factory, tmp_path):
    env = make_env(factory)
    env.reset()
    for number in (1, 2):
        spare = importer(tmp_path, number)
        assert swap(env) == spare
    spare = importer(tmp_path, 3)
    env.close()
    assert not is_alive(spare)


@pytest.mark.parametrize("change", [kill, freeze])
def test_a_spare_that_will_not_do_is_passed_over(make_env, factory, tmp_path, change):
    env = make_env(factory)
    env.reset()
    spare = importer(tmp_path, 1)
    until(lambda: psutil.Process(spare).status() == psutil.STATUS_SLEEPING)
    change(spare)
    assert swap(env) != spare
    assert env.last_fault.operation == "step"
    until(lambda: not is_alive(spare))


def test_wrappers_with_one_factory_share_it_until_the_last_closes(make_env, factory, tmp_path):
    first, second = make_env(factory), make_env(factory)
    first.reset()
    second.reset()
    spare = importer(tmp_path, 2)
    first.close()
    assert swap(second) == spare


@pytest.mark.parametrize("warm_spares", [0, 1, 2])
def test_the_option_says_how_many_stand_by(make_env, warm_spares):
    before = set(psutil.Process().children())
    env = make_env(Puppet, warm_spares=warm_spares)
    env.reset()
    until(lambda: "envpool-background" not in [thread.name for thread in threading.enumerate()])
    assert len(set(psutil.Process().children()) - before) == 1 + warm_spares
    env.close()
    env.reset()
    env.close()  # while they are still being launched
    assert set(psutil.Process().children()) == before


def test_one_that_freezes_while_it_imports_holds_up_no_reset(make_env, factory, tmp_path):
    [module] = tmp_path.glob("slow_*.py")
    module.write_text(
        f"{module.read_text()}"
        f"if len(open({str(tmp_path / 'imported')!r}).readlines()) == 2: os.kill(os.getpid(), 19)\n"
    )
    env = make_env(factory)
    env.reset()
    frozen = importer(tmp_path, 1)
    assert swap(env) == importer(tmp_path, 2)  # the import's own limit outlasts this test's
    assert env.last_fault.operation == "step"
    until(lambda: not is_alive(frozen))
