"""Evaluation that cannot end silently."""

from envpool_mgr._evaluation.record import read_evaluation
from envpool_mgr._evaluation.results import Episode, Evaluation
from envpool_mgr._evaluation.run import evaluate

__all__ = ["Episode", "Evaluation", "evaluate", "read_evaluation"]
