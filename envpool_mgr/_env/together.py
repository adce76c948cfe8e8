"""Steps and resets of several envs, side by side on the caller's thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from envpool_mgr._env.driver import Driver, drive
from envpool_mgr._env.env import ResilientEnv, check_open_files
from envpool_mgr._env.faults import Step

# The seed and the options.
ResetArguments = tuple[int | None, dict[str, Any] | None]
Put = Callable[[Any, int, Any], None]


def advance(
    envs: Sequence[ResilientEnv],
    actions: Sequence[Any],
    resets: Mapping[int, ResetArguments],
    put: Put | None = None,
    draft: Any = None,
) -> list[Step]:
    """Steps every env other than those in `resets`, which are reset meanwhile.

    With `put`, each observation goes into the draft as it comes, and may then be read only until
    that env's next call.
    """
    driver: Driver[Step] | None = None
    steps: list[Any] = [None] * len(envs)
    stepping = [n for n in range(len(envs)) if n not in resets] if resets else range(len(envs))
    patience, borrow = envs[0]._plan.patience, put is not None
    try:
        for index in stepping:
            envs[index]._guard.begin_step(actions[index])
        for index, arguments in resets.items():
            (driver := driver or Driver()).start(index, envs[index]._reset(*arguments))
        for index in stepping:
            if (step := envs[index]._guard.take_step(patience, borrow)) is None:
                (driver := driver or Driver()).start(
                    index, envs[index]._failover.finish_step(borrow)
                )
                patience = 0.0
                continue
            steps[index] = step
            if put is not None:
                put(draft, index, step[0])  # while the later ones still run
        for index, step in driver.finish().items() if driver else ():
            steps[index] = step
            if put is not None:
                put(draft, index, step[0])
    except BaseException as error:
        recover(envs, error, driver)
        raise
    return steps


def recover(
    envs: Sequence[ResilientEnv], error: BaseException, driver: Driver[Step] | None
) -> None:
    """After one env's error the others end their calls, which saves their processes."""
    try:
        if isinstance(error, Exception):
            with contextlib.suppress(Exception):  # the first is the one to raise
                if driver is not None:
                    driver.finish()
            with contextlib.suppress(Exception):
                drive(
                    env._failover.finish_step(True)
                    for env in envs
                    if env._guard.state == "stepping" and env._guard.is_in_call
                )
    finally:
        if driver is not None:
            driver.close()
        for env in envs:
            env._guard.settle()
    check_open_files(error, envs[0]._plan, len(envs))


@contextlib.contextmanager
def run_ahead(
    envs: Sequence[ResilientEnv], actions: Sequence[Any], resets: Mapping[int, ResetArguments]
) -> Iterator[None]:
    """For a trainer that calls its envs in turn: makes its calls beforehand, side by side.

    Inside the block, make each of those calls once. It then gives its result at once.

    Args:
        envs: The envs.
        actions: One for each env. That of an env which is reset is ignored.
        resets: The seed and the options for each env that is to be reset, by its index.
    """
    steps = advance(envs, actions, resets)
    names = ["reset" if index in resets else "step" for index in range(len(envs))]
    try:
        for env, name, step in zip(envs, names, steps, strict=True):
            result = (step[0], step[4]) if name == "reset" else step
            vars(env)[name] = lambda *_, _result=result, **__: _result
        yield
    finally:
        for env, name in zip(envs, names, strict=True):
            vars(env).pop(name, None)
