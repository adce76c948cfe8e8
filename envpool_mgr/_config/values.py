"""Turns the values of a table into the arguments of a class, whose signature says what is known."""

from __future__ import annotations

import difflib
import inspect
import os
import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from envpool_mgr._errors import ConfigError

_DURATION = re.compile(r"timeout$|_interval$|_grace$|_age$|backoff$|_seconds$")
_SIZE = re.compile(r"_memory$|_bytes$")
_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    "ms": 0.001,
}
_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("b", 1000), ("ib", 1024))
}
_WORDS = ("command", "stop", "args", "engine_args")
_PATHS = ("addresses_file", "cwd", "log_dir", "path")
# What people mean by a key that is spelt like another.
_MEANT = {
    **dict.fromkeys(("argv", "cmd", "exec", "run"), "command"),
    **dict.fromkeys(("count", "instances", "min_size", "replicas", "slots", "workers"), "size"),
    **dict.fromkeys(("max", "max_instances", "max_replicas", "max_workers"), "max_size"),
    **dict.fromkeys(("health", "health_check", "healthcheck"), "probe"),
    **dict.fromkeys(("address", "hosts", "nodelist", "nodes", "url", "urls"), "addresses"),
    **dict.fromkeys(("host_file", "hostfile", "hosts_file"), "addresses_file"),
    "port": "first_port",
    "type": "backend",
}
_ADVICE = {
    **dict.fromkeys(
        ("step_timeout", "max_step_timeout", "reset_timeout", "acquire_timeout", "resume"),
        "It is an option of the env.",
    ),
    "name": "A pool's name is its heading, as in [pools.sim].",
    "path": 'It belongs to backend = "carla".',
    "args": 'It belongs to backend = "sumo" and others. Put a command\'s words in command.',
}
_OF_A_SHELL = {"&", "&&", "|", "||", ">", ">>", "<", "2>&1"}
# By a word of the parameter's annotation.
_TYPES: dict[str, tuple[type, str]] = {
    "bool": (bool, "true or false"),
    "int": (int, "a whole number"),
    "float": (int, "a number"),
    "str": (str, "text"),
    "Literal": (str, "text"),
    "Callable": (str, "text, as 'module:function'"),
    "Mapping": (dict, "a table"),
    "Sequence": (list, "a list"),
    "Iterable": (list, "a list"),
}


def parameters_of(kind: type) -> dict[str, inspect.Parameter]:
    """Its keywords, with those that it passes on to its bases."""
    found: dict[str, inspect.Parameter] = {}
    for base in (base for base in kind.__mro__ if "__init__" in vars(base)):
        own = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        for parameter in own:
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and (not found or parameter.kind is parameter.KEYWORD_ONLY or base is kind):
                found.setdefault(parameter.name, parameter)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
            break
    return found


def refuse_unknown(keys: Collection[str], known: Collection[str], what: str = "key") -> None:
    for key in keys:
        if key not in known:
            tidy = key.lower().replace("-", "_")
            tidy = _MEANT[tidy] if _MEANT.get(tidy) in known else tidy
            if what == "key" and tidy in _ADVICE and "size" in known:
                raise ConfigError(f"There is no key {key!r} here. {_ADVICE[tidy]}")
            nearest = difflib.get_close_matches(tidy, list(known), n=1, cutoff=0)
            raise ConfigError(f"There is no {what} {key!r}. The nearest is {nearest[0]!r}.")


def converted(key: str, value: Any, annotation: object, folder: Path) -> Any:
    """Raises `ConfigError` for the wrong type. The class checks the rest."""
    if _DURATION.search(key):
        return _measure(key, value, _SECONDS, 'seconds, such as 30, "30s" or "5m"')
    if _SIZE.search(key):
        size = _measure(key, value, _BYTES, 'bytes, such as 1000000 or "8GB"')
        return size if size == float("inf") else round(size)
    if key in _WORDS:
        return _words(key, value, folder)
    if key == "recycle_slowdown" and re.fullmatch(r"\d+\.?\d*\s*x?", str(value), re.IGNORECASE):
        return float(str(value).rstrip("xX"))
    if key == "addresses" and isinstance(value, str):
        return [os.path.expandvars(value)]
    if key == "recycle_episodes" and value == float("inf"):
        return value
    names = re.findall(r"\w+", re.sub(r"\[.*\]", "", str(annotation)))
    allowed = [_TYPES[name] for name in names if name in _TYPES]
    is_number = type(value) is float and "float" in names
    if allowed and not is_number and type(value) not in (kind for kind, _ in allowed):
        wanted = " or ".join(dict.fromkeys(words for _, words in allowed))
        raise ConfigError(f"{key} must be {wanted}; got {value!r}.")
    if key in _PATHS or (key == "binary" and "/" in value):
        return folder / os.path.expanduser(os.path.expandvars(value))
    return value


def _measure(key: str, value: Any, units: Mapping[str, float], wanted: str) -> float:
    if type(value) in (int, float):
        return float(value)
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(\w*)\s*", value) if type(value) is str else None
    if match is None or match[2].lower() not in units:
        raise ConfigError(f"{key} must be {wanted}; got {value!r}.")
    return float(match[1]) * units[match[2].lower()]


def _words(key: str, value: Any, folder: Path) -> list[str]:
    is_list_of_one = isinstance(value, list) and len(value) == 1
    is_command = not key.endswith("args")
    if is_command and is_list_of_one and re.search(r"\{(port|slot)\}", str(value[0])):
        value = value[0]  # one string, put in brackets
    try:
        words = shlex.split(value.replace("\\\n", " ")) if isinstance(value, str) else value
    except ValueError as error:
        raise ConfigError(f"{key} cannot be split into words: {error}.") from None
    if not isinstance(words, list) or not all(type(word) in (str, int, float) for word in words):
        raise ConfigError(f"{key} must be text, or a list of words; got {value!r}.")
    is_for_a_shell = isinstance(value, str) and words and re.match(r"\w+=", words[0])
    if is_command and (is_for_a_shell or (isinstance(value, str) and _OF_A_SHELL & {*words})):
        raise ConfigError(
            f"{key} runs with no shell. Set variables in env, and find its output in log_dir; or "
            'write ["sh", "-c", "..."].'
        )
    words = [os.path.expanduser(w) if str(w).startswith("~/") else str(w) for w in words]
    if is_command and words and "/" in words[0]:
        words[0] = str(folder / words[0])
    return words
