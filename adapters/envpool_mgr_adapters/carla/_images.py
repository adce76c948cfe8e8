"""The commands that run CARLA from an image."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Iterable

from envpool_mgr import ConfigError

# Of 0.9 and of 0.10.
SCRIPTS = ("CarlaUE4.sh", "CarlaUnreal.sh")
# Where the official images have CARLA. Apptainer ignores an image's working folder.
_FOLDERS = ("/workspace", "/home/carla", ".")
_NAME = "envpool-carla-{port}"


def engine_for(image: str, engine: str | None) -> str:
    engine = engine or ("apptainer" if image.endswith(".sif") else "docker")
    if engine not in ("docker", "apptainer"):
        raise ConfigError(f"engine must be 'docker' or 'apptainer'; got {engine!r}.")
    if not image or image.startswith("-"):
        raise ConfigError(f"image must name an image; got {image!r}.")
    if shutil.which(engine) is None:
        raise ConfigError(f"The image {image!r} needs {engine}, which is not on the PATH.")
    return engine


def docker(has_gpu: bool, variables: Iterable[str]) -> list[str]:
    """The words before the image. The container sees one GPU, so Vulkan cannot take another."""
    return [
        *("docker", "run", "--rm", "--init", f"--name={_NAME}", "--network=host"),
        "--gpus=device={gpu}" if has_gpu else "--gpus=all",
        "--env=NVIDIA_DRIVER_CAPABILITIES=all",  # Vulkan is not among the usual ones
        *(f"--env={name}" for name in variables),
    ]


def apptainer() -> list[str]:
    """The words before the image. The server is our own descendant, so it needs no `stop`."""
    return ["apptainer", "exec", "--nv", "--writable-tmpfs"]


def launcher(path: str | os.PathLike[str] | None) -> list[str]:
    """The words after the image, which find the launch script inside it."""
    folders = [os.fspath(path)] if path else _FOLDERS
    places = [p for folder in folders for p in (folder, *(f"{folder}/{s}" for s in SCRIPTS))]
    search = f'for s in {shlex.join(places)}; do [ -f "$s" ] && exec bash "$s" "$@"; done'
    return ["sh", "-c", f"{search}; echo 'No CARLA found in the image: set path'; exit 127", "sh"]
