"""The user's env with its checks. It runs wherever the env does."""

from __future__ import annotations

import contextlib
import copy
import functools
import time
import traceback
from collections.abc import Callable
from math import isfinite
from typing import Any

import gymnasium as gym
import numpy as np

from envpool_mgr._backends.fault_rules import as_predicate, is_connection_error, load_rule
from envpool_mgr._backends.process import Exit
from envpool_mgr._env.child import chance, sources
from envpool_mgr._env.child.access import Access
from envpool_mgr._env.child.agents import Packed, is_multi_agent
from envpool_mgr._env.child.attributes import Attributes, Place
from envpool_mgr._env.child.batch import Batch
from envpool_mgr._env.child.cadence import Cadence
from envpool_mgr._env.child.carried import Carrier
from envpool_mgr._env.child.connections import Connections
from envpool_mgr._env.child.exhaustion import Exhaustion
from envpool_mgr._env.child.files import EarlierFiles, flush
from envpool_mgr._env.child.observations import compile_agents_check, compile_check
from envpool_mgr._env.child.own_changes import OwnChanges
from envpool_mgr._env.child.script import LikeTheScript
from envpool_mgr._env.child.simulators import PATIENCE_SECONDS, OwnSimulators, SimulatorLost
from envpool_mgr._env.child.snapshots import Snapshots
from envpool_mgr._env.faults import Faulted, Step, Symptom, spaces_changed
from envpool_mgr._env.messages import News, Sources
from envpool_mgr._env.process.portable import portable_error
from envpool_mgr._env.recording import Snapshot
from envpool_mgr._env.script_settings import ScriptSettings
from envpool_mgr._env.setup import Carried, Change
from envpool_mgr._env.spec.building import BuildOptions, being_built
from envpool_mgr._env.spec.old_gym import as_gymnasium
from envpool_mgr._env.spec.recipe import Description, Recipe, import_ahead
from envpool_mgr._errors import ConfigError, EnvPoolError, InstanceLost, describe_error

# So many of the first resets are all looked at, for what the env keeps from one to the next.
_FIRST_RESETS = 8
# The operations whose result is a step.
GIVE_STEPS = ("step", "reset", "confirm_ending")
_SEQUENCES, _ARRAYS = (tuple, list), (np.ndarray, tuple, list)


