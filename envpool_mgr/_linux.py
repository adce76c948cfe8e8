"""The system calls that a build of Python may lack, made through the machine's own C library.

Python has only those that the C library had where it was built, and conda-forge builds on an old
one. Each function here behaves as its namesake in `os` does, and raises `OSError`.
"""

import ctypes
import os

_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
# They have these numbers on x86, Arm, POWER and RISC-V alike. glibc has no functions before 2.36.
_SYS_PIDFD_OPEN, _SYS_PIDFD_GETFD = 434, 438


def memfd_create(name: str) -> int:
    """Opens a file that lives in memory. `name` is only a label in /proc."""
    return _checked(_LIBC.memfd_create(os.fsencode(name), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    """Opens a file that stands for the process, and is readable once that has ended."""
    return _checked(_LIBC.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def pidfd_getfd(pidfd: int, descriptor: int) -> int:
    """Copies a descriptor of a process that this one may trace. No Python has this call."""
    return _checked(_LIBC.syscall(*map(ctypes.c_long, (_SYS_PIDFD_GETFD, pidfd, descriptor, 0))))


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
