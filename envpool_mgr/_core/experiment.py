"""Whether the failures of one input are its own doing. Envs and services both ask here."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

Verdict = Literal["try again", "instance", "input", "unknown"]

# Where a failure ends its instance, the input has to fail on so many.
PROOF_INSTANCES = 3
MOST_ATTEMPTS = 8


class Finding(NamedTuple):
    """What one attempt has shown.

    Attributes:
        symptom: How it failed, or None if it worked. Only failures of one kind add up.
        was_alone: No other work was on the instance meanwhile.
        worked_before: The instance had just done other work well: it had passed a control.
        worked_after: It passed the control again afterwards.
    """

    instance: Hashable
    symptom: str | None
    was_alone: bool = False
    worked_before: bool = False
    worked_after: bool = False


def verdict(findings: Sequence[Finding]) -> Verdict:
    """What the attempts so far prove.

    "instance": the input has worked, so whatever failed it before was at fault.

    "input": it has failed alone on an instance that had passed a control, and that was no chance
    fault. Either it had failed so before, and the instance passed the control afterwards too. Or it
    has failed so, alone, on three instances.

    "unknown": nothing is proved, and more attempts are not worth their cost.
    """
    if not findings:
        return "try again"
    last = findings[-1]
    if last.symptom is None:
        return "instance"
    alike = [finding for finding in findings if finding.symptom == last.symptom]
    if last.was_alone and last.worked_before:
        if last.worked_after and len(alike) > 1:
            return "input"
        if len({finding.instance for finding in alike if finding.was_alone}) >= PROOF_INSTANCES:
            return "input"
    return "unknown" if len(findings) >= MOST_ATTEMPTS else "try again"
