"""Writes an episode as a small program, for the bug tracker of a simulator."""

from typing import Any

import numpy as np

from envpool_mgr._env.episode_file import EpisodeFile
from envpool_mgr._pickling import loads


def script_of(episode: EpisodeFile, env: str, *, has_server: bool) -> str:
    """`env` is a Gymnasium id or module:factory."""
    module, _, name = env.rpartition(":")
    lines = [
        '"""Its last call has made the simulator fail."""',
        "",
        "import importlib",
        *["import sys"] * has_server,
        "from math import inf, nan",
        "",
        "import gymnasium as gym",
        "import numpy as np",
        *["from envpool_mgr import Endpoint"] * has_server,
        "",
    ]
    if module:
        lines.append(f"factory = getattr(importlib.import_module({module!r}), {name!r}, None)")
    if has_server:
        lines.append("env = factory(Endpoint.parse(sys.argv[1]))  # the address of a new server")
    else:
        lines.append(f"env = {'factory() if factory else ' * bool(module)}gym.make({name!r})")
    for operation, args in episode.calls:
        first, *rest = map(_literal, (loads(args[2]),) if operation == "write" else args)
        match operation:
            case "reset":
                lines.append(f"env.reset(seed={first}, options={rest[0]})")
            case "step":
                lines.append(f"env.step({first})")
            case "set_attr" | "edit" if "." in args[0]:
                owner, _, name = args[0].rpartition(".")
                lines.append(f"setattr({_attribute(owner)}, {name!r}, {rest[0]})")
            case "set_attr" | "edit":
                lines.append(f"env.set_wrapper_attr({first}, {rest[0]})")
            case "write":
                lines.append(f"env{'.env' * args[0]}.{args[1]} = {first}")
            case "random_state":
                lines.append(f"env.np_random.bit_generator.state = {first}")
            case "call_method":
                lines.append(f"{_attribute(args[0])}(*{rest[0]}, **{rest[1]})")
    lines[-1] = f"print({lines[-1]})"
    return "\n".join(lines) + "\n"


def _attribute(name: str) -> str:
    first, *parts = name.split(".")
    found = f"env.get_wrapper_attr({first!r})"
    for part in parts:
        found = f"getattr({found}, {part!r})"
    return found


def _literal(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        array = f"np.array({value.tolist()!r}, {value.dtype.str!r})"
        return array if isinstance(value, np.ndarray) else f"{array}[()]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = "".join(f"{_literal(item)}, " for item in value).rstrip()
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return repr(value)
