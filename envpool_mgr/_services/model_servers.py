"""What the gateway does before model servers, and not before tools."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import re
from collections import deque
from collections.abc import Mapping

import aiohttp

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.keys import MOST_KEYS
from envpool_mgr._clock import now
from envpool_mgr._errors import PoolUnavailable
from envpool_mgr._loop_thread import on_loop
from envpool_mgr._pool import client
from envpool_mgr._services import routes
from envpool_mgr._services.broadcasts import CannotBroadcast
from envpool_mgr._services.calls import Call, Reply
from envpool_mgr._services.service_pool import ServicePool

# vLLM and llama.cpp read their keys from these.
_KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY")
# prime-rl waits 5 s for the metrics.
_ASK_SECONDS, _ASK_AGAIN_SECONDS = 3.0, 30.0
_MOST_BYTES = 16 * 2**20
_NCCL_SECONDS = 60.0
_ENGINE_METRIC = re.compile(r"^(vllm|sglang|llamacpp)[:_]", re.MULTILINE)
_SAMPLE = re.compile(r"([\w:]+)(?:\{(.*)\})?( .*)")
_ENGINE_LABEL = re.compile(r'(?:^|(?<=,))engine="')


class ModelServers:
    """The replicas are model servers if they list models at `/v1/models`."""

    def __init__(self, services: ServicePool, token: str | None) -> None:
        self._services, self._info = services, services._info
        self._broadcasts = services._broadcasts
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(_ASK_SECONDS), cookie_jar=aiohttp.DummyCookieJar()
        )
        self._are_tools = False
        # A server that takes one client at a time gets no question from us without a reason.
        self._may_ask = self._info.capacity > 1
        self._asking: asyncio.Future[None] | None = None
        self._ask_again_at = 0.0
        self._keys = deque[str](maxlen=MOST_KEYS)
        self._nccl_refused_at = -math.inf
        for key in filter(None, [token, *map(os.environ.get, _KEY_VARIABLES)]):
            self._offer(f"Bearer {key.strip()}")

    async def close(self) -> None:
        if self._asking is not None:
            self._asking.cancel()
        await self._session.close()

    def learn_key(self, call: Call) -> None:
        """The pool's probes may need the key that the clients send."""
        if key := _key_of(call):
            self._offer(key)

    def note_refusal(self, target: str) -> None:
        if routes.name_of(target) == "init_broadcaster":
            self._nccl_refused_at = now()

    async def is_safe_to_repeat(self, call: Call, *, is_named: bool) -> bool:
        """Raises `CannotBroadcast` for a call that might make the replicas differ."""
        route, name = routes.route_of(call.target), routes.name_of(call.target)
        if name == "pause" and now() - self._nccl_refused_at < _NCCL_SECONDS:
            # prime-rl swallows the first refusal, and would wait for its transfer for ever.
            self._nccl_refused_at = -math.inf
            raise CannotBroadcast(
                "This trainer sends its weights over NCCL, which cannot reach a replica that "
                "restarts. In prime-rl, set type = 'filesystem' under [weight_broadcast]."
            )
        self._may_ask = self._may_ask or routes.generates(call)
        only_reads = call.method in ("GET", "HEAD", "OPTIONS") and name not in routes.CHANGED_BY_GET
        if only_reads or is_named or self._broadcasts.is_listed(call):
            return is_named and call.method == "POST"
        if route is None or routes.has_common_name(call.target):
            if not await self._are_models(call):
                return False
            if route is None:
                path = call.target.partition("?")[0][:200]
                raise CannotBroadcast(
                    f"{call} is no route that the gateway knows, and it might change a model "
                    f"server. If every replica needs it, pass --broadcast {path}. If any one may "
                    f"answer it, pass --idempotent {path}. In Python and in pool.toml, these "
                    "options are lists."
                )
        return routes.needs_the_model(call)

    async def own_reply(self, call: Call) -> Reply | None:
        name = routes.name_of(call.target) if call.method == "GET" else None
        if name in ("health", "health_generate") and client.holds(self._info).is_asleep:
            return Reply(200, {}, b"", -1)  # SGLang would generate, without the memory for it
        if name == "metrics" and self._may_ask and not self._are_tools:
            replies = await self._ask_each(call.target, _key_of(call))
            pages = {reply.slot: reply.text() for reply in replies if reply.status == 200}
            if any(map(_ENGINE_METRIC.search, pages.values())):
                kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
                return Reply(200, kind, merged_metrics(pages).encode(), -1)
        return None

    def _offer(self, key: str) -> None:
        if key not in self._keys and key.isascii() and key.isprintable():
            self._keys.append(key)
            self._ask_again_at = 0.0
            client.offer_key(self._info, key)

    async def _are_models(self, call: Call) -> bool:
        if self._may_ask and not self._broadcasts.has_model_servers and not self._are_tools:
            if not await self._endpoints():
                async with self._services.lease():  # it waits out the outage
                    pass
            if self._asking is None or (self._asking.done() and now() > self._ask_again_at):
                self._ask_again_at = now() + _ASK_AGAIN_SECONDS
                self._asking = asyncio.ensure_future(self._ask_for_models(_key_of(call)))
            await asyncio.wait([self._asking])
        return self._broadcasts.has_model_servers

    async def _ask_for_models(self, key: str) -> None:
        with contextlib.suppress(PoolUnavailable):
            for tried in dict.fromkeys([key, *self._keys]):  # vLLM guards only what is under /v1
                replies = await self._ask_each("/v1/models", tried)
                statuses = {reply.status for reply in replies} - {429, 502, 503, 504}
                if not statuses & {401, 403}:
                    self._broadcasts.has_model_servers = any(map(_lists_models, replies))
                    self._are_tools = bool(statuses) and not self._broadcasts.has_model_servers
                    return

    async def _endpoints(self) -> dict[int, Endpoint]:
        status = await on_loop(client.status(self._info, False))
        serving = [slot for slot in status.slots if slot.state in ("ready", "suspect")]
        return {slot.slot: slot.endpoint for slot in serving if slot.endpoint}

    async def _ask_each(self, target: str, key: str) -> list[Reply]:
        """It takes no lease, so it does not wait behind generations, and blames nobody."""

        async def ask(slot: int, endpoint: Endpoint) -> Reply | None:
            url, headers = f"{endpoint.scheme}://{endpoint.address}{target}", {"Authorization": key}
            with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError, ValueError):
                async with self._session.get(
                    url, headers=headers if key else None, allow_redirects=False
                ) as response:
                    body = bytearray()
                    async for part in response.content.iter_any():
                        body += part
                        if len(body) > _MOST_BYTES:
                            return None
                    return Reply(response.status, response.headers, bytes(body), slot)
            return None

        asked = [ask(slot, endpoint) for slot, endpoint in (await self._endpoints()).items()]
        return [reply for reply in await asyncio.gather(*asked) if reply is not None]


def merged_metrics(pages: Mapping[int, str]) -> str:
    """One page of Prometheus text, in which each replica has series of its own.

    prime-rl tells engines apart by the label `engine` alone, so the slot goes into that label.
    """
    families: dict[str, dict[str, None]] = {}
    for slot, page in pages.items():
        family = ""
        for line in page.splitlines():
            if line.startswith(("# HELP ", "# TYPE ")):
                family = line.split(" ")[2]
            elif sample := _SAMPLE.fullmatch(line):
                name, labels, value = sample.groups("")
                labels, count = _ENGINE_LABEL.subn(f'engine="{slot}.', labels, count=1)
                labels = labels if count else f'engine="{slot}",{labels}'.rstrip(",")
                line = f"{name}{{{labels}}}{value}"
            else:
                continue
            families.setdefault(family, {})[line] = None
    return "".join(f"{line}\n" for lines in families.values() for line in lines)


def _key_of(call: Call) -> str:
    return (call.headers or {}).get("Authorization", "")


def _lists_models(reply: Reply) -> bool:
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return "id" in reply.json()["data"][0]
    return False
