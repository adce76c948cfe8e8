"""Trains PPO on pooled gRPC CartPole servers while they are killed and frozen.

Run it with `make demo`. It exits with 1 if the return has not tripled, or an episode was cut. The
training and the faults both go by steps, so on a busy machine it only takes longer.
"""

import argparse
import logging
import sys
import warnings

from ray.rllib.algorithms.ppo import PPOConfig
from rich.console import Console
from rich.live import Live
from rich.table import Table

from envpool_mgr import GrpcEnv, GrpcServer, Pool
from envpool_mgr.testing import FaultInjector
from envpool_mgr_adapters.ray import local_ray
from envpool_mgr_adapters.rllib import configure

BATCH = 2000
COLOURS = {"ready": "green", "starting": "yellow", "queued": "yellow"}


def build(pool):
    config = (
        PPOConfig()
        .env_runners(num_env_runners=2, num_envs_per_env_runner=2)
        .training(
            train_batch_size_per_learner=BATCH,
            minibatch_size=250,
            num_epochs=8,
            lr=1e-3,
            vf_loss_coeff=0.01,
            lambda_=0.95,
        )
        .rl_module(model_config={"fcnet_hiddens": [64, 64]})
        .debugging(seed=0, log_level="ERROR")
    )
    return configure(config, GrpcEnv, pool=pool, step_timeout="auto", resume=True).build_algo()


def view(pool, injector, returns):
    status = pool.status()
    trend = " ".join(f"{value:.0f}" for value in returns[-12:]) or "none yet"
    table = Table(
        "slot",
        "state",
        "restarts",
        "held by",
        title=f"Return: {trend}",
        caption=f"{status.counts.steps} steps, {len(injector.injected)} faults injected, "
        f"{status.counts.resumes['resumed']} resumed, uptime {status.uptime:.0%}",
        min_width=72,
    )
    for slot in status.slots:
        state = f"[{COLOURS.get(slot.state, 'red')}]{slot.state}"
        table.add_row(str(slot.slot), state, str(sum(slot.restarts.values())), *slot.holders)
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40_000, help="how many to train on")
    steps = parser.parse_args().steps
    warnings.simplefilter("ignore")
    logging.getLogger("ray").setLevel(logging.ERROR)
    console = Console(highlight=False)
    console.print("Starting five servers and Ray...")

    returns = []
    with (
        Pool(GrpcServer("CartPole-v1"), size=5, name="cartpole", probe_timeout=1) as pool,
        local_ray(num_cpus=3, log_to_driver=False, logging_level="ERROR"),
    ):
        algorithm = build(pool)
        console.print(f"Metrics: {pool.serve_metrics()}")
        injector = FaultInjector(pool, seed=0)
        with Live(get_renderable=lambda: view(pool, injector, returns), console=console):
            for iteration in range(max(2, steps // BATCH)):
                if iteration % 2:  # every env is in the middle of an episode
                    injector.inject("freeze" if len(injector.injected) % 2 else "kill")
                result = algorithm.train()
                ours = result["env_runners"]["envpool"]
                returns.append(ours["episode_return_mean"])
                if not console.is_terminal:
                    print(f"return {returns[-1]:5.1f}, {ours['faults']:.0f} episodes cut")
        algorithm.stop()
        status = pool.status()

    kinds = [injection.kind for injection in injector.injected]
    episodes, faults = status.counts.episodes, sum(status.counts.resumes.values())
    print(
        f"\nReturn:          {returns[0]:.1f} -> {returns[-1]:.1f} in {len(returns)} iterations\n"
        f"Steps:           {status.counts.steps}\n"
        f"Faults injected: {kinds.count('kill')} kills, {kinds.count('freeze')} freezes\n"
        f"Resumed:         {status.counts.resumes['resumed']} of {faults} faults in episodes\n"
        f"Episodes cut:    {episodes['fault']} of {sum(episodes.values())}\n"
        f"Server restarts: {status.restarts}\n"
        f"Runner restarts: {result['fault_tolerance']['num_remote_worker_restarts']}\n"
        f"Uptime:          {status.uptime:.1%}\n"
        f"Logs:            {pool.log_dir}"
    )
    if returns[-1] < 3 * returns[0]:
        sys.exit("The return has not tripled.")
    if episodes["fault"]:
        sys.exit("An episode was lost.")


if __name__ == "__main__":
    main()
