"""Why a generation has ended, as verifiers is to see it."""

from __future__ import annotations

from typing import Any

ABORTS = ("abort", "aborted", "error")
_KNOWN = ("stop", "length", "tool_calls", "content_filter", "function_call", *ABORTS)


def name_as_stop(choice: Any) -> None:
    """An ending such as vLLM's `repetition` is the policy's doing. verifiers knows no such reason,
    and would treat it as it does an abort, which is generated again.
    """
    reason = choice.get("finish_reason") if isinstance(choice, dict) else None
    if isinstance(reason, str) and reason not in _KNOWN:
        choice["finish_reason"] = "stop"


def with_known_endings(completion: Any) -> Any:
    choices = completion.get("choices") if isinstance(completion, dict) else None
    for choice in choices if isinstance(choices, list) else ():
        name_as_stop(choice)
    return completion
