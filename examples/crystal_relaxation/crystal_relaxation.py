"""A verifiers environment: the model writes a metal's CIF, and improves it from feedback.

With this folder installed or on PYTHONPATH, its id is `crystal-relaxation`.
"""

import itertools

import verifiers.v1 as vf
from crystal_services import FCC, cif_of, crystal_pool, is_fcc, rubric_pool

from envpool_mgr_adapters.verifiers import Server, Service
from envpool_mgr_adapters.verifiers.v1 import PooledEnv, PooledHarness, PooledTask, pooled_reward

__all__ = ["CrystalRelaxation", "PooledEnv", "PooledHarness"]

METALS = ("Cu", "Ag", "Au", "Al", "Ni", "Pd", "Pt")
TURNS = 3
CLOSE_ENOUGH = 0.002  # eV an atom


class Metal(vf.TaskData):
    element: str


async def assess(reply: str, element: str, server: Server) -> tuple[dict | None, str | None]:
    """What the rubric is to score, and advice unless the answer is right."""
    answer = await server.post("/relax", json={"cif": reply, "steps": 0})
    if answer.status == 422:
        return None, f"That did not work. {answer.json()['error']}"
    given = answer.json()
    # Not its own relaxed form: a wrong crystal, or atoms too far apart to pull, are at rest too.
    goal = (await server.post("/relax", json={"cif": cif_of(element, 3.9, FCC)})).json()
    result = {
        "is_right_structure": is_fcc(given["cif"], element),
        "excess_energy": (excess := given["energy_per_atom"] - goal["energy_per_atom"]),
        "max_force": given["max_force"],
    }
    if not result["is_right_structure"]:
        return result, f"That is not face-centred cubic {element}."
    if excess < CLOSE_ENOUGH:
        return result, None
    return result, f"It is {excess:.3f} eV an atom above this structure:\n{goal['cif']}"


class WriteCif(PooledTask[Metal]):
    service = Service(crystal_pool, timeout=60)

    async def feedback(self, reply: str, trace: vf.Trace, server: Server) -> str | None:
        trace.info["result"], advice = await assess(reply, self.data.element, server)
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
