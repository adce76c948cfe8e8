"""Serves the metrics and the status page over HTTP."""

from __future__ import annotations

import base64
import contextlib
import ipaddress
import os
import socket
import socketserver
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.listening import is_authorized, required_token
from envpool_mgr._errors import ConfigError, EnvPoolError
from envpool_mgr._forks import private
from envpool_mgr._observe import metrics, page
from envpool_mgr._observe.status import PoolStatus
from envpool_mgr._options import count

_MAX_CLIENTS = 32


class MetricsServer(socketserver.ThreadingTCPServer):
    """Answers `GET /metrics` and `GET /` in the background, from construction until `close`."""

    allow_reuse_address = True
    daemon_threads = True
    block_on_close = False

    def __init__(
        self, status: Callable[..., PoolStatus], *, port: int, host: str, token: str | None
    ) -> None:
        self.status, self.token = status, required_token(host, token)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._room = threading.BoundedSemaphore(_MAX_CLIENTS)
        self.metrics = metrics.Page()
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

    def process_request(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request(request, client_address)
        except RuntimeError:  # no thread can be had, at the limit on processes
            self.process_request_thread(request, client_address)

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
        path, token = self.path.partition("?")[0], self.server.token
        try:
            if not is_authorized(_as_bearer(self.headers.get("Authorization", "")), token):
                text = b"Send 'Authorization: Bearer TOKEN', or the token as a password.\n"
                self._reply(401, text, {"WWW-Authenticate": 'Basic realm="envpool-mgr"'})
            elif path == "/metrics":
                self._reply(200, self.server.metrics.render(self.server.status()))
            elif path != "/":
                self._reply(404, b"The status page is at /, and the metrics are at /metrics.\n")
            elif token or _is_unmistakable(self.headers.get("Host", "")):
                self._reply(200, page.render(self.server.status(history=True)), page.HEADERS)
            else:
                self._reply(403, b"Open the status page by its address, or as localhost.\n")
        except EnvPoolError as error:
            self._reply(503, f"{error}\n".encode())

    def _reply(self, status: int, body: bytes, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        usual = {"Content-Type": metrics.CONTENT_TYPE, "X-Content-Type-Options": "nosniff"}
        for name, value in {**usual, "Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not worth a line each."""


def _as_bearer(header: str) -> str | bytes:
    """A browser can send a token only as a password."""
    with contextlib.suppress(ValueError):
        if header.startswith("Basic "):
            return b"Bearer " + base64.b64decode(header[6:]).partition(b":")[2]
    return header


def _is_unmistakable(host: str) -> bool:
    """Any web site can point a name of its own at loopback, and would then read the logs."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
