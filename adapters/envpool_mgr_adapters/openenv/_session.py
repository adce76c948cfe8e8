"""One session on an OpenEnv server's WebSocket, as a Gymnasium env."""

from __future__ import annotations

import contextlib
import json
from typing import Any

import gymnasium as gym

from envpool_mgr import Endpoint
from envpool_mgr._for_adapters import needs_extra
from envpool_mgr.extend import current_deadlines

with needs_extra("openenv"):
    from websockets.exceptions import WebSocketException
    from websockets.sync.client import connect

_MOST_BYTES = 100 * 2**20
_CLOSE_SECONDS = 2.0
# These say that the server has no session for us. Any other error is the env's answer.
_NO_SESSION = ("CAPACITY_REACHED", "FACTORY_ERROR", "SESSION_ERROR")


class _Fields(gym.Space[dict[str, Any]]):
    """An action or an observation, as the dict of its fields."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, dict)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fields)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "Fields()"


class OpenEnvSession(gym.Env[dict[str, Any], Any]):
    """The factory for a wrapper on a pool of OpenEnv servers.

    The options of `reset` are the env's arguments. The info is the server's whole result. An error
    of the env raises `RuntimeError`, as in OpenEnv's own client.
    """

    observation_space = action_space = _Fields()

    def __init__(self, endpoint: Endpoint) -> None:
        self._deadlines = current_deadlines()
        scheme = "wss" if endpoint.scheme == "https" else "ws"
        self._socket = connect(
            f"{scheme}://{endpoint.address}{endpoint.path}/ws",
            proxy=None,
            max_size=_MOST_BYTES,
            ping_interval=None,
            open_timeout=self._deadlines.step_timeout,
            close_timeout=_CLOSE_SECONDS,
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        arguments = {**({} if seed is None else {"seed": seed}), **(options or {})}
        result = self._ask({"type": "reset", "data": arguments}, self._deadlines.reset_timeout)
        return result["observation"], result

    def step(self, action: Any) -> Any:
        fields = action.model_dump(mode="json") if hasattr(action, "model_dump") else action
        result = self._ask({"type": "step", "data": fields}, self._deadlines.step_timeout)
        return result["observation"], float(result["reward"] or 0), result["done"], False, result

    @property
    def state(self) -> Any:
        return self._ask({"type": "state"}, self._deadlines.step_timeout)

    def close(self) -> None:
        """It waits until the server has ended the session, for which the next may need room."""
        with contextlib.suppress(WebSocketException, OSError):
            self._socket.send('{"type": "close"}')
            self._socket.recv(_CLOSE_SECONDS)
        self._socket.close()

    def _ask(self, message: dict[str, Any], timeout: float) -> Any:
        self._socket.send(json.dumps(message))
        reply = json.loads(self._socket.recv(timeout))
        data = reply["data"]
        if reply["type"] == "error":
            kind = ConnectionError if data.get("code") in _NO_SESSION else RuntimeError
            raise kind(
                f"{data.get('message')} ({data.get('code')}) {data.get('errors', '')}".strip()
            )
        return data
