"""The crystal server, as a real process."""

import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("ase")

from envpool_mgr import BlockingServicePool, ConfigError, HttpProbe, Pool
from envpool_mgr_adapters._serving.app import Refused
from envpool_mgr_adapters.crystal import CrystalServer
from envpool_mgr_adapters.crystal._structure import read_crystal
from tests.support import until

FCC = ["Cu1 Cu 0 0 0", "Cu2 Cu 0 0.5 0.5", "Cu3 Cu 0.5 0 0.5", "Cu4 Cu 0.5 0.5 0"]


def cif(sites=FCC, a=3.61, angles=(90, 90, 90), group="P 1"):
    return "\n".join(
        [
            "data_copper",
            f"_symmetry_space_group_name_H-M '{group}'",
            *(f"_cell_length_{axis} {a}" for axis in "abc"),
            *map("_cell_angle_{} {}".format, ("alpha", "beta", "gamma"), angles),
            "loop_",
            *(f"_atom_site_{c}" for c in ("label", "type_symbol", "fract_x", "fract_y", "fract_z")),
            *sites,
            "",
        ]
    )


CLEAN = cif()


@pytest.fixture(scope="module")
def pool():
    with Pool(CrystalServer(max_seconds=2), capacity=8) as pool:
        pool.wait_ready(100)
        yield pool
        assert pool.status().restarts == 0


@pytest.fixture(scope="module")
def relax(pool):
    with BlockingServicePool(pool, timeout=60) as services:
        yield lambda text, **more: services.post("/relax", json={"cif": text, **more})


@pytest.mark.parametrize("start", [3.4, 3.9])
def test_copper_relaxes_to_its_lattice_constant(relax, start):
    result = relax(cif(a=start)).json()
    assert float(re.search(r"_cell_length_a +(\S+)", result["cif"])[1]) == pytest.approx(
        3.59, 0.002
    )
    assert (result["formula"], result["converged"]) == ("Cu4", True)
    assert result["energy"] == pytest.approx(4 * result["energy_per_atom"])
    assert result["max_force"] < 0.05
    assert relax(result["cif"], steps=0).json()["energy"] == pytest.approx(result["energy"])


AS_WRITTEN = {
    "fences": f"```cif\n{CLEAN}```",
    "prose": f"Here is copper, as you asked:\n\n{CLEAN}\nIt has 4 atoms. I hope that helps!",
    "prose-and-fences": f"Sure.\n```\n{CLEAN}```\nThe data_ block above is fcc.",
    "draft-first": f"```\n{cif(a=5)}```\nToo large, so:\n```\n{CLEAN}```",
    "tags": f"<cif>{CLEAN}</cif>",
    "crlf": CLEAN.replace("\n", "\r\n"),
    "byte-order-mark": "\ufeff" + CLEAN,
    "fractions": CLEAN.replace("0.5", "1/2"),
    "uncertainties": CLEAN.replace("3.61", "3.61(2)").replace("0.5", "0.500(1)"),
    "indented": CLEAN.replace("\n", "\n    "),
    "no-header": CLEAN.replace("data_copper\n", ""),
    "space-group": cif(["Cu1 Cu 0 0 0"], group="F m -3 m"),
    "charges": CLEAN.replace(" Cu ", " Cu0+ "),
}


@pytest.mark.parametrize("form", AS_WRITTEN)
def test_a_cif_as_people_write_it_gives_the_same_result(relax, form):
    result, clean = relax(AS_WRITTEN[form]).json(), relax(CLEAN).json()
    assert (result["formula"], result["energy"]) == ("Cu4", pytest.approx(clean["energy"]))


def test_labels_and_settings_of_ordinary_files_are_read():
    labels = {"FeT": "Fe", "FeM1": "Fe", "SrA": "Sr", "OW2": "O", "Ob": "O", "CU1": "Cu"}
    for label, element in labels.items():
        text = cif([f"{label} 0.1 0.2 0.3"], a=6, angles=(90, 100, 90), group="P 1 21/a 1")
        atoms = read_crystal(text.replace("_atom_site_type_symbol\n", ""), labels.values())
        assert atoms.get_chemical_symbols() == [element] * 4
        assert [0.6, 0.3, 0.3] in atoms.get_scaled_positions().round(6).tolist()
    with pytest.raises(Refused, match="'Wat' is not"):
        read_crystal(text.replace("_atom_site_type_symbol\n", "").replace("CU1", "Wat"), ["W"])


@pytest.mark.parametrize(
    ("group", "angle", "atoms"),
    [("Fm3m", 90, 4), ("Fd-3m", 90, 8), ("P2(1)/c", 90, 2), ("R -3 m", 60, 1), ("Im-3m", 90, 2)],
)
def test_a_space_group_as_people_write_it(group, angle, atoms):
    text = cif(["Cu1 Cu 0 0 0"], a=5, angles=[angle] * 3, group=group)
    assert len(read_crystal(text, ["Cu"])) == atoms


