"""Where a cluster's pools are found."""

import glob
import hashlib
import os
from pathlib import Path

NAMESPACE = "envpool-mgr"


def short(node: str) -> str:
    """The start of a node's id, which is what fits in a socket's path."""
    return node[:16]


def relay_address(cluster: str, pool: str, node: str) -> str:
    """It stays the same when the coordinator restarts."""
    key = hashlib.sha256(f"{cluster} {pool}".encode()).hexdigest()[:16]
    return f"/tmp/envpool-mgr-ray-of-{os.getuid()}/{key}-{short(node)}.sock"


def node_here(cluster: str, pool: str, likely: str) -> str:
    """For a process without Ray, such as an env's: a node that has a relay on this machine."""
    if os.path.exists(relay_address(cluster, pool, likely)):
        return likely
    found = glob.glob(relay_address(cluster, pool, "*"))
    return Path(found[0]).stem.partition("-")[2] if found else likely
