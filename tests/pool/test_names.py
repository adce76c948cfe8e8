"""Pools that other processes find by name."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import pytest

from envpool_mgr import ConfigError, Pool, PoolUnavailable
from tests.support import output_of, script, stub

SHARE = """
    import sys
    from envpool_mgr import Pool
    from tests.support import stub

    pool = Pool.shared(stub.backend(sys.argv[1]), name="sim", capacity=8)
    print(stub.ask(pool.lease(timeout=60).endpoint))
    sys.stdin.read()
"""


def test_a_published_pool_is_found_until_it_closes(make_pool, tmp_path):
    pool = make_pool(name="sim")
    with pytest.raises(PoolUnavailable, match="Those that are: none"):
        Pool.connect("sim")
    pool.publish()
    source = "import envpool_mgr; print(envpool_mgr.Pool.connect('sim').lease().endpoint.port)"
    assert int(output_of(tmp_path, source)) == pool.status().slots[0].endpoint.port
    with pytest.raises(PoolUnavailable, match="Those that are: 'sim'"):
        Pool.connect("sin")
    with pytest.raises(ConfigError, match="published already"):
        make_pool(name="sim").publish()
    pool.close()
    with pytest.raises(PoolUnavailable):
        Pool.connect("sim")


def test_of_many_that_share_a_name_one_owns_the_pool_and_its_death_frees_the_name(tmp_path):
    with contextlib.ExitStack() as stack:
        folders = [tmp_path / str(number) for number in range(4)]
        for folder in folders:
            folder.mkdir()
        users = [stack.enter_context(script(folder, SHARE, tmp_path)) for folder in folders]
        [server] = {int(user.stdout.readline()) for user in users}
    with Pool.shared(stub.backend(tmp_path), name="sim") as pool, pool.lease() as lease:
        assert stub.ask(lease.endpoint) != server


def test_a_folder_that_others_can_write_to_is_refused(tmp_path):
    folder = Path(os.environ["ENVPOOL_MGR_RUN_DIR"])
    folder.mkdir()
    folder.chmod(0o777)
    with pytest.raises(ConfigError, match="only you can write"):
        Pool.connect("sim")


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")
def test_another_user_cannot_reach_the_pool(make_pool):
    address = make_pool()._info.address

    def connect_as(user):
        def connect():
            os.setuid(user)
            with socket.socket(socket.AF_UNIX) as sock:
                os._exit(sock.connect_ex(address))

        return subprocess.run(["true"], preexec_fn=connect).returncode

    assert (connect_as(0), os.strerror(connect_as(65534))) == (0, "Permission denied")
