"""What the adapters for language-model rollouts share."""

from envpool_mgr_adapters._rollouts.hold import LOST_METRIC, DeclaredLoss, Hold, Lost
from envpool_mgr_adapters._rollouts.server import BlockingServer, Server
from envpool_mgr_adapters._rollouts.service import Service, as_service

__all__ = [
    "LOST_METRIC",
    "BlockingServer",
    "DeclaredLoss",
    "Hold",
    "Lost",
    "Server",
    "Service",
    "as_service",
]
