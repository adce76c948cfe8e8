"""A simulated world for a guard: a fake clock, and stand-ins for its workers and its pool.

The guard, its envs and their verdicts are the real ones. The stand-ins keep their own books,
and check the promises at each thing that is asked of them.
"""

import heapq
import itertools
import random
from types import SimpleNamespace

from gymnasium import spaces

from envpool_mgr import PoolUnavailable
from envpool_mgr._backends.process import Exit
from envpool_mgr._env import leased_env
from envpool_mgr._env.faults import Raised, Symptom
from envpool_mgr._env.guard import Guard
from envpool_mgr._env.hangs import Hangs
from envpool_mgr._env.host import Host
from envpool_mgr._env.messages import Found
from envpool_mgr._env.reporter import Reporter
from envpool_mgr._env.requests import Requests
from envpool_mgr._env.setup import Call, Effects
from envpool_mgr._env.spec.plan import EnvPlan
from envpool_mgr._env.spec.recipe import Description
from envpool_mgr._env.standbys import Standbys
from envpool_mgr._env.turns import Turns
from envpool_mgr._waiting import Signal, Wait

PROBE_TIMEOUT = 4
DESCRIPTION = Description(spaces.Discrete(5), spaces.Discrete(5), {}, None)


class Bug(Exception):
    pass


class Interrupted(BaseException):
    """Ctrl-C."""


TROUBLES = {
    "crash": Symptom("crash", "SIGSEGV", exit=Exit(-11)),
    "disconnect": Symptom("disconnect", "refused"),
    "elsewhere": Symptom("disconnect", "the rubric", is_elsewhere=True),
    "bad_data": Symptom("bad_data", "NaN"),
    "misfit": Symptom("bad_data", "wrong shape", is_misfit=True),
    "stalled": Symptom("stalled", "no tick"),
    "doubted": Symptom("disconnect", "it ended", doubted_ending="hung up"),
    "dawdled": Symptom("disconnect", "it ended", doubted_ending="slow"),
    "bug": Symptom(None, "Bug", error=Bug()),
    # The env's own exceptions, which come with a traceback.
    "raise": Symptom(None, "Bug", '  File "env.py", line 1', Bug(), chance={"random": 1}),
    "other": Symptom(None, "Bug", '  File "env.py", line 2', Bug()),
}


class FakeWorker:
    """Its observations are its number, how many it has given, the action, and its history.

    The history is the seed of its last reset, and the actions and orders since. A method is
    an order to the simulator, unless its name begins with "get".
    """

    def __init__(self, world):
        self.world, self.pid, self.is_isolated = world, len(world.workers), world.is_isolated
        self.is_idle, self.is_ended, self.is_freed, self.gone = True, False, False, Signal()
        self.claim = self.answer = self.observation = None
        self.commands, self.count, self.news = [], itertools.count(), {}
        self.history = ()
        world.workers.append(self)

    def send(self, call):
        world, (operation, args) = self.world, call
        if operation == "build" and (claim := args[0].endpoint):
            claim.worker, self.claim = self, claim
        assert self.is_idle, "two commands at once"
        assert not self.is_ended, "a command for an env that has been ended"
        if operation == "confirm_ending":
            args = self.commands[-1][1]
        elif self.claim is not None:
            assert self.claim.lost is None, "a lease is used after its loss"
            assert self.claim.outcome is None, "a lease is used after it went back"
            assert not self.claim.is_offered, "a lease is used while it is on offer"
        fate = (
            "now"
            if operation in ("confirm_ending", "follow", "restore_chance")
            else world.fate(operation)
        )
        if fate == "unpicklable":
            raise Bug
        self.is_idle = False
        self.commands.append((operation, args))
        if fate != "hang":
            delay = {"ok": 0.01, "now": 0.0, "slow": 0.9, "late": 1.5, "pause": 7}.get(fate, 0.1)
            world.at(delay, lambda: self._answer(operation, args, fate))

    def send_step(self, action):
        sent = (self.pid, action) if self.world.plan.resume else action
        assert sent not in self.world.sent, "a step is sent twice"
        self.world.sent.add(sent)
        self.send(Call("step", (action,)))

    def receive(self, patience=0.0, borrow=False):
        answer, self.answer = self.answer, None
        if answer is not None:
            self.is_idle = isinstance(answer, tuple) or answer.kind != "crash"
            if isinstance(answer, tuple) and len(answer) == 5:
                self.observation = answer[0]
        return answer

    def wait(self, seconds, signal):
        assert seconds < 10_000 or not self.is_isolated, "a wait without a limit"
        return Wait(seconds, signal if self.is_isolated else Signal(), (self,))

    def last_observation(self):
        assert not self.is_freed
        return self.observation

    def last_info(self):
        return {}

    def end(self, how, seconds):
        if how == "close" and self.claim and self.commands[-1][0] != "close":
            assert self.claim.lost is None, "a lease is used after its loss"
        self.is_ended = True
        if self.world.fate("end") != "hang":
            self.world.at(0.2, self.gone.set)

    def stack(self):
        assert not self.is_freed
        return "a stack"

    def free(self):
        self.is_ended = self.is_freed = True

    def _answer(self, operation, args, fate):
        is_order = operation == "call_method" and not args[0].startswith("get")
        if operation == "step" or is_order:
            self.history += (args[0],)
        elif operation == "apply" and args[0].method:
            self.history += (args[0].method,)
        elif operation in ("reset", "try_reset", "restore"):
            self.history = args[0].state if operation == "restore" else (args[0],)
        if operation in ("apply", "try_reset") and fate in ("ok", "slow", "late", "bug"):
            self.answer = (Bug() if fate == "bug" else None,)
        elif fate in TROUBLES and (self.claim or fate not in ("doubted", "dawdled")):
            self.answer = TROUBLES[fate]
        elif operation in ("reset", "step", "confirm_ending"):
            ends = operation != "reset" and (operation != "step" or args[0] % 5 == 4)
            history = "other" if fate == "differs" else self.history
            self.answer = (self.pid, next(self.count), args[0], history), 1.0, ends, False, {}
        elif operation == "step_seconds":
            self.answer = (0.25,)
        elif operation == "build":
            self.answer = (DESCRIPTION if args[0].describes else None,)
        elif operation == "call_method":
            self.answer = (
                (
                    args[0],
                    Effects(is_order=is_order, has_drawn=args[0] == "get any"),
                    {0: [1]} if args[1] else {},
                ),
            )
        elif operation == "get_attr" and args == ("state",):
            self.answer = (Found("value", self.history or None),)
        elif operation == "take_over":
            self.answer, self.news["carried"] = (None,), args[0]
        else:
            self.answer = (False if "absent" in args else args,)


