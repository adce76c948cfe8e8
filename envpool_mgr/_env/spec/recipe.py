"""All that is needed to build an env, here or in another process."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from envpool_mgr._backends.probes import accepts
from envpool_mgr._errors import ConfigError
from envpool_mgr._pickling import loads, pickled

Factory = str | Callable[..., Any]
Tick = str | Callable[[dict[str, Any]], Any]
# `gymnasium.make` adds these.
TRANSPARENT_WRAPPERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
Check = Callable[[Any, Any, dict[str, Any]], object]


class Core(NamedTuple):
    """Of the env inside the factory's wrappers."""

    observation_space: Any
    action_space: Any
    # Those wrappers, other than the ones that pass every call on as it is.
    wrappers: list[str]


class Description(NamedTuple):
    """What a wrapper must show before its first `reset`."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None
    spec: EnvSpec | None = None
    # Of all attributes that a new env and its wrappers have, if that is known.
    names: frozenset[str] | None = None
    # None if the factory gives a bare env.
    core: Core | None = None

    @classmethod
    def of(cls, layers: list[Any]) -> Description:
        env, spec, core = layers[0], None, None
        with contextlib.suppress(Exception):
            spec = loads(pickled("spec", env.spec))
        if isinstance(env, gym.Wrapper):
            kinds = [type(each) for each in layers if isinstance(each, gym.Wrapper)]
            wrappers = [kind.__name__ for kind in kinds if kind not in TRANSPARENT_WRAPPERS]
            spaces = (getattr(env.unwrapped, name, None) for name in cls._fields[:2])
            core = Core(next(spaces), next(spaces), wrappers)
        is_known = not hasattr(type(layers[-1]), "__getattr__")
        names = frozenset(name for layer in layers for name in dir(layer)) if is_known else None
        shown = env.observation_space, env.action_space, dict(env.metadata), env.render_mode
        return cls(*shown, spec, names, core)


@dataclass(frozen=True)
class Recipe:
    """The user's code. For another process each part is pickled once, when the user passes it."""

    parts: dict[str, Any]
    is_pickled: bool
    # Where the user's own modules are.
    path: list[str]

    @classmethod
    def make(cls, *, is_pickled: bool, **parts: Any) -> Recipe:
        parts["specs"], parts["keywords"] = [], {}
        if is_pickled:
            parts = {option: pickled(option, part) for option, part in parts.items()}
            parts["specs"] = pickled("factory", _specs_named_in(parts["factory"]))
        return cls(parts, is_pickled, [os.path.abspath(entry) for entry in sys.path])

    def with_keywords(self, keywords: dict[str, Any]) -> Recipe:
        part = pickled("env_config", keywords) if self.is_pickled else keywords
        return Recipe({**self.parts, "keywords": part}, self.is_pickled, self.path)

    def load(self, option: str) -> Any:
        return loads(self.parts[option]) if self.is_pickled else self.parts[option]

    @functools.cached_property
    def key(self) -> str | None:
        """The same for every wrapper with this factory, in any process, if that can be had."""
        try:
            parts = (self.parts["factory"], self.parts["keywords"])
            data = b"".join(parts) if self.is_pickled else pickled("factory", parts)
        except ConfigError:
            return None
        return hashlib.sha256(data).hexdigest()


def _specs_named_in(factory: bytes) -> list[EnvSpec]:
    """Another process has not run the user's `gymnasium.register`, so the entries travel."""
    return [
        spec
        for spec in list(gym.registry.values())
        if spec.name.encode() in factory and not str(spec.entry_point).startswith("gymnasium.")
    ]


def make_named(target: str, **kwargs: Any) -> Any:
    """Builds the env that a Gymnasium id, `module:id` or `module:factory` names."""
    module_name, _, name = target.rpartition(":")
    if module_name:
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise ConfigError(f"Cannot import {module_name!r} for {target!r}: {error}.") from None
        if callable(factory := getattr(module, name, None)):
            return factory(**kwargs)
    try:
        return gym.make(name, **kwargs)
    except gym.error.UnregisteredEnv as error:
        if module_name:
            raise ConfigError(f"{module_name} has no {name!r}, and registers no such id.") from None
        raise ConfigError(f"{target!r} is no Gymnasium id or module:factory. {error}") from None


def import_ahead(factory: Callable[..., Any]) -> None:
    """Imports the modules that a Gymnasium id stands for. Any error will show in `make_named`."""
    if isinstance(factory, functools.partial) and factory.func is make_named:
        module, _, name = factory.args[0].rpartition(":")
        with contextlib.suppress(ImportError):
            if module:
                importlib.import_module(module)
            if isinstance(entry := getattr(gym.registry.get(name), "entry_point", None), str):
                importlib.import_module(entry.partition(":")[0])


def checked_factory(factory: Factory, *, pooled: bool) -> Callable[..., Any]:
    """A callable for `factory`. Raises `ConfigError` if it takes the wrong arguments."""
    if isinstance(factory, str):
        if pooled:
            raise ConfigError(
                f"With a pool, factory must be a function of the Endpoint; got the id {factory!r}. "
                "For a pool of GrpcServer, pass GrpcEnv."
            )
        return functools.partial(make_named, factory)
    if isinstance(factory, gym.Env):
        raise ConfigError("factory must build the env, not be one: pass `lambda: YourEnv(...)`.")
    if not callable(factory):
        raise ConfigError(f"factory must be a callable or a Gymnasium id; got {factory!r}.")
    if not accepts(factory, int(pooled)):
        wanted = "one argument, the Endpoint," if pooled else "no argument"
        pool = "there is a pool" if pooled else "there is no pool"
        raise ConfigError(f"factory must take {wanted} since {pool}; got {factory!r}.")
    return factory
