"""`get` and `post` in terms of `request`, for every class that sends HTTP calls to a pool."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar

if TYPE_CHECKING:
    from typing_extensions import Unpack

Result = TypeVar("Result")


class CallOptions(TypedDict, total=False):
    """The keyword arguments of a request.

    Attributes:
        json: A body, to be sent as JSON.
        data: A body of bytes or text.
        params: The query.
        headers: Further headers.
        idempotent: It does no harm to run it twice, so it may fail over even after it was sent.
        timeout: Seconds for each attempt, in place of the pool's.
        pin: Calls with the same value go to the same instance, for as long as that lives.
    """

    json: Any
    data: bytes | str | None
    params: Mapping[str, Any] | None
    headers: Mapping[str, str] | None
    idempotent: bool
    timeout: float | None
    pin: str | None


class HttpVerbs(abc.ABC, Generic[Result]):
    """A subclass defines `request`. `Result` is a `Reply`, or a coroutine that gives one."""

    @abc.abstractmethod
    def request(self, method: str, path: str, **options: Unpack[CallOptions]) -> Result:
        """Sends a request, and gives the reply, unless that is 429 or 503, or a fault.

        Raises `InstanceLost`, `PoolUnavailable` or `PoisonInput`.
        """

    def post(self, path: str, **options: Unpack[CallOptions]) -> Result:
        return self.request("POST", path, **options)

    def get(self, path: str, **options: Unpack[CallOptions]) -> Result:
        """As `request`, and idempotent unless you say otherwise."""
        options.setdefault("idempotent", True)
        return self.request("GET", path, **options)
