"""Checks for what makes Ray's workers silently never join."""

from __future__ import annotations

import contextlib
import fnmatch
from collections.abc import Mapping
from pathlib import Path

from envpool_mgr._doctor.findings import Finding

_RAY_EXCLUDES = ".git,.venv,venv,__pycache__"
_MAX_BYTES = 500 * 2**20  # Ray refuses a larger package
_MAX_FILES = 100_000
_REGISTRATION = "RAY_worker_register_timeout_seconds"


def working_directory(folder: Path, environ: Mapping[str, str]) -> Finding:
    venv, size, files = _measure(folder, environ)
    if venv is not None:
        problem = f"The working directory holds the venv {venv}"
    elif size > _MAX_BYTES or files > _MAX_FILES:
        problem = f"The working directory has at least {size / 2**20:.0f} MiB in {files} files"
    else:
        return Finding("working-directory", "ok", f"Ray would ship {size / 2**20:.0f} MiB.")
    return Finding(
        "working-directory",
        "fail" if _is_hooked(environ) else "warn",
        f"{problem}, which Ray ships to each node under `uv run` or with a working_dir.",
        "Name what is large in .rayignore, or move it out of the folder.",
    )


def uv_hook(environ: Mapping[str, str]) -> Finding:
    if not _is_hooked(environ):
        return Finding("uv-run", "ok", "Ray's `uv run` hook is not active.")
    return Finding(
        "uv-run",
        "fail",
        "Under `uv run` each of Ray's workers builds a venv, and hangs if an extra is missing.",
        "Set RAY_ENABLE_UV_RUN_RUNTIME_ENV=0, or activate the venv and run python itself.",
    )


def registration(environ: Mapping[str, str]) -> Finding:
    given, least = environ.get(_REGISTRATION, "60"), 300 if _is_hooked(environ) else 60
    if given.isdecimal() and int(given) >= least:
        return Finding("registration", "ok", f"Ray's workers get {given} s to register.")
    return Finding(
        "registration",
        "fail",
        f"Ray's workers get {given} s to register, and one that starts more slowly never joins.",
        f"Set {_REGISTRATION}=600 before `ray start`, on every node.",
    )


def _is_hooked(environ: Mapping[str, str]) -> bool:
    is_on = environ.get("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "1").lower() in ("1", "true")
    return is_on and "UV_RUN_RECURSION_DEPTH" in environ


def _measure(folder: Path, environ: Mapping[str, str]) -> tuple[Path | None, int, int]:
    """Any venv, and the bytes and files. It stops at the first of them that is too much."""
    excludes = environ.get("RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES", _RAY_EXCLUDES)
    stack = [(folder, [(folder, pattern) for pattern in excludes.split(",")])]
    size = files = 0
    while stack and size <= _MAX_BYTES and files <= _MAX_FILES:
        here, rules = stack.pop()
        with contextlib.suppress(OSError):
            rules = rules + [(here, pattern) for pattern in _patterns(here)]
            for path in (path for path in here.iterdir() if not _is_ignored(path, rules)):
                if path.name == "pyvenv.cfg":
                    return here.relative_to(folder), size, files
                if path.is_dir() and not path.is_symlink():
                    stack.append((path, rules))
                else:
                    size, files = size + path.lstat().st_size, files + 1
    return None, size, files


def _patterns(folder: Path) -> list[str]:
    files = [file for name in (".gitignore", ".rayignore") if (file := folder / name).is_file()]
    lines = (line.strip() for f in files for line in f.read_text(errors="replace").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _is_ignored(path: Path, rules: list[tuple[Path, str]]) -> bool:
    for base, rule in reversed(rules):
        pattern = rule.removeprefix("!").removeprefix("**/").rstrip("/")
        name = str(path.relative_to(base)) if "/" in pattern else path.name
        if fnmatch.fnmatchcase(name, pattern.lstrip("/")):
            return not rule.startswith("!")
    return False
