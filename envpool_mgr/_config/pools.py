"""What a `pool.toml` says, checked."""

from __future__ import annotations

import contextlib
import difflib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envpool_mgr._backends.addresses import AddressFile, HostRecords
from envpool_mgr._backends.base import Backend
from envpool_mgr._backends.probes import HttpProbe
from envpool_mgr._config.document import read_document
from envpool_mgr._config.values import converted, parameters_of, refuse_unknown
from envpool_mgr._errors import ConfigError
from envpool_mgr._options import count
from envpool_mgr._references import resolve

FORMAT_VERSION = 1

_BACKENDS = {
    "command": "envpool_mgr:Command",
    "attached": "envpool_mgr:Attached",
    "grpc": "envpool_mgr:GrpcServer",
    "carla": "envpool_mgr_adapters.carla:CarlaServer",
    "sumo": "envpool_mgr_adapters.sumo:SumoServer",
    "crystal": "envpool_mgr_adapters.crystal:CrystalServer",
    "rubric": "envpool_mgr_adapters.rubric:RubricServer",
}
_PROBES = {
    "http": "envpool_mgr:HttpProbe",
    "tcp": "envpool_mgr:TcpProbe",
    "grpc": "envpool_mgr:GrpcProbe",
    "carla": "envpool_mgr_adapters.carla:CarlaProbe",
}
_SOURCES = {"addresses_file": AddressFile, "addresses_host": HostRecords}
_OWN_KEYS = ("backend", "gateway", "metrics_host", "metrics_port")


@dataclass(frozen=True)
class PoolConfig:
    path: Path
    name: str
    kind: Callable[..., Backend]
    arguments: dict[str, Any]
    # The arguments of `Pool`, of `serve_metrics`, and of `Gateway` if there is to be one.
    options: dict[str, Any]
    metrics: dict[str, Any]
    gateway: dict[str, Any] | None

    def backend(self) -> Backend:
        return self.kind(**self.arguments)

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        """Makes a `ConfigError` name the file and the table."""
        return _within(self.path, f"pools.{self.name}")


def read_pools(path: str | os.PathLike[str], pool: type) -> list[PoolConfig]:
    """`pool` is the class `Pool`, which this package lies beneath."""
    path = Path(path).expanduser()
    return [_read(path, name, table, pool) for name, table in _tables(path).items()]


def read_pool(path: str | os.PathLike[str], name: str | None, pool: type) -> PoolConfig:
    tables = _tables(path := Path(path).expanduser())
    if name is None and len(tables) > 1:
        raise ConfigError(f"{path} has the pools {', '.join(tables)}: name one.")
    name = next(iter(tables)) if name is None else name
    with _within(path):
        refuse_unknown([name], tables, "pool")
    return _read(path, name, tables[name], pool)


@contextlib.contextmanager
def _within(path: Path, table: str | None = None) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        text = str(error).replace("argv ", "command ")
        raise ConfigError(f"{path}{f', [{table}]' if table else ''}: {text}") from None


def _tables(path: Path) -> dict[str, Any]:
    document = read_document(path)
    with _within(path):
        version, pools = document.get("version", FORMAT_VERSION), document.get("pools")
        if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
            raise ConfigError(f"version is {version!r}, and this release reads {FORMAT_VERSION}.")
        if "gateway" in document:
            raise ConfigError("A gateway belongs to a pool: write [pools.NAME.gateway].")
        if pools is not None or "pool" in document:
            refuse_unknown(document, ("version", "pools"))
        if not (pools and type(pools) is dict and all(type(t) is dict for t in pools.values())):
            raise ConfigError("Each pool's keys belong under a heading such as [pools.sim].")
    return pools


