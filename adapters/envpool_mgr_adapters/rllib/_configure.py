"""Sets up an algorithm's config for guarded envs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from envpool_mgr import ConfigError
from envpool_mgr._for_adapters import EnvOptions, Factory
from envpool_mgr.extend import EnvPlan
from envpool_mgr_adapters.rllib import _registry
from envpool_mgr_adapters.rllib._aliases import aliases_of
from envpool_mgr_adapters.rllib._creator import Creator
from envpool_mgr_adapters.rllib._runner import GuardedMultiAgentRunner, GuardedRunner, with_callback
from envpool_mgr_adapters.rllib._size import check_size

if TYPE_CHECKING:
    from typing_extensions import Unpack

Config = TypeVar("Config", bound=AlgorithmConfig)

# What we assume of a runner whose number of envs may still be set after `configure`.
_LEAST_ENVS = 8


def configure(config: Config, factory: Factory, **options: Unpack[EnvOptions]) -> Config:
    """Makes `config` train on `ResilientEnv(factory, **options)`, and returns it.

    A factory with an argument gets RLlib's `EnvContext` there, after the `Endpoint` of any pool.
    Among several parameters, the one without a default gets it, or else the one named `env_config`
    or `config`, or else the first. A Gymnasium id gets `env_config` as keywords.
    Set the config's runners, evaluation and agents first.

    It registers the env, adds `FaultCallback` before the config's own callbacks, makes the env's
    errors raise from `train()`, and lengthens the sampling time-outs to cover a recovery. It starts
    nothing. Raises `ConfigError` for a wrong option, too small a pool, or the old API stack.
    """
    if not isinstance(config, AlgorithmConfig):
        raise ConfigError(f"config must be an AlgorithmConfig, as PPOConfig() is; got {config!r}.")
    if not config.enable_env_runner_and_connector_v2:
        raise ConfigError("config must be on RLlib's new API stack.")
    factory = _registry.registered_factory(factory)
    creator = Creator(factory, options, multi_agent=config.is_multi_agent)
    plan, runner = creator.plan, _guarded(config)
    check_size(config, plan.pool)
    _registry.register(config, creator, aliases_of(factory, options, plan))
    config.callbacks(with_callback(config.callbacks_class))
    config.env_runners(env_runner_cls=runner)

    allowance = _allowance(config, plan)
    overrides = config.evaluation_config
    for owner in (config, overrides) if isinstance(overrides, AlgorithmConfig) else (config,):
        for setting in ("sample_timeout_s", "evaluation_sample_timeout_s"):
            if getattr(owner, setting) is not None:
                setattr(owner, setting, getattr(owner, setting) + allowance)
    return config


def _guarded(config: AlgorithmConfig) -> Any:
    theirs = config.env_runner_cls
    if theirs is None and config.output:
        from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner

        theirs = OfflineSingleAgentEnvRunner
    stock: type = MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner
    ours: type = GuardedMultiAgentRunner if config.is_multi_agent else GuardedRunner
    if theirs in (None, stock, GuardedRunner):
        return ours
    if not issubclass(theirs, stock):
        raise ConfigError(f"env_runner_cls must derive from {stock.__name__}; got {theirs!r}.")
    return theirs if issubclass(theirs, ours) else type(theirs.__name__, (ours, theirs), {})


def _allowance(config: AlgorithmConfig, plan: EnvPlan) -> float:
    """The time that faults may add to one sample. RLlib drops a late one, which crashes DQN."""
    seats = plan.pool.max_size * plan.pool.capacity if plan.pool else 0
    envs = max(config.num_envs_per_env_runner or 1, seats or _LEAST_ENVS)
    # A runner steps its envs in turn. The last attempt of a reset may build, test and reset.
    one_fault = plan.step_timeout + plan.resume_timeout * plan.resume
    one_env = plan.fault_window * one_fault + plan.acquire_timeout + 3 * plan.reset_timeout
    return min(envs * one_env, 14 * 86400.0)
