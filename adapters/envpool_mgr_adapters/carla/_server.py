"""Launches CARLA."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from envpool_mgr import Command, ConfigError
from envpool_mgr_adapters.carla._client import PORTS
from envpool_mgr_adapters.carla._probe import CarlaProbe
from envpool_mgr_adapters.carla._versions import check_versions, installed_client, release_of

# Of 0.9 and of 0.10.
_SCRIPTS = ("CarlaUE4.sh", "CarlaUnreal.sh")


class CarlaServer(Command):
    """Runs CARLA 0.9.x or 0.10 off screen in each slot, on four ports in a row.

    Args:
        path: CARLA's folder, or its launch script. By default, the variable `CARLA_ROOT`.
        gpus: Device numbers, or how many, dealt out over the slots. By default those in
            `CUDA_VISIBLE_DEVICES`, or else all of NVIDIA's.
        quality: `"Low"` or `"Epic"`.
        args: Further arguments of the server.
        check_version: Refuse a server of another release than the installed `carla` package.
        allow_root: For a script that drops root's rights itself. CARLA will not run with them.
        env: As for `Command`, and so is every other option.

    Raises:
        ConfigError: The path is wrong, this is root, or the versions differ.
    """

    defaults = MappingProxyType(
        {
            # A first boot compiles shaders for minutes, and boots slow each other down.
            "startup_timeout": 600.0,
            "acquire_timeout": 1200.0,
            "max_starting": 1,
            "probe_interval": 5.0,
            "probe_timeout": 10.0,
            # It leaks.
            "recycle_episodes": 500,
            "recycle_age": 4 * 3600.0,
        }
    )

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        gpus: int | Sequence[int | str] | None = None,
        quality: str = "Low",
        args: Sequence[str] = (),
        check_version: bool = True,
        allow_root: bool = False,
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        script = _find_script(path)
        if os.geteuid() == 0 and not allow_root:
            raise ConfigError(
                "CARLA refuses to run as root. Run this as another user (in Docker, with --user), "
                "or start CARLA as one and pool it with Attached."
            )
        version = _packaged_version(script.parent)
        if check_version:
            check_versions(installed_client(), version)
        if quality not in ("Low", "Epic"):
            raise ConfigError(f"quality must be 'Low' or 'Epic'; got {quality!r}.")
        if isinstance(args, str) or any("rpc-port" in arg or "world-port" in arg for arg in args):
            raise ConfigError("args must be a list, and set no port: use first_port for that.")

        gpus = _visible_gpus() if gpus is None else gpus
        argv = ["-carla-rpc-port={port}", "-nosound", f"-quality-level={quality}"]
        if gpus is not None:
            argv.append("-graphicsadapter={gpu}")  # Vulkan ignores CUDA_VISIBLE_DEVICES
        if (release_of(version) or (1,)) >= (0, 9, 12):
            argv.append("-RenderOffScreen")
        else:
            argv.append("-opengl")
            env = {"DISPLAY": "", **(env or {})}
        usual = {"probe": CarlaProbe(check_version=check_version), "ports": PORTS}
        super().__init__([script, *argv, *args], gpus=gpus, env=env, **{**usual, **options})


def _find_script(path: str | os.PathLike[str] | None) -> Path:
    source = "path" if path else "CARLA_ROOT"
    given = path or os.environ.get("CARLA_ROOT")
    if not given:
        raise ConfigError("Where is CARLA? Pass its folder as path, or set CARLA_ROOT.")
    place = Path(given).expanduser().absolute()
    if not place.exists():
        raise ConfigError(f"{source} is {str(place)!r}, which does not exist.")
    script = next((f for f in (place, *(place / name for name in _SCRIPTS)) if f.is_file()), None)
    if script is None:
        raise ConfigError(f"{source} is {str(place)!r}, which has no {' or '.join(_SCRIPTS)}.")
    if not os.access(script, os.X_OK):
        raise ConfigError(f"{script} may not be run. Mend that with: chmod +x")
    return script


def _packaged_version(root: Path) -> str | None:
    """The release of a packaged CARLA, from the client that it comes with."""
    clients = sorted(root.glob("PythonAPI/carla/dist/carla-*"))
    return clients[0].name if clients else None


def _visible_gpus() -> list[str] | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        found = len(list(Path("/proc/driver/nvidia/gpus").glob("*")))
        return [str(device) for device in range(found)] or None
    return [device.strip() for device in visible.split(",") if device.strip().isdigit()] or None
