"""The loops that many scripts share."""

import copy

from envpool_mgr import FAULT_KEY


def steps_of(env, seed=None, policy=None, **arguments):
    """Plays one episode, by default with random actions that follow from the seed."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(seed or 0)
    observation, info = env.reset(seed=seed, **arguments)
    info.pop("action", None)  # highway-env puts a random one there, with no seed
    steps = [(observation, 0.0, False, False, info)]
    while not (steps[-1][2] or steps[-1][3]):
        steps.append(env.step(policy(steps[-1][0], steps[-1][4]) if policy else actions.sample()))
    return steps


def is_whole(steps):
    return FAULT_KEY not in steps[-1][4]


def evaluate(run, env, seeds, policy=None):
    """Reports all that each whole episode has shown."""
    for seed in seeds:
        if is_whole(steps := steps_of(env, seed, policy)):
            run.seeded(seed, steps)
