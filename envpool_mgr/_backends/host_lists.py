"""Reads servers as people list them: addresses, Slurm ranges, or a line of a host file."""

from __future__ import annotations

import math
import re

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._errors import ConfigError
from envpool_mgr._options import MAX_SLOTS

# How many processes MPI may start on a host. That says nothing of how many servers it has.
_PROCESS_COUNT = re.compile(r"(?<!\S)(slots|max[-_]slots|cpu|count)\s*=\s*\d+", re.IGNORECASE)
_WORD = re.compile(r"""(?:\[[\d,\s-]*\]|\{[^{}]*\}|[^\s,;"'\u2018\u2019\u201c\u201d])+""")
_SHELL_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_PARTS = re.compile(
    r"(?P<scheme>\w+://)?(?P<host>\[[^\]]*:[^\]]*\]|[^:/@]+)"
    r"(?P<port>:[\d\[\],-]+)?(?P<path>/[^,]*)?"
)


def parse_list(text: str, port: int | None = None) -> list[Endpoint]:
    """`port` is for the hosts that name none. Raises `ConfigError`."""
    text = _SHELL_RANGE.sub(r"[\1-\2]", _PROCESS_COUNT.sub("", text))
    words = [re.sub(r"\s", "", word) for word in _WORD.findall(text)]
    # After a Slurm list, as in node[1-2],gpu7:8000, one port is meant for all of it.
    whole = _PARTS.fullmatch(",".join(words))
    if whole and whole["port"] and (port is None or whole["scheme"]):
        scheme, hosts, *rest = whole.groups("")
        words = [scheme + host + "".join(rest) for host in _WORD.findall(hosts)]
    return [Endpoint.parse(address) for word in words for address in _addresses(word, port)]


def _addresses(word: str, port: int | None) -> list[str]:
    if (parts := _PARTS.fullmatch(word)) is None:
        return [word]
    scheme, host, own_port, path = parts.groups("")
    if host.isdecimal() and not own_port:
        raise ConfigError(f"{word!r} is only a number. Write HOST:PORT, or HOST slots={word}.")
    # Horovod and MPICH write HOST:PROCESSES.
    is_count = not scheme and own_port[1:].isdecimal() and len(own_port) <= 4
    if port is not None and (not own_port or (is_count and own_port not in (":80", ":443"))):
        own_port = f":{port}"
    if not (own_port or scheme):
        raise ConfigError(
            f"{word!r} is not an address: it has no port. Write HOST:PORT, or give one port for "
            "all hosts with the option port."
        )
    if ":" in host or "[" not in host + own_port:
        return [scheme + host + own_port + path]
    return [scheme + each + path for each in _expanded(host + own_port)]


def _expanded(pattern: str) -> list[str]:
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    # The library would spend all memory on a range with a digit too many.
    ranges = [re.findall(r"(\d+)(?:-(\d+))?", part) for part in re.findall(r"\[.*?\]", pattern)]
    counts = [sum(abs(float(b or a) - float(a)) + 1 for a, b in each) for each in ranges]
    if not math.prod(counts) <= MAX_SLOTS:
        raise ConfigError(f"{pattern!r} names more than {MAX_SLOTS} servers.")
    try:
        return list(NodeSet(pattern, resolver=RESOLVER_NOGROUP))
    except NodeSetException as error:
        raise ConfigError(f"{pattern!r} is not a list such as node[01-04]: {error}.") from None
