"""Compares releases. A client that meets a server of another release segfaults."""

from __future__ import annotations

import functools
import re
import sys
from importlib import metadata

from envpool_mgr import ConfigError

# The newest Python for which PyPI has a wheel, of the releases that have one for 3.10.
_ON_PYPI = {"0.9.15": (3, 10), "0.9.16": (3, 12)}


def release_of(version: str | None) -> tuple[int, ...] | None:
    """The release in a version, or None for a build that is named by its commit alone."""
    found = re.search(r"(\d+)\.(\d+)\.(\d+)", version or "")
    return tuple(map(int, found.groups())) if found else None


@functools.cache
def installed_client() -> str | None:
    """The version of the `carla` package, found without loading it."""
    try:
        return metadata.version("carla")
    except metadata.PackageNotFoundError:
        return None


def check_versions(client: str | None, server: str | None) -> None:
    """Raises `ConfigError` if both name a release, and not the same one."""
    ours, theirs = release_of(client), release_of(server)
    if ours and theirs and ours != theirs:
        have, wanted = (".".join(map(str, release)) for release in (ours, theirs))
        advice = (
            f"Install carla=={wanted}."
            if sys.version_info[:2] <= _ON_PYPI.get(wanted, ())
            else "PyPI has no such client for this Python: install the wheel in the server's "
            f"PythonAPI/carla/dist if one fits, or run a server of version {have}."
        )
        raise ConfigError(
            f"The CARLA server is version {wanted}, but the carla package is {have}, and would "
            f"crash on it. {advice}"
        )
