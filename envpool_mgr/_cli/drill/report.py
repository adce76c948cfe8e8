"""What a drill says of its faults, once they are over."""

import statistics

from envpool_mgr._cli.drill.strikes import Result
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._errors import describe_error
from envpool_mgr._observe import words
from envpool_mgr._pool.pool import Pool


def summary(pool: Pool, results: list[Result]) -> str:
    def spread(times: list[float | None]) -> str:
        known = [seconds for seconds in times if seconds is not None]
        if not known:
            return "none"
        return f"median {statistics.median(known):.2f} s, longest {max(known):.2f} s"

    status = pool.status()
    episodes, resumed = status.counts.episodes, status.counts.resumes["resumed"]
    return (
        f"Faults injected:  {len(results)}\n"
        f"Faults survived:  {sum(result.survived for result in results)}\n"
        f"Recovery, env:    {spread([result.resumed for result in results])}\n"
        f"Recovery, server: {spread([result.replaced for result in results])}\n"
        f"Uptime:           {status.uptime:.1%}, the first start included\n"
        f"Steps:            {words.pace(status.counts)}\n"
        f"Episodes:         {sum(episodes.values())}, of which {episodes['fault']} were cut"
        + f", and {resumed} faults were resumed"
        * bool(resumed)
    )


def diagnosis(errors: list[Exception], envs: list[ResilientEnv], pool: Pool) -> str:
    if errors:
        cause = errors[0].__cause__  # the traceback from the server
        return f"An env raised {describe_error(errors[0])}{cause or ''}"
    lines = [f"Last fault: {fault}." for env in envs if (fault := env.last_fault)][:1]
    if any(env.last_fault and env.last_fault.kind == "timeout" for env in envs):
        lines.append("If the env is merely slow, raise --step-timeout and --reset-timeout.")
    if failure := pool.status().last_failure:
        lines.append(f"Last failure: {failure}.")
    return "\n".join(lines)
