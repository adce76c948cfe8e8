"""CARLA's health check."""

from __future__ import annotations

from envpool_mgr import Endpoint
from envpool_mgr.extend import Probe
from envpool_mgr_adapters.carla import _rpc
from envpool_mgr_adapters.carla._versions import check_versions, installed_client


class CarlaProbe(Probe):
    """Passes if the server's game thread answers. It never ticks, and needs no `carla` package.

    It cannot tell whether frames flow: that shows in a holder's steps.

    Args:
        check_version: Refuse a server of another release than the installed `carla` package.
    """

    def __init__(self, *, check_version: bool = True) -> None:
        self._check_version = check_version

    def check(self, endpoint: Endpoint, timeout: float) -> None:
        # `version` is answered off the game thread, so alone it would miss a hang.
        _rpc.call(endpoint, "get_episode_info", timeout=timeout)
        if self._check_version and (client := installed_client()):
            check_versions(client, str(_rpc.call(endpoint, "version", timeout=timeout)))
