"""The system calls that are made through the C library."""

import errno
import os
import select
import subprocess

import pytest

from envpool_mgr._linux import memfd_create, pidfd_open


def test_a_file_in_memory_holds_what_is_written_and_is_not_inherited():
    with os.fdopen(memfd_create("label"), "r+b", buffering=0) as file:
        file.write(b"state")
        assert os.pread(file.fileno(), 10, 0) == b"state"
        assert "memfd:label" in os.readlink(f"/proc/self/fd/{file.fileno()}")
        assert not os.get_inheritable(file.fileno())


def test_a_pidfd_is_readable_once_its_process_has_ended():
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child,
        os.fdopen(pidfd_open(child.pid), "rb") as file,
    ):
        assert not os.get_inheritable(file.fileno())
        assert select.select([file], [], [], 0)[0] == []
        child.stdin.close()
        assert select.select([file], [], [], 60)[0] == [file]
    with pytest.raises(ProcessLookupError):
        pidfd_open(child.pid)


def test_a_refusal_comes_with_its_errno():
    with pytest.raises(OSError, match=os.strerror(errno.EINVAL)):
        memfd_create("too long" * 100)
