"""Fills `{host}`, `{port}`, `{port+N}`, `{slot}`, `{gpu}` and `{tmp}` into a command."""

from __future__ import annotations

import re
from collections.abc import Mapping

from envpool_mgr._errors import ConfigError

# Those whose near misses are errors. `{temp}` is too common in a command's own code.
_NAMES = ("host", "port", "slot", "gpu")
# `${name}` is the shell's.
_BRACES = re.compile(r"(?<!\$)\{([\w +-]{1,20})\}")


def values(
    host: str, ports: tuple[int, ...], slot: int, gpu: str | None, tmp: str
) -> dict[str, str]:
    """What each placeholder stands for."""
    found = {"host": host, "port": str(ports[0]), "slot": str(slot), "tmp": tmp}
    found |= {f"port+{offset}": str(port) for offset, port in enumerate(ports)}
    return found if gpu is None else {**found, "gpu": gpu}


def fill(text: str, known: Mapping[str, str]) -> str:
    return _BRACES.sub(lambda match: known.get(match[1], match[0]), text)


def check(option: str, text: str, known: Mapping[str, str]) -> None:
    """Raises `ConfigError` for what was meant as a placeholder, but is none."""
    for word in _BRACES.findall(text):
        if word in known:
            continue
        if word == "gpu":
            raise ConfigError(f"{option} uses {{gpu}}, so gpus must be set.")
        if re.fullmatch(r"port\+\d+", word):
            needed = int(word[5:]) + 1
            raise ConfigError(f"{option} uses {{{word}}}, so ports must be at least {needed}.")
        for name in _NAMES:
            if _is_near(word.strip().lower(), name):
                raise ConfigError(
                    f"{option} has {{{word}}}, which is no placeholder. Did you mean {{{name}}}?"
                )


def _is_near(word: str, name: str) -> bool:
    """The name with a number after it, its letters shuffled, or one slip after the first."""
    if re.fullmatch(rf"{name}[\d +_-]*", word) or sorted(word) == sorted(name):
        return True
    slips = (
        f"{name[:at]}.?{name[at + skip :]}" for at in range(1, len(name) + 1) for skip in (0, 1)
    )
    return any(re.fullmatch(slip, word) for slip in slips)
