"""The rule for our own listeners: they ask for any token that is set, and need one if exposed."""

from __future__ import annotations

import hmac
import ipaddress
import os

from envpool_mgr._errors import ConfigError

TOKEN_VARIABLE = "ENVPOOL_MGR_TOKEN"
# What a listener of ours sends with a 401. Our HTTP clients send the token only to a server that
# has asked for it in this way, so that it stays out of the logs of other people's services.
CHALLENGE = {"WWW-Authenticate": 'Bearer realm="envpool-mgr"'}


def chosen_token(token: str | None = None) -> str | None:
    """`token`, or else the environment's, less the white space that no header can end with."""
    token = token or os.environ.get(TOKEN_VARIABLE)
    if token and token.isspace():
        raise ConfigError(f"The token is only white space. Set {TOKEN_VARIABLE} to a secret.")
    return token.strip() if token else None


def required_token(host: str, token: str | None = None) -> str | None:
    """What a listener on `host` must ask for: `token`, or else the environment's.

    Raises `ConfigError` if there is none, and other machines can reach `host`.
    """
    token = chosen_token(token)
    try:
        loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = host == "localhost"
    if not loopback and not token:
        raise ConfigError(
            f"Other machines can reach {host!r}, so it needs a token: {TOKEN_VARIABLE} must be set."
        )
    return token


def answer_to(challenge: str | None) -> str | None:
    """The `Authorization` for a 401 with this `WWW-Authenticate`, if it asks for our token."""
    token = chosen_token() if 'realm="envpool-mgr"' in (challenge or "") else None
    return token and f"Bearer {token}"


def is_authorized(header: str | bytes | None, token: str | None) -> bool:
    """Whether an `Authorization` header carries the token, if one is needed."""
    if not token:
        return True
    given = header.encode(errors="replace") if isinstance(header, str) else header or b""
    return hmac.compare_digest(given, f"Bearer {token}".encode())
