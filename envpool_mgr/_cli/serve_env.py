"""`envpool-mgr serve-env`."""

import faulthandler
import logging
import os
import sys
from typing import Annotated

import typer

from envpool_mgr._backends.listening import TOKEN_VARIABLE
from envpool_mgr._cli.serving import wait_for_signal
from envpool_mgr._cli.text import log_to_terminal
from envpool_mgr._env.spec.recipe import make_named
from envpool_mgr._rpc import schema
from envpool_mgr._rpc.server import EnvServer


def serve_env(
    env: Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id, or module:factory.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 50051,
    host: Annotated[
        str, typer.Option(help=f"Beyond loopback, set {TOKEN_VARIABLE} too.")
    ] = "127.0.0.1",
    render_mode: Annotated[str | None, typer.Option(help="Passed to the factory.")] = None,
    max_streams: Annotated[
        int, typer.Option(min=1, max=1024, help="The most clients at once. Each has its own env.")
    ] = 16,
    max_message_bytes: Annotated[
        int, typer.Option(min=1024, max=2**31 - 1, help="The largest request or reply.")
    ] = schema.DEFAULT_MAX_MESSAGE_BYTES,
) -> None:
    """Serve a Gymnasium env over gRPC, until Ctrl-C or SIGTERM.

    Example: envpool-mgr serve-env CartPole-v1 --port 50051
    """
    log_to_terminal(logging.WARNING)
    faulthandler.enable(all_threads=False)  # the pool finds the stack of a segfault in the log
    sys.path.insert(0, os.getcwd())
    server = EnvServer(
        lambda: make_named(env, **({"render_mode": render_mode} if render_mode else {})),
        host=host,
        port=port,
        max_streams=max_streams,
        max_message_bytes=max_message_bytes,
    )
    wait_for_signal(f"Serving {env} on {server.endpoint.address}")
    server.close()
    sys.stdout.flush()
    os._exit(0)  # a normal exit would wait for an env that is stuck in a step
