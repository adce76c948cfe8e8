"""What makes two evaluations the same, so that one may go on where the other stopped."""

from __future__ import annotations

import dis
import functools
import hashlib
import inspect
import json
import operator
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np

from envpool_mgr._errors import ConfigError
from envpool_mgr._evaluation.fingerprint import NoFingerprint, fingerprint
from envpool_mgr._options import count

MAX_EPISODES = 1_000_000
# The settings that are only a likeness of some code.
OF_CODE = ("env", "servers", "policy", "penalty")
OF_PROOF = ("policy_digest", "no_digest_because")


def checked_seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(count("seeds", seeds, most=MAX_EPISODES)))
    listed = [count("seeds", s, least=0, most=2**63 - 1) for s in islice(seeds, MAX_EPISODES + 1)]
    if not 0 < len(set(listed)) == len(listed) <= MAX_EPISODES:
        raise ConfigError(f"seeds must be from 1 to {MAX_EPISODES} different numbers.")
    return listed


def checked_scenarios(scenarios: Iterable[Mapping[str, Any]] | None) -> list[Any]:
    if scenarios is None:
        return [None]
    listed = list(islice(scenarios, MAX_EPISODES + 1))
    if not listed or not all(isinstance(each, Mapping) for each in listed):
        raise ConfigError("scenarios must be a list of dicts, each the options of a reset.")
    return [dict(each) for each in listed]


def as_recorded(scenarios: list[Any]) -> list[Any]:
    """As they will read from the file."""
    try:
        plain: list[Any] = json.loads(json.dumps(scenarios, allow_nan=False, default=_as_list))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"scenarios must be fit for JSON: {error}.") from None
    return plain


def _as_list(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"a {type(value).__name__} is not")
    return value.tolist()


def seeds_in_brief(seeds: list[int]) -> str | list[int]:
    is_range = all(map(operator.eq, seeds, range(seeds[0], seeds[0] + len(seeds))))
    return f"{seeds[0]} to {seeds[-1]}" if is_range else seeds


def proof_of(policy: Any) -> dict[str, str | None]:
    """The settings that show it to be the same policy, or say why nothing can."""
    try:
        return {"policy_digest": fingerprint(policy), "no_digest_because": None}
    except NoFingerprint as why:
        return {"policy_digest": None, "no_digest_because": str(why)}


def doubt_about_policy(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    """For settings that are otherwise equal: why they may be of two policies, if they may."""
    if now["label"] or now["policy"] == "random":
        return None
    if now["policy_digest"] is None:
        return f"this one cannot be compared, since {now['no_digest_because']}"
    if then.get("policy_digest") is None:
        return "the file has no digest of its policy"
    is_same = then["policy_digest"] == now["policy_digest"]
    return None if is_same else "the policy's code or data have changed"


def name_of(code: Any, *, is_copied: bool = False) -> str:
    """The same in every process. It does not see a model's weights.

    Code that `is_copied` to another process cannot change the containers that it has captured, so
    those say what it is.
    """
    if isinstance(code, str):
        return code
    if isinstance(code, functools.partial):
        return f"{name_of(code.func, is_copied=is_copied)} {_digest([code.args, code.keywords])}"
    named = code if hasattr(code, "__qualname__") else type(code)
    name = f"{named.__module__}:{named.__qualname__}"
    if not (inspect.isfunction(code) and "<" in name):
        return name
    # The name of a lambda or a closure says little.
    body = code.__code__
    changing = {step.argval for step in dis.get_instructions(body) if step.opname == "STORE_DEREF"}
    cells = zip(body.co_freevars, code.__closure__ or (), strict=True)
    values = [cell.cell_contents for own, cell in cells if own not in changing]
    values += [*(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values()]
    fixed = [value for value in values if is_copied or not isinstance(value, dict | list)]
    return f"{name} {_digest([body.co_code.hex(), body.co_names, body.co_consts, fixed])}"


def _digest(value: Any) -> str:
    try:
        text = json.dumps(value, default=lambda other: type(other).__name__, skipkeys=True)
    except (ValueError, RecursionError):  # it holds itself
        text = ""
    return hashlib.sha256(text.encode()).hexdigest()[:8]
