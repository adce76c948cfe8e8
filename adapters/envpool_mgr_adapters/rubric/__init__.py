"""Serves a scoring function or a text classifier, for a pool."""

from envpool_mgr_adapters.rubric._backend import RubricServer

__all__ = ["RubricServer"]
