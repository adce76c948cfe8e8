"""A stand-in for prime-rl trains on stand-ins for vLLM, while they and the gateway fail."""

import contextlib
import itertools
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import freeze, until
from tests.support.model_servers import attached, gateway_before
from tests.support.prime_rl import Trainer
from tests.support.services import noted


class Faults:
    """Each begins at some moment of an update, and `mend` ends it some updates later."""

    KINDS = ("kill", "restart_gateway", "kill_all", "freeze", "stick", "restart_everything")

    def __init__(self, folder, servers, gateway, rng):
        self._folder, self._servers, self._gateway, self._rng = folder, servers, gateway, rng
        self._mend = contextlib.ExitStack()
        self.mend = self._mend.close

    def kill(self):
        (server := self._rng.choice(self._servers)).stop()
        self._mend.callback(server.start)

    def kill_all(self):
        for server in self._servers:
            server.stop()
            self._mend.callback(server.start)

    def freeze(self):
        freeze((process := self._rng.choice(self._servers).process).pid)
        self._mend.callback(process.send_signal, signal.SIGCONT)

    def stick(self):
        (path := self._folder / f"stuck-{self._rng.choice(self._servers).process.pid}").touch()
        self._mend.callback(path.unlink)

    def restart_gateway(self):
        self._gateway.restart()

    def restart_everything(self):
        self._gateway.stop()
        for server in self._servers:
            server.restart()
        self._gateway.start()


@pytest.mark.parametrize(
    ("updates", "lora"),
    [
        (12, False),
        pytest.param(200, False, marks=[pytest.mark.long, pytest.mark.timeout(1800)]),
        pytest.param(200, True, marks=[pytest.mark.long, pytest.mark.timeout(1800)]),
    ],
)
def test_the_trainer_never_stops_and_no_reply_is_stale(tmp_path, updates, lora):
    rng, is_over, lags = random.Random(updates + lora), threading.Event(), []
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(5))
        servers = [attached(stack, tmp_path) for _ in range(3)]
        gateway = gateway_before(stack, tmp_path, servers, "--probe-interval", 0.5)
        trainer = stack.enter_context(contextlib.closing(Trainer(gateway.url, tmp_path, lora=lora)))
        stack.callback(is_over.set)
        faults, kinds = Faults(tmp_path, servers, gateway, rng), itertools.cycle(Faults.KINDS)

        def roll_out():
            while not is_over.wait(0.05):
                lags.append(trainer.generate())

        def strike(kind, delay):
            is_over.wait(delay)
            getattr(faults, kind)()

        def collect_a_batch():
            enough = lags.count(0) + 4
            until(lambda: lags.count(0) >= enough or any(r.done() for r in rollouts), timeout=120)

        trainer.wait_for_ready()
        rollouts = [threads.submit(roll_out) for _ in range(4)]
        for version in range(1, updates + 1):
            # Under a fault, it trains on the batches that it has.
            phase = version % (6 if updates < 200 else 10)
            if phase == 2:
                striking = threads.submit(strike, next(kinds), rng.uniform(0, 0.05))
            trainer.update(version)
            if phase == 4:
                striking.result()
                faults.mend()
            if phase not in (2, 3):
                collect_a_batch()
        is_over.set()
        for rollout in rollouts:
            rollout.result(120)
    print(f"Replies, by the versions that they were behind: {dict(Counter(lags))}")
    assert set(lags) <= {0, None}
    assert lags.count(0) > 2 * updates
    assert noted(tmp_path, "crashes") == []
