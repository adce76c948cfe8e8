"""`envpool-mgr doctor`."""

from typing import Annotated

import typer

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._cli.text import JsonOption, print_json, say
from envpool_mgr._doctor import check_driver, check_machine
from envpool_mgr._doctor.machine import reach
from envpool_mgr._references import resolve

_STYLES = {"ok": "green", "warn": "yellow", "fail": "red"}


def doctor(
    ray: Annotated[
        str | None, typer.Option(help="A cluster's HOST:PORT, or auto. Checks every node.")
    ] = None,
    address: Annotated[
        list[str] | None, typer.Option(help="A server that must be within reach. Repeat it.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds for a node to answer.")] = 120.0,
    json: JsonOption = False,
) -> None:
    """Check for set-up mistakes that look like simulator failures. Exits with 1 on a failure.

    Example: envpool-mgr doctor --ray auto
    """
    given = [Endpoint.parse(each) for each in address or ()]
    findings = check_driver()
    if ray is None:
        findings += [*check_machine([each.host for each in given]), *map(reach, given)]
    else:
        check_cluster = resolve("--ray", "envpool_mgr_adapters.ray._doctor:check_cluster")
        findings += check_cluster(ray, given, timeout)
    failures = sum(finding.level == "fail" for finding in findings)
    if json:
        print_json({"ok": not failures, "findings": findings})
    else:
        for finding in findings:
            node = f" on {finding.node}" if finding.node else ""
            remedy = finding.remedy and f"\n      Mend it: {finding.remedy}"
            line = f"{finding.level:5} {finding.check}{node}: {finding.detail}{remedy}"
            say(line, style=_STYLES[finding.level])
    raise typer.Exit(bool(failures))
