"""`python -m envpool_mgr_adapters.crystal`."""

import os
from enum import Enum
from typing import Annotated

import typer

from envpool_mgr._for_adapters import needs_extra
from envpool_mgr_adapters._serving.app import Handler, Host, Port, serve


class Calculator(str, Enum):
    emt = "emt"
    chgnet = "chgnet"


def main(
    port: Port,
    calculator: Calculator = Calculator.emt,
    max_seconds: Annotated[
        float, typer.Option(min=0.001, help="The processor time for one relaxation.")
    ] = 20.0,
    host: Host = "127.0.0.1",
) -> None:
    """Serve POST /relax and GET /health.

    Example: python -m envpool_mgr_adapters.crystal --port 8200 --calculator emt
    """
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # a pool scales by processes

    def load() -> Handler:
        with needs_extra("crystal"):
            from envpool_mgr_adapters.crystal._relax import Relaxer

        return Relaxer(calculator.value, max_seconds).check

    serve("/relax", load, host=host, port=port, max_body_bytes=2**18)


if __name__ == "__main__":
    typer.run(main)
