"""`envpool-mgr gateway`."""

import json
import logging
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from envpool_mgr._backends.attached import Attached
from envpool_mgr._backends.base import Instance
from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.listening import TOKEN_VARIABLE, required_token
from envpool_mgr._backends.probes import HttpProbe
from envpool_mgr._backends.process import Process
from envpool_mgr._cli.serving import allow_many_connections, end_runs, wait_for_signal
from envpool_mgr._cli.text import log_to_terminal
from envpool_mgr._errors import ConfigError
from envpool_mgr._options import DEFAULT_TIMEOUTS
from envpool_mgr._pool.pool import Pool
from envpool_mgr._pool.update_file import UpdateFile
from envpool_mgr._references import resolve


class _Replicas(Attached):
    """The further probes may ask for weights, so only the first is made before those are pushed."""

    def __init__(self, urls: list[str], probes: list[HttpProbe]) -> None:
        super().__init__(urls, probe=probes[0])
        self._probes = probes

    def probe(self, instance: Instance, timeout: float) -> None:
        for probe in self._probes:
            probe.check(instance.endpoint, timeout)

    def _knock(self, instance: Instance, timeout: float) -> None:
        super().probe(instance, timeout)


def _probes(paths: list[str], body: str | None, expect: str) -> list[HttpProbe]:
    try:
        posted = None if body is None else json.loads(body)
    except ValueError as error:
        raise ConfigError(f"--health-json is not JSON: {error}.") from None
    return [*map(HttpProbe, paths[:-1]), HttpProbe(paths[-1], json=posted, expect=expect)]


def _hook(command: str) -> Callable[[Endpoint], None]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise ConfigError(f"--prepare is not a command: {error}.") from None

    def prepare(endpoint: Endpoint) -> None:
        process = Process([word.replace("{url}", endpoint.url) for word in words])
        ending = process.wait(DEFAULT_TIMEOUTS["startup_timeout"])
        process.stop()
        if ending is None or ending.code:
            raise RuntimeError(f"the command {ending or 'did not finish'}")

    return prepare


def gateway(
    urls: Annotated[list[str], typer.Argument(metavar="URL...", help="The replicas.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8080,
    host: Annotated[
        str, typer.Option(help=f"Beyond loopback, set {TOKEN_VARIABLE}.")
    ] = "127.0.0.1",
    health: Annotated[
        list[str] | None,
        typer.Option(help="A path that must give 2xx. Repeat it for more. Default: /health."),
    ] = None,
    health_json: Annotated[
        str | None, typer.Option(help="A body to POST to the last --health path.")
    ] = None,
    health_expect: Annotated[
        str, typer.Option(help="Text that the reply from the last --health path must contain.")
    ] = "",
    prepare: Annotated[
        str | None,
        typer.Option(help="A command that must succeed before a replica is let in. It gets {url}."),
    ] = None,
    idempotent: Annotated[
        list[str] | None, typer.Option(help="A further route that is safe to repeat. * matches.")
    ] = None,
    broadcast: Annotated[
        list[str] | None, typer.Option(help="A further route that goes to every replica.")
    ] = None,
    fault_on: Annotated[
        str | None,
        typer.Option(metavar="MODULE:FUNCTION", help="Says whether a Reply is a fault."),
    ] = None,
    whole_streams: Annotated[
        bool, typer.Option("--whole-streams", help="Read streams to their end, and fail over.")
    ] = False,
    pin_header: Annotated[
        str, typer.Option(help="Requests with the same value go to the same replica.")
    ] = "X-Session-ID",
    capacity: Annotated[int, typer.Option(help="Requests at once for each replica.")] = 256,
    timeout: Annotated[
        float, typer.Option(help="Seconds for a reply, or between two parts of a stream.")
    ] = 600.0,
    acquire_timeout: Annotated[
        float, typer.Option(help="Seconds that a request waits out an outage.")
    ] = DEFAULT_TIMEOUTS["acquire_timeout"],
    probe_interval: float = DEFAULT_TIMEOUTS["probe_interval"],
    probe_timeout: float = DEFAULT_TIMEOUTS["probe_timeout"],
    max_body_bytes: Annotated[int, typer.Option(help="A larger request gets 413.")] = 128 * 2**20,
    max_held_bytes: Annotated[
        int, typer.Option(help="The most that it holds of requests and replies.")
    ] = 512 * 2**20,
    metrics_port: Annotated[int | None, typer.Option(help="Serve Prometheus metrics.")] = None,
    log_dir: Annotated[
        Path | None, typer.Option(help="For the journal and the record of updates.")
    ] = None,
) -> None:
    """Give HTTP replicas one address that outlasts their failures, until Ctrl-C or SIGTERM.

    Example: envpool-mgr gateway http://127.0.0.1:8001 http://127.0.0.1:8002 --port 8000
    """
    from envpool_mgr._services import Gateway  # aiohttp would slow the start of every serve-env

    log_to_terminal(logging.INFO)
    allow_many_connections()
    required_token(host)  # or the replicas would be prepared before the refusal
    sys.path.insert(0, os.getcwd())
    rule: Any = resolve("--fault-on", fault_on) if fault_on else None
    replicas = _Replicas(urls, _probes(health or ["/health"], health_json, health_expect))
    replicas._update_file = file = UpdateFile(log_dir, [at.address for at in replicas.endpoints])
    with (
        Pool(
            replicas,
            name="gateway",
            capacity=capacity,
            prepare=_hook(prepare) if prepare and prepare.strip() else None,
            probe_interval=probe_interval,
            probe_timeout=probe_timeout,
            log_dir=log_dir,
        ) as pool,
        Gateway(
            pool,
            port=port,
            host=host,
            idempotent=idempotent or (),
            pin_header=pin_header,
            timeout=timeout,
            acquire_timeout=acquire_timeout,
            max_body_bytes=max_body_bytes,
            max_held_bytes=max_held_bytes,
            whole_streams=whole_streams,
            broadcast=broadcast or (),
            fault_on=rule,
        ) as served,
    ):
        if metrics_port is not None:
            print(f"Metrics at {pool.serve_metrics(metrics_port, host=host)}")
        ending = wait_for_signal(f"Gateway to {pool.size} replicas at {served.url}", [pool])
    end_runs(ending, [file])
