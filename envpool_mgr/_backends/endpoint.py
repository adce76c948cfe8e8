"""The address of an instance."""

from __future__ import annotations

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from envpool_mgr._errors import ConfigError


@dataclass(frozen=True)
class Endpoint:
    """Where an instance listens."""

    host: str
    port: int
    port_count: int = 1
    scheme: str = "http"
    path: str = ""

    @property
    def ports(self) -> tuple[int, ...]:
        """Every port of the instance's group, from `port` on."""
        return tuple(range(self.port, self.port + self.port_count))

    @property
    def address(self) -> str:
        """`host:port`."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        """The base URL, with no slash at its end."""
        return f"{self.scheme}://{self.address}{self.path}"

    @classmethod
    def parse(cls, address: str | Endpoint) -> Endpoint:
        """Reads `host:port` or a URL. Raises `ConfigError` for anything else."""
        if isinstance(address, Endpoint):
            return address
        text = address.strip() if isinstance(address, str) else ""
        if "@" in text:
            raise ConfigError("An address must not hold a user name or password.")
        try:
            parts = urlsplit(text if "://" in text else f"//{text}")
            port = (
                {"http": 80, "https": 443}.get(parts.scheme) if parts.port is None else parts.port
            )
        except ValueError as error:
            raise ConfigError(f"{address!r} is not an address: {error}.") from None
        if not parts.hostname or not port or parts.query or " " in text or not text.isprintable():
            raise ConfigError(f"{address!r} is not an address: write 'host:port' or a base URL.")
        if odd := re.search(r"[^\w.:%-]", parts.hostname):
            raise ConfigError(f"{address!r} is not an address: no host has {odd[0]!r} in its name.")
        return cls(parts.hostname, port, 1, parts.scheme or "http", parts.path.rstrip("/"))
