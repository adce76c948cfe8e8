"""The standard gRPC health check, over a plain socket.

It does without gRPC's own library. Probes run in the pool's owner, and a process that forks while
that library is at work can abort or deadlock the child.
"""

from __future__ import annotations

import socket
import time

import h2.connection
import h2.events
from grpc_health.v1 import health_pb2

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.probes import Probe

_PREFIX_BYTES = 5


class GrpcProbe(Probe):
    """Passes if the standard gRPC health service says SERVING for `service`."""

    def __init__(self, service: str = "") -> None:
        self.service = service

    def check(self, endpoint: Endpoint, timeout: float) -> None:
        request = health_pb2.HealthCheckRequest(service=self.service).SerializeToString()
        reply = _call(endpoint, "/grpc.health.v1.Health/Check", request, timeout)
        status = health_pb2.HealthCheckResponse.FromString(reply).status
        if status != health_pb2.HealthCheckResponse.SERVING:
            raise ConnectionError("the health service does not say SERVING")


def _call(endpoint: Endpoint, path: str, request: bytes, timeout: float) -> bytes:
    http = h2.connection.H2Connection()
    http.initiate_connection()
    target = {":method": "POST", ":scheme": "http", ":authority": endpoint.address, ":path": path}
    http.send_headers(
        1, [*target.items(), ("content-type", "application/grpc"), ("te", "trailers")]
    )
    # A byte that says "not compressed", and the length.
    http.send_data(1, len(request).to_bytes(_PREFIX_BYTES, "big") + request, end_stream=True)

    deadline, body = time.monotonic() + timeout, b""
    headers: dict[bytes | str, bytes | str] = {}
    with socket.create_connection((endpoint.host, endpoint.port), timeout) as sock:
        while b"grpc-status" not in headers:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            sock.settimeout(left)
            sock.sendall(http.data_to_send())
            data = sock.recv(65536)
            if not data:
                raise ConnectionError("the server hung up on the health check")
            for event in http.receive_data(data):
                if isinstance(event, h2.events.DataReceived):
                    body += event.data or b""
                elif isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                    headers.update(event.headers or ())
    if code := int(headers[b"grpc-status"]):
        raise ConnectionError(f"the health check gave gRPC status {code}")
    return body[_PREFIX_BYTES:]
