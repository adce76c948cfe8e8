"""Fault injection, and the tests that every backend must pass."""

from envpool_mgr.testing.contract import BackendContract
from envpool_mgr.testing.injector import FaultInjector

__all__ = ["BackendContract", "FaultInjector"]