class InnerEnv:
    """Each method is an operation that a worker can run. What one raises goes to `symptom_of`."""

    _env: gym.Env[Any, Any]

    def __init__(self, script: LikeTheScript | None = None) -> None:
        """Without `script`, it runs in the script's own process."""
        self._timed: tuple[int, float] | None = None
        self._script, self._has_own_process = script, script is not None
        self._rules = [as_predicate(None)]
        self._simulators: OwnSimulators | None = None
        self._glance: Callable[[], bool] = bool
        self._exhaustion: Exhaustion | None = None
        self._connections: Connections | None = None
        self.news: News = {}
        self._saved: Carried | None = None
        self._files: list[Place] = []
        self._may_have_stepped, self._resets = False, 0
        self._saving = Cadence(asks=100, seconds=2.0, share=0.02)
        self._looking = Cadence(asks=1, seconds=0.0, share=0.005)

    @property
    def is_built(self) -> bool:
        return "_env" in vars(self)

    def take_news(self) -> News:
        news, self.news = self.news, {}
        return news

    def load(self, recipe: Recipe, backend_rule: bytes | None, code: Sources) -> None:
        """Imports the user's code, which needs no server."""
        if self._has_own_process:
            sources.keep_to(code)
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

    def build(self, options: BuildOptions) -> Description | None:
        earlier_files = None
        if self._script is not None and options.settings is not None:
            self._script.follow(options.settings)
            patience = min(PATIENCE_SECONDS, options.deadlines.step_timeout / 4)
            self._simulators = OwnSimulators(patience)
            self._glance = self._simulators.glance
            earlier_files = EarlierFiles(options.made_at) if options.replacement_number else None
        self._connections = Connections(options.endpoint) if options.endpoint else None
        self._env = env = self._call_factory(options)
        if earlier_files is not None:
            earlier_files.go_on_with_tables()
        # Not of a subclass, which may change them.
        self._gives_new_results = "_GIVES_NEW_RESULTS" in vars(type(env))
        if self._tick is None and env.has_wrapper_attr("envpool_tick"):
            self._tick = env.get_wrapper_attr("envpool_tick")
        self._attributes = attributes = Attributes(env)
        self._carrier, self._own = Carrier(attributes, self._carry), OwnChanges(attributes)
        self._draws = chance.Draws(attributes)
        self._access = Access(
            attributes,
            self._own,
            self._connections,
            self._save_change,
            gives_copies=self._has_own_process,
        )
        if options.needs_new_chance:
            chance.reseed(
                attributes, options.replacement_number, with_globals=self._has_own_process
            )
        has_snapshots = self._resumes and env.has_wrapper_attr("envpool_snapshot")
        self._snapshots = Snapshots(attributes.layers, self._carrier) if has_snapshots else None
        extras = (self._tick, self._check, self._snapshots, self._carrier or None)
        self._has_extras = any(extra is not None for extra in extras)
        self._first_space, space = copy.deepcopy(env.observation_space), options.observation_space
        compile_for = compile_agents_check if self._is_multi_agent else compile_check
        self._check_observation = compile_for(env.observation_space if space is None else space)
        if isinstance(env, Batch):  # it checks each of its rows
            self._check_observation = lambda _: None
        return Description.of(attributes.layers) if options.describes else None

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Step:
        """Answers in the form of a step, so that both travel the same way."""
        self._save_if_stepped()
        if self._resumes and self._carrier:
            self.news["carried_before"] = self._saved
        self._resets += 1
        if options or self._resets <= _FIRST_RESETS or self._looking.is_due():
            with self._looking.working():
                before = self._own.look()
                self._draws.reset_begins(looks=True)
            observation, info = self._reset(seed, options)
            with self._looking.working():
                self.news["kept_options"] = self._own.kept_options(before, options or {})
                self.news["uncarried"] = self._carrier.left_out(self._own.lasting(before))
                self._files = self._own.files()
                self._draws.reset_ended()
            if self._has_own_process and self._exhaustion is None:
                self._exhaustion = Exhaustion()
        else:
            self._draws.reset_begins(looks=False)
            observation, info = self._reset(seed, options)
        if self._snapshots is not None:
            self._snapshots.begin(0)
            self.news["snapshot"] = None
        self._save()
        self._may_have_stepped = True
        return observation, 0.0, False, False, info

    def restore_chance(self, states: dict[Any, Any]) -> None:
        chance.restore(self._attributes, states)

    def try_reset(self, seed: int | None) -> None:
        self._save_if_stepped()
        self._own.start_again()
        self._unless_refused(lambda: self._reset(seed, None))
        if self._saved is not None:
            self._carrier.restore(self._saved)

    def step(self, action: Any) -> Step:
        snapshot = None if self._snapshots is None else self._snapshots.before_step()
        result = self._env.step(action)
        if not isinstance(result, _SEQUENCES) or len(result) != 5:
            raise ConfigError(
                "The env's step must return (observation, reward, terminated, truncated, info)."
            )
        observation, reward, terminated, truncated, _ = result
        self._check_observation(observation)
        if not (isfinite(reward) if type(reward) is float else _is_finite(reward)):
            raise Faulted(Symptom("bad_data", f"the reward is {reward!r}"))
        # A step that was slow is always followed by a look.
        if has_looked := self._glance():
            self._check_simulators()
        if self._has_extras:
            self._after_step(result, snapshot)
        return self._end_episode(result, has_looked) if terminated or truncated else result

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

    def take_over(self, saved: Carried) -> None:
        self._carrier.restore(saved)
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

    def apply(self, change: Change) -> BaseException | None:
        """Makes a change that another env has had. Returns the error if this one refuses it."""
        error = self._unless_refused(lambda: self._access.make(change))
        return portable_error(error) if error and self._script else error

    def follow(self, settings: ScriptSettings) -> None:
        if self._script is not None:
            self._script.follow(settings)

    def close(self, is_asked: bool = True) -> None:
        """Unless the user has asked for it, the env is merely left, as at the end of a script."""
        if (env := vars(self).pop("_env", None)) is None:
            return
        with contextlib.suppress(Exception):  # it must be closed all the same
            self._save_if_stepped()
        if is_asked:
            env.close()

    def run(self, operation: str, args: tuple[Any, ...]) -> Any:
        return (getattr(self, operation, None) or getattr(self._access, operation))(*args)

    def symptom_of(self, error: BaseException, operation: str) -> Symptom:
        """Sorts an exception into a fault, or one that may be the user's bug."""
        if isinstance(error, Faulted):
            return self._explain(error.symptom)
        stack, detail = "".join(traceback.format_exception(error)), describe_error(error)
        if isinstance(error, InstanceLost):
            return Symptom("disconnect", detail, stack, is_elsewhere=True)
        if isinstance(error, SimulatorLost):
            return _crash(error, stack)
        if self._exhaustion is not None and self._exhaustion.explains(error):
            return Symptom("crash", f"the env's process is used up: {detail}", stack)
        # A missing attribute is an answer, for which nobody should wait.
        is_answer = isinstance(error, EnvPoolError) or operation == "get_attr"
        if (
            self._simulators
            and not is_answer
            and (lost := self._simulators.cause_of_error(error, in_step=operation == "step"))
        ):
            return _crash(lost, stack)
        if self._simulators and not is_answer and (name := self._simulators.stopped_simulator()):
            return _stopped(name, stack)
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
        if operation != "reset":
            return Symptom(None, detail, stack, error)
        states = self._draws.found_by_reset()
        has_ended = bool(self._simulators and self._simulators.has_collected_in_reset())
        return Symptom(None, detail, stack, error, chance=states, child_has_ended=has_ended)

    def _call_factory(self, options: BuildOptions) -> gym.Env[Any, Any]:
        is_shared = options.replacement_number and not self._has_own_process
        token = being_built.set(options)
        try:
            with chance.globals_kept() if is_shared else contextlib.nullcontext():
                env = self._factory(options.endpoint) if options.endpoint else self._factory()
        finally:
            being_built.reset(token)
        if is_multi_agent(env) and not self._is_multi_agent:
            raise ConfigError(
                "factory returns a multi-agent env. Use ResilientParallelEnv, or for RLlib call "
                "config.multi_agent(...) before configure."
            )
        return Packed(env) if self._is_multi_agent else as_gymnasium(env)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        if self._simulators is not None:
            self._simulators.reset_begins()
        result = self._env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise ConfigError("The env's reset must return (observation, info).")
        self._check_observation(result[0])
        if self._check is not None and self._fails_check_at_reset(*result):
            raise Faulted(Symptom("bad_data", "the reset fails its check"))
        self._last_tick = None
        if self._tick is not None:
            # Many envs count only in step, which is where a real mistake will show.
            with contextlib.suppress(Exception):
                self._last_tick = self._read_tick(result[1])
        if self._simulators is not None:
            self._simulators.episode_began()
        if self._connections is not None:
            self._connections.find()
        return result

    def _check_simulators(self) -> None:
        assert self._simulators is not None
        if lost := self._simulators.step_worked():
            raise lost
        if name := self._simulators.stopped_simulator():
            raise Faulted(_stopped(name, ""))

    def _after_step(self, step: Step, snapshot: Snapshot | None) -> None:
        """What most envs do without."""
        if self._tick is not None:
            tick, before = self._read_tick(step[4]), self._last_tick
            if before is not None and not tick > before:
                raise Faulted(Symptom("stalled", f"the tick went from {before} to {tick}"))
            self._last_tick = tick
        if self._check is not None and not self._passes_check(*step[:2], step[4]):
            raise Faulted(Symptom("bad_data", "the step fails its check"))
        if not (step[2] or step[3]):
            if snapshot is not None:  # only now, so that there is a step to verify it by
                self.news["snapshot"] = snapshot
            if self._saved is not None and self._saving.is_due():
                self._save()

    def _unless_refused(self, work: Callable[[], object]) -> Exception | None:
        """Returns what it raises, unless that is a fault."""
        try:
            work()
        except Exception as error:
            if isinstance(error, Faulted) or self.symptom_of(error, "apply").kind is not None:
                raise
            return error
        return None

    def _explain(self, symptom: Symptom) -> Symptom:
        """Looks for the cause of what our own checks have found."""
        if symptom.kind != "bad_data":
            return symptom
        self._may_have_stepped = False
        if self._saved is not None:
            self._carrier.restore(self._saved)  # a NaN would stay in the statistics for good
        if self._simulators and (lost := self._simulators.cause_of_result(symptom.detail)):
            return _crash(lost, "")
        if symptom.is_misfit and (space := self._env.observation_space) != self._first_space:
            error = spaces_changed(f"its observation space was {self._first_space}, and is {space}")
            return Symptom(None, describe_error(error), error=error)
        return symptom

    def _end_episode(self, ending: Step, may_be_slow: bool) -> Step:
        """An env may catch its simulator's death, and call that the end of the episode."""
        if self._simulators and (lost := self._simulators.cause_of_result()):
            raise lost
        if self._simulators and (name := self._simulators.stopped_simulator()):
            raise Faulted(_stopped(name, ""))
        self._ending, connections = ending, self._connections
        if connections is not None and (not (are_open := connections.are_open()) or may_be_slow):
            detail = "the env ended its episode, and its server has gone"
            doubt: Any = "slow" if are_open else "hung up" if connections.files else "unconnected"
            raise Faulted(Symptom("disconnect", detail, doubted_ending=doubt))
        return self.confirm_ending()

    def _save(self) -> None:
        """All that a fault must not cost."""
        for place in self._files:
            flush(self._attributes.read(place))
        if self._carrier:
            with self._saving.working():
                self.news["carried"] = self._saved = self._carrier.save()

    def _save_if_stepped(self) -> None:
        """For an episode that the caller has ended, and not the env."""
        if self._may_have_stepped:
            self._may_have_stepped = False
            self._save()

    def _save_change(self) -> None:
        # Before the first episode, all that the env has is in its `Setup`.
        if self._saved is not None:
            self._save()

    def _passes_check(self, observation: Any, reward: Any, info: dict[str, Any]) -> bool:
        if self._is_multi_agent:
            reward, info = info["rewards"], info["infos"]
        verdict = self._check(observation, reward, info)
        return bool(verdict.all() if hasattr(verdict, "all") else verdict)

    def _fails_check_at_reset(self, observation: Any, info: dict[str, Any]) -> bool:
        """A reset has no reward, and lacks keys of a step's info. Neither may count against it."""
        try:
            for reward in (0.0, 1.0, -1.0):
                rewards = (
                    {"rewards": dict.fromkeys(observation, reward)} if self._is_multi_agent else {}
                )
                if self._passes_check(observation, reward, info | rewards):
                    return False
        except Exception:
            return False
        return True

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


def _stopped(name: str, stack: str) -> Symptom:
    return Symptom("timeout", f"a signal has stopped the simulator ({name})", stack, stopped="env")


def _is_finite(reward: Any) -> bool:
    try:
        if isinstance(reward, _ARRAYS):
            return bool(np.isfinite(reward).all())
        return isfinite(reward)
    except TypeError:
        return False
