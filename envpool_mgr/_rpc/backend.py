"""The probe and the backend for servers of env.proto."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from envpool_mgr._backends.command import Command, Word
from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.probes import Probe
from envpool_mgr._errors import ConfigError
from envpool_mgr._rpc.channels import open_channel


class GrpcProbe(Probe):
    """Passes if the standard gRPC health service says SERVING for `service`."""

    def __init__(self, service: str = "") -> None:
        self.service = service

    def check(self, endpoint: Endpoint, timeout: float) -> None:
        request = health_pb2.HealthCheckRequest(service=self.service)
        try:
            with open_channel(endpoint) as channel:
                status = health_pb2_grpc.HealthStub(channel).Check(request, timeout=timeout).status
        except grpc.RpcError as error:
            raise ConnectionError(f"the health check gave {error.code().name}") from None
        if status != health_pb2.HealthCheckResponse.SERVING:
            raise ConnectionError("the health service does not say SERVING")


class GrpcServer(Command):
    """Runs `envpool-mgr serve-env TARGET` in each slot. Its client is `GrpcEnv`.

    Args:
        target: A Gymnasium id, or `module:factory`. The module is found as this process would.
        args: Further arguments of `serve-env`, such as `["--render-mode", "rgb_array"]`.
        env: As for `Command`, and so is every other option.
    """

    def __init__(
        self,
        target: str,
        *,
        args: Sequence[Word] = (),
        env: Mapping[str, Word] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(target, str) or not target or target.startswith(("-", "__main__:")):
            raise ConfigError(
                "target must be a Gymnasium id, or 'module:factory' with a module that another "
                f"process can import; got {target!r}."
            )
        path = os.pathsep.join(dict.fromkeys(map(os.path.abspath, sys.path)))
        serve = [sys.executable, "-m", "envpool_mgr", "serve-env", target]
        super().__init__(
            [*serve, "--host", "{host}", "--port", "{port}", *args],
            env={"PYTHONPATH": path, **(env or {})},
            **{"probe": GrpcProbe(), **options},
        )
