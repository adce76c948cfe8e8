"""The Gymnasium env that talks to a server of env.proto."""

from __future__ import annotations

import builtins
import contextlib
import functools
import weakref
from typing import Any, SupportsFloat

import grpc
import gymnasium as gym

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.listening import chosen_token
from envpool_mgr._env.child.simulators import SimulatorLost
from envpool_mgr._env.process.portable import RemoteTraceback
from envpool_mgr._env.spec.building import current_deadlines
from envpool_mgr._errors import ConfigError
from envpool_mgr._options import seconds
from envpool_mgr._rpc import schema
from envpool_mgr._rpc.channels import open_channel
from envpool_mgr._rpc.spaces import read_space
from envpool_mgr._rpc.stream import Stream
from envpool_mgr._rpc.tensors import in_field, value_pieces
from envpool_mgr._rpc.values import read_value, refuse, write_value

# The server has understood us, and says no. Every other status is a fault.
_REFUSALS = {
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.UNIMPLEMENTED,
}


class RemoteEnvError(RuntimeError):
    """A served env raised an exception whose type is not one of Python's own.

    Attributes:
        served_type: That type's name, by which `fault_on` knows it.
    """

    served_type: str | None = None


class GrpcEnv(gym.Env[Any, Any]):
    """The client of `envpool-mgr serve-env`, or of any other server of env.proto.

    It is a factory for `ResilientEnv` as it is, and takes that wrapper's deadlines unless it is
    given its own. So it is safe with `isolation="none"`. By itself it does not recover: its calls
    raise `TimeoutError` or `ConnectionError`, or `ConfigError` if the server refuses them.

    Args:
        endpoint: An `Endpoint`, or `host:port`.
        token: For a server that demands one. By default, the variable `ENVPOOL_MGR_TOKEN`.
    """

    # With `_recall`, this saves the wrapper two copies of each observation.
    _GIVES_NEW_RESULTS = True

    def __init__(
        self,
        endpoint: Endpoint | str,
        *,
        step_timeout: float | None = None,
        reset_timeout: float | None = None,
        token: str | None = None,
    ) -> None:
        defaults = current_deadlines()
        self._endpoint = Endpoint.parse(endpoint)
        self._step_timeout = seconds(
            "step_timeout", defaults.step_timeout if step_timeout is None else step_timeout
        )
        self._reset_timeout = seconds(
            "reset_timeout", defaults.reset_timeout if reset_timeout is None else reset_timeout
        )
        token = chosen_token(token)
        self._credentials = (("authorization", f"Bearer {token}"),) if token else ()
        self._stream: Stream | None = None
        self._closers = contextlib.ExitStack()
        weakref.finalize(self, self._closers.close).atexit = False

        with open_channel(self._endpoint) as channel:
            describe: Any = channel.unary_unary(f"/{schema.SERVICE}/Describe")
            try:
                data = describe(b"", timeout=self._reset_timeout, metadata=self._credentials)
            except grpc.RpcError as error:
                raise self._translate(error) from None
        description = schema.Description.FromString(data)
        self.observation_space = read_space(description.observation_space)
        self.action_space = read_space(description.action_space)
        self.metadata = {"render_modes": [], **(read_value(description.metadata) or {})}
        self.render_mode = description.render_mode or None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        request = schema.Request(reset={"seed": seed})
        write_value(options, request.reset.options)
        if self._stream is None or self._stream.closed:
            self.close()
            channel = self._closers.enter_context(open_channel(self._endpoint))
            shortest = min(self._step_timeout, self._reset_timeout)
            self._stream = Stream(channel, self._credentials, shortest)
            self._closers.callback(self._stream.close)
        reply = self._exchange(request.SerializeToString(), self._reset_timeout)
        return read_value(reply.observation), read_value(reply.info) or {}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        step = in_field("Step", "action", value_pieces(action, refuse))
        request = b"".join(in_field("Request", "step", step)[0])
        reply = self._exchange(request, self._step_timeout)
        info = (reply.HasField("info") and read_value(reply.info)) or {}
        return read_value(reply.observation), reply.reward, reply.terminated, reply.truncated, info

    def render(self) -> Any:
        reply = self._exchange(schema.Request(render={}).SerializeToString(), self._step_timeout)
        return read_value(reply.observation)

    def close(self) -> None:
        self._closers.close()

    def _exchange(self, request: bytes, timeout: float) -> Any:
        if self._stream is None or self._stream.closed:
            raise gym.error.ResetNeeded("No episode is running: call reset() first.")
        try:
            data = self._stream.exchange(request, timeout)
        except grpc.RpcError as error:
            raise self._translate(error) from None
        reply = schema.Reply.FromString(data)
        if reply.HasField("error"):
            raise _rebuild(reply.error) from RemoteTraceback(reply.error.traceback)
        self._recall = functools.partial(read_value, reply.observation)
        return reply

    def _translate(self, error: grpc.RpcError) -> Exception:
        code = error.code()
        text = f"{self._endpoint.address} gave {code.name}: {error.details()}"
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return TimeoutError(text)
        return ConfigError(text) if code in _REFUSALS else ConnectionError(text)


def _rebuild(error: Any) -> Exception:
    if error.HasField("exit_code"):
        return SimulatorLost(error.message, error.exit_code)
    kind = getattr(builtins, error.type, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        with contextlib.suppress(TypeError):  # a few need more than a message
            return kind(error.message)
    remote = RemoteEnvError(f"{error.type}: {error.message}")
    remote.served_type = error.type
    return remote
