"""What the author of a backend, a probe or a trainer's adapter needs."""

from envpool_mgr._backends.base import Backend, Instance, Launch, StartFailed
from envpool_mgr._backends.probes import Probe
from envpool_mgr._backends.process import Exit, Process
from envpool_mgr._env.group import EnvGroup, run_ahead
from envpool_mgr._env.multi_agent import GuardedAgents
from envpool_mgr._env.process.portable import dump_error, load_error
from envpool_mgr._env.spec.building import current_deadlines
from envpool_mgr._env.spec.plan import EnvPlan
from envpool_mgr._pool.relay import Relay, Switchboard
from envpool_mgr._verbs import HttpVerbs

__all__ = [
    "Backend",
    "EnvGroup",
    "EnvPlan",
    "Exit",
    "GuardedAgents",
    "HttpVerbs",
    "Instance",
    "Launch",
    "Probe",
    "Process",
    "Relay",
    "StartFailed",
    "Switchboard",
    "current_deadlines",
    "dump_error",
    "load_error",
    "run_ahead",
]
