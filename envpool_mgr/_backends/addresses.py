"""Sources of addresses that change, for `Attached`."""

from __future__ import annotations

import dataclasses
import os
import socket
from pathlib import Path

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.host_lists import parse_list
from envpool_mgr._errors import ConfigError
from envpool_mgr._text_files import read_text

# A scheduler's file may name each host once for each of its cores.
_MOST_LISTED = 200_000


class AddressFile:
    """The addresses in a file, which may be a host file of MPI. `#` begins a comment."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()

    def __call__(self, port: int | None = None) -> list[Endpoint]:
        text, found = read_text(self._path, if_missing="It may be empty, but must exist."), []
        for number, line in enumerate(text.split("\n"), 1):
            try:
                found += parse_list(line.partition("#")[0], port)
            except ConfigError as error:
                raise ConfigError(f"{self._path}, line {number}: {error}") from None
            if len(found) > _MOST_LISTED:
                raise ConfigError(f"{self._path} names more than {_MOST_LISTED} servers.")
        return found


class HostRecords:
    """One address for each record of the host in `address`, which is `host:port` or a URL."""

    def __init__(self, address: str) -> None:
        self._named = Endpoint.parse(address)

    def __call__(self) -> list[Endpoint]:
        records = socket.getaddrinfo(self._named.host, self._named.port, type=socket.SOCK_STREAM)
        # A server that has both kinds of record is one server.
        records = [record for record in records if record[0] == socket.AF_INET] or records
        hosts = sorted(str(record[4][0]) for record in records)
        return [dataclasses.replace(self._named, host=host) for host in hosts]
