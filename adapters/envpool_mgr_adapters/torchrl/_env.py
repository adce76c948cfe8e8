"""The env for TorchRL's collectors."""

from __future__ import annotations

import multiprocessing
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import gymnasium as gym
import torch
from torchrl.data import Binary, Composite
from torchrl.envs.gym_like import BaseInfoDictReader
from torchrl.envs.libs.gym import GymWrapper

from envpool_mgr import FAULT_KEY, ResilientEnv
from envpool_mgr._for_adapters import EnvOptions, Factory
from envpool_mgr_adapters._patching import patch_method

if TYPE_CHECKING:
    from typing_extensions import Unpack


def install() -> None:
    patch_method(GymWrapper, "__init__", _init)


def _init(own: Callable[..., None], wrapper: Any, env: Any = None, *args: Any, **more: Any) -> None:
    own(wrapper, env, *args, **more)
    while isinstance(env, gym.Wrapper):
        env = env.env
    if isinstance(env, ResilientEnv):
        wrapper.set_info_dict_reader(FaultReader(env))


class FaultReader(BaseInfoDictReader):  # type: ignore[misc]
    """TorchRL's own reader needs a key that is always there, and is a number."""

    # Whether a collector has run in this process. If so, its envs need no advice.
    has_collector = False
    # The guarded envs that TorchRL has in this process.
    envs: ClassVar[weakref.WeakSet[ResilientEnv]] = weakref.WeakSet()

    def __init__(self, guarded: ResilientEnv) -> None:
        self._guarded = guarded
        self.envs.add(guarded)

    def __call__(self, info: dict[str, Any], data: Any) -> Any:
        if FAULT_KEY not in info:
            # A collector's worker cannot see what its parent does with the batches.
            is_worker = multiprocessing.parent_process() is not None
            self._guarded.take_charge_of_faults(is_worker or self.has_collector)
        return data.set(FAULT_KEY, torch.tensor([FAULT_KEY in info], device=data.device))

    @property
    def info_spec(self) -> Any:
        return Composite({FAULT_KEY: Binary(1, dtype=torch.bool)})


class ResilientTorchEnv(GymWrapper):  # type: ignore[misc]
    """As TorchRL's `GymWrapper` around a `ResilientEnv`, whose options it takes.

    `("next", "envpool_fault")` is true in a step that has met a fault.

    Args:
        categorical_action_encoding: As for `GymWrapper`, and so is `device`.
    """

    def __init__(
        self,
        factory: Factory,
        *,
        categorical_action_encoding: bool = False,
        device: Any = None,
        _torchrl_native_autoreset_requested: bool = False,  # TorchRL passes it to every subclass
        **options: Unpack[EnvOptions],
    ) -> None:
        guarded = ResilientEnv(factory, **options)
        try:
            super().__init__(guarded, categorical_action_encoding, device=device)
        except BaseException:
            guarded.close()
            raise
