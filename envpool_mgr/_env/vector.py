"""The Gymnasium vector env."""

from __future__ import annotations

import dataclasses
import numbers
import operator
from collections.abc import Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.faults import Fault, Step
from envpool_mgr._env.first_ready import FirstReady
from envpool_mgr._env.group import EnvGroup
from envpool_mgr._env.guarded_vector import GuardedVector
from envpool_mgr._env.process.batches import Batcher, batcher_for
from envpool_mgr._env.process.infos import batch_plain, rows_of
from envpool_mgr._env.spec.plan import EnvOptions
from envpool_mgr._env.spec.recipe import Factory
from envpool_mgr._errors import ConfigError
from envpool_mgr._options import count

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = np.ndarray[Any, Any]


class ResilientVectorEnv(GuardedVector):
    """Steps several `ResilientEnv`s side by side. A fault truncates its own env alone.

    Without faults it gives what `SyncVectorEnv` does. `info["_envpool_fault"]` marks the envs whose
    step was invented; with `SameStep` autoreset it is in `info["final_info"]`.

    Args:
        factory: As for `ResilientEnv`, or a list with one for each env.
        num_envs: How many, unless `factory` is a list.
        autoreset_mode: Gymnasium's `AutoresetMode`, or its value, such as `"SameStep"`.
        copy: If False, `step` writes each batch of observations over the one before.
        options: Those of `ResilientEnv`. They hold for each env.
    """

    def __init__(
        self,
        factory: Factory | Sequence[Factory],
        *,
        num_envs: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        copy: bool = True,
        **options: Unpack[EnvOptions],
    ) -> None:
        try:
            self.autoreset_mode = AutoresetMode(autoreset_mode)
        except ValueError:
            modes = ", ".join(repr(mode.value) for mode in AutoresetMode)
            raise ConfigError(f"autoreset_mode must be {modes}; got {autoreset_mode!r}.") from None
        self._open(EnvGroup(factory, num_envs, options))
        self.copy = copy
        self._first_ready: FirstReady | None = None
        self._batchers: dict[int, Batcher] = {}
        self.num_envs = len(self._group.envs)
        self._unset = np.zeros(self.num_envs, bool)
        self._describe()
        self._observations: list[Any] = []
        # The envs whose episode has ended, and that have not been reset yet.
        self._ended: list[int] = []
        self._open_infos: list[int] = []

    @property
    def envs(self) -> list[ResilientEnv]:
        """As `SyncVectorEnv` has them, for their attributes and methods."""
        self._await_all()
        return self._group.envs

    @property
    def last_faults(self) -> tuple[Fault | None, ...]:
        """Each env's most recent fault."""
        return tuple(env.last_fault for env in self._group.envs)

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self.get_attr("np_random")

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Env N gets `seed + N`. `options["reset_mask"]` chooses the envs to reset."""
        seeds, indices = self._seeds(seed), list(range(self.num_envs))
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = self._checked_mask(options.pop("reset_mask"), bool(self._observations))
            indices = np.flatnonzero(mask).tolist()
        self._end_async()
        self.closed = False
        results = self._group.reset({index: (seeds[index], options) for index in indices})
        self._observations = self._observations or [None] * self.num_envs
        self._ended = [index for index in self._ended if index not in indices]
        infos: dict[str, Any] = {}
        for index, (self._observations[index], info) in zip(indices, results, strict=True):
            infos = self._add_info(infos, info, index)
        self._describe()
        return self._group.batcher.stack(self._observations), infos

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """Never raises for a fault. After any exception, call `reset`."""
        mode = self.autoreset_mode
        if self._first_ready is not None:
            raise gym.error.ResetNeeded("After async_reset(), use send and recv, or call reset().")
        if self._ended and mode is AutoresetMode.DISABLED:
            raise gym.error.ResetNeeded(f"Envs {self._ended} have ended: reset them with a mask.")
        if type(actions) is not np.ndarray:
            actions = list(iterate(self.action_space, actions))
        draft, steps = self._group.step(actions, self._ended)
        [*self._observations], rewards, terminations, truncations, own_infos = zip(*steps)  # noqa: B905
        self._ended = []
        if any(terminations) or any(truncations):
            self._ended = [index for index, step in enumerate(steps) if step[2] or step[3]]
            flags = _as_row(terminations, bool), _as_row(truncations, bool)
        else:
            flags = self._unset.copy(), self._unset.copy()
        infos: dict[str, Any] = {}
        if self._ended and mode is AutoresetMode.SAME_STEP:
            infos = self._reset_ended(own_infos, draft)
        elif any(own_infos):
            infos = batch_plain(own_infos) or self._batch_infos(own_infos)
        return self._group.batcher.end(draft), _as_row(rewards, float), flags[0], flags[1], infos

    def async_reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """Begins to reset every env, and returns. From then on, use `recv` and `send`."""
        if self.autoreset_mode is AutoresetMode.DISABLED:
            raise ConfigError('async_reset needs autoreset_mode "NextStep" or "SameStep".')
        seeds, is_same_step = self._seeds(seed), self.autoreset_mode is AutoresetMode.SAME_STEP
        self._end_async()
        self.closed, self._observations, self._ended = False, [], []
        self._first_ready = FirstReady(self._group.envs, resets_at_once=is_same_step)
        self._first_ready.reset(seeds, options)

    def recv(self, n: int | None = None) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """As `step` gives them, the results of the `n` envs that were ready first; by default all.

        `info["env_id"]` says which they are. An env that has been reset gives a reward of 0.
        """
        n = self.num_envs if n is None else count("n", n, most=self.num_envs)
        results = self._async().recv(n)
        self._describe()
        infos: dict[str, Any] = {}
        for index, (step, reset) in results.items():
            if reset is not None:
                infos = self._add_info(infos, {"final_obs": step[0], "final_info": step[4]}, index)
            infos = self._add_info(infos, (reset or step)[4], index)
        if n not in self._batchers:
            self._batchers[n] = batcher_for(self.single_observation_space, n)
        indices = np.fromiter(results, int)
        _, rewards, terminations, truncations, _ = zip(
            *(r.step for r in results.values()), strict=True
        )
        return (
            self._batchers[n].stack([(reset or step)[0] for step, reset in results.values()]),
            _as_row(rewards, float),
            _as_row(terminations, bool),
            _as_row(truncations, bool),
            rows_of(infos, indices) | {"env_id": indices},
        )

    def send(self, actions: Any, env_id: Sequence[int] | Array) -> None:
        """Lets those envs step, and returns. With `NextStep`, one that has ended resets instead."""
        try:
            indices = [operator.index(index) for index in env_id]
        except TypeError:
            raise ConfigError(f'env_id must be as in info["env_id"]; got {env_id!r}.') from None
        if type(actions) is not np.ndarray:
            actions = list(iterate(self.action_space, actions))
        self._async().send(actions, indices)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute; or, if that is callable, what it returns."""
        self._await_all()
        return tuple(self._group.call(name, args, kwargs, or_get=True))

    def set_attr(self, name: str, values: Any) -> None:
        """Sets one value on all, or each of a list or tuple on its env, and on replacements."""
        values = self._one_for_each(values)
        self._await_all()
        self._group.set(name, values)

    def close_extras(self, **kwargs: Any) -> None:
        self._end_async()
        self._observations = []
        super().close_extras()

    def __deepcopy__(self, memo: dict[int, Any]) -> ResilientVectorEnv:
        """The same state, on instances of its own. It needs `resume=True`."""
        self._own_state()  # which raises if there is none to copy
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(deepcopy(vars(self) | {"_servers": [], "_batchers": {}}, memo))
        twin._reuse_batch()
        return twin

    # These four are for `save` and `restore`.

    def _guarded(self) -> list[ResilientEnv]:
        return self._group.envs

    def _own_state(self) -> dict[str, Any]:
        if self._first_ready is not None:
            raise ConfigError(
                "Envs cannot be saved after async_reset(), since the order in which they are ready "
                "does not replay. Use reset and step."
            )
        self._group._check_at_rest()
        return {"ended": self._ended}

    def _come_to_rest(self) -> None:
        self._end_async()
        self.closed, self._observations, self._ended = False, [], []

    def _go_on_from(self, state: dict[str, Any], steps: list[Step]) -> tuple[Any, ...]:
        self._group._go_on()
        self._describe()
        observations, infos = [step[0] for step in steps], [step[4] for step in steps]
        is_begun, zeros = all(each is not None for each in observations), np.zeros(self.num_envs)
        self._observations, self._ended = observations if is_begun else [], state["ended"]
        batch = self._group.batcher.stack(observations) if is_begun else None
        return batch, zeros, zeros > 0, zeros > 0, self._batch_infos(infos)

    def _async(self) -> FirstReady:
        if self._first_ready is None:
            raise gym.error.ResetNeeded("Call async_reset() before recv and send.")
        return self._first_ready

    def _await_all(self) -> None:
        """An env takes one call at a time. The results stay in the queue."""
        if self._first_ready is not None:
            self._first_ready.wait_for_all()

    def _end_async(self) -> None:
        first_ready, self._first_ready = self._first_ready, None
        if first_ready is not None:
            first_ready.abandon(None)

    def _batch_infos(self, own_infos: Sequence[dict[str, Any]]) -> dict[str, Any]:
        infos: dict[str, Any] = {}
        for index, info in enumerate(own_infos):
            infos = super()._add_info(
                infos, info, index
            )  # ours is needed only for the dicts inside
        return infos

    def _describe(self) -> None:
        first = self._group.envs[0]
        if first.observation_space is not getattr(self, "single_observation_space", None):
            self.single_observation_space = first.observation_space
            self.single_action_space = first.action_space
            self.observation_space = batch_space(first.observation_space, self.num_envs)
            self.action_space = batch_space(first.action_space, self.num_envs)
            self._batchers = {}
            self._reuse_batch()
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode

    def _reuse_batch(self) -> None:
        if not self.copy:
            draft = (batcher := self._group.batcher).begin()
            self._group.batcher = dataclasses.replace(batcher, begin=lambda: draft, frames=None)

    def _add_info(self, infos: Any, info: dict[str, Any], index: int) -> Any:
        """Gymnasium's calls this for each inner dict, without end if an info contains itself."""
        if id(info) in self._open_infos:
            infos = infos if isinstance(infos, np.ndarray) else np.full(self.num_envs, None)
            infos[index] = info
            return infos
        self._open_infos.append(id(info))
        try:
            return super()._add_info(infos, info, index)
        finally:
            self._open_infos.pop()

    def _reset_ended(self, own_infos: Sequence[dict[str, Any]], draft: Any) -> dict[str, Any]:
        finals = {index: deepcopy(self._observations[index]) for index in self._ended}
        self._ended = []
        results = iter(self._group.reset(dict.fromkeys(finals, (None, None))))
        infos: dict[str, Any] = {}
        for index, info in enumerate(own_infos):
            if index in finals:
                final = {"final_obs": finals[index], "final_info": info}
                infos = self._add_info(infos, final, index)
                self._observations[index], info = next(results)
                self._group.batcher.put(draft, index, self._observations[index])
            infos = self._add_info(infos, info, index)
        return infos

    def _seeds(self, seed: Any) -> Sequence[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if isinstance(seed, numbers.Integral):
            return range(int(seed), int(seed) + self.num_envs)
        self._check_length(len(seed), "seeds")
        return [None if each is None else int(each) for each in seed]


def _as_row(values: Sequence[Any], dtype: type) -> Array:
    try:
        row: Array = np.array(values, dtype)
        if row.ndim == 1:
            return row
    except ValueError:
        pass
    return np.array([np.asarray(value).item() for value in values], dtype)  # arrays of one item
