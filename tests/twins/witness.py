"""What a twin puts inside its envs, to learn which episodes were whole and to kill them.

Every env's process imports this, so it must load fast.
"""

import itertools
import json
import os
import signal

import gymnasium as gym


class Witness:
    """It can be pickled, and all its copies share one folder."""

    def __init__(self, folder, kills):
        self._folder, self._kills, self._script_pid = folder, kills, os.getpid()

    def __call__(self, env):
        return Witnessed(env, self)

    def before_step(self, number):
        """The first env to reach a step of `kills` dies there. `number` counts its whole life."""
        if number in self._kills:
            self.kill_once(number)

    def kill_once(self, name):
        """In a run with kills, the first env that calls it with this name dies."""
        if self._kills:
            assert os.getpid() != self._script_pid, "this env is not guarded"
            try:
                (self._folder / f"killed-{name}").touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

    def episode_ended(self, score, length):
        with (self._folder / "episodes").open("a") as file:
            file.write(json.dumps([float(score), length]) + "\n")

    def whole_episodes(self):
        path = self._folder / "episodes"
        lines = path.read_text().splitlines() if path.exists() else []
        return [tuple(json.loads(line)) for line in lines]

    def deaths(self):
        return len(list(self._folder.glob("killed-*")))


class Witnessed(gym.Wrapper, gym.utils.RecordConstructorArgs):
    def __init__(self, env, witness):
        gym.utils.RecordConstructorArgs.__init__(self, witness=witness, _disable_deepcopy=True)
        gym.Wrapper.__init__(self, env)
        self._witness, self._numbers, self._rewards = witness, itertools.count(1), []

    def reset(self, *, seed=None, options=None):
        self._rewards = []
        return self.env.reset(seed=seed, options=options)

    def step(self, action):
        self._witness.before_step(next(self._numbers))
        step = self.env.step(action)
        self._rewards.append(float(step[1]))
        if step[2] or step[3]:
            self._witness.episode_ended(sum(self._rewards), len(self._rewards))
        return step
