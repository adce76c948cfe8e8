"""The Gymnasium vector env whose processes each run a whole vector env."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from envpool_mgr._env import rows
from envpool_mgr._env.batch_counts import BatchCounts
from envpool_mgr._env.child.bad_rows import CUT_ROWS, Form
from envpool_mgr._env.child.batch import (
    ALL_ROWS,
    FORM,
    ONE_ROW,
    ROW_SEEDS,
    MaskedReset,
    build_batch,
)
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.faults import FAULT_KEY, Fault, Step
from envpool_mgr._env.group import EnvGroup
from envpool_mgr._env.guarded_vector import GuardedVector
from envpool_mgr._env.rows import Info
from envpool_mgr._env.spec.plan import EnvOptions, EnvPlan
from envpool_mgr._env.spec.recipe import checked_factory
from envpool_mgr._errors import ConfigError
from envpool_mgr._options import count

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MOST_BATCHES = 4096
# The options that are about one env's episode or spaces.
_REFUSED = ("observation_space", "action_space", "tick", "penalty")
_RECYCLING = ("recycle_episodes", "recycle_age", "recycle_memory")
# The options that go by rows here, and so are not left to the guards.
_BY_ROWS = ("check", "fault_budget", "fault_window")


class ResilientBatchEnv(GuardedVector):
    """Runs a whole `VectorEnv` in each process. Without faults it gives what that env does.

    Bad data truncates its row alone, and a crash or a hang its batch alone. The mask is that of
    `ResilientVectorEnv`. Attributes that this class lacks are the inner env's.

    Args:
        factory: Builds a vector env, or a list with one for each batch. With a pool it gets an
            `Endpoint`.
        num_batches: How many processes, by default one. Their rows follow one another.
        options: Those of `ResilientEnv`, other than the spaces, `tick`, `penalty` and those that
            recycle. `check` gets a whole batch, and gives a verdict for each row.
    """

    autoreset_mode: AutoresetMode

    def __init__(
        self,
        factory: Callable[..., Any] | Sequence[Callable[..., Any]],
        *,
        num_batches: int | None = None,
        **options: Unpack[EnvOptions],
    ) -> None:
        given: dict[str, Any] = dict(options)
        for option in (*_REFUSED, *_RECYCLING):
            if given.get(option) is not None:
                raise ConfigError(f"ResilientBatchEnv has no {option}, which is for single envs.")
        by_rows: Any = {option: given.pop(option) for option in _BY_ROWS if option in given}
        budget = EnvPlan(gym.Env, by_rows | {"isolation": "none"})  # which checks them
        builder = functools.partial(_builder, by_rows.get("check"), given.get("pool") is not None)
        guards_options: Any = given | {"fault_budget": None}
        if not isinstance(factory, list | tuple):
            number = count(
                "num_batches", 1 if num_batches is None else num_batches, most=_MOST_BATCHES
            )
            self._open(EnvGroup(builder(factory), number, guards_options))
        elif factory and num_batches in (None, len(factory)):
            self._open(EnvGroup(list(map(builder, factory)), None, guards_options))
        else:
            raise ConfigError(
                f"num_batches is {num_batches}, but there are {len(factory)} factories."
            )
        try:
            self._describe()
        except BaseException:
            self._group.close()
            raise
        batches = zip(self._group.envs, self._sizes, strict=True)
        self._counts = [BatchCounts(env, size, budget) for env, size in batches]
        self._has_begun = False
        # The batches that a fault has truncated, and that have not been reset yet.
        self._truncated: list[int] = []
        # The invented steps of batches that were lost in a masked reset, which cannot tell of it.
        self._untold: dict[int, Step] = {}
        # The last rewards and flags, as examples of their types.
        self._rest: Sequence[Any] = ()

    @property
    def last_faults(self) -> tuple[Fault | None, ...]:
        """Each row's most recent fault."""
        return tuple(fault for counts in self._counts for fault in counts.last_faults())

    @property
    def np_random_seed(self) -> Any:
        return self._read("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self._read("np_random")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_rest" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in vars(self) or name in ("reset", "step", "close")
        if is_own or "_rest" not in vars(self) or type(self) is not ResilientBatchEnv:
            super().__setattr__(name, value)
        else:
            self._group.set(name, [value] * len(self._sizes))

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None
    ) -> tuple[Any, Info]:
        """Each batch gets `seed` plus the number of its first row, or its part of a list."""
        seeds = self._batch_seeds(seed)
        if options is not None and "reset_mask" in options:
            mask = self._checked_mask(options["reset_mask"], self._has_begun)
            if self._has_begun and self._group._is_in_step:
                return self._reset_masked(seeds, options, mask)
            if not mask.all():
                raise gym.error.ResetNeeded("The last call has raised: reset every row.")
        self.closed = False
        results = self._group.reset({n: _whole(each, options) for n, each in enumerate(seeds)})
        self._has_begun, self._truncated, self._untold = True, [], {}
        return self._join([packed[0] for packed, _ in results], [info for _, info in results])

    def step(self, actions: Any) -> Step:
        """Never raises for a fault. After any exception, call `reset`."""
        resetting, untold, space = self._truncated, self._untold, self.single_action_space
        if resetting and self.autoreset_mode is AutoresetMode.DISABLED:
            raise gym.error.ResetNeeded("A fault has truncated some rows: reset them with a mask.")
        parts = [actions]
        if len(self._slices) > 1:
            self._check_length(rows.count(space, actions), "actions")
            parts = [rows.pick(space, actions, part) for part in self._slices]
        resets = dict.fromkeys([*resetting, *untold], (None, None))
        packed = self._group._step(parts, resets, borrow=len(parts) > 1)
        self._truncated, self._untold, steps = [], {}, list[Any]()
        for index, step in enumerate(packed):
            if (step := untold.get(index, step))[3]:
                steps.append(self._invented(index, step))
            elif index in resetting:
                steps.append((step[0][0], *self._blank(index, step[0][0]), step[4]))
            else:
                self._rest = step[0][1:]
                steps.append((*step[0], step[4]))
                self._counts[index].stepped(steps[-1], step[4].pop(CUT_ROWS, None))
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            if self._truncated:
                self._reset_truncated(steps)
            self._shape_finals(steps)
        if len(steps) == 1:
            return steps[0]  # type: ignore[no-any-return]
        observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
        observation, info = self._join(observations, infos)
        return observation, rows.join(*rewards), rows.join(*terminated), rows.join(*truncated), info

    def render(self) -> Any:
        """The frames of all batches, one after another."""
        frames = self._group.call("render", (), {})
        return (
            frames[0] if len(frames) == 1 or frames[0] is None else tuple(itertools.chain(*frames))
        )

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each row's attribute; or, if that is callable, what it returns."""
        return tuple(itertools.chain(*self._group.call(f"{ALL_ROWS}.{name}", args, kwargs)))

    def set_attr(self, name: str, values: Any) -> None:
        """Sets one value on all, or each of a list or tuple on its row, and on replacements."""
        values = self._one_for_each(values)
        self._group.set(f"{ALL_ROWS}.{name}", [list(values[part]) for part in self._slices])

    def close_extras(self, **kwargs: Any) -> None:
        self._has_begun, self._rest = False, ()
        super().close_extras()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A ResilientBatchEnv cannot be copied. Pass on a function that builds one.")

    def _describe(self) -> None:
        first = self._group.envs[0]
        self._forms: list[Form] = [env.metadata[FORM] for env in self._group.envs]
        form, self._sizes = self._forms[0], [each.size for each in self._forms]
        if len(modes := {each.mode.value for each in self._forms}) > 1:
            raise ConfigError(f"The batches must have one autoreset mode; got {sorted(modes)}.")
        ends = itertools.pairwise(itertools.accumulate(self._sizes, initial=0))
        self._slices = [slice(*pair) for pair in ends]
        self.num_envs, self.autoreset_mode = sum(self._sizes), form.mode
        self.single_observation_space = form.single_observation_space
        self.single_action_space = form.single_action_space
        self.observation_space, self.action_space = form.observation_space, form.action_space
        if len(self._sizes) > 1:
            self.observation_space = batch_space(form.single_observation_space, self.num_envs)
            self.action_space = batch_space(form.single_action_space, self.num_envs)
        self.metadata = {key: value for key, value in first.metadata.items() if key != FORM}
        self.render_mode, self.spec = first.render_mode, first.spec
        # Until an episode has ended: an array can also be read as an object for each row is.
        is_box = isinstance(form.single_observation_space, gym.spaces.Box)
        self._stacks_finals = is_box and not form.has_row_envs

    def _read(self, name: str) -> Any:
        first, *others = self._group.get(name)
        if others and type(first) is not tuple:  # a tuple has an item for each row
            raise AttributeError(f"Each batch has its own {name!r}. Use get_attr or call.")
        return sum(others, first)

    def _place_of(self, row: int, name: str) -> tuple[ResilientEnv, str]:
        """The guarded env that has a row's attribute, and the attribute's name there."""
        row = range(self.num_envs)[row]
        index = next(n for n, part in enumerate(self._slices) if row < part.stop)
        if self._forms[index].has_row_envs:
            name = f"{ONE_ROW}{row - self._slices[index].start}.{name}"
        return self._group.envs[index], name

    def _batch_seeds(self, seed: Any) -> list[Any]:
        if seed is None:
            return [None] * len(self._slices)
        if isinstance(seed, numbers.Integral):
            return [int(seed) + part.start for part in self._slices]
        self._check_length(len(seed), "seeds")
        return [seed[part] for part in self._slices]

    def _reset_masked(self, seeds: list[Any], options: Info, mask: Any) -> tuple[Any, Info]:
        calls = [MaskedReset(seed, copy.copy(options)) for seed in seeds]
        for call, part in zip(calls, self._slices, strict=True):
            call.options["reset_mask"] = mask[part]
        lost = {index: _whole(*calls[index]) for index in [*self._truncated, *self._untold]}
        steps = self._group._step(calls, lost, borrow=False)
        self._truncated = [n for n in self._truncated if not mask[self._slices[n]].any()]
        self._untold |= {index: copy.deepcopy(step) for index, step in enumerate(steps) if step[3]}
        infos = [
            {} if step[3] or not call.options["reset_mask"].any() else step[4]
            for call, step in zip(calls, steps, strict=True)
        ]
        return self._join([step[0][0] for step in steps], infos)

    def _invented(self, index: int, packed: Step) -> Step:
        last, info, everybody = packed[0][0], packed[4], np.ones(self._sizes[index], bool)
        kind = info.pop(FAULT_KEY)
        info.pop(CUT_ROWS, None)
        info = rows.without_endings(everybody, info)
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            info = rows.with_final_marks(everybody, {}, kind, self.single_observation_space, last)
        else:
            info |= rows.marks(everybody, kind)
        rewards, terminated, truncated = self._blank(index, last)
        self._truncated.append(index)
        self._counts[index].lost()
        return last, rewards, terminated, rows.filled(everybody, truncated, True), info

    def _blank(self, index: int, observations: Any) -> list[Any]:
        """Rewards of 0, and flags that are not set."""
        size, rest = self._sizes[index], self._rest
        if not rest:  # no step has worked yet
            rest = [np.zeros(size, dtype) for dtype in (float, bool, bool)]
            example = rows.first_array(self.single_observation_space, observations)
            rest = rest if type(example) is tuple else [rows.like(example, part) for part in rest]
        return [rows.blank(example, size) for example in rest]

    def _reset_truncated(self, steps: list[Step]) -> None:
        indices, self._truncated = self._truncated, []
        results = self._group.reset(dict.fromkeys(indices, (None, None)))
        for index, (packed, info) in zip(indices, results, strict=True):
            steps[index] = (packed[0], *steps[index][1:4], info | steps[index][4])

    def _shape_finals(self, steps: list[Step]) -> None:
        """Gives the `final_obs` of invented steps the form that the env gives its own."""
        space, endings = self.single_observation_space, [s for s in steps if "final_obs" in s[4]]
        invented = []
        for observations, *_, info in endings:
            if FAULT_KEY in info.get("final_info", ()):
                invented.append((observations, info))
            else:
                self._stacks_finals = rows.is_stacked(space, info["final_obs"], observations)
        for observations, info in invented if self._stacks_finals else ():
            with contextlib.suppress(ValueError):  # a wrapper may not have reshaped the env's own
                info["final_obs"] = rows.stacked(space, info["final_obs"], observations)
        for _, _, terminated, truncated, info in endings if invented else ():
            info["_final_obs"] = np.logical_or(rows.as_numpy(terminated), rows.as_numpy(truncated))

    def _join(self, observations: Sequence[Any], infos: Sequence[Info]) -> tuple[Any, Info]:
        if len(infos) == 1:
            return observations[0], infos[0]
        joined = rows.map_arrays(self.single_observation_space, rows.join, *observations)
        return joined, rows.join_infos(infos, self._sizes) if any(infos) else {}


def _builder(check: Any, is_pooled: bool, factory: Any) -> Callable[..., Any]:
    if not callable(factory):
        raise ConfigError(
            "factory must build a vector env, as `lambda: gymnasium.make_vec(id, num_envs)` does; "
            f"got {factory!r}."
        )
    return functools.partial(build_batch, checked_factory(factory, pooled=is_pooled), check)


def _whole(seed: Any, options: Info | None) -> tuple[int | None, Info | None]:
    """The arguments of a guard's reset, which takes one seed, and is of all rows."""
    if options is not None and "reset_mask" in options:
        options = {key: value for key, value in options.items() if key != "reset_mask"} or None
    if seed is None or type(seed) is int:
        return seed, options
    first = next((int(each) for each in seed if each is not None), None)
    return first, {**(options or {}), ROW_SEEDS: seed}
