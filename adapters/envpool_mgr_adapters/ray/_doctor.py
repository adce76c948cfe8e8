"""`envpool-mgr doctor --ray`: runs the checks on every node, and between them."""

from __future__ import annotations

import dataclasses
import socket
from collections.abc import Sequence
from typing import Any

from envpool_mgr import Endpoint
from envpool_mgr._for_adapters import Finding, check_machine, check_reach, describe_error
from envpool_mgr_adapters.ray._commands import join


class Examiner:
    def listen(self, host: str) -> Endpoint:
        """As an instance would. Nothing is ever read from it."""
        self._listener = socket.create_server((host, 0), backlog=1024)
        return Endpoint(host, self._listener.getsockname()[1])

    def examine(self, peers: Sequence[Endpoint], given: Sequence[Endpoint]) -> list[Finding]:
        hosts = [endpoint.host for endpoint in (*peers, *given)]
        has_peers = len({peer.host for peer in peers}) > 1
        return [*check_machine(hosts, has_peers=has_peers), *map(check_reach, (*peers, *given))]


def check_cluster(address: str, given: Sequence[Endpoint], timeout: float) -> list[Finding]:
    if address != "auto" and (reach := check_reach(Endpoint.parse(address))).level != "ok":
        return [reach]  # Ray itself would go on trying for minutes
    ray = join(address)
    try:
        return _examine(ray, given, timeout)
    finally:
        ray.shutdown()


def _examine(ray: Any, given: Sequence[Endpoint], timeout: float) -> list[Finding]:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    findings: list[Finding] = []

    def gather(calls: dict[str, Any]) -> dict[str, Any]:
        ray.wait(list(calls.values()), num_returns=len(calls), timeout=timeout)
        results = {}
        for node, call in calls.items():
            try:
                results[node] = ray.get(call, timeout=0.01)
            except ray.exceptions.RayError as error:
                detail = f"No worker answered within {timeout:g} s: {describe_error(error)}"
                remedy = "Install the same packages there, and read that node's raylet.err."
                findings.append(Finding("workers", "fail", detail, remedy, node))
        return results

    examiners, listening = {}, {}
    for node in (node for node in ray.nodes() if node["Alive"]):
        host, there = node["NodeManagerAddress"], node["NodeID"]
        name, place = f"{host} ({there[:6]})", NodeAffinitySchedulingStrategy(there, soft=False)
        examiners[name] = (
            ray.remote(Examiner).options(num_cpus=0, scheduling_strategy=place).remote()
        )
        listening[name] = examiners[name].listen.remote(host)
    peers = gather(listening)
    calls = {name: examiners[name].examine.remote([*peers.values()], given) for name in peers}
    for name, own in (gather(calls) if calls else {}).items():
        findings += [dataclasses.replace(finding, node=name) for finding in own]
    sets = {f.detail: f.node for f in findings if (f.check, f.level) == ("versions", "ok")}
    if len(sets) > 1:
        detail = "The nodes differ. " + " ".join(f"{node}: {has}" for has, node in sets.items())
        findings.append(Finding("versions", "fail", detail, "Install the same on every node."))
    return findings