def as_crystallm(sites, formula="Cu3 Au1", group="Pm-3m", a=3.75):
    """A true group, but only the identity in the list. Each site ends in its multiplicity."""
    head = f"_chemical_formula_sum '{formula}'\nloop_\n_symmetry_equiv_pos_as_xyz\n'x, y, z'\n"
    text = cif(sites, a=a, group=group).replace("loop_", f"{head}loop_")
    column = "_atom_site_symmetry_multiplicity\n" * (len(sites[0].split()) == 6)
    return text.replace("fract_z\n", f"fract_z\n{column}")


CU3AU = ["Au1 Au 0 0 0", *FCC[1:]]


@pytest.mark.parametrize(
    "sites",
    [
        ["Au1 Au 0 0 0 1", "Cu2 Cu 0 0.5 0.5 3"],
        CU3AU[:2],
        CU3AU,
        [f"{site} 1" for site in CU3AU],
    ],
)
def test_the_identity_alone_does_not_overrule_the_space_group(sites):
    atoms = read_crystal(as_crystallm(sites), ["Cu", "Au"])
    whole = read_crystal(cif(CU3AU, a=3.75), ["Cu", "Au"])
    assert {(a.symbol, *a.position.round(6)) for a in atoms} == {
        (a.symbol, *a.position.round(6)) for a in whole
    }
    assert len(atoms) == 4


WRONG = {
    "has the multiplicity 4": as_crystallm(["Au1 Au 0 0 0 1", "Cu2 Cu 0 0.5 0.5 4"]),
    "make Au1 Cu1, but": as_crystallm(CU3AU[:2], group="P 1"),
    "is empty": " \n",
    "holds no CIF": "Copper is face-centred cubic.",
    "No cell has the angles": cif(angles=(10, 10, 170)),
    "_cell_length_b must be given": CLEAN.replace("_cell_length_b 3.61", ""),
    "has no atoms": cif([]),
    "does not have that many values": cif([*FCC, "Cu5 Cu 0.25 0.25"]),
    "finite number": cif(["Cu1 Cu nan 0 0"]),
    "is unknown": cif(group="Q 9 z"),
    "not a chemical element": cif(["X1 Xx 0 0 0"]),
    "does not support Cl, Na": cif(["Na1 Na 0 0 0", "Cl1 Cl 0.5 0.5 0.5"]),
    "on the same site": cif([*FCC, "Cu5 Cu 1 0 0"]),
    "0.04 Å apart": cif([*FCC, "Cu5 Cu 0.011 0 0"]),
    "got -3.61": cif(a=-3.61),
    "got 1000": cif(a=1000),
    "got 100000": cif(a=1e5),
    "got 0.36": cif(a=0.36),
    "got 1.": cif(FCC[:2], a=1),
    "volume per atom": cif(a=40),
    "more than 128 atoms": cif(["Cu1 Cu 0.11 0.23 0.37"], a=20, group="F m -3 m"),
    "larger than": CLEAN + "#" * 2**18,
    "The body must be": 5,
}


@pytest.mark.parametrize("cause", WRONG)
def test_anything_else_is_refused_with_its_cause(relax, cause):
    reply = relax(WRONG[cause])
    assert reply.status == 422
    assert cause in reply.json()["error"]


def test_it_answers_while_it_works_and_stops_at_its_time_limit(pool, relax):
    grid = [(x, y, z) for x in range(5) for y in range(5) for z in range(5)]
    sites = [f"Cu Cu {x / 5 + math.sin(y + z) / 50} {y / 5} {z / 5}" for x, y, z in grid]
    with ThreadPoolExecutor() as threads:
        slow = [threads.submit(relax, cif(sites, a=13)) for _ in range(2)]
        until(lambda: pool.status().leases == 2)
        assert HttpProbe()(pool.status().slots[0].endpoint)
        assert relax("").status == 422
        assert not all(call.done() for call in slow)
        assert "time limit of 2 s" in slow[0].result().json()["error"]
    assert relax(cif(a=3.9), steps=1).json()["converged"] is False


WORDS = ["", "loop_", "data_", ";", "'", "1e999", "1/0", "-0", "?", "Cu", "\n", "\ud800", "_x", "9"]


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 200), st.sampled_from(WORDS) | st.text(max_size=4))))
def test_a_damaged_cif_is_read_or_refused(edits):
    words = re.split(r"(\s)", CLEAN)
    for index, word in edits:
        words[index % len(words)] = word
    try:
        outcome = len(read_crystal("".join(words), ["Cu"]))
    except Refused as refusal:
        outcome = str(refusal)
    assert outcome


def test_a_wrong_calculator_is_named():
    with pytest.raises(ConfigError, match="'emt' or 'chgnet'"):
        CrystalServer("vasp")
