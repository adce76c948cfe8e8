"""Checks that the installed packages fit together. It imports none of them."""

from __future__ import annotations

import re
from importlib import metadata

from envpool_mgr._doctor.findings import Finding

_LEAST = {"gymnasium": "1.2", "ray": "2.57", "verifiers": "0.3.1", "carla": "0.9.15"}


def versions() -> Finding:
    have = {name: found for name in ("envpool-mgr", *_LEAST) if (found := _version(name))}
    wanted = {
        f"{name}>={least}": f"{name} {have[name]} is too old"
        for name, least in _LEAST.items()
        if name in have and _numbers(have[name]) < _numbers(least)
    }
    needs = " ".join(metadata.requires("ray") or ()) if "ray" in have else ""
    pin = re.search(r"gymnasium ?==([\d.]+) ?; extra == .rllib.", needs)
    # dm-tree comes with RLlib's extra, and not with Ray alone.
    if pin and _version("dm-tree") and _numbers(have.get("gymnasium", "")) != _numbers(pin[1]):
        problem = f"RLlib {have['ray']} needs gymnasium {pin[1]}, not {have.get('gymnasium')}"
        wanted[f"gymnasium=={pin[1]}"] = problem
    if wanted:
        remedy = "pip install " + " ".join(f"'{each}'" for each in wanted)
        return Finding("versions", "fail", f"{'; '.join(wanted.values())}.", remedy)
    return Finding("versions", "ok", ", ".join(f"{n} {v}" for n, v in have.items()) + ".")


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
