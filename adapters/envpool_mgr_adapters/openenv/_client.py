"""OpenEnv's way of calling an env, over a guard."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from envpool_mgr import FAULT_KEY, Fault, PoisonInput, ResilientEnv
from envpool_mgr._for_adapters import EnvOptions
from envpool_mgr_adapters._rollouts.losses import RolloutLost
from envpool_mgr_adapters.openenv._session import OpenEnvSession

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class StepResult:
    observation: dict[str, Any]
    reward: float | None
    done: bool


class GuardedOpenEnv:
    """A blocking client with the calls of OpenEnv's `GenericEnvClient`, on a leased server.

    It takes the options of `ResilientEnv`, and needs `pool`. `isolation` is `"none"` by default,
    since the session keeps its own deadlines.
    """

    def __init__(self, **options: Unpack[EnvOptions]) -> None:
        options.setdefault("isolation", "none")
        self._env = ResilientEnv(OpenEnvSession, **options)
        self._env.take_charge_of_faults()

    @property
    def last_fault(self) -> Fault | None:
        return self._env.last_fault

    def reset(self, *, seed: int | None = None, **arguments: Any) -> StepResult:
        """Fails over by itself."""
        observation, result = self._env.reset(seed=seed, options=arguments or None)
        return StepResult(observation, result["reward"], result["done"])

    def step(self, action: Any) -> StepResult:
        """`action` is a dict, or one of the env's own actions. After an error below, call `reset`.

        Raises:
            RolloutLost: The episode is lost, and must not be scored.
            PoisonInput: With `resume`: this action brings its server down, each time.
        """
        observation, reward, terminated, _, result = self._env.step(action)
        if FAULT_KEY not in result:
            return StepResult(observation, result["reward"], terminated)
        if terminated:  # `penalty` has made it real
            return StepResult(observation, float(reward), done=True)
        fault = self._env.last_fault
        assert fault is not None
        why = f"The episode is cut: {fault}."
        raise PoisonInput(why) if fault.reproduced else RolloutLost(why, "server")

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = self._env.get_wrapper_attr("state")
        return state

    def close(self) -> None:
        self._env.close()

    def __enter__(self) -> GuardedOpenEnv:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
