"""`envpool-mgr evaluate`."""

import contextlib
import json as jsonlib
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from envpool_mgr import _evaluation
from envpool_mgr._cli.choosing import (
    ConfigOption,
    FaultOnOption,
    ResumeOption,
    chosen_factory,
    chosen_faults,
    chosen_pool,
    chosen_timeout,
)
from envpool_mgr._cli.serving import ending_signals
from envpool_mgr._cli.text import JsonOption, log_to_terminal, print_json, say
from envpool_mgr._errors import ConfigError
from envpool_mgr._references import resolve


def evaluate(
    policy: Annotated[
        str, typer.Option(help="module:function from an observation to an action, or random.")
    ],
    env: Annotated[
        str | None,
        typer.Argument(
            metavar="[ENV]",
            help="A Gymnasium id or module:factory. With a pool it is given the Endpoint, and is "
            "GrpcEnv by default.",
        ),
    ] = None,
    output: Annotated[Path, typer.Option(help="The results file.")] = Path("evaluation.jsonl"),
    seeds: Annotated[
        str, typer.Option(help="How many from 0 on (100), a range (100-199), or a list (1,5,9).")
    ] = "1",
    scenarios: Annotated[
        Path | None, typer.Option(help="A JSON list, or JSON lines, of options for reset.")
    ] = None,
    pool: Annotated[str | None, typer.Option(help="A served pool, or one of --config.")] = None,
    config: ConfigOption = None,
    workers: Annotated[
        int | None, typer.Option(help="Episodes at once. By default the pool's room, or 1.")
    ] = None,
    attempts: Annotated[int, typer.Option(help="So many faults fail an episode.")] = 3,
    max_steps: Annotated[int, typer.Option(help="Truncate an episode after so many.")] = 1_000_000,
    label: Annotated[
        str | None, typer.Option(help="Names the policy, so that a run can resume without proof.")
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Try the failed episodes again.")
    ] = False,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Resume even if env or policy look different.")
    ] = False,
    step_timeout: Annotated[str | None, typer.Option(help="Seconds for one step, or auto.")] = None,
    max_step_timeout: Annotated[float | None, typer.Option(help="The most for auto.")] = None,
    resume: ResumeOption = False,
    resume_key: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Picks what a replay must match.")
    ] = None,
    resume_timeout: Annotated[float | None, typer.Option(help="Seconds for a replay.")] = None,
    reset_timeout: Annotated[float | None, typer.Option(help="Seconds for one reset.")] = None,
    acquire_timeout: Annotated[float | None, typer.Option(help="Seconds of outage.")] = None,
    fault_on: FaultOnOption = None,
    json: JsonOption = False,
) -> None:
    """Run a policy over seeds or scenarios. The same command resumes after a kill.

    Exits with 1 if any episode has no score.

    Example: envpool-mgr evaluate CartPole-v1 --policy random --seeds 100
    """
    log_to_terminal(logging.WARNING)
    for number in ending_signals():
        signal.signal(number, signal.default_int_handler)

    def report(result: _evaluation.Evaluation, last_line: str) -> None:
        if json:
            print_json(result.summary())
        else:
            say(f"{result}\n{last_line}")

    has_begun = False
    try:
        with _output_to_stderr(json), chosen_pool(config, pool) as chosen:
            factory = chosen_factory(env, chosen)
            act: Any = "random" if policy == "random" else resolve("--policy", policy)
            has_begun = True
            result = _evaluation.evaluate(
                factory,
                act,
                output=output,
                seeds=_seeds(seeds),
                scenarios=_scenarios(scenarios) if scenarios else None,
                workers=workers,
                attempts=attempts,
                max_steps=max_steps,
                label=label,
                retry_failed=retry_failed,
                trust_code=trust_code,
                pool=chosen,
                step_timeout=chosen_timeout(step_timeout),
                max_step_timeout=max_step_timeout,
                resume=resume,
                resume_key=resolve("--resume-key", resume_key) if resume_key else None,
                resume_timeout=resume_timeout,
                reset_timeout=reset_timeout,
                acquire_timeout=acquire_timeout,
                fault_on=chosen_faults(fault_on),
            )
    except BaseException as error:
        if has_begun and not isinstance(error, ConfigError) and output.is_file():
            so_far = _evaluation.read_evaluation(output)
            is_known = label or so_far.settings.get("policy_digest")
            report(so_far, f"The same command resumes{'' if is_known else ', with --trust-code'}.")
        raise
    report(result, f"Results:     {output}")
    raise typer.Exit(bool(result.missing))


@contextlib.contextmanager
def _output_to_stderr(is_wanted: bool) -> Iterator[None]:
    """What an env or a policy prints would spoil the JSON."""
    with open(os.dup(1), "wb") as kept:
        os.dup2(2 if is_wanted else 1, 1)
        try:
            yield
        finally:
            sys.stdout.flush()
            os.dup2(kept.fileno(), 1)


def _seeds(text: str) -> Any:
    text = text.replace(" ", "")
    if match := re.fullmatch(r"([0-9]{1,19})-([0-9]{1,19})", text):
        return range(int(match[1]), int(match[2]) + 1)
    if not re.fullmatch(r"[0-9]{1,19}(,[0-9]{1,19})*,?", text):
        raise ConfigError(f"--seeds must look like 100, 100-199 or 1,5,9; got {text!r}.")
    return [int(each) for each in text.split(",") if each] if "," in text else int(text)


def _scenarios(path: Path) -> Any:
    try:
        data = path.read_bytes()
        text = data.decode(jsonlib.detect_encoding(data)).strip()
        found, decoder, at = [], jsonlib.JSONDecoder(), 0
        while match := re.compile(r"\S").search(text, at):
            value, at = decoder.raw_decode(text, match.start())
            found.append(value)
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read the scenarios in {path}: {error}.") from None
    return found[0] if len(found) == 1 and isinstance(found[0], list) else found
