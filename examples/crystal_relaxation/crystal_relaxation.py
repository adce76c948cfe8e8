"""A verifiers environment: the model writes a metal's CIF, and improves it from feedback.

With this folder installed or on PYTHONPATH, its id is `crystal-relaxation`.
"""

import itertools

import verifiers.v1 as vf
from crystal_services import crystal_pool, rubric_pool

from envpool_mgr_adapters.verifiers import Server, Service
from envpool_mgr_adapters.verifiers.v1 import PooledEnv, PooledHarness, PooledTask, pooled_reward

__all__ = ["CrystalRelaxation", "PooledEnv", "PooledHarness"]

METALS = ("Cu", "Ag", "Au", "Al", "Ni", "Pd", "Pt")
TURNS = 3
CLOSE_ENOUGH = 0.002  # eV an atom


class Metal(vf.TaskData):
    element: str


class WriteCif(PooledTask[Metal]):
    service = Service(crystal_pool, timeout=60)

    async def feedback(self, reply: str, trace: vf.Trace, server: Server) -> str | None:
        trace.info["result"] = None
        answer = await server.post("/relax", json={"cif": reply})
        if answer.status == 422:
            advice = f"That did not work. {answer.json()['error']}"
        else:
            relaxed = answer.json()
            given = (await server.post("/relax", json={"cif": reply, "steps": 0})).json()
            excess = given["energy_per_atom"] - relaxed["energy_per_atom"]
            trace.info["result"] = {
                "is_right_formula": given["formula"].rstrip("0123456789") == self.data.element,
                "excess_energy": excess,
                "max_force": given["max_force"],
            }
            if excess < CLOSE_ENOUGH:
                return None
            advice = f"It is {excess:.3f} eV an atom above this structure:\n{relaxed['cif']}"
        return advice if trace.num_turns < TURNS else None

    @pooled_reward(Service(rubric_pool))
    async def quality(self, trace: vf.Trace, server: Server) -> float:
        if (result := trace.info.get("result")) is None:
            return 0.0  # earned: its last answer was no structure
        return (await server.post("/score", json=result)).json()["score"]


class CrystalRelaxation(vf.Taskset[WriteCif]):
    def load(self):
        for number, element in zip(range(128), itertools.cycle(METALS)):
            prompt = f"Task {number}: write the CIF of face-centred cubic {element} at equilibrium."
            yield WriteCif(Metal(prompt=prompt, element=element))
