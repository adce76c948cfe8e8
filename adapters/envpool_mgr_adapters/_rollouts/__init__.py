"""What the adapters for language-model rollouts share."""

from envpool_mgr_adapters._rollouts.grading import Grader
from envpool_mgr_adapters._rollouts.hold import Hold
from envpool_mgr_adapters._rollouts.losses import (
    LOST_METRIC,
    Losses,
    RolloutLost,
    giving_up_in_outage,
)
from envpool_mgr_adapters._rollouts.reruns import Reruns
from envpool_mgr_adapters._rollouts.server import BlockingServer, Server
from envpool_mgr_adapters._rollouts.service import Service, as_service

__all__ = [
    "LOST_METRIC",
    "BlockingServer",
    "Grader",
    "Hold",
    "Losses",
    "Reruns",
    "RolloutLost",
    "Server",
    "Service",
    "as_service",
    "giving_up_in_outage",
]
