"""`python -m envpool_mgr_adapters.rubric`."""

import asyncio
import base64
import inspect
import math
import os
import pickle
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from envpool_mgr import ConfigError
from envpool_mgr._for_adapters import resolve
from envpool_mgr_adapters._serving.app import Handler, Host, Port, Refused, serve
from envpool_mgr_adapters.rubric._backend import PICKLED
from envpool_mgr_adapters.rubric._classifier import load_classifier


def main(
    port: Port,
    function: Annotated[str | None, typer.Option(help="module:function that scores.")] = None,
    load: Annotated[str | None, typer.Option(help="module:function that returns one.")] = None,
    model: Annotated[str | None, typer.Option(help="A Hugging Face text classifier.")] = None,
    label: Annotated[str | None, typer.Option(help="Its class that is the score.")] = None,
    workers: Annotated[int, typer.Option(min=1, help="Requests that are scored at once.")] = 1,
    host: Host = "127.0.0.1",
) -> None:
    """Serve POST /score and GET /health.

    Example: python -m envpool_mgr_adapters.rubric --port 8100 --function my_rubric:score
    """
    if [function, load, model].count(None) != 2:
        raise typer.BadParameter("Give one of --function, --load and --model.")

    def start() -> Handler:
        if model is not None:
            return _handler(load_classifier(model, label))
        return _handler(_find("load", load)() if load else _find("function", function or ""))

    serve("/score", start, host=host, port=port, max_body_bytes=16 * 2**20, workers=workers)


def _find(option: str, reference: str) -> Any:
    if reference == PICKLED:
        return pickle.loads(base64.b64decode(os.environ.pop(PICKLED)))
    return resolve(option, reference)


def _handler(function: Callable[..., Any]) -> Handler:
    if not callable(function):
        raise ConfigError(f"load must return the scoring function; got {function!r}.")
    signature = inspect.signature(function)

    def check(request: dict[str, Any]) -> Callable[[], dict[str, Any]]:
        try:
            signature.bind(**request)
        except TypeError as error:
            raise Refused(f"The request does not fit the scoring function: {error}.") from None
        return lambda: _as_reply(function(**request))

    return check


def _as_reply(result: Any) -> dict[str, Any]:
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    reply = dict(result) if isinstance(result, Mapping) else {"score": result}
    reply["score"] = float(reply["score"])
    if not math.isfinite(reply["score"]):
        raise ValueError(f"the score is {reply['score']}")
    return reply


if __name__ == "__main__":
    typer.run(main)
