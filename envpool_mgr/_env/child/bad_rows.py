"""Steps a vector env, and truncates each row that has bad data."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, wrappers
from gymnasium.vector import AutoresetMode

from envpool_mgr._env import rows
from envpool_mgr._env.child.observations import compile_check, holds_nan
from envpool_mgr._env.digests import digest_of
from envpool_mgr._env.faults import Faulted, Step, Symptom
from envpool_mgr._env.rows import Info, Mask
from envpool_mgr._env.spec.recipe import Check
from envpool_mgr._env.verdict import is_finite

# The key of an info for a `CutRows`.
CUT_ROWS = "envpool_cut_rows"


class CutRows(NamedTuple):
    # Those whose bad data is new, and all whose step is invented.
    new: Mask
    invented: Mask
    detail: str


class Form(NamedTuple):
    """What a batch is like."""

    size: int
    mode: AutoresetMode
    single_observation_space: Space[Any]
    single_action_space: Space[Any]
    observation_space: Space[Any]
    action_space: Space[Any]
    # Whether it can reset some rows, and leave the others.
    resets_rows: bool
    # Whether each row is an env with attributes of its own, in the batch's process.
    has_row_envs: bool


class MaskOption(dict[str, Any]):
    """`SyncVectorEnv` pops the mask, and a wrapper around it would then reset all of its rows."""

    def pop(self, key: str, *default: Any) -> Any:
        return self[key] if key == "reset_mask" else super().pop(key, *default)


class CheckedRows:
    """A row with bad data is reset. What is wrong with the whole batch raises `Faulted`.

    If the env cannot reset one row, that row is *out*: each of its steps is invented, until the
    env ends its episode.

    Attributes:
        last: A copy of the last good observations, since the env may write over its own.
    """

    def __init__(self, env: Any, form: Form, check: Check | None) -> None:
        self._env, self._form, self._check = env, form, check
        self._space, self._nobody = form.single_observation_space, np.zeros(form.size, bool)
        self._check_observations = compile_check(self._space, rows=form.size)
        self.last: Any = None
        # With `NextStep`, we reset the rows that are `due` in the next step.
        self._out = self._due = self._nobody
        self._is_whole = True
        # `check` is not meant for the step that resets a row.
        self._resetting = self._nobody

    def reset(self, seed: Any, options: Any, mask: Mask | None = None) -> tuple[Any, Info]:
        """`mask` is the one in the options, if the other rows go on."""
        observations, info = self._env.reset(seed=seed, options=options)
        going_on = self._nobody
        if mask is not None and self._form.resets_rows:
            going_on = ~mask
            if rows.count(self._space, observations) < len(mask):  # as from EnvPool
                observations = self._with_rows(mask, self.last, observations)
                info = rows.with_info_rows(mask, {}, info)
        self._check_observations(observations)
        if going_on.any() and self._due.any():  # the caller has not seen their reset yet
            observations = self._with_rows(self._due & going_on, observations, self.last)
        self._out, self._due = self._nobody, self._due & going_on
        self._resetting = self._resetting & going_on
        self.last = self._copy(observations)
        return observations, info

    def step(self, actions: Any) -> Step:
        step: Step = self._env.step(actions)
        if not (self._is_whole and self._is_good(step)):
            step = self._mend(step, actions)
        if self._check is not None and self._form.mode is AutoresetMode.NEXT_STEP:
            self._resetting = _has_ended(step)
        self.last = self._copy(step[0])
        return step

    def _is_good(self, step: Step) -> bool:
        """A quick look at all rows together."""
        if self._has_nan(step[0]) or self._check is not None or "final_obs" in step[4]:
            return not self._find_bad(step)
        return bool(np.isfinite(rows.as_numpy(step[1])).all())

    def _has_nan(self, observations: Any) -> bool:
        try:
            self._check_observations(observations)
        except Faulted as faulted:
            if faulted.symptom.is_misfit:
                raise
            return True
        return False

    def _find_bad(self, step: Step) -> dict[str, Mask]:
        """The rows with bad data, by what is wrong."""
        (observations, rewards, _, _, info), size = step, self._form.size
        with_nan = self._rows_with_nan(observations)
        finals: Any = info.get("final_obs")
        if rows.has_rows(finals, size):
            with_nan = with_nan | (_nan_in(finals) & _has_ended(step))
        elif rows.is_stacked(self._space, finals, observations):
            with_nan = with_nan | (self._rows_with_nan(finals) & _has_ended(step))
        is_finite = np.isfinite(rows.as_numpy(rewards)).reshape(size, -1).all(axis=1)
        bad = {"the observation holds NaN": with_nan, "the reward is not finite": ~is_finite}
        if self._check is not None:
            passes = rows.as_numpy(self._check(observations, rewards, info))
            by_row = passes.reshape(size if rows.has_rows(passes, size) else 1, -1)
            bad["the step fails its check"] = ~by_row.all(axis=1) & ~self._resetting
        return {what: mask for what, mask in bad.items() if mask.any()}

    def _rows_with_nan(self, observations: Any) -> Mask:
        found = [self._nobody]
        if self._has_nan(observations):
            rows.map_arrays(self._space, lambda array: found.append(_nan_in(array)), observations)
        return np.logical_or.reduce(found)  # type: ignore[no-any-return]

    def _mend(self, step: Step, actions: Any) -> Step:
        out, due, self._out, self._due = self._out, self._due, self._nobody, self._nobody
        if due.any():
            observations, info = self._reset_rows(due, step[0], step[4])
            rewards, terminated, truncated = (rows.filled(due, part, 0) for part in step[1:4])
            step = observations, rewards, terminated, truncated, info
        found = self._find_bad(step)
        new = np.logical_or.reduce([self._nobody, *found.values()]) & ~out
        self._is_whole = not (cut := new | out).any()
        if self._is_whole:
            return step
        detail = f"{' or '.join(found)} in {np.count_nonzero(new)} of its rows"
        given = rows.map_arrays(self._form.single_action_space, rows.as_numpy, actions)
        if new.all() or not is_finite(rows.pick(self._form.single_action_space, given, new)):
            raise Faulted(Symptom("bad_data", detail))
        observations, info = self._truncate(cut, step)
        if 2 * np.count_nonzero(self._out) > self._form.size:
            raise Faulted(Symptom("bad_data", f"{detail}, and the env cannot reset single rows"))
        flags = rows.filled(cut, step[2], False), rows.filled(cut, step[3], True)
        info[CUT_ROWS] = CutRows(new, cut, detail)
        return observations, rows.filled(cut, step[1], 0), *flags, info

    def _truncate(self, cut: Mask, step: Step) -> tuple[Any, Info]:
        """Sees to the next episodes of those rows. Returns the observations and the info."""
        mode, is_over = self._form.mode, _has_ended(step)
        is_same_step = mode is AutoresetMode.SAME_STEP
        if is_same_step:  # the env has begun the row's next episode, which may be bad too
            is_over &= ~self._rows_with_nan(step[0])
        info = rows.with_finals_by_row(self._space, step[4], step[0])
        left, info = cut & ~is_over, rows.without_endings(cut, info)
        observations = self._with_rows(left if is_same_step else cut, step[0], self.last)
        if not self._form.resets_rows:
            self._out = left
        elif left.any() and is_same_step:
            observations, info = self._reset_rows(left, observations, info, seen=step[0])
            self._check_observations(observations)
        elif left.any() and mode is AutoresetMode.NEXT_STEP:
            self._due = left
            self._reset_rows(left, step[0], {})  # now too, so that no broken row is stepped
        if is_same_step:
            return observations, rows.with_final_marks(
                cut, info, "bad_data", self._space, self.last
            )
        return observations, info | rows.marks(cut, "bad_data")

    def _reset_rows(
        self, mask: Mask, observations: Any, info: Info, *, seen: Any = None
    ) -> tuple[Any, Info]:
        """`seen` is what the env has last given, if that is not `observations`."""
        kept, info = self._copy(observations), rows.with_info_rows(mask, info, {})
        before = self._digest(observations if seen is None else seen, ~mask)
        fresh, fresh_info = self._env.reset(options=MaskOption(reset_mask=mask.copy()))
        if rows.count(self._space, fresh) == len(mask) and self._digest(fresh, ~mask) != before:
            raise Faulted(Symptom("bad_data", "to reset a row with bad data has changed others"))
        return self._with_rows(mask, kept, fresh), rows.with_info_rows(mask, info, fresh_info)

    def _digest(self, observations: Any, mask: Mask) -> Any:
        arrays = rows.map_arrays(self._space, rows.as_numpy, observations)
        return digest_of(rows.pick(self._space, arrays, mask))

    def _with_rows(self, mask: Mask, observations: Any, other: Any) -> Any:
        mend = functools.partial(rows.with_rows, mask)
        return rows.map_arrays(self._space, mend, observations, other)

    def _copy(self, observations: Any) -> Any:
        return rows.map_arrays(self._space, rows.copy_of, observations)


def takes_mask(layers: list[Any]) -> bool:
    """Whether the env's code names `reset_mask`. To try it would reset all rows if it does not."""
    kinds = type(layers[-1]).__mro__
    refuses = any(isinstance(each, wrappers.vector.NormalizeObservation) for each in layers)
    return not refuses and _names_mask((vars(kind).get("reset") for kind in kinds), kinds, depth=2)


def _names_mask(functions: Iterable[Any], kinds: tuple[type, ...], depth: int) -> bool:
    for function in map(inspect.unwrap, functions):
        if isinstance(function, types.FunctionType):
            code, scopes = function.__code__, [function.__globals__, *map(vars, kinds)]
            called = (scope.get(name) for name in code.co_names for scope in scopes)
            if "reset_mask" in code.co_consts or (depth and _names_mask(called, kinds, depth - 1)):
                return True
    return False


def _has_ended(step: Step) -> Mask:
    return np.logical_or(rows.as_numpy(step[2]), rows.as_numpy(step[3]))  # type: ignore[no-any-return]


def _nan_in(array: Any) -> Mask:
    if (array := rows.as_numpy(array)).dtype == object:
        return np.array([holds_nan(row) for row in array])
    return np.isnan(array).reshape(len(array), -1).any(axis=1)  # type: ignore[no-any-return]
