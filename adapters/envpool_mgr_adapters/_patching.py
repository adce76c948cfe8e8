"""Changes a trainer's own methods and functions, so that a script need not name ours."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from envpool_mgr._for_adapters import require_private


def patch_method(owner: type, name: str, ours: Callable[..., Any]) -> None:
    """`ours` gets the class's own method, and then the arguments of the call."""
    require_private(owner, name, owner.__module__.partition(".")[0])
    own = getattr(owner, name)

    @functools.wraps(own)
    def method(*args: Any, **kwargs: Any) -> Any:
        return ours(own, *args, **kwargs)

    setattr(owner, name, method)


def patch_function(function: Any, ours: Callable[..., Any]) -> None:
    """Likewise. It swaps the function's code, since a script may have imported it by name."""
    own = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    own.__kwdefaults__ = function.__kwdefaults__

    def redirect(*args: Any, _to: Callable[..., Any], **kwargs: Any) -> Any:
        return _to(*args, **kwargs)

    function.__code__, function.__defaults__ = redirect.__code__, None
    function.__kwdefaults__, function.__wrapped__ = {"_to": functools.partial(ours, own)}, own
