"""The crystal example, as its users run it."""

import sys

import pytest

pytest.importorskip("verifiers", minversion="0.4")
pytest.importorskip("ase")

from envpool_mgr import Pool, ServicePool
from envpool_mgr_adapters.crystal import CrystalServer
from tests.adapters.test_crystal import FCC, cif
from tests.support import ROOT, cli
from tests.support.services import on_a_loop


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.long
def test_its_rewards_are_the_same_when_each_kind_of_server_is_killed(tmp_path):
    script = ROOT / "examples/crystal_relaxation/run.py"
    variables = {"TMPDIR": str(tmp_path), "ENVPOOL_MGR_TOKEN": "sesame"}
    output = cli(tmp_path, script, "--rollouts", 24, program=[sys.executable], **variables)
    assert (output.count("killed slot"), "All 24 rewards are the same" in output) == (3, True)


@on_a_loop
async def test_only_the_crystal_that_was_asked_for_scores(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/crystal_relaxation")
    from crystal_relaxation import assess
    from crystal_services import score

    atom = ["Cu1 Cu 0 0 0"]
    hcp = cif(["Cu1 Cu 1/3 2/3 1/4", "Cu2 Cu 2/3 1/3 3/4"], a=2.54, angles=(90, 90, 120))
    right = [cif(a=3.59), cif(atom, a=3.59, group="Fm-3m"), cif(atom, a=2.539, angles=[60] * 3)]
    cheats = [
        cif(atom, a=2.855, group="Im-3m"),
        cif(atom, a=7.5),
        cif(atom, a=2.41),
        hcp.replace("_cell_length_c 2.54", "_cell_length_c 4.147"),
        cif(FCC[:3], a=3.59),
        cif(a=4.06).replace("Cu", "Ag"),
        cif([*FCC[:3], "Ni4 Ni 0.5 0.5 0"], a=3.57),
    ]
    with Pool(CrystalServer()) as pool:
        async with ServicePool(pool) as server:
            results = [await assess(text, "Cu", server) for text in (*right, cif(a=12), *cheats)]
    scores = [score(**result) for result, _ in results]
    assert min(scores[:3]) > 0.99
    assert scores[3] < 0.45  # it has the right form, and its atoms are too far apart to pull
    assert scores[4:] == [0.1] * len(cheats)
    assert [advice is None for _, advice in results] == [True] * 3 + [False] * 8
