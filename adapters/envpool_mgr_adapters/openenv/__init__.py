"""A backend and a guarded client for any OpenEnv server. Only the server needs `openenv`."""

from envpool_mgr_adapters.openenv._backend import OpenEnvServer
from envpool_mgr_adapters.openenv._client import GuardedOpenEnv
from envpool_mgr_adapters.openenv._session import OpenEnvSession

__all__ = ["GuardedOpenEnv", "OpenEnvServer", "OpenEnvSession"]
