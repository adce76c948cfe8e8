"""Serves the metrics page over HTTP."""

from __future__ import annotations

import contextlib
import os
import socket
import socketserver
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.listening import check_exposure, is_authorized
from envpool_mgr._errors import ConfigError, EnvPoolError
from envpool_mgr._forks import private
from envpool_mgr._observe import metrics
from envpool_mgr._observe.status import PoolStatus
from envpool_mgr._options import count

_MAX_CLIENTS = 32


class MetricsServer(socketserver.ThreadingTCPServer):
    """Answers `GET /metrics` from background threads, from construction until `close`."""

    allow_reuse_address = True
    daemon_threads = True
    block_on_close = False

    def __init__(
        self, status: Callable[[], PoolStatus], *, port: int, host: str, token: str | None
    ) -> None:
        check_exposure(host, token, "token")
        self.status, self.token = status, token
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._room = threading.BoundedSemaphore(_MAX_CLIENTS)
        self._pid = os.getpid()
        try:
            super().__init__((host, count("port", port, least=0, most=65535)), _Handler)
        except OSError as error:
            raise ConfigError(f"Cannot serve metrics on {host}, port {port}: {error}.") from error
        private(self.socket)
        self.url = Endpoint(host, self.server_address[1]).url + "/metrics"
        threading.Thread(target=self.serve_forever, name="envpool-metrics", daemon=True).start()

    def close(self) -> None:
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)  # wakes the thread from its poll
            self.shutdown()
            self.server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with contextlib.suppress(OSError):
                super().finish_request(private(request), client_address)
        finally:
            self._room.release()


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 10

    def do_GET(self) -> None:
        if not is_authorized(self.headers.get("Authorization"), self.server.token):
            self._reply(401, b"Send 'Authorization: Bearer TOKEN'.\n")
        elif self.path.partition("?")[0] != "/metrics":
            self._reply(404, b"The page is at /metrics.\n")
        else:
            try:
                self._reply(200, metrics.render(self.server.status()))
            except EnvPoolError as error:
                self._reply(503, f"{error}\n".encode())

    def _reply(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", metrics.CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not worth a line each."""
