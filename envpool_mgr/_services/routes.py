"""What each route of vLLM, SGLang, llama.cpp and prime-rl is."""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple

from envpool_mgr._pool.updates import MODEL_TOPICS, Effect
from envpool_mgr._services.calls import Call

# generate    any one replica. It is safe to repeat, and its reply may turn out to be aborted
# compute     any one replica. It is safe to repeat
# single      any one replica, once
# uncopyable  names a rank of an NCCL group, or memory of one machine
Kind = Effect | Literal["generate", "compute", "single", "uncopyable"]


class Route(NamedTuple):
    """The fields from `topic` on are those of an `Update`."""

    kind: Kind
    topic: str = ""
    undone_by: str | None = None
    answer_within: float | None = None
    not_yet: tuple[int, ...] = ()


# prime-rl waits 30 s for an adapter, 300 s for a pause and 720 s for weights.
_BRIEF, _PAUSE, _LONG = 20.0, 240.0, 600.0
WEIGHTS = Route("set", "weights", answer_within=_LONG)
UNCOPYABLE = Route("uncopyable")
_SETTING = Route("set", answer_within=_BRIEF)

# Each name stands at the root, or under /v1.
_TABLE = {
    "messages chat/completions/tokens chat/completions/batch completion infill": Route("generate"),
    "api/chat cohere/v2/chat vertex_generate": Route("generate"),
    "tokenize detokenize apply-template messages/count_tokens embedding": Route("compute"),
    "score classify pooling rerank reranking v2/rerank encode generative_scoring": Route("compute"),
    "parse_function_call separate_reasoning api/show ping invocations": Route("compute"),
    "audio/transcriptions audio/translations decisions is_scaling_elastic_ep": Route("compute"),
    "completions/render completions/derender messages/render responses/render": Route("compute"),
    "chat/completions/render chat/completions/derender": Route("compute"),
    "get_weights_by_name get_weights_checksum": Route("compute"),
    "open_session close_session slots/* responses/* sessions/*": Route("single"),
    "update_weights update_weights_from_disk": WEIGHTS,
    "load_lora_adapter": Route("set", "adapter", "unload_lora_adapter", _BRIEF, (404,)),
    "unload_lora_adapter": Route("undo", "adapter", answer_within=_BRIEF),
    "lora-adapters props update_weight_version configure_logging slow_down": _SETTING,
    "pause": Route("hold", "pause", "resume", _PAUSE),
    "pause_generation": Route("hold", "pause", "continue_generation", _PAUSE),
    "resume continue_generation": Route("undo", "pause", answer_within=_PAUSE),
    "sleep release_kv_cache_memory": Route("hold", "sleep", "wake_up", _LONG),
    "release_memory_occupation": Route("hold", "sleep", "resume_memory_occupation", _LONG),
    "wake_up resume_memory_occupation": Route("undo", "sleep", answer_within=_LONG),
    "flush_cache reset_prefix_cache reset_mm_cache reset_encoder_cache": Route(
        "flush", answer_within=_BRIEF, not_yet=(200, 400)
    ),
    "abort_request abort_requests": Route("abort", answer_within=_BRIEF),
    "collective_rpc start_profile stop_profile freeze_gc": Route("once"),
    "init_broadcaster init_communicator close_communicator update_named_param": UNCOPYABLE,
    "init_weight_transfer_engine shutdown_weight_transfer_engine": UNCOPYABLE,
    "start_weight_update start_draft_weight_update finish_weight_update": UNCOPYABLE,
    "init_weights_update_group destroy_weights_update_group": UNCOPYABLE,
    "begin_weight_update end_weight_update plugin_weight_update": UNCOPYABLE,
    "update_weights_from_distributed update_weights_from_ipc": UNCOPYABLE,
    "update_weights_from_tensor load_lora_adapter_from_tensors": UNCOPYABLE,
    "init_weights_send_group_for_remote_instance send_weights_to_remote_instance": UNCOPYABLE,
}
# Under any prefix, as in prime-rl's /inference/v1/generate.
_ENDINGS = {
    "completions generate generate_stream responses": Route("generate"),
    "embed embeddings": Route("compute"),
}
# The methods of vLLM's /collective_rpc. Any other goes to every replica once.
RPC_METHODS = {
    **dict.fromkeys(["reload_weights", "update_weights_from_path"], WEIGHTS),
    "update_config": _SETTING,
    **dict.fromkeys(["init_broadcaster", "init_weight_transfer_engine"], UNCOPYABLE),
    **dict.fromkeys(["start_weight_update", "update_weights", "finish_weight_update"], UNCOPYABLE),
}
# A tool could well have these names, so they are placed only before a model server.
COMMON_NAMES = frozenset(
    {"messages", "api/chat", "score", "classify", "encode", "decisions", "ping"}
    | {"invocations", "props", "configure_logging", "slow_down", "start_profile", "stop_profile"}
)
# SGLang takes a GET for these too.
CHANGED_BY_GET = frozenset(
    {"flush_cache", "release_memory_occupation", "resume_memory_occupation", "freeze_gc"}
    | {"configure_logging", "slow_down", "start_profile", "stop_profile"}
)

_BY_NAME = {name: route for names, route in _TABLE.items() for name in names.split()}
_BY_ENDING = {name: route for names, route in _ENDINGS.items() for name in names.split()}


def name_of(target: str) -> str:
    return target.partition("?")[0].rstrip("/").removeprefix("/v1/").removeprefix("/")


@functools.lru_cache(maxsize=256)
def route_of(target: str) -> Route | None:
    name = name_of(target)
    return (
        _BY_NAME.get(name)
        or _BY_ENDING.get(name.rpartition("/")[2])
        or _BY_NAME.get(f"{name.partition('/')[0]}/*")
    )


def has_common_name(target: str) -> bool:
    return name_of(target) in COMMON_NAMES and not target.startswith("/v1/")


def generates(call: Call) -> bool:
    """Whether only a model server has its route, and generates on it."""
    return _kind_of(call) == "generate" and not has_common_name(call.target)


def may_change_the_model(call: Call) -> bool:
    route = route_of(call.target)
    return bool(route and route.topic in MODEL_TOPICS) or name_of(call.target) == "collective_rpc"


def needs_the_model(call: Call) -> bool:
    return _kind_of(call) in ("generate", "compute")


def waits_for_memory(call: Call) -> bool:
    """A tool's /sleep has no end. Only before a model server is a common name safe to repeat."""
    return needs_the_model(call) and (call.idempotent or not has_common_name(call.target))


def _kind_of(call: Call) -> Kind | None:
    route = route_of(call.target) if call.method == "POST" else None
    return route.kind if route else None