class FakeClaim:
    holder = "env 1"
    # Whose server it is, once that is built.
    worker = lingers_for = None

    def __init__(self, world):
        self.world, self.info, self.endpoint = world, world.info, self
        self.instance = self.slot, self.generation = 0, len(world.claims)
        self.revoked, self.reclaimed = Signal(), Signal()
        self.outcome, self.is_offered, self.exit_code = None, False, None
        world.claims.append(self)

    @property
    def lost(self):
        return self.revoked.value

    async def just_died(self):
        await self.revoked.within(0.05, self.world.now)
        return self.lost is not None

    def exit(self, code):
        if not self.revoked.is_set:
            self.exit_code = code
            self.revoked.set(f"slot 0 exited with code {code}")

    async def has_crashed(self, has_hung_up):
        return await self.just_died() and self.exit_code != 0

    async def passes_probe(self, timeout=PROBE_TIMEOUT):
        passes = self.world.fate("probe") != "hang"
        await self.revoked.within(0.1 if passes else timeout, self.world.now)
        return passes and self.lost is None

    async def is_stopped(self):
        return self in self.world.stopped

    def linger(self, seconds):
        self.lingers_for = seconds

    async def renew(self, worked, step_seconds):
        self.step_seconds = step_seconds
        return self.lost is None and not self.reclaimed.is_set

    def offer(self, is_offered):
        self.is_offered = is_offered

    def hand_back(self, outcome, detail):
        if self.outcome and self.lingers_for is not None:
            return
        assert self.outcome is None, "a lease goes back twice"
        if self.worker is not None and not (self.lingers_for and outcome == "broken"):
            assert self.worker.is_ended, "the next holder would share the server with our client"
            assert outcome != "unused" or "build" not in dict(self.worker.commands)
        self.outcome = outcome


MOVES = set()


class CheckedEnv(leased_env.LeasedEnv):
    """It checks the moves of the healthy step too, which spares itself that."""

    def __setattr__(self, name, value):
        if name == "state" and "state" in vars(self):
            assert value in leased_env.TRANSITIONS[self.state], f"from {self.state} to {value}"
            MOVES.add((self.state, value))
        super().__setattr__(name, value)


class FakeReporter(Reporter):
    def __init__(self, plan):
        super().__init__(plan)
        self.incidents, self.warnings = [], []

    def warn(self, what):
        self.warnings.append(what)

    def status(self, *, history=False):
        raise NotImplementedError

    async def flush(self):
        pass

    def _send(self, incident, episode=None):
        self.incidents += [incident] * (incident is not None)


