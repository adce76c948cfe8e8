"""Where a cluster's pools are found."""

import hashlib
import os

NAMESPACE = "envpool-mgr"


def relay_address(cluster: str, pool: str, node: str) -> str:
    """It stays the same when the coordinator restarts."""
    key = hashlib.sha256(f"{cluster} {node} {pool}".encode()).hexdigest()[:24]
    return f"/tmp/envpool-mgr-ray-of-{os.getuid()}/{key}.sock"
