"""The user's tools and reward functions, as verifiers and the model see them."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable, Collection, Iterable
from typing import Any

import pydantic

from envpool_mgr import ConfigError
from envpool_mgr_adapters._rollouts import Hold
from envpool_mgr_adapters._rollouts.functions import without_arguments


class Tool:
    """A typed function. `server`, and the argument named `context`, are hidden from the model."""

    def __init__(self, function: Callable[..., Any], context: str) -> None:
        self.name: str = getattr(function, "__name__", "")
        if not callable(function) or not self.name.isidentifier():
            raise ConfigError(f"tools must be functions with names; got {function!r}.")
        self._function = function
        self._context = context if context in inspect.signature(function).parameters else None

        def checked(**arguments: Any) -> dict[str, Any]:
            return arguments

        # What the model may call. It returns its arguments.
        self.face = disguise(checked, function, hidden={"server", context})
        self.description = self.face.__doc__ or ""
        self._arguments = pydantic.TypeAdapter[Any](typing.cast(Any, self.face))
        self.parameters = self._arguments.json_schema()

    async def run(self, hold: Hold, arguments: Any, context: Any, timeout: float | None) -> Any:
        """Raises `RolloutLost` for an outage. Any other error is the tool's own."""
        if not isinstance(arguments, dict):
            raise ValueError(f"The arguments of {self.name} must be a JSON object.")
        try:
            checked = self._arguments.validate_python(arguments)
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:10])
            raise ValueError(f"Wrong arguments for {self.name}: {'; '.join(faults)}.") from None
        if self._context is not None:
            checked[self._context] = context
        return await hold.call(self._function, checked, timeout)


def tools_by_name(
    functions: Iterable[Callable[..., Any]], context: str, service: object
) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for function in functions:
        tool = Tool(function, context)
        if tools.setdefault(tool.name, tool) is not tool:
            raise ConfigError(f"tools has two functions named {tool.name}.")
        if service is None and "server" in inspect.signature(function).parameters:
            raise ConfigError(f"{tool.name} takes a server, but there is no service.")
    return tools


def disguise(
    wrapper: Callable[..., Any],
    function: Callable[..., Any],
    *,
    hidden: Collection[str],
    needed: str | None = None,
) -> Callable[..., Any]:
    """Gives `wrapper` the name, text and signature of `function`, less `hidden`, plus `needed`."""
    signature = inspect.signature(function)
    kept = {name: p for name, p in signature.parameters.items() if name not in hidden}
    if needed is None:  # the schema needs real types, and the hidden ones may not resolve
        written = {n: p.annotation for n, p in kept.items() if p.annotation is not p.empty}
        hints = typing.get_type_hints(
            types.SimpleNamespace(__annotations__=written),
            getattr(inspect.unwrap(function), "__globals__", {}),
            include_extras=True,
        )
        kept = {
            name: p.replace(kind=p.KEYWORD_ONLY, annotation=hints.get(name, Any))
            for name, p in kept.items()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        wrapper.__annotations__ = {name: p.annotation for name, p in kept.items()}
    else:
        kept.setdefault(needed, inspect.Parameter(needed, inspect.Parameter.KEYWORD_ONLY))
        vars(wrapper).update(getattr(function, "__dict__", {}))  # the marks of other decorators
    parameters = sorted(kept.values(), key=lambda p: p.kind)
    vars(wrapper)["__signature__"] = signature.replace(
        parameters=parameters,
        return_annotation=signature.empty if needed is None else signature.return_annotation,
    )
    wrapper.__name__ = wrapper.__qualname__ = function.__name__
    wrapper.__doc__ = without_arguments(function, hidden)
    return wrapper
