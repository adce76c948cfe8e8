"""A private Ray for examples and tests."""

from __future__ import annotations

import contextlib
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from envpool_mgr import ConfigError
from envpool_mgr._for_adapters import needs_extra

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this is what makes Ray use 127.0.0.1 on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # On a loaded machine a nice worker takes over a minute to restart.
    "RAY_worker_niceness": "0",
}


@contextlib.contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """Runs a Ray of its own for the `with` block, which talks to nothing but loopback.

    Plain `ray.init()` listens on the machine's network address, reports usage, and asks the cloud
    metadata services who hosts it. `options` go to `ray.init`. Ray's workers get a scratch `HOME`.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise ConfigError("Ray is running already, and local_ray starts one of its own.")
    variables = {**_PRIVATE, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with tempfile.TemporaryDirectory(prefix="ray-home-") as home, _environment(variables):
        with needs_extra("ray"):
            import ray
            from ray._private import ray_constants
            from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

        # Ray has read the variable already if it was imported before.
        if not hasattr(ray_constants, "ENABLE_RAY_CLUSTER"):
            raise ImportError(f"local_ray cannot keep Ray {ray.__version__} on loopback.")
        ray_constants.ENABLE_RAY_CLUSTER = False
        # With a cluster file at home, it does not look for a cloud.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        scratch = {
            "HOME": home,
            "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        }
        # Ray keeps the first token that it sees, which would lock it out of its next cluster.
        forget_token = AuthenticationTokenLoader.instance().reset_cache
        forget_token()
        try:
            with _environment(scratch):
                ray.init(address="local", include_dashboard=False, **options)
            yield
        finally:
            ray.shutdown()
            forget_token()


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
