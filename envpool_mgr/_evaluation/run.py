"""Plays the episodes, side by side."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.spec.plan import EnvOptions, EnvPlan
from envpool_mgr._env.spec.recipe import Factory
from envpool_mgr._errors import ConfigError, PoisonInput
from envpool_mgr._evaluation import settings as checks
from envpool_mgr._evaluation.playing import Play
from envpool_mgr._evaluation.progress import progress_of
from envpool_mgr._evaluation.record import Record
from envpool_mgr._evaluation.results import Episode, Evaluation
from envpool_mgr._options import count
from envpool_mgr._pool.pool import info_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

Policy = Callable[..., Any] | Literal["random"]

logger = logging.getLogger("envpool_mgr.evaluation")

_CLOSE_SECONDS = 15.0
_MOST_WORKERS_BY_DEFAULT = 32


def evaluate(
    factory: Factory,
    policy: Policy,
    *,
    output: str | os.PathLike[str],
    seeds: int | Iterable[int] = 1,
    scenarios: Iterable[Mapping[str, Any]] | None = None,
    workers: int | None = None,
    attempts: int = 3,
    max_steps: int = 1_000_000,
    label: str | None = None,
    retry_failed: bool = False,
    trust_code: bool = False,
    progress: bool = True,
    **options: Unpack[EnvOptions],
) -> Evaluation:
    """Runs one episode for each seed of each scenario. Called again, it resumes.

    Args:
        factory: As for `ResilientEnv`, whose `options` it takes too. `fault_budget` is None.
        policy: A function from an observation to an action, which several threads call; a class
            of such functions, of which each episode gets a new one; or `"random"`.
        output: The results file. Each episode is on the disk as soon as it ends.
        seeds: The seeds, or how many from 0 on.
        scenarios: The `options` of `reset`, which the env gets as they are. The file records them
            as JSON, so they may hold what that can, and NumPy arrays.
        workers: How many episodes run at once. By default the pool's room, up to 32, or else 1.
        attempts: An episode that faults so often has failed, as has one whose actions break a
            fresh env at the same step. It gets no score.
        max_steps: An episode is truncated after so many.
        label: Names the policy, as a checkpoint's name does. Without one, `output` is resumed only
            if the policy's code and data can be read, and are the same.
        retry_failed: Gives the episodes that the file has as failed their attempts again.
        trust_code: Resumes even if the env, its servers, the policy or the penalty look different.
        progress: Show progress on standard error.

    Returns:
        The results. Look at `missing` before you use the mean.

    Raises:
        ConfigError: An option is wrong, or `output` is from other settings, or may be another
            policy's.
        PoolUnavailable: No instance could be had. Like a bug, it keeps what has been done.
    """
    if not callable(policy) and policy != "random":
        raise ConfigError(f"policy must be a function, a class or 'random'; got {policy!r}.")
    if isinstance(policy, type) and not any("__call__" in vars(c) for c in policy.__mro__):
        raise ConfigError(f"The policy class {policy.__name__} needs __call__(self, observation).")
    plan = EnvPlan(factory, {"fault_budget": None, **options, "standby": 0})  # all have seeds
    room = plan.pool.max_size * plan.pool.capacity if plan.pool else None
    workers = min(room or 1, _MOST_WORKERS_BY_DEFAULT) if workers is None else workers
    workers = count("workers", workers, most=room or 4096)
    run = _Run(plan, policy, checks.checked_seeds(seeds), checks.checked_scenarios(scenarios))
    run.attempts, run.max_steps = count("attempts", attempts), count("max_steps", max_steps)
    planned = len(run.seeds) * len(run.scenarios)
    count("seeds times scenarios", planned, most=checks.MAX_EPISODES)
    settings = {
        "env": checks.name_of(factory, is_copied=plan.isolation == "process"),
        "servers": info_of(plan.pool).backend if plan.pool else None,
        "policy": checks.name_of(policy),
        **({} if label else checks.proof_of(policy)),
        "label": label,
        "seeds": checks.seeds_in_brief(run.seeds),
        "scenarios": run.recorded,
        "max_steps": run.max_steps,
        "penalty": plan.penalty and checks.name_of(plan.penalty),
    }
    record = Record(Path(output).expanduser(), settings, planned, trust_code=trust_code)
    with contextlib.closing(record):
        run.take_up(record.attempts, planned, retry_failed)
        with progress_of(planned, planned - len(run.left), is_shown=progress) as show:
            run.play(workers, record.add, show)
        return Evaluation(settings, planned, tuple(record.attempts))


class _Run:
    attempts: int
    max_steps: int

    def __init__(self, plan: EnvPlan, policy: Any, seeds: list[int], scenarios: list[Any]) -> None:
        self._plan, self._policy, self.seeds, self.scenarios = plan, policy, seeds, scenarios
        self.recorded = checks.as_recorded(scenarios)
        self._faults = Counter[int]()
        self._news: queue.Queue[Episode | BaseException | None] = queue.Queue()
        self._is_stopping = False
        self.left: deque[int] = deque()

    def take_up(self, earlier: list[Episode], planned: int, retry_failed: bool) -> None:
        over = ("completed",) if retry_failed else ("completed", "failed")
        for attempt in earlier:
            faults = self._faults[attempt.index] + 1
            self._faults[attempt.index] = faults if attempt.outcome == "fault" else 0
        last = {attempt.index: attempt.outcome for attempt in earlier}
        self.left.extend(index for index in range(planned) if last.get(index) not in over)

    def play(
        self, workers: int, keep: Callable[[Episode], None], show: Callable[[Episode | None], None]
    ) -> None:
        """After an error it still passes on what the other workers had ended, and then raises."""
        threads = [
            threading.Thread(target=self._work, name="envpool-evaluation", daemon=True)
            for _ in range(min(workers, len(self.left)))
        ]
        for thread in threads:
            thread.start()
        errors: list[BaseException] = []
        working = len(threads)
        try:
            while working:  # each call of an env has a limit, so news does come
                try:
                    news = self._news.get(timeout=_CLOSE_SECONDS)
                except queue.Empty:
                    if errors:
                        break
                    show(None)
                    continue
                if isinstance(news, Episode):
                    keep(news)
                    show(news)
                elif news is None:
                    working -= 1
                else:
                    self._is_stopping = True
                    errors.append(news)
        finally:
            self._is_stopping = True
        if errors:
            raise errors[0]

    def _work(self) -> None:
        index = None
        try:
            with ResilientEnv(self._plan) as env:
                env.take_charge_of_faults()
                for index in self._indices():
                    self._play(env, index)
        except BaseException as error:
            if index is not None:
                seed = self.seeds[index % len(self.seeds)]
                logger.error("Episode %d, with seed %d, has stopped the evaluation.", index, seed)
            if isinstance(error, SystemExit):  # it would end the run as if all were well
                error = RuntimeError(f"The policy called sys.exit({error.code!r}).")
            self._news.put(error)
        finally:
            self._news.put(None)

    def _indices(self) -> Iterator[int]:
        with contextlib.suppress(IndexError):
            while not self._is_stopping:
                yield self.left.popleft()

    def _play(self, env: ResilientEnv, index: int) -> None:
        """Reports each attempt, unless the evaluation stops before its end."""
        place, seed = divmod(index, len(self.seeds))
        play = Play(env, self._policy, self.seeds[seed], self.scenarios[place], self.max_steps)

        def report(outcome: Any, **facts: Any) -> None:
            attempt = Episode(
                index=index,
                seed=self.seeds[seed],
                scenario=self.recorded[place],
                outcome=outcome,
                time=time.time(),
                steps=play.steps,
                **facts,
            )
            self._news.put(attempt)

        try:
            while fault := play.attempt(lambda: self._is_stopping):
                self._faults[index] += 1
                if play.is_reproduced or self._faults[index] >= self.attempts:
                    proof = "its actions broke a fresh env too: " * play.is_reproduced
                    report("failed", fault=f"{proof}{fault}")
                    return
                report("fault", fault=str(fault))
        except PoisonInput as error:
            report("failed", fault=str(error))
        if play.is_complete:
            report("completed", episode_return=play.total, terminated=play.terminated)
