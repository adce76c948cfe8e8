"""Runs an env's operations in this process, where no deadline can be enforced."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from envpool_mgr._env.child.inner import GIVE_STEPS, InnerEnv
from envpool_mgr._env.messages import Answer
from envpool_mgr._env.recording import copy_of
from envpool_mgr._env.setup import Call
from envpool_mgr._waiting import Signal, Wait

_copy_array = functools.partial(np.ndarray.copy, order="K")


class InlineWorker:
    """A `Worker` whose operation runs inside `receive`, on the caller's thread."""

    is_isolated = False

    def __init__(self) -> None:
        self.pid, self.is_idle, self.gone = os.getpid(), True, Signal[None]()
        self._inner = InnerEnv()
        self.news = self._inner.news
        self.last_observation: Callable[[], Any] = lambda: None
        self._info: Any = {}

    def last_info(self) -> Any:
        return copy_of(self._info)

    def send(self, call: Call) -> None:
        self.is_idle, (self._operation, self._args) = False, call

    def send_step(self, action: Any) -> None:
        self.is_idle, self._operation, self._args = False, "step", (action,)

    def receive(self, patience: float = 0.0, borrow: bool = False) -> Answer | None:
        answer = self._run()
        self.is_idle = True
        return answer

    def wait(self, seconds: float, signal: Signal[Any]) -> Wait:
        raise AssertionError("receive has always answered")

    def end(self, how: str, seconds: float) -> None:
        # There is no process whose end would free the client's sockets, so it has to be asked.
        # Its `close` may hang, and a daemon does not keep the interpreter from exiting.
        if self._inner.is_built:
            threading.Thread(target=self._close, name="envpool-close", daemon=True).start()
        else:
            self.gone.set()

    def stack(self) -> str:
        return ""

    def free(self) -> None:
        self._inner = InnerEnv()

    def _close(self) -> None:
        with contextlib.suppress(BaseException):
            self._inner.close()
        self.gone.set()

    def _run(self) -> Answer:
        operation, inner = self._operation, self._inner
        try:
            result = (
                inner.step(*self._args) if operation == "step" else inner.run(operation, self._args)
            )
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            return inner.symptom_of(error, operation)
        if operation not in GIVE_STEPS:
            return (result,)
        self._info = result[4]
        if (recall := inner.observation_recall()) is not None:
            self.last_observation = recall
            return tuple(result)
        observation = result[0]
        is_plain = type(observation) is np.ndarray and not observation.dtype.hasobject
        duplicate = _copy_array if is_plain else copy.deepcopy
        self.last_observation = functools.partial(duplicate, duplicate(observation))
        return self.last_observation(), *result[1:4], copy.copy(result[4])


class ThreadWorker(InlineWorker):
    """For a group: the env has one thread for life, since it may hold what belongs to a thread."""

    def __init__(self) -> None:
        super().__init__()
        self._jobs = queue.SimpleQueue[Signal[None] | None]()
        self._answers = queue.SimpleQueue[Answer | BaseException]()
        threading.Thread(target=self._serve, name="envpool-env", daemon=True).start()

    def send(self, call: Call) -> None:
        super().send(call)
        self._answered: Signal[None] = Signal()
        self._jobs.put(self._answered)

    def send_step(self, action: Any) -> None:
        self.send(Call("step", (action,)))

    def receive(self, patience: float = 0.0, borrow: bool = False) -> Answer | None:
        try:
            answer = self._answers.get(timeout=patience)
        except queue.Empty:
            return None
        if isinstance(answer, BaseException):
            raise answer
        self.is_idle = True
        return answer

    def wait(self, seconds: float, signal: Signal[Any]) -> Wait:
        return Wait(seconds, self._answered)

    def end(self, how: str, seconds: float) -> None:
        if self.is_idle:
            self._operation, self._args = "close", ()
            self._jobs.put(self.gone)
        else:
            super().end(how, seconds)

    def free(self) -> None:
        super().free()
        self._jobs.put(None)

    def _serve(self) -> None:
        while (answered := self._jobs.get()) is not None:
            try:
                self._answers.put(self._run())
            except BaseException as error:
                self._answers.put(error)
            answered.set()
