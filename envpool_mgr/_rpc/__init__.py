"""Gymnasium over gRPC: the protocol in env.proto, a server for any env, and its client."""

from envpool_mgr._rpc.backend import GrpcServer
from envpool_mgr._rpc.client import GrpcEnv, RemoteEnvError
from envpool_mgr._rpc.probe import GrpcProbe

__all__ = ["GrpcEnv", "GrpcProbe", "GrpcServer", "RemoteEnvError"]
