"""The stand-in's command line."""

import argparse
import asyncio
import contextlib
import sys

from envpool_mgr._for_adapters import needs_extra
from envpool_mgr_adapters.carla._versions import installed_client
from envpool_mgr_adapters.carla.standin import _FAULTS


def main() -> None:
    with needs_extra("carla"):
        from envpool_mgr_adapters.carla.standin._server import serve

    parser = argparse.ArgumentParser(
        prog="python -m envpool_mgr_adapters.carla.standin",
        description="A stand-in for a CARLA server, on loopback. It ignores CARLA's other flags.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--port", "-carla-rpc-port", type=int, default=2000, help="streams use the next one"
    )
    parser.add_argument(
        "--release",
        default=installed_client() or "0.9.16",
        help="the version to report and speak (default: the installed client's)",
    )
    parser.add_argument("--fault", choices=_FAULTS, default="none", help="a fault to start with")
    options, others = parser.parse_known_args()
    if unknown := [flag for flag in others if flag.startswith("--")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(serve(options.port, options.release, options.fault))
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on ports {options.port} and {options.port + 1}: {error}")


if __name__ == "__main__":
    main()
