"""What Ray sets aside for each instance."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from envpool_mgr import ConfigError


@dataclass(frozen=True)
class Needs:
    # By Ray's names, with none that is zero.
    amounts: dict[str, float]

    @classmethod
    def checked(cls, num_cpus: Any, num_gpus: Any, resources: Any) -> Needs:
        if not isinstance(resources, Mapping | None) or {"CPU", "GPU"} & set(resources or ()):
            raise ConfigError(
                "resources must map the names of custom resources to amounts, with CPUs and GPUs "
                f"in num_cpus and num_gpus; got {resources!r}."
            )
        given = [("num_cpus", "CPU", num_cpus), ("num_gpus", "GPU", num_gpus)]
        given += [(f"resources[{n!r}]", str(n), a) for n, a in (resources or {}).items()]
        for option, _, amount in given:
            is_number = isinstance(amount, numbers.Real) and 0 <= float(amount) < math.inf
            if not is_number or (amount > 1 and amount % 1):
                raise ConfigError(
                    f"{option} must be a whole number, or a share from 0 to 1; got {amount!r}."
                )
        return cls({name: float(amount) for _, name, amount in given if amount})

    def as_options(self) -> dict[str, Any]:
        rest = dict(self.amounts)
        return {"num_cpus": rest.pop("CPU", 0), "num_gpus": rest.pop("GPU", 0), "resources": rest}

    def shortage(self, size: int) -> str | None:
        """Why the cluster's nodes could not hold so many instances even if they were empty."""
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        room = sum(
            min((int(node.get(n, 0) / a + 1e-6) for n, a in self.amounts.items()), default=size)
            for node in nodes
        )
        if room >= size:
            return None
        if room:
            return f"its nodes have room for {room} of {size} instances of {self}"
        most = Needs({n: max(node.get(n, 0) for node in nodes) for n in self.amounts})
        return f"no node has {self} (the most on any node: {most})"

    def __str__(self) -> str:
        return ", ".join(f"{name}={amount:g}" for name, amount in self.amounts.items())
