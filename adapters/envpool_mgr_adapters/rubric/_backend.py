"""The backend that launches rubric servers."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from typing import Any

from envpool_mgr import ConfigError
from envpool_mgr._for_adapters import count, pickled
from envpool_mgr_adapters._serving.backend import ModuleServer

# In place of `module:function`: the function is in this variable.
PICKLED = "ENVPOOL_MGR_PICKLED_FUNCTION"
_MAX_PICKLED_BYTES = 100_000  # Linux takes no larger variable


class RubricServer(ModuleServer):
    """Answers `POST /score` with `{"score": NUMBER}`. Give one of `function`, `load` and `model`.

    Args:
        function: A function, or `"module:function"`. It gets the keys of the request's JSON as
            keyword arguments, and returns a number, or a dict with a `"score"`.
        load: Likewise, but it takes nothing, and returns such a function. The server is not
            healthy until then.
        model: A Hugging Face text classifier, by name or folder. It scores the request's `text`.
        label: Its class whose probability is the score. By default the last.
        workers: How many requests are scored at once, in threads. One worker, or a function that
            uses signals, runs on the main thread.
        options: Those of `Command`.
    """

    def __init__(
        self,
        function: str | Callable[..., Any] | None = None,
        *,
        load: str | Callable[[], Callable[..., Any]] | None = None,
        model: str | None = None,
        label: str | None = None,
        workers: int = 1,
        env: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        flags: dict[str, object] = {"function": function, "load": load, "model": model}
        given = [option for option, value in flags.items() if value is not None]
        if len(given) != 1:
            raise ConfigError(f"Give one of function, load and model; got {len(given)}.")
        if callable(code := flags[given[0]]):
            text = base64.b64encode(pickled(given[0], code)).decode()
            if len(text) > _MAX_PICKLED_BYTES:
                raise ConfigError(
                    f"{given[0]} pickles to {len(text)} bytes, and the limit is "
                    f"{_MAX_PICKLED_BYTES}. Build its model inside a `load` function."
                )
            flags[given[0]], env = PICKLED, {**(env or {}), PICKLED: text}
        flags |= {"label": label, "workers": count("workers", workers)}
        super().__init__("envpool_mgr_adapters.rubric", flags, env=env, **options)
