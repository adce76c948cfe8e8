"""The user's env with its checks. It runs wherever the env does."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import math
import time
import traceback
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.fault_rules import as_predicate, is_connection_error, load_rule
from envpool_mgr._backends.process import Exit
from envpool_mgr._env.child.agents import Packed, is_multi_agent
from envpool_mgr._env.child.carried import Carried, Saved
from envpool_mgr._env.child.connections import Connections
from envpool_mgr._env.child.observations import compile_agents_check, compile_check
from envpool_mgr._env.child.old_gym import as_gymnasium
from envpool_mgr._env.child.overwrites import watch_for_overwrites
from envpool_mgr._env.child.simulators import PATIENCE_SECONDS, OwnSimulators, SimulatorLost
from envpool_mgr._env.child.snapshots import Snapshots
from envpool_mgr._env.faults import Faulted, Step, Symptom, spaces_changed
from envpool_mgr._env.recording import Snapshot
from envpool_mgr._env.spec import building
from envpool_mgr._env.spec.recipe import Description, Recipe, import_ahead
from envpool_mgr._errors import ConfigError, EnvPoolError, InstanceLost, describe_error

# The operations whose result is a step.
GIVE_STEPS = ("step", "reset", "confirm_ending")
_SEQUENCES, _ARRAYS = (tuple, list), (np.ndarray, tuple, list)


class InnerEnv:
    """Each method is an operation that a worker can run. What one raises goes to `symptom_of`.

    Attributes:
        news: For the guard: what is to be `carried`, or was `overwritten`. With `resume`, also
            what was `carried before` the last reset, and the last `snapshot`.
    """

    _env: gym.Env[Any, Any]

    def __init__(self, *, has_own_process: bool = False) -> None:
        self._timed: tuple[int, float] | None = None
        self._has_own_process = has_own_process
        self._rules = [as_predicate(None)]
        self._simulators: OwnSimulators | None = None
        self._connections: Connections | None = None
        self.news: dict[str, Any] = {}
        self._saved: Saved | None = None
        self._may_have_stepped = False

    @property
    def is_built(self) -> bool:
        return "_env" in vars(self)

    def load(self, recipe: Recipe, backend_rule: bytes | None) -> None:
        """Imports the user's code, which needs no server."""
        self._factory = recipe.load("factory")
        for spec in recipe.load("specs"):
            gym.registry.setdefault(spec.id, spec)
        import_ahead(self._factory)
        if keywords := recipe.load("keywords"):
            self._factory = functools.partial(self._factory, **keywords)
        self._is_multi_agent, self._resumes = map(recipe.load, ("multi_agent", "resume"))
        self._tick, self._check, self._carry = map(recipe.load, ("tick", "check", "carry"))
        self._rules = [as_predicate(recipe.load("fault_on"))]
        if backend_rule is not None:
            self._rules.append(load_rule(backend_rule))

    def expect(self, space: gym.Space[Any] | None) -> None:
        """Has observations checked against `space`, or else against the env's own."""
        if space is not None:
            compile_for = compile_agents_check if self._is_multi_agent else compile_check
            self._check_observation = compile_for(space)

    def build(
        self,
        endpoint: Endpoint | None,
        briefing: building.Briefing,
        attributes: dict[str, Any],
        describe: bool,
    ) -> Description | None:
        if self._has_own_process:
            patience = min(PATIENCE_SECONDS, briefing.deadlines.step_timeout / 4)
            self._simulators = OwnSimulators(patience)
            if briefing.replacement_number:
                watch_for_overwrites(briefing.made_at, lambda p: self.news.update(overwritten=p))
        self._connections = None if endpoint is None else Connections(endpoint)
        token = building.briefing.set(briefing)
        try:
            env = self._factory() if endpoint is None else self._factory(endpoint)
        finally:
            building.briefing.reset(token)
        if is_multi_agent(env) and not self._is_multi_agent:
            raise ConfigError(
                "factory returns a multi-agent env. Use ResilientParallelEnv, or for RLlib call "
                "config.multi_agent(...) before configure."
            )
        self._env = env = Packed(env) if self._is_multi_agent else as_gymnasium(env)
        # Not of a subclass, which may change them.
        self._gives_new_results = "_GIVES_NEW_RESULTS" in vars(type(env))
        if self._tick is None and env.has_wrapper_attr("envpool_tick"):
            self._tick = env.get_wrapper_attr("envpool_tick")
        description = Description.of(env) if describe else None
        for name, value in attributes.items():
            env.set_wrapper_attr(name, value)
        self._carried, self._saved = Carried(env, self._carry), briefing.carried
        if self._saved is not None:
            self._carried.restore(self._saved)
        has_snapshots = self._resumes and env.has_wrapper_attr("envpool_snapshot")
        self._snapshots = Snapshots(env, self._carried) if has_snapshots else None
        self._first_space = copy.deepcopy(env.observation_space)
        if "_check_observation" not in vars(self):
            self.expect(env.observation_space)
        return description

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Step:
        """Answers in the form of a step, so that both travel the same way."""
        self._save_if_stepped()
        if self._resumes and self._carried:
            self.news["carried before"] = self._saved
        if self._simulators is not None:
            self._simulators.call_begins()
        result = self._env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise ConfigError("The env's reset must return (observation, info).")
        observation, info = result
        self._check_observation(observation)
        self._last_tick = None
        if self._tick is not None:
            # Many envs count only in step, which is where a real mistake will show.
            with contextlib.suppress(Exception):
                self._last_tick = self._read_tick(info)
        if self._simulators is not None:
            self._simulators.episode_began()
        if self._connections is not None:
            self._connections.find()
        if self._snapshots is not None:
            self._snapshots.begin(0)
            self.news["snapshot"] = None
        self._save()
        self._may_have_stepped = True
        return observation, 0.0, False, False, info

    def step(self, action: Any) -> Step:
        if self._simulators is not None:
            self._simulators.call_begins()
        snapshot = None if self._snapshots is None else self._snapshots.take_if_due()
        result = self._env.step(action)
        if not isinstance(result, _SEQUENCES) or len(result) != 5:
            raise ConfigError(
                "The env's step must return (observation, reward, terminated, truncated, info)."
            )
        self._check_observation(result[0])
        reward = result[1]
        if not (math.isfinite(reward) if type(reward) is float else _is_finite(reward)):
            raise Faulted(Symptom("bad_data", f"the reward is {reward!r}"))
        if self._tick is not None:
            tick, before = self._read_tick(result[4]), self._last_tick
            if before is not None and not tick > before:
                raise Faulted(Symptom("stalled", f"the tick went from {before} to {tick}"))
            self._last_tick = tick
        if self._check is not None and not self._passes_check(*result[:2], result[4]):
            raise Faulted(Symptom("bad_data", "the step fails its check"))
        if result[2] or result[3]:
            return self._end_episode(result)
        if self._snapshots is not None:
            self._snapshots.steps += 1
            if snapshot is not None:  # only now, so that there is a step to verify it by
                self.news["snapshot"] = snapshot
        return result

    def step_seconds(self) -> float | None:
        """The mean since the last call. Steps are not timed before the first."""
        if self._timed is None:
            self.step = self._timed_step  # type: ignore[method-assign]
        (steps, seconds), self._timed = self._timed or (0, 0.0), (0, 0.0)
        return seconds / steps if steps else None

    def _timed_step(self, action: Any) -> Step:
        assert self._timed is not None
        began, step = time.perf_counter(), InnerEnv.step(self, action)
        self._timed = self._timed[0] + 1, self._timed[1] + time.perf_counter() - began
        return step

    def restore(self, snapshot: Snapshot) -> None:
        assert self._snapshots is not None
        self._snapshots.restore(snapshot)
        self._last_tick = None

    def hand_over(self) -> None:
        """Brings the news of what is carried up to date."""
        self._save_if_stepped()

    def take_over(self, saved: Saved) -> None:
        self._carried.restore(saved)
        self._save()

    def confirm_ending(self) -> Step:
        """The step that was held back, once the guard has found the server alive."""
        self._save()
        self._may_have_stepped = False
        return self._ending

    def observation_recall(self) -> Callable[[], Any] | None:
        """If the env's results are always new objects, what makes its last observation again."""
        return self._env._recall if self._gives_new_results else None  # type: ignore[attr-defined]

    def render(self) -> Any:
        return self._env.render()

    def has_attr(self, name: str) -> bool:
        return self._env.has_wrapper_attr(name)

    def get_attr(self, name: str) -> tuple[bool, Any]:
        """Whether it is a method, and otherwise its value. A pickled method would copy the env."""
        value = self._env.get_wrapper_attr(name)
        return (True, None) if inspect.ismethod(value) else (False, value)

    def set_attr(self, name: str, value: Any, force: bool) -> bool:
        is_set = self._env.set_wrapper_attr(name, value, force=force)
        self._save_change()
        return is_set

    def call_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._env.get_wrapper_attr(name)(*args, **kwargs)
        self._save_change()
        return result

    def close(self) -> None:
        if (env := vars(self).pop("_env", None)) is not None:
            with contextlib.suppress(Exception):  # it must be closed all the same
                self._save_if_stepped()
            env.close()

    def symptom_of(self, error: BaseException, operation: str) -> Symptom:
        """Sorts an exception into a fault, or one that may be the user's bug."""
        if isinstance(error, Faulted):
            return self._explain(error.symptom)
        stack, detail = "".join(traceback.format_exception(error)), describe_error(error)
        if isinstance(error, InstanceLost):
            return Symptom("disconnect", detail, stack, is_elsewhere=True)
        if isinstance(error, SimulatorLost):
            return _crash(error, stack)
        # A missing attribute is an answer, for which nobody should wait.
        is_answer = isinstance(error, EnvPoolError) or operation == "get_attr"
        if self._simulators and not is_answer and (lost := self._simulators.cause_of_error(error)):
            return _crash(lost, stack)
        try:
            # Our own give-up errors must get out, even past fault_on=Exception.
            named = not isinstance(error, EnvPoolError) and any(r(error) for r in self._rules)
        except Exception as broken_rule:
            stack = "".join(traceback.format_exception(broken_rule))
            return Symptom(None, describe_error(broken_rule), stack, broken_rule)
        if named:
            return Symptom("disconnect", detail, stack)
        if is_connection_error(error):
            late = isinstance(error, TimeoutError)
            return Symptom("timeout" if late else "disconnect", detail, stack)
        return Symptom(None, detail, stack, error)

    def _explain(self, symptom: Symptom) -> Symptom:
        """Looks for the cause of what our own checks have found."""
        if symptom.kind != "bad_data":
            return symptom
        self._may_have_stepped = False
        if self._saved is not None:
            self._carried.restore(self._saved)  # a NaN would stay in the statistics for good
        if self._simulators and (lost := self._simulators.cause_of_result(symptom.detail)):
            return _crash(lost, "")
        if symptom.is_misfit and (space := self._env.observation_space) != self._first_space:
            error = spaces_changed(f"its observation space was {self._first_space}, and is {space}")
            return Symptom(None, describe_error(error), error=error)
        return symptom

    def _end_episode(self, ending: Step) -> Step:
        """An env may catch its simulator's death, and call that the end of the episode."""
        if self._simulators and (lost := self._simulators.cause_of_result()):
            raise lost
        self._ending, connections = ending, self._connections
        if connections is not None and not connections.are_open():
            detail = "the env ended its episode, and its server has gone"
            doubt: Any = "hung up" if connections.files else "unconnected"
            raise Faulted(Symptom("disconnect", detail, doubted_ending=doubt))
        return self.confirm_ending()

    def _save(self) -> None:
        if self._carried:
            self.news["carried"] = self._saved = self._carried.save()

    def _save_if_stepped(self) -> None:
        """For an episode that the caller has ended, and not the env."""
        if self._may_have_stepped:
            self._may_have_stepped = False
            self._save()

    def _save_change(self) -> None:
        # Before the first episode, the guard makes each call again on a replacement.
        if self._saved is not None:
            self._save()

    def _passes_check(self, observation: Any, reward: Any, info: dict[str, Any]) -> bool:
        if self._is_multi_agent:
            reward, info = info["rewards"], info["infos"]
        verdict = self._check(observation, reward, info)
        return bool(verdict.all() if hasattr(verdict, "all") else verdict)

    def _read_tick(self, info: dict[str, Any]) -> Any:
        if self._is_multi_agent:  # a function gets all agents' infos, and a key is in any of them
            info = info["infos"]
            if isinstance(self._tick, str):
                info = next((own for own in info.values() if self._tick in own), info)
        if not isinstance(self._tick, str):
            tick = self._tick(info)
        elif self._tick in info:
            tick = info[self._tick]
        else:
            raise ConfigError(f"tick names {self._tick!r}, but the info's keys are {list(info)}.")
        if tick is None:
            raise ConfigError("tick must give a counter; it gave None.")
        return tick.copy() if isinstance(tick, np.ndarray) else tick


def _crash(lost: SimulatorLost, stack: str) -> Symptom:
    return Symptom("crash", str(lost), stack, exit=Exit(lost.exit_code, cause=str(lost)))


def _is_finite(reward: Any) -> bool:
    try:
        if isinstance(reward, _ARRAYS):
            return bool(np.isfinite(reward).all())
        return math.isfinite(reward)
    except TypeError:
        return False
