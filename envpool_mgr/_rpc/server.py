"""Serves any Gymnasium env by the protocol in env.proto."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import grpc
import gymnasium as gym
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.listening import is_authorized, required_token
from envpool_mgr._env.child.simulators import OwnSimulators, SimulatorLost
from envpool_mgr._env.spec.old_gym import as_gymnasium
from envpool_mgr._errors import ConfigError, describe_error, printable
from envpool_mgr._rpc import schema
from envpool_mgr._rpc.spaces import write_space
from envpool_mgr._rpc.tensors import in_field, value_pieces
from envpool_mgr._rpc.values import Malformed, read_value, refuse, write_value

logger = logging.getLogger("envpool_mgr.server")

AnyEnv = gym.Env[Any, Any]
# A stream that its client has just cancelled may not have been cleared away yet.
_ROOM_SECONDS = 2.0
_SPARE_THREADS = 16


class EnvServer:
    """Each stream has an env to itself. Envs are built as needed, and used again."""

    def __init__(
        self,
        factory: Callable[[], AnyEnv],
        *,
        host: str,
        port: int,
        max_streams: int,
        max_message_bytes: int,
    ) -> None:
        self._factory = factory
        self._token = required_token(host)
        self._max_streams = max_streams
        self._max_message_bytes = max_message_bytes
        self._room = threading.BoundedSemaphore(max_streams)
        self._idle: queue.LifoQueue[AnyEnv] = queue.LifoQueue()
        self._sent_as_text: set[type] = set()
        self._simulators: dict[int, OwnSimulators] = {}
        env = self._build()
        self._description = self._describe(env)
        self._idle.put(env)

        threads = max_streams + _SPARE_THREADS
        self._server = grpc.server(
            ThreadPoolExecutor(threads),
            maximum_concurrent_rpcs=threads,
            options=[
                ("grpc.so_reuseport", 0),  # or a second server silently shares the port
                ("grpc.max_receive_message_length", max_message_bytes),
                # A client whose machine has gone must not keep its env for ever.
                ("grpc.keepalive_time_ms", 300_000),
                ("grpc.keepalive_timeout_ms", 300_000),
            ],
        )
        # With no deserializer we get bytes, and can say what is wrong with them.
        handlers: dict[str, Any] = {
            "Describe": grpc.unary_unary_rpc_method_handler(self._on_describe),
            "Run": grpc.stream_stream_rpc_method_handler(self._on_run),
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(schema.SERVICE, handlers)]
        )
        status = health.HealthServicer()
        status.set(schema.SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(status, self._server)
        try:
            bound = self._server.add_insecure_port(Endpoint(host, port).address)
        except RuntimeError:
            raise ConfigError(f"Cannot listen on {host}, port {port}. Is it taken?") from None
        self.endpoint = Endpoint(host, bound)
        self._server.start()

    def close(self) -> None:
        """Stops serving, and closes every env that is not stuck in a call."""
        self._server.stop(None).wait(1.0)
        for _ in range(self._max_streams):
            if not self._room.acquire(timeout=0.5):
                break
        while not self._idle.empty():
            self._idle.get().close()

    def _describe(self, env: AnyEnv) -> bytes:
        description = schema.Description(render_mode=env.render_mode or "")
        write_space(env.observation_space, description.observation_space)
        write_space(env.action_space, description.action_space)
        write_value(env.metadata, description.metadata, self._as_text)
        return bytes(description.SerializeToString())

    def _on_describe(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        self._authorize(context)
        try:
            schema.DescribeRequest.FromString(request)
        except DecodeError as error:
            _refuse(context, error)
        return self._description

    def _on_run(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._authorize(context)
        if not self._room.acquire(timeout=_ROOM_SECONDS):
            full = f"All {self._max_streams} envs of this server are in use (--max-streams)."
            context.abort(grpc.StatusCode.UNAVAILABLE, full)
        env = None
        try:
            for data in requests:
                try:
                    operation, argument = _read_request(data)
                except (DecodeError, Malformed) as error:
                    _refuse(context, error)
                if env is None and operation != "reset":
                    context.abort(grpc.StatusCode.FAILED_PRECONDITION, "Reset comes first.")
                try:
                    env = env or self._take_env()
                    reply = self._run_watched(env, operation, argument)
                except Exception as error:
                    if isinstance(error, SimulatorLost) and env is not None:
                        self._discard(env)
                        env = None
                    reply = _error_reply(error).SerializeToString()
                yield self._within_limit(reply, context)
        finally:
            if env is not None:
                self._idle.put(env)
            self._room.release()

    def _take_env(self) -> AnyEnv:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            return self._build()

    def _build(self) -> AnyEnv:
        simulators, env = OwnSimulators(), as_gymnasium(self._factory())
        self._simulators[id(env)] = simulators
        return env

    def _discard(self, env: AnyEnv) -> None:
        def close() -> None:
            with contextlib.suppress(Exception):
                env.close()

        del self._simulators[id(env)]
        threading.Thread(target=close, name="envpool-close", daemon=True).start()  # it may hang

    def _run_watched(self, env: AnyEnv, operation: str, argument: Any) -> bytes:
        simulators = self._simulators[id(env)]
        if operation != "render":
            simulators.call_begins()
        try:
            reply, has_ended = self._run(env, operation, argument)
        except Exception as error:
            if lost := simulators.cause_of_error(error):
                raise lost from error
            raise
        if has_ended and (lost := simulators.cause_of_result()):
            raise lost
        if operation == "reset":
            simulators.episode_began()
        return reply

    def _run(self, env: AnyEnv, operation: str, argument: Any) -> tuple[bytes, bool]:
        """The reply, and whether the episode has ended."""
        reply = schema.Reply()
        info: dict[str, Any] = {}
        if operation == "step":
            observation, reward, terminated, truncated, info = env.step(argument)
            reply.reward = float(reward)
            reply.terminated, reply.truncated = bool(terminated), bool(truncated)
        elif operation == "reset":
            observation, info = env.reset(**argument)
        else:
            observation = env.render()
        if info:
            write_value(info, reply.info, self._as_text)
        pieces, _ = in_field("Reply", "observation", value_pieces(observation, refuse))
        return b"".join([*pieces, reply.SerializeToString()]), reply.terminated or reply.truncated

    def _within_limit(self, data: bytes, context: grpc.ServicerContext) -> bytes:
        if len(data) > self._max_message_bytes:
            context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"The reply has {len(data)} bytes, more than --max-message-bytes "
                f"{self._max_message_bytes}.",
            )
        return data

    def _as_text(self, value: Any) -> str:
        if type(value) not in self._sent_as_text:
            self._sent_as_text.add(type(value))
            logger.warning(
                "A %s in the info or metadata is sent as its repr.", type(value).__name__
            )
        return printable(repr(value))

    def _authorize(self, context: grpc.ServicerContext) -> None:
        header = dict(context.invocation_metadata()).get("authorization")
        if not is_authorized(header, self._token):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is missing or wrong.")


def _refuse(context: grpc.ServicerContext, error: Exception) -> NoReturn:
    context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"The request is malformed: {error}.")


def _read_request(data: bytes) -> tuple[str, Any]:
    request = schema.Request.FromString(data)
    operation = request.WhichOneof("kind")
    if operation == "step":
        return operation, read_value(request.step.action)
    if operation == "reset":
        seed = request.reset.seed if request.reset.HasField("seed") else None
        options = read_value(request.reset.options)
        if not isinstance(options, dict | None):
            raise Malformed("the options are not a dict")
        return operation, {"seed": seed, "options": options}
    if operation is None:
        raise Malformed("it is neither a reset, a step nor a render")
    return operation, None


def _error_reply(error: Exception) -> Any:
    logger.error("The env raised %s", describe_error(error))
    reply = schema.Reply()
    # str() of a KeyError is the repr of its key, which would gain quotes on each hop.
    plain = len(error.args) == 1 and isinstance(error.args[0], str)
    reply.error.type = type(error).__name__
    reply.error.message = printable(error.args[0] if plain else str(error))[:10_000]
    reply.error.traceback = printable("".join(traceback.format_exception(error)))[-50_000:]
    if isinstance(error, SimulatorLost):
        reply.error.exit_code = error.exit_code
    return reply
