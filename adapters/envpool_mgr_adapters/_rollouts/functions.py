"""Calls the user's tools and reward functions."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import inspect
import re
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any


def without_arguments(function: Callable[..., Any], hidden: Collection[str]) -> str:
    """Its docstring, less what that says about those arguments."""
    entry = rf"^([ \t]*)(?::param )?(?:{'|'.join(hidden)})(?: \(.*\))? ?:.*\n?(?:\1[ \t]+.*\n?)*"
    return re.sub(entry, "", inspect.getdoc(function) or "", flags=re.M).strip()


def wanted_by(function: Callable[..., Any], available: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in available.items() if takes_all or name in parameters}


async def in_thread(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    # A thread of its own: calls that hang would use up the loop's few.
    future = concurrent.futures.Future[Any]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(**arguments))
        except StopIteration as error:  # no asyncio future can carry it
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="envpool-tool", daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result
