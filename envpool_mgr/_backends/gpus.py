"""Which GPUs are this job's, and which of them a `gpus` option means."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping, Sequence

from envpool_mgr._errors import ConfigError
from envpool_mgr._options import count

VARIABLE = "CUDA_VISIBLE_DEVICES"
_DEVICE = re.compile(r"\d+|(GPU|MIG)-.+")


def visible(environ: Mapping[str, str] = os.environ) -> list[str] | None:
    """The job's devices, by number or UUID, or None if it may use all of the machine's."""
    if VARIABLE not in environ:
        return None
    # CUDA too stops at the first entry that names no device, such as -1.
    return [*itertools.takewhile(_DEVICE.fullmatch, map(str.strip, environ[VARIABLE].split(",")))]


def checked(gpus: int | Sequence[int | str] | None) -> int | list[str]:
    """How many devices, or which."""
    if gpus is None:
        return 0
    if isinstance(gpus, int):
        return count("gpus", gpus)
    if isinstance(gpus, str) or not isinstance(gpus, Sequence) or not gpus:
        raise ConfigError(f"gpus must be a list of device ids, or their number; got {gpus!r}.")
    return [str(device) for device in gpus]


def of_this_job(gpus: int | list[str]) -> list[str]:
    """The devices that `gpus` means here. Raises `ConfigError` rather than take another job's.

    A list either names devices of the job, or counts among them from 0, as CUDA does.
    """
    asked = [str(place) for place in range(gpus)] if isinstance(gpus, int) else gpus
    own = visible()
    if own is None or (isinstance(gpus, list) and set(asked) <= set(own)):
        return asked
    if all(word.isdecimal() and int(word) < len(own) for word in asked):
        return [own[int(word)] for word in asked]
    raise ConfigError(
        f"gpus is {gpus if isinstance(gpus, int) else ', '.join(gpus)}, but this job has "
        f"{len(own)}: {VARIABLE} is {os.environ[VARIABLE]!r}. Use only those, or ask for more "
        "(on Ray, with num_gpus)."
    )


def place_of(device: str, environ: Mapping[str, str]) -> str:
    """The number that CUDA gives the device in a process with these variables."""
    own = visible(environ) or []
    return str(own.index(device)) if device in own else device
