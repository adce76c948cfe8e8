"""Runs the adapter's checks and a drill on a CARLA of its own launching, and prints a report."""

from __future__ import annotations

import argparse
import json
import platform
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from envpool_mgr import EnvPoolError, Pool, ResilientEnv
from envpool_mgr._for_adapters import describe_error
from envpool_mgr_adapters.carla._checks import CHECKS, Cruise
from envpool_mgr_adapters.carla._images import engine_for
from envpool_mgr_adapters.carla._versions import installed_client

_ACQUIRE_SECONDS = 900
_DRILL_SECONDS = 3600


def main() -> None:
    parser = argparse.ArgumentParser("python -m envpool_mgr_adapters.carla", description=__doc__)
    parser.add_argument("path", nargs="?", help="CARLA's folder (default: CARLA_ROOT)")
    parser.add_argument("--image", help="a Docker image, or a .sif file, in its place")
    parser.add_argument("--gpu", type=int, help="the one to use")
    parser.add_argument("--allow-root", action="store_true", help="if its script drops root")
    given = parser.parse_args()
    image = str(Path(given.image).absolute()) if str(given.image).endswith(".sif") else given.image
    keys = {
        "backend": "carla",
        "path": given.path and (given.path if image else str(Path(given.path).absolute())),
        "image": image,
        "gpus": None if given.gpu is None else [given.gpu],
        "allow_root": given.allow_root,
    }
    print("```", flush=True)
    print(f"envpool-mgr {metadata.version('envpool-mgr')}, carla {installed_client()}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    for card in sorted(Path("/proc/driver/nvidia/gpus").glob("*/information")):
        print(" ".join(card.read_text().partition("\n")[0].split()))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "pool.toml")).write_text(_as_toml(keys), encoding="utf-8")
        print(file.read_text(encoding="utf-8"), flush=True)
        try:
            passed = _check(file) and _drill(file, image)
        except (EnvPoolError, subprocess.TimeoutExpired) as error:
            print(f"FAIL  {describe_error(error)}")
            passed = False
    print("```")
    sys.exit(not passed)


def _as_toml(keys: dict[str, Any]) -> str:
    lines = (f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in keys.items() if v)
    return f"[pools.carla]\n{''.join(lines)}"


def _check(file: Path) -> bool:
    began, passed = time.monotonic(), True
    with Pool.from_file(file) as pool:
        pool.wait_ready(_ACQUIRE_SECONDS)
        print(f"ok    it starts: after {time.monotonic() - began:.0f} s", flush=True)
        with ResilientEnv(Cruise, pool=pool, acquire_timeout=_ACQUIRE_SECONDS) as env:
            for check in CHECKS:
                name = check.__name__.replace("_", " ")
                try:
                    print(f"ok    {name}: {check(env, pool)}", flush=True)
                except Exception as error:
                    print(f"FAIL  {name}: {describe_error(error)}", flush=True)
                    passed = False
        if failure := pool.status().last_failure:
            print(f"FAIL  the server stays up: {failure}. Its log is in {pool.log_dir}.")
    return passed and not failure


def _drill(file: Path, image: str | None) -> bool:
    # A container's processes are the daemon's, so there the drill can only kill `docker run`.
    faults = 1 if image and engine_for(image, None) == "docker" else 3
    drill = ["drill", f"{Cruise.__module__}:Cruise", "--config", str(file), "--faults", str(faults)]
    argv = [sys.executable, "-m", "envpool_mgr", *drill]
    return subprocess.run(argv, stderr=subprocess.STDOUT, timeout=_DRILL_SECONDS).returncode == 0


if __name__ == "__main__":
    main()
