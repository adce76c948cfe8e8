"""Launches CARLA."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from envpool_mgr import Command, ConfigError
from envpool_mgr._for_adapters import visible_gpus
from envpool_mgr_adapters.carla import _images
from envpool_mgr_adapters.carla._client import PORTS
from envpool_mgr_adapters.carla._probe import CarlaProbe
from envpool_mgr_adapters.carla._versions import check_versions, installed_client, release_of

logger = logging.getLogger("envpool_mgr.carla")

_NVIDIA = Path("/proc/driver/nvidia/gpus")


class CarlaServer(Command):
    """Runs CARLA 0.9.x or 0.10 off screen in each slot, on four ports in a row.

    One server boots at a time, and each is recycled after 500 episodes or four hours. The time-outs
    are those of `CarlaProbe`.

    Args:
        path: CARLA's folder, or its launch script. By default, the variable `CARLA_ROOT`. With
            an `image` it is the place in there, by default that of the official ones.
        image: A Docker image, or an Apptainer one, to run CARLA from.
        engine: `"docker"` or `"apptainer"`. By default the second for a `.sif` file.
        engine_args: Further arguments of `docker run` or `apptainer exec`.
        gpus: How many of this job's devices, or which, are dealt out over the slots. By default
            all of them. Without Docker, a list holds Vulkan's numbers. They are passed as
            `-graphicsadapter`, which some drivers ignore. A UUID becomes the card's place on the
            PCI bus. Under Docker a server sees only its own GPU, by `nvidia-smi`'s number or UUID.
        quality: `"Low"` or `"Epic"`. By default CARLA's own: Low is reported to crash off screen.
        args: Further arguments of the server. With `-nullrhi`, a camera crashes it.
        check_version: Refuse a server of another release than the installed `carla` package.
        allow_root: For a script that drops root's rights itself. CARLA will not run with them.
        env: As for `Command`, and so is every other option.

    Raises:
        ConfigError: The path is wrong, this is root, or the versions differ.
    """

    defaults = MappingProxyType(
        {
            **CarlaProbe.defaults,
            # Boots slow each other down.
            "max_starting": 1,
            # It leaks.
            "recycle_episodes": 500,
            "recycle_age": 4 * 3600.0,
        }
    )

    _may_overlap = False  # two would not fit on its card

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        gpus: int | Sequence[int | str] | None = None,
        image: str | None = None,
        engine: str | None = None,
        engine_args: Sequence[str] = (),
        quality: str | None = None,
        args: Sequence[str] = (),
        check_version: bool = True,
        allow_root: bool = False,
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        if image is None:
            if engine or engine_args:
                raise ConfigError("engine and engine_args need an image.")
            script = _find_script(path)
            version = _packaged_version(script.parent)
        else:
            engine = _images.engine_for(image := os.fspath(image), engine)
            version = image.rpartition("/")[2]
        if os.geteuid() == 0 and not allow_root and engine != "docker":
            raise ConfigError(
                "CARLA refuses to run as root. Run this as another user (in Docker, with --user), "
                "or start CARLA as one and pool it with Attached."
            )
        if check_version:
            check_versions(installed_client(), version)
        if quality not in (None, "Low", "Epic"):
            raise ConfigError(f"quality must be 'Low' or 'Epic'; got {quality!r}.")
        if isinstance(args, str) or any("rpc-port" in arg or "world-port" in arg for arg in args):
            raise ConfigError("args must be a list, and set no port: use first_port for that.")
        if isinstance(engine_args, str):
            raise ConfigError("engine_args must be a list.")

        self._takes_vulkans_numbers = engine != "docker"
        if gpus is None:
            own = visible_gpus()
            gpus = len(_cards() if own is None else own) or None
            if own == [] and engine == "docker":
                gpus = 1  # which fails the start, where --gpus=all would take other jobs' cards
        if isinstance(gpus, int) and self._takes_vulkans_numbers:
            _warn_of_numbering()
        argv = ["-carla-rpc-port={port}", "-nosound"]
        if quality is not None:
            argv.append(f"-quality-level={quality}")
        if gpus is not None and engine != "docker":
            argv.append("-graphicsadapter={gpu}")  # Vulkan ignores CUDA_VISIBLE_DEVICES
        if (release_of(version) or (1,)) >= (0, 9, 12):
            argv.append("-RenderOffScreen")
        else:
            argv.append("-opengl")
            env = {"DISPLAY": "", **(env or {})}
        usual: dict[str, Any] = {"probe": CarlaProbe(check_version=check_version), "ports": PORTS}
        if image is None:
            program = [str(script)]
        elif engine == "docker":
            before = _images.docker(bool(gpus), env or ())
            program = [*before, *engine_args, image, *_images.launcher(path)]
        else:
            program = [*_images.apptainer(), *engine_args, image, *_images.launcher(path)]
        super().__init__([*program, *argv, *args], gpus=gpus, env=env, **{**usual, **options})

    def _devices(self) -> list[str]:
        if not self._takes_vulkans_numbers:
            return super()._devices()
        if isinstance(self._gpus, list):
            return self._gpus
        return [_number_of(device) for device in super()._devices()]


def _warn_of_numbering() -> None:
    if own := visible_gpus():
        logger.warning(
            "CARLA takes Vulkan's numbers for GPUs, and is given %s from CUDA_VISIBLE_DEVICES. "
            "Those may be other cards: compare with `vulkaninfo --summary`, and set gpus.",
            ", ".join(map(_number_of, own)),
        )


def _find_script(path: str | os.PathLike[str] | None) -> Path:
    source = "path" if path else "CARLA_ROOT"
    given = path or os.environ.get("CARLA_ROOT")
    if not given:
        raise ConfigError("Where is CARLA? Pass its folder as path, or set CARLA_ROOT.")
    place = Path(given).expanduser().absolute()
    if not place.exists():
        raise ConfigError(f"{source} is {str(place)!r}, which does not exist.")
    script = next(
        (f for f in (place, *(place / name for name in _images.SCRIPTS)) if f.is_file()), None
    )
    if script is None:
        raise ConfigError(
            f"{source} is {str(place)!r}, which has no {' or '.join(_images.SCRIPTS)}."
        )
    if not os.access(script, os.X_OK):
        raise ConfigError(f"{script} may not be run. Mend that with: chmod +x")
    return script


def _packaged_version(root: Path) -> str | None:
    """The release of a packaged CARLA, from the client that it comes with."""
    clients = sorted(root.glob("PythonAPI/carla/dist/carla-*"))
    return clients[0].name if clients else None


def _number_of(device: str) -> str:
    """Vulkan takes no UUID, so that becomes the card's place on the PCI bus."""
    if device.isdecimal():
        return device
    for number, card in enumerate(_cards()):
        if device in card.read_text():
            return str(number)
    raise ConfigError(
        f"CARLA takes Vulkan's number for a GPU, and that of {device} is not known. Set gpus to a "
        "list of this job's numbers in `vulkaninfo --summary`."
    )


def _cards() -> list[Path]:
    return sorted(_NVIDIA.glob("*/information"))
