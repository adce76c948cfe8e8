"""The rule for our own listeners: loopback, or a token."""

from __future__ import annotations

import hmac
import ipaddress

from envpool_mgr._errors import ConfigError

TOKEN_VARIABLE = "ENVPOOL_MGR_TOKEN"


def check_exposure(host: str, token: str | None, option: str) -> None:
    """Raises `ConfigError` if `host` is reachable from other machines and there is no token."""
    try:
        loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = host == "localhost"
    if not loopback and not token:
        raise ConfigError(f"Other machines can reach {host!r}, so {option} must be set.")


def is_authorized(header: str | bytes | None, token: str | None) -> bool:
    """Whether an `Authorization` header carries the token, if one is needed."""
    if not token:
        return True
    given = header.encode(errors="replace") if isinstance(header, str) else header or b""
    return hmac.compare_digest(given, f"Bearer {token}".encode())