class World:
    """A guard's `Host`, and its driver. `fate(operation)` says what becomes of each command."""

    def __init__(
        self, fate=lambda what: "ok", *, seed=0, pooled=True, known=None, parents=None, **options
    ):
        self.fate, self.rng, self.time, self.known = fate, random.Random(seed), 0.0, known
        options = {"step_timeout": 1, "reset_timeout": 3, "acquire_timeout": 20, **options}
        if options.get("resume"):
            options.setdefault("resume_key", lambda observation, info: observation[3])
        self.plan = EnvPlan(lambda: None, options)
        self.plan.pool, self.is_isolated = pooled or None, self.plan.isolation == "process"
        self.workers, self.claims, self.sent = [], [], set()
        self.reporter, self.memory, self.room, self.output = FakeReporter(self.plan), 0, True, None
        self._later, self._numbers, self._waits = [], itertools.count(), {}
        self.info = SimpleNamespace(
            capacity=1, single_use=False, times_steps=False, may_overlap=False
        )
        self.turns, self.written = Turns(), lambda: 0
        self.hangs, self.stopped = Hangs(None), []
        self.guard = Guard(self, Standbys(self) if self.plan.standby else None, parents)
        self.requests = Requests(self, self.guard)

    async def has_room(self):
        return self.room

    def copy_of(self, value, what=None):
        return value

    def now(self):
        return self.time

    stopwatch, _made_at, _settings, build_options = now, 0.0, None, Host.build_options

    def script_settings(self, seed):
        return "settings"

    def bytes_written(self, pid):
        return self.written()

    def has_stopped_process(self, pid):
        return self.workers[pid] in self.stopped

    def memory_of(self, pid):
        return self.memory

    async def load(self, deadline):
        if self.fate("launch") == "slow":  # a warm process is waited for
            await Signal().within(1, self.now)
        (worker := FakeWorker(self)).send(Call("load"))
        return worker, None

    async def lease(self, timeout):
        if not self.plan.pool:
            return None
        held = sum(not (claim.outcome or claim.is_offered) for claim in self.claims)
        assert not held or self.plan.standby, "two leases at once"
        fate = self.fate("lease")
        await Signal().within({"hang": timeout, "slow": min(2, timeout)}.get(fate, 0), self.now)
        if fate in ("hang", "refused"):
            raise PoolUnavailable("no instance")
        return FakeClaim(self)

    async def output_if_never_used(self, claim):
        return self.output

    async def recall(self):
        return self.known if self.plan.pool else None

    def remember(self, description):
        self.known = description

    def keep_warm(self):
        pass

    def leave(self):
        (gone := Signal()).set()
        return [gone]

    def is_exiting(self):
        return False

    def in_background(self, work):
        self._resume(work)

    def at(self, delay, action):
        heapq.heappush(self._later, (self.time + delay, next(self._numbers), action))

    def run(self, work, *, interrupt_at=None):
        """As a face does. Ctrl-C comes at the wait with that number."""
        try:
            for number in itertools.count():
                wait = work.send(None)
                if number == interrupt_at:
                    raise Interrupted
                self.sleep(wait.seconds, wait)
        except StopIteration as ended:
            return ended.value
        except BaseException as error:
            work.close()
            self.guard.settle()
            raise (error.error if isinstance(error, Raised) else error) from None

    def step(self, action, **how):
        async def work():
            if env := self.guard.running:
                env.begin_step(action)
                self.sleep(0.0)
            return (env and env.take_step(0.0, False)) or await self.guard.finish_step(False)

        return self.run(work(), **how)

    def reset(self, seed=None, options=None, **how):
        return self.run(self.guard.reset(seed, options), **how)

    def call(self, name, **how):
        return self.run(self.requests.call_method(name, (), {}), **how)

    def set(self, name, value, force=True, **how):
        return self.run(self.requests.set_attribute(name, value, force), **how)

    def sleep(self, seconds, wait=None):
        end = self.time + seconds
        while not (wait and (wait.signal.is_set or any(w.answer for w in wait.files))):
            while woken := [work for work, its in self._waits.items() if self._is_over(*its)]:
                self._resume(woken[0])
            if wait and wait.signal.is_set:
                return
            due = min([end, *(due for due, _ in self._waits.values())])
            if self._later and self._later[0][0] <= due:
                self.time, _, action = heapq.heappop(self._later)
                action()
            else:
                assert due < 1e6, "it waits for ever"
                self.time = due
                if due == end:
                    return

    def _is_over(self, due, wait):
        return due <= self.time or wait.signal.is_set or any(w.answer for w in wait.files)

    def _resume(self, work):
        self._waits.pop(work, None)
        try:
            wait = work.send(None)
            self._waits[work] = self.time + wait.seconds, wait
        except StopIteration:
            pass


def asked_of(worker):
    """What it was asked since it was built, with the first argument of each."""
    calls = (args[0].call if op == "apply" else (op, args) for op, args in worker.commands[2:])
    return [(operation, args[0]) for operation, args in calls if operation != "follow"]


def fates(**by_operation):
    """Each operation meets its fates in turn, and then works."""
    left = {operation: iter(words.split()) for operation, words in by_operation.items()}
    return lambda operation: next(left.get(operation, iter(())), "ok")


def described(fate=lambda what: "ok", **options):
    world = World(fate, known=DESCRIPTION, **options)
    world.run(world.guard.describe())
    return world