def _read(path: Path, name: str, table: dict[str, Any], pool: type) -> PoolConfig:
    folder = path.absolute().parent
    if str(folder) not in sys.path:  # the file may name modules beside it
        sys.path.insert(0, str(folder))
    with _within(path, f"pools.{name}"):
        kind = _backend_class(table)
        of_pool = {k: p for k, p in parameters_of(pool).items() if k not in ("backend", "name")}
        of_backend = {"command" if k == "argv" else k: p for k, p in parameters_of(kind).items()}
        sources = _SOURCES if "addresses" in of_backend else {}
        refuse_unknown(table, [*_OWN_KEYS, *of_pool, *of_backend, *sources])
        options = {"name": name, **_arguments(table, of_pool, folder)}
        arguments = _arguments(table, of_backend, folder)
        for key in table.keys() & sources.keys():
            if "addresses" in arguments:
                raise ConfigError(f"Give only one of addresses, {' and '.join(_SOURCES)}.")
            arguments["addresses"] = sources[key](converted(key, table[key], "str", folder))
        for key, parameter in of_backend.items():
            is_own = key != "probe" or kind.__name__ in ("Command", "Attached")
            if is_own and parameter.default is parameter.empty and key not in arguments:
                hint = f" It may be a path such as '/health', or {', '.join(_PROBES)}."
                raise ConfigError(f"{key} is missing.{hint if key == 'probe' else ''}")
        if "command" in arguments:
            arguments["argv"] = arguments.pop("command")
        if "cwd" in of_backend:
            arguments.setdefault("cwd", folder)
        metrics = {
            key: converted(f"metrics_{key}", table[f"metrics_{key}"], annotation, folder)
            for key, annotation in (("host", "str"), ("port", "int"))
            if f"metrics_{key}" in table
        }
        count("metrics_port", metrics.get("port", 0), least=0, most=65535)
    with _within(path, f"pools.{name}.gateway"):
        gateway = _gateway(table["gateway"], folder) if "gateway" in table else None
    return PoolConfig(path, name, kind, arguments, options, metrics, gateway)


def _backend_class(table: dict[str, Any]) -> Any:
    is_attached = table.keys() & {"addresses", *_SOURCES}
    implied = "attached" if is_attached else "grpc" if "target" in table else "command"
    if implied == "command" and "backend" not in table and "command" not in table:
        others = ["addresses", *_SOURCES, "backend", "target", "url"]
        alike = [*others, "hostfile", "hosts", "nodelist", "nodes"]
        slips = [key for key in table if difflib.get_close_matches(key, alike, cutoff=0.75)]
        refuse_unknown(slips, others[:-1])
    kind = _named("backend", table.get("backend", implied), _BACKENDS)
    if not (isinstance(kind, type) and issubclass(kind, Backend)):
        raise ConfigError(f"backend must name a subclass of Backend; got {kind!r}.")
    return kind


def _named(key: str, value: Any, known: dict[str, str]) -> Any:
    if not isinstance(value, str):
        raise ConfigError(f"{key} must be {', '.join(known)} or 'module:name'; got {value!r}.")
    if ":" not in value:
        refuse_unknown([value.lower()], known, key)
    return resolve(key, known.get(value.lower(), value))


def _arguments(table: dict[str, Any], parameters: dict[str, Any], folder: Path) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for key in table.keys() & parameters.keys():
        if key == "probe":
            arguments[key] = _probe(table[key])
        else:
            value = converted(key, table[key], parameters[key].annotation, folder)
            arguments[key] = resolve(key, value) if key == "prepare" else value
    return arguments


def _probe(value: Any) -> Any:
    if isinstance(value, dict):
        refuse_unknown(value, ("path", "headers", "json", "expect"), "key of probe")
        converted("headers", value.get("headers", {}), "Mapping", Path())
        return HttpProbe(**value)
    if isinstance(value, str) and "://" in value:
        raise ConfigError(f"probe must be only the path, such as '/health'; got {value!r}.")
    if isinstance(value, str) and value.startswith(("/", "health")):
        return HttpProbe(value)
    found = _named("probe", value, _PROBES)
    return found() if isinstance(found, type) else found


def _gateway(table: Any, folder: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ConfigError(f"gateway must be a table, such as {{ port = 8000 }}; got {table!r}.")
    known: dict[str, Any] = {}
    for name in ("ServicePool", "Gateway"):
        kind: Any = resolve("gateway", f"envpool_mgr:{name}")
        known |= parameters_of(kind)
    del known["pool"], known["token"]  # a token comes from the environment
    refuse_unknown(table, known)
    arguments = _arguments(table, known, folder)
    if "fault_on" in arguments:
        arguments["fault_on"] = resolve("fault_on", arguments["fault_on"])
    return arguments
