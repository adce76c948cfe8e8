"""`envpool-mgr init`."""

from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from envpool_mgr._cli.text import say
from envpool_mgr._errors import ConfigError


def init(file: Annotated[Path, typer.Argument(help="Where to write.")] = Path("pool.toml")) -> None:
    """Write a commented pool.toml that runs as it is.

    Example: envpool-mgr init
    """
    path = file / "pool.toml" if file.is_dir() else file
    try:
        with path.open("xb") as new:
            new.write(resources.files("envpool_mgr._config").joinpath("template.toml").read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    say(f"Wrote {path}. Next: envpool-mgr serve {path}")
