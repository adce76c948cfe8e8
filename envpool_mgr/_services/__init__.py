"""HTTP services on a pool, and a gateway in front of them."""

from envpool_mgr._services.blocking import BlockingServicePool
from envpool_mgr._services.calls import Call, Reply, UnprovedReply
from envpool_mgr._services.gateway import Gateway
from envpool_mgr._services.service_pool import ServicePool, StreamedReply
from envpool_mgr._services.sticky import StickyServer

__all__ = [
    "BlockingServicePool",
    "Call",
    "Gateway",
    "Reply",
    "ServicePool",
    "StickyServer",
    "StreamedReply",
    "UnprovedReply",
]
